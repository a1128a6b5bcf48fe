"""Packing the temporaries of a plan into one block of memory, in which the dead make room for the new."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.plan import Allocation, Kernel
from gradloom.ir.polynomials import content
from gradloom.ir.sizes import round_up

ALIGNMENT = 64


_LEAST_ROUNDED = 16 * ALIGNMENT  # rounding up so many bytes wastes little


def aligned(nbytes: int) -> int:
    return round_up(nbytes, ALIGNMENT)


def _measured(nbytes: int) -> tuple[int, int]:
    """A unit, and how many of it a buffer takes. All their multiples are aligned."""
    count = content(nbytes)
    unit = nbytes // count
    if unit == 1 or count % ALIGNMENT == 0 or count >= _LEAST_ROUNDED:
        return unit, aligned(count)
    return aligned(unit), count


def pack_arena(kernels: Sequence[Kernel]) -> int:
    """Give each temporary an offset that is free for its lifetime, and return the size needed.

    Buffers whose sizes are multiples of one run-time size share a region, so one packing serves all calls.
    """
    temporaries = [[b for b in kernel.buffers if b.slot is None and b.nbytes != 0] for kernel in kernels]
    last_use = {buffer: index for index, used in enumerate(temporaries) for buffer in used}
    sizes = {buffer: _measured(buffer.nbytes) for buffer in last_use}
    regions, starts = defaultdict[int, _FreeList](_FreeList), dict[Allocation, int]()
    for index, used in enumerate(temporaries):
        for buffer in used:
            if buffer not in starts:
                unit, count = sizes[buffer]
                starts[buffer] = regions[unit].take(count)
        for buffer in used:
            if last_use[buffer] == index:
                unit, count = sizes[buffer]
                regions[unit].give_back(starts[buffer], starts[buffer] + count)
    *bases, total = itertools.accumulate((unit * free.most for unit, free in regions.items()), initial=0)
    base_of = dict(zip(regions, bases, strict=True))
    for buffer, (unit, _) in sizes.items():
        buffer.offset = base_of[unit] + starts[buffer] * unit
    return total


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
