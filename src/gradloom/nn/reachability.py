"""Which neurons and edges each step of a state-space network needs: those that can reach an output in time.

The last steps need few, and differ, so each gets a matrix of its own. All earlier ones share one, in a loop.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from gradloom.core.errors import TracingError
from gradloom.core.tracing import Storage, active_trace
from gradloom.ir import Array
from gradloom.ir.devices import CPU
from gradloom.ops.sparse import Pattern
from gradloom.sparse.patterns import checked_pattern, pointers
from gradloom.transforms.control.nesting import runs_in_python

MOST_SEPARATE = 8  # steps, since each adds to the code
_FEWEST_LOOPED = 3  # outside a loop, the first step can leave out most edges


class Subnetwork(NamedTuple):
    """The neurons that a step updates. The pattern's columns are the frame, if any, then the last step's."""

    neurons: Array
    entries: Array  # of the whole weight, in their order there
    pattern: Pattern
    outputs: Array  # their places among `neurons`, if it has them all


class StepSets(NamedTuple):
    looped: Subnetwork | None  # its first neurons are the inputs, and its columns are its neurons
    last: tuple[Subnetwork, ...]


# A pattern is read-only, so its sets last as long as its indices do.
_cache: WeakKeyDictionary[Storage, dict[Hashable, StepSets]] = WeakKeyDictionary()


def step_sets(
    pattern: Pattern, inputs: int, outputs: Sequence[int], steps: int, repeated: bool
) -> StepSets | None:
    """None where the pattern is traced, or lies on a GPU, from which each call would have to fetch it."""
    if pattern.indices.device != CPU:
        return None
    vectors = pattern.indptr, pattern.indices
    if not runs_in_python():
        for vector in vectors:
            active_trace().specialise(vector._storage)  # so another pattern of this size compiles again
    try:
        starts, sources = (vector._contents("SparseStateSpace") for vector in vectors)
    except TracingError:
        return None
    known, key = _cache.setdefault(pattern.indices._storage, {}), (inputs, tuple(outputs), steps, repeated)
    if key not in known:
        known[key] = _Wiring(starts, sources, inputs, outputs).sets(steps, repeated)
    return known[key]


class _Wiring:
    """A set of neurons is a mask here."""

    def __init__(self, starts: Array, sources: Array, inputs: int, outputs: Sequence[int]) -> None:
        self.size, self.inputs, self.outputs = len(starts) - 1, inputs, np.array(outputs, int)
        self.targets, self.sources = np.repeat(np.arange(self.size), np.diff(starts)), sources
        self.from_frame = sources < inputs  # the frame replaces an input's state, so no path passes one

    def sets(self, steps: int, repeated: bool) -> StepSets:
        read = np.isin(np.arange(self.size), self.outputs)
        # A sequence's last steps are those after its frames, and each of them may be read.
        needed = [read]
        for step in range(steps - 1, -1 if repeated else 0, -1)[:MOST_SEPARATE]:
            before = np.zeros(self.size, bool) if repeated else read.copy()
            before[self.sources[needed[0][self.targets] & ~self.from_frame]] = True
            if step >= _FEWEST_LOOPED - 1 and np.array_equal(before, needed[0]):
                break  # all earlier steps need the same
            needed.insert(0, before)
        looped = None if len(needed) > steps else self._looped(self._ancestors(needed[0]))
        previous, last = looped.neurons if looped else np.empty(0, int), []
        for own in needed[1:]:
            last.append(self._step(own, previous, repeated))
            previous = last[-1].neurons
        return StepSets(looped, tuple(last))

    def _ancestors(self, chosen: Array) -> Array:
        """`chosen`, and all neurons with a path to them."""
        from scipy.sparse import coo_array, csgraph

        if not chosen.any():
            return chosen
        ends = self.targets[~self.from_frame], self.sources[~self.from_frame]
        edges = coo_array((np.ones(len(ends[0])), ends), (self.size, self.size))
        lengths = csgraph.dijkstra(edges, indices=np.flatnonzero(chosen), unweighted=True, min_only=True)
        return np.asarray(np.isfinite(lengths))

    def _looped(self, chosen: Array) -> Subnetwork:
        neurons = np.union1d(np.arange(self.inputs), np.flatnonzero(chosen))
        entries = np.flatnonzero(chosen[self.targets])
        return self._part(neurons, entries, np.searchsorted(neurons, self.sources[entries]), len(neurons))

    def _step(self, chosen: Array, previous: Array, has_frame: bool) -> Subnetwork:
        """It leaves out the edges from what is zero: the state at the start, and the frames at the end."""
        offset, columns = self.inputs if has_frame else 0, np.full(self.size, -1)
        columns[previous] = offset + np.arange(len(previous))
        columns[: self.inputs] = np.arange(self.inputs) if has_frame else -1
        entries = np.flatnonzero(chosen[self.targets] & (columns[self.sources] >= 0))
        width = offset + len(previous)
        return self._part(np.flatnonzero(chosen), entries, columns[self.sources[entries]], width)

    def _part(self, neurons: Array, entries: Array, columns: Array, width: int) -> Subnetwork:
        starts = pointers(np.searchsorted(neurons, self.targets[entries]), len(neurons))
        pattern = checked_pattern(columns, starts, (len(neurons), width), len(entries))
        return Subnetwork(neurons, entries, pattern, np.searchsorted(neurons, self.outputs))
