"""Joining kernels that work on the same rows into one, which takes each row through all of them in turn.

That serves softmax, the normalisations and their gradients: a row comes from memory once, and what only
passes from stage to stage never goes back. Sums across the rows, such as a weight's gradient, join too.
"""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from gradloom.codegen.loops import Dim, Strides, coalesce, volume
from gradloom.compiler.arena import aligned
from gradloom.compiler.layouts import is_pointwise, kept_axes
from gradloom.compiler.plan import Access, Allocation, Kernel, RowStage
from gradloom.ir import Kind, Node
from gradloom.ir.settings import Reduction
from gradloom.ir.sizes import estimate, magnitude

_LEAST_COLUMNS = 16  # side by side in memory, since vectors run along them
_MOST_STAGES, _MOST_SKIPPED = 24, 12
_MOST_SERIAL_COLUMNS = 2**14  # longer rows must be enough to occupy the threads
# Each chunk keeps a row of partial sums across its rows. These limits keep that cheap.
_LEAST_SUMMED_ROWS, _MOST_SUMMED_COLUMNS = 64, 2**13


class _Footprint(NamedTuple):
    """Which elements of a buffer belong to which row. Each run is an extent and a stride."""

    offset: int
    rows: tuple[tuple[int, int], ...]
    columns: tuple[tuple[int, int], ...]


class _Use(NamedTuple):
    buffer: Allocation
    footprint: _Footprint | None  # or None where it happens after the last row
    writes: bool


def join_stages(kernels: Sequence[Kernel], threads: int, is_native: Callable[[Node], bool]) -> list[Kernel]:
    users = Counter(buffer for kernel in kernels for buffer in kernel.buffers)
    waiting, done = deque(kernels), list[Kernel]()

    @cache
    def can_be_stage(kernel: Kernel) -> bool:
        if kernel.stages or any(access.layout.has_windows for access in kernel.reads.values()):
            return False
        return all(
            (is_pointwise(node) or node.primitive.kind is Kind.REDUCE)
            and not node.has_effect
            and is_native(node)
            for node in kernel.nodes
        )

    while waiting:
        kernel = waiting.popleft()
        first = (
            _first_stage(kernel, threads) if kernel.node_of(Kind.REDUCE) and can_be_stage(kernel) else None
        )
        if first is None:
            done.append(kernel)
            continue
        chain = _Chain(first)
        before, after, taken = chain.extend(waiting, can_be_stage)
        if sum(bool(stage.columns) for stage in chain.stages) < 2:
            done.append(kernel)
            continue
        for _ in range(taken):
            waiting.popleft()
        waiting.extendleft(reversed([*before, chain.joined(users), *after]))
    return done


def _memory(buffer: Allocation) -> Hashable:
    """A result may take over an input's slot."""
    return buffer if buffer.slot is None else buffer.slot


class _Touched:
    """What some kernels read and write."""

    def __init__(self, *kernels: Kernel) -> None:
        self.read, self.written = set[Hashable](), set[Hashable]()
        for kernel in kernels:
            self.add(kernel)

    def add(self, kernel: Kernel) -> None:
        self.read.update(_memory(a.buffer) for a in kernel.reads.values() if a.buffer)
        self.written.update(_memory(a.buffer) for a in kernel.writes.values() if a.buffer)

    def commutes_with(self, other: "_Touched") -> bool:
        return self.written.isdisjoint(other.read | other.written) and self.read.isdisjoint(other.written)


def _strides(kernel: Kernel, access: Access) -> Strides:
    """By axis of the domain, also where the access lies along a reduction's results."""
    layout = access.layout
    if layout.shape == kernel.domain:
        return dict(enumerate(layout.strides))
    reduction = kernel.node_of(Kind.REDUCE)
    assert reduction is not None
    kept = {axis: layout.strides[place] for axis, place in kept_axes(reduction).items()}
    return dict.fromkeys(range(len(kernel.domain)), 0) | kept


def _accesses(kernel: Kernel) -> Iterator[Access]:
    return (a for a in (*kernel.writes.values(), *kernel.reads.values()) if a.number is None)


