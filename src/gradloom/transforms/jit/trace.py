"""The trace that `jit` records on. It also learns how the function uses Python and NumPy state."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.tracing import Storage, Trace
from gradloom.ir import Array, Node, Value
from gradloom.ir.devices import on_gpu
from gradloom.transforms.jit.sites import Site, user_site
from gradloom.transforms.jit.watcher import Watcher


class JitTrace(Trace):
    def __init__(self, watcher: Watcher) -> None:
        super().__init__()
        self._watcher: Watcher | None = watcher
        # By id, the NumPy arrays that were operands, how often and where; and the NumPy scalars that were.
        self.adopted: dict[int, Storage] = {}
        self.adoptions: Counter[int] = Counter()
        self.operand_sites: dict[int, set[Site | None]] = defaultdict(set)
        self.numpy_scalars: list[np.generic] = []
        self.frozen: list[Storage] = []
        self._residuals: dict[Value, Storage] = {}
        self._snapshots: dict[int, tuple[Array, Array]] = {}

    def record(self, node: Node, results: Sequence[Array] | None = None) -> None:
        node.inputs = tuple(map(self._passed_in, node.inputs))
        super().record(node, results)

    def _passed_in(self, value: Value) -> Value:
        """What an earlier `vjp` left on the GPU is read where it lies, and is no constant of the code."""
        if value.array is None or not on_gpu(value.array):
            return value
        return self.read(self._residuals.setdefault(value, Storage(value.array)))

    def notice(self, holder: Any, name: str, assigned: bool) -> None:
        watcher, self._watcher = self._watcher, None  # the watcher's own reads are not the function's
        try:
            if watcher is not None:
                watcher.notice(holder, name, assigned)
        finally:
            self._watcher = watcher

    def notice_scalar(self, scalar: np.generic) -> None:
        self.numpy_scalars.append(scalar)

    def adopt(self, array: Array) -> Storage:
        key = id(array)
        self.adoptions[key] += 1
        self.operand_sites[key].add(user_site())
        self._freeze_if_changed(key)
        if key not in self.adopted:
            self.adopted[key] = super().adopt(array)
            if array.flags.writeable:
                self._snapshots[key] = array, array.copy()
        return self.adopted[key]

    def finish(self) -> None:
        for key in list(self._snapshots):
            self._freeze_if_changed(key)

    def _freeze_if_changed(self, key: int) -> None:
        """NumPy may change an array in mid-trace, as with a scratch mask. Earlier uses keep what they saw."""
        if key in self._snapshots and not np.array_equal(*self._snapshots[key], equal_nan=True):
            self.frozen.append(self.adopted.pop(key))
            self.borrow(self.frozen[-1]).array = self._snapshots.pop(key)[1]
