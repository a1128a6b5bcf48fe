"""Dense copies, for one call, of the inputs that its kernels cannot take as they lie."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gradloom.ir import Array, DType
from gradloom.ir.devices import CUDA, dense_copy, fill, gpu, on_gpu
from gradloom.ir.types import uint8

_SMALL_BYTES = 64


class StagedInputs:
    """Small ones, such as step counts and rates, go to the GPU and back together, since each trip waits."""

    def __init__(self, originals: Sequence[Array], dtypes: Mapping[int, DType], device: str) -> None:
        self.arrays, self._originals, self._dtypes = list(originals), originals, dtypes
        self._rows: dict[int, int] = {}
        for slot, dtype in dtypes.items():
            array = originals[slot]
            if device == CUDA and not on_gpu(array) and 0 < array.size * dtype.itemsize <= _SMALL_BYTES:
                self._rows[slot] = len(self._rows)
            else:
                self.arrays[slot] = dense_copy(array, dtype, device)
        if self._rows:
            self._upload_small()

    def _upload_small(self) -> None:
        table = np.zeros((len(self._rows), _SMALL_BYTES), uint8)
        for slot in self._rows:
            self._row_of(table, slot)[...] = self._originals[slot]
        self._table = gpu().upload(table)
        for slot, row in self._rows.items():
            first = self._table.data.ptr + row * _SMALL_BYTES
            self.arrays[slot] = gpu().array_at(first, self._originals[slot].shape, self._dtypes[slot])

    def _row_of(self, table: Array, slot: int) -> Array:
        offset = self._rows[slot] * _SMALL_BYTES
        return np.ndarray(self._originals[slot].shape, self._dtypes[slot], table, offset)

    def write_back(self, written: Iterable[int]) -> None:
        table = None
        for slot in written:
            if slot in self._rows:
                if table is None:
                    table = gpu().download(self._table)
                self._originals[slot][...] = self._row_of(table, slot)
            elif slot in self._dtypes:
                fill(self._originals[slot], self.arrays[slot])