def _in_memory_order(kernel: Kernel) -> list[Dim]:
    streams = [a.layout for a in _accesses(kernel) if a.layout.shape == kernel.domain]
    streams.sort(key=lambda layout: layout.repeats)
    dims = [Dim(axis, extent) for axis, extent in enumerate(kernel.domain) if extent != 1]
    return sorted(dims, key=lambda dim: [-magnitude(layout.strides[dim.axis]) for layout in streams])


def _first_stage(kernel: Kernel, threads: int) -> RowStage | None:
    reduction = kernel.node_of(Kind.REDUCE)
    assert reduction is not None
    axes, dims = Reduction.of(reduction).axes, _in_memory_order(kernel)
    rows = [dim for dim in dims if (dim.axis in axes) != (dims[-1].axis in axes)]
    stage = _as_stage(kernel, rows) if rows else None
    if stage is None or estimate(volume(stage.columns)) <= _MOST_SERIAL_COLUMNS:
        return stage
    return stage if estimate(volume(rows)) >= 4 * threads else None


def _as_stage(kernel: Kernel, rows: Sequence[Dim]) -> RowStage | None:
    strides = [_strides(kernel, access) for access in _accesses(kernel)]
    others = [dim for dim in _in_memory_order(kernel) if dim not in rows]
    columns, sums_rows = coalesce(others, strides), False
    if columns and estimate(columns[-1].extent) < _LEAST_COLUMNS:
        return None
    if columns and any(own[columns[-1].axis] not in (0, 1) for own in strides):
        return None
    if reduction := kernel.node_of(Kind.REDUCE):
        kept = kept_axes(reduction).keys()
        sums_rows = kept != {dim.axis for dim in rows}
        if sums_rows and (not others or kept != {dim.axis for dim in others}):
            return None
    if sums_rows and estimate(volume(rows)) < _LEAST_SUMMED_ROWS:
        return None
    if sums_rows and estimate(volume(columns)) > _MOST_SUMMED_COLUMNS:
        return None
    return RowStage(kernel, tuple(coalesce(rows, strides)), tuple(columns), sums_rows)


def _runs(dims: Iterable[Dim], strides: Strides) -> tuple[tuple[int, int], ...]:
    return tuple((dim.extent, strides[dim.axis]) for dim in coalesce(list(dims), [strides]))


def _uses(stage: RowStage) -> Iterator[_Use]:
    kernel = stage.kernel
    for accesses in (kernel.reads, kernel.writes):
        for access in accesses.values():
            if access.buffer is None or access.number is not None:
                continue
            strides = _strides(kernel, access)
            columns = (dim for dim in stage.columns if strides[dim.axis] != 0)
            footprint = _Footprint(access.layout.offset, _runs(stage.rows, strides), _runs(columns, strides))
            is_late = stage.sums_rows and access.layout.shape != kernel.domain
            yield _Use(access.buffer, None if is_late else footprint, accesses is kernel.writes)


