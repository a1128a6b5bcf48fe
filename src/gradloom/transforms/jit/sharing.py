"""Memory shared between a call's inputs. Where one of them is written, the code is specialised to it."""

import bisect
import itertools
from collections.abc import Collection, Sequence

from gradloom.core.memory import address, overlaps, reach
from gradloom.ir import Array


class Sharing:
    """The first `varying` inputs change from call to call; the others are always the same arrays.

    Those that are `resized` change their shapes too.
    """

    def __init__(
        self, arrays: Sequence[Array], varying: int, written: Collection[int], resized: Collection[int]
    ) -> None:
        self._fixed, self._written = tuple(arrays[varying:]), written
        self._reaches = [None if slot in resized else reach(array) for slot, array in enumerate(arrays)]
        self._pairs = self._find(arrays)
        self.slots = {slot for first, second, _ in self._pairs for slot in (first, second)}
        # In the usual step only fixed inputs are written, and a search of their ranges settles it.
        self._usual = all(slot >= varying for slot in (*written, *self.slots))
        ranges = sorted(self._range(slot, arrays[slot]) for slot in written)
        self._starts = [start for start, _ in ranges]
        self._furthest = [0, *itertools.accumulate((stop for _, stop in ranges), max)]

    def _range(self, slot: int, array: Array) -> tuple[int, int]:
        first, (low, high) = address(array), self._reaches[slot] or reach(array)
        return first + low, first + high

    def _find(self, arrays: Sequence[Array]) -> set[tuple[int, int, int]]:
        """Each overlapping pair with a written member, and the distance between their first elements."""
        pairs = set()
        open_ranges: list[tuple[int, int]] = []
        for (start, stop), slot in sorted(
            (self._range(slot, array), slot) for slot, array in enumerate(arrays)
        ):
            open_ranges = [(end, other) for end, other in open_ranges if end > start]
            for _, other in open_ranges:
                if (slot in self._written or other in self._written) and overlaps(
                    arrays[slot], arrays[other]
                ):
                    pairs.add((other, slot, address(arrays[slot]) - address(arrays[other])))
            open_ranges.append((stop, slot))
        return pairs

    def matches(self, varying: Sequence[Array]) -> bool:
        if not self._written:
            return True
        if self._usual:
            for array, known in zip(varying, self._reaches, strict=False):
                first, (low, high) = address(array), known or reach(array)
                if self._furthest[bisect.bisect_left(self._starts, first + high)] > first + low:
                    break
            else:
                return True
        return self._find((*varying, *self._fixed)) == self._pairs
