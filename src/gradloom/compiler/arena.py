"""Packing the temporaries of a plan into one block of memory, in which the dead make room for the new."""

import bisect
from collections.abc import Sequence

from gradloom.compiler.plan import Allocation, Kernel

ALIGNMENT = 64


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def pack_arena(kernels: Sequence[Kernel]) -> int:
    """Give each temporary an offset that is free for its lifetime, and return the size needed."""
    temporaries = [[b for b in kernel.buffers if b.slot is None and b.nbytes] for kernel in kernels]
    last_use = {buffer: index for index, used in enumerate(temporaries) for buffer in used}
    free, placed = _FreeList(), set[Allocation]()
    for index, used in enumerate(temporaries):
        for buffer in used:
            if buffer not in placed:
                placed.add(buffer)
                buffer.offset = free.take(aligned(buffer.nbytes))
        for buffer in used:
            if last_use[buffer] == index:
                free.give_back(buffer.offset, buffer.offset + aligned(buffer.nbytes))
    return free.most


class _FreeList:
    """Best fit among the gaps below `top`, above which all is free."""

    def __init__(self) -> None:
        self.top = self.most = 0
        self._by_size: list[tuple[int, int]] = []  # each gap's size and start
        self._stops: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by stop

    def _add(self, start: int, stop: int) -> None:
        bisect.insort(self._by_size, (stop - start, start))
        self._stops[start], self._starts[stop] = stop, start

    def _remove(self, start: int) -> int:
        """Gives the gap's stop."""
        stop = self._stops.pop(start)
        del self._starts[stop], self._by_size[bisect.bisect_left(self._by_size, (stop - start, start))]
        return stop

    def take(self, nbytes: int) -> int:
        fitting = bisect.bisect_left(self._by_size, (nbytes, 0))
        if fitting == len(self._by_size):
            self.top += nbytes
            self.most = max(self.most, self.top)
            return self.top - nbytes
        start = self._by_size[fitting][1]
        if start + nbytes < (stop := self._remove(start)):
            self._add(start + nbytes, stop)
        return start

    def give_back(self, start: int, stop: int) -> None:
        if start in self._starts:
            start = self._starts[start]
            self._remove(start)
        if stop in self._stops:
            stop = self._remove(stop)
        if stop == self.top:
            self.top = start
        else:
            self._add(start, stop)