class _Chain:
    def __init__(self, first: RowStage) -> None:
        self.stages: list[RowStage] = []
        self._uses: dict[Hashable, list[_Use]] = {}
        self._touched = _Touched()
        self._append(first)

    def _append(self, stage: RowStage) -> None:
        self.stages.append(stage)
        self._touched.add(stage.kernel)
        for use in _uses(stage):
            self._uses.setdefault(_memory(use.buffer), []).append(use)

    def extend(
        self, later: Iterable[Kernel], can_be_stage: Callable[[Kernel], bool]
    ) -> tuple[list[Kernel], list[Kernel], int]:
        """Take in what fits. It gives the kernels between the stages that move up and down, and their count
        with the stages'."""
        before, after, deferred = list[Kernel](), list[Kernel](), _Touched()
        settled = 0, 0, 0
        for count, kernel in enumerate(later, 1):
            if count - settled[2] > _MOST_SKIPPED or len(self.stages) == _MOST_STAGES:
                break
            own = _Touched(kernel)
            can_move_up = own.commutes_with(deferred)
            if can_move_up and can_be_stage(kernel) and (stage := self._next_stage(kernel)):
                self._append(stage)
                settled = len(before), len(after), count
            elif can_move_up and own.commutes_with(self._touched):
                before.append(kernel)
            elif any(node.has_effect for node in kernel.nodes):
                break
            else:
                after.append(kernel)
                deferred.add(kernel)
        before, after = before[: settled[0]], after[: settled[1]]
        for kernel in before[:]:  # it may share an operand only with a stage that came later
            others = _Touched(*after, *(other for other in before if other is not kernel))
            own = _Touched(kernel)
            is_free = can_be_stage(kernel) and own.commutes_with(self._touched) and own.commutes_with(others)
            if is_free and (stage := self._next_stage(kernel)):
                self._append(stage)
                before.remove(kernel)
        return before, after, settled[2]

    def _next_stage(self, kernel: Kernel) -> RowStage | None:
        rows = self._rows_of(kernel)
        stage = _as_stage(kernel, rows) if rows else None
        if stage is None:
            return None
        for use in _uses(stage):
            for earlier in self._uses.get(_memory(use.buffer), ()):
                if (use.writes or earlier.writes) and use.footprint not in (None, earlier.footprint):
                    return None
        return stage

    def _rows_of(self, kernel: Kernel) -> list[Dim]:
        """Its axes that walk the same rows of a buffer which an earlier stage uses."""
        dims = _in_memory_order(kernel)
        for access in _accesses(kernel):
            for use in self._uses.get(_memory(access.buffer), ()) if access.buffer else ():
                if use.footprint is None or any(stride == 0 for _, stride in use.footprint.rows):
                    continue
                strides, rows = _strides(kernel, access), list[Dim]()
                steps = {dim: magnitude(strides[dim.axis]) for dim in dims}
                for extent, stride in use.footprint.rows:
                    within = (
                        dim for dim in dims if magnitude(stride) <= steps[dim] < magnitude(stride * extent)
                    )
                    rows += sorted(within, key=lambda dim: -steps[dim])
                if len(set(rows)) == len(rows) and _runs(rows, strides) == use.footprint.rows:
                    return rows
        return []

    def joined(self, users: Counter[Allocation]) -> Kernel:
        """`users` counts the plan's kernels that use each buffer."""
        inside = Counter(buffer for stage in self.stages for buffer in stage.kernel.buffers)
        private: dict[Allocation, Allocation] = {}
        for stage in self.stages:
            for buffer, _, dtype, _ in stage.kernel.writes.values():
                if buffer is None or buffer.slot is not None or inside[buffer] != users[buffer]:
                    continue
                footprints = {use.footprint for use in self._uses[buffer]}
                own = None if len(footprints) > 1 else footprints.pop()
                if own is not None and own.offset == 0 and [stride for _, stride in own.columns] in ([], [1]):
                    count = own.columns[0][0] if own.columns else 1
                    private[buffer] = Allocation(aligned(count * dtype.itemsize))
        stages = [_with_one_row_of(private, stage) for stage in self.stages]
        rows = list(private.values())
        writes = {v: a for stage in stages for v, a in stage.kernel.writes.items() if a.buffer not in rows}
        reads = {
            value: access
            for stage in stages
            for value, access in stage.kernel.reads.items()
            if access.buffer not in rows and value not in writes
        }
        nodes = [node for stage in stages for node in stage.kernel.nodes]
        return Kernel(stages[0].kernel.domain, nodes, reads, writes, stages=stages, private=rows)


def _with_one_row_of(private: dict[Allocation, Allocation], stage: RowStage) -> RowStage:
    """All rows of these buffers take turns in one place."""
    kernel, columns = stage.kernel, volume(stage.columns)

    def moved(access: Access) -> Access:
        if access.buffer not in private:
            return access
        layout, strides = access.layout, _strides(kernel, access)
        is_wide = layout.shape == kernel.domain and any(strides[dim.axis] != 0 for dim in stage.columns)
        limit = magnitude(columns) if is_wide else 0
        own = tuple(stride if magnitude(stride) < limit else 0 for stride in layout.strides)
        return access._replace(buffer=private[access.buffer], layout=layout._replace(strides=own))

    reads, writes = ({v: moved(a) for v, a in own.items()} for own in (kernel.reads, kernel.writes))
    return stage._replace(kernel=replace(kernel, reads=reads, writes=writes))
