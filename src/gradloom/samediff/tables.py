"""A FlatBuffer's tables, with the checks of bounds that the flatbuffers package leaves out in Python."""

from __future__ import annotations

from typing import Any

import numpy as np
from flatbuffers import number_types, table

from gradloom.ir import Array

_MOST_SHARING = 4  # how many times over its own size a file may refer to, by pointing at a part again
_TABLE_BYTES = 4


class File:
    def __init__(self, contents: bytes) -> None:
        self.contents, self._allowance = contents, _MOST_SHARING * len(contents)

    def check(self, start: int, size: int) -> None:
        if not 0 <= start <= start + size <= len(self.contents):
            raise ValueError(
                f"{size:,} bytes from byte {start:,} do not lie within its {len(self.contents):,}"
            )

    def spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ValueError("it refers to the same parts over and over")

    def numbers(self, start: int, dtype: Any, count: int = 1) -> Array:
        self.check(start, count * np.dtype(dtype).itemsize)
        return np.frombuffer(self.contents, dtype, count, start)

    def target(self, pointer: int) -> int:
        return pointer + int(self.numbers(pointer, "<u4")[0])

    @property
    def root(self) -> FlatTable:
        return FlatTable(self, self.target(0))


class FlatTable:
    """A field that is absent gives 0, None or an empty list."""

    def __init__(self, file: File, start: int) -> None:
        file.spend(_TABLE_BYTES)
        file.check(start, 4)
        self._file, self._table = file, table.Table(file.contents, start)
        index = start - self._table.Get(number_types.SOffsetTFlags, start)
        size = int(file.numbers(index, "<u2")[0])
        file.check(index, size + size % 2)

    def _place(self, slot: int) -> int | None:
        offset = self._table.Offset(4 + 2 * slot)
        return self._table.Pos + offset if offset else None

    def has(self, slot: int) -> bool:
        return self._place(slot) is not None

    def number(self, slot: int, dtype: str) -> Any:
        place = self._place(slot)
        return 0 if place is None else self._file.numbers(place, dtype).item()

    def _items(self, slot: int, dtype: str) -> tuple[int, Array]:
        if (place := self._place(slot)) is None:
            return 0, np.empty(0, dtype)
        start = self._file.target(place)
        items = self._file.numbers(start + 4, dtype, int(self._file.numbers(start, "<u4")[0]))
        self._file.spend(items.nbytes)
        return start + 4, items

    def vector(self, slot: int, dtype: str) -> Array:
        return self._items(slot, dtype)[1]

    def text(self, slot: int) -> str:
        return self.vector(slot, "u1").tobytes().decode(errors="replace")

    def table(self, slot: int) -> FlatTable | None:
        place = self._place(slot)
        return None if place is None else FlatTable(self._file, self._file.target(place))

    def tables(self, slot: int) -> list[FlatTable]:
        start, offsets = self._items(slot, "<u4")
        return [
            FlatTable(self._file, start + 4 * place + int(offset)) for place, offset in enumerate(offsets)
        ]
