"""A kernel with stages: each row goes through all of them while it is in the cache.

for each run of rows:
    for each row:
        for each stage: its loops along the columns
    add the run's sums across rows to the chunk's    (in float64. A second phase adds up the chunks')
"""

from collections.abc import Iterator, Mapping, Sequence

from gradloom.backends.body import MOST_FLOAT32_TERMS, Reductions
from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.backends.cpu.kernels.reduction import totals_along_terms
from gradloom.backends.cpu.kernels.tiling import LINE_BYTES
from gradloom.codegen import Expr, Index, Pointer
from gradloom.codegen.loops import ORIGIN, Point, dense_strides, unravel, volume, whole
from gradloom.compiler.arena import aligned
from gradloom.compiler.plan import Allocation, RowStage
from gradloom.ir import DType, Kind, Node, Value
from gradloom.ir.sizes import ceil_div, estimate
from gradloom.ir.types import float32


class _StageCode(KernelCode):
    """One stage, written into the functions of the whole kernel."""

    def __init__(self, stage: RowStage, outer: "_StagedKernel") -> None:
        super().__init__(stage.kernel, outer.code.target, 1, outer.code.builder)
        self.stage, self.outer, self.lanes = stage, outer, self.target.lanes(float32)
        reduction = stage.kernel.node_of(Kind.REDUCE)
        self.reductions = None if reduction is None else Reductions(self, reduction)
        self.prefetched: list[tuple[KernelCode, Value]] = []  # whose next row it asks for, as it works
        # For sums across rows: those of the run in hand, and those of the chunk.
        self._run, self._chunk = list[tuple[int, DType]](), list[tuple[int, DType]]()
        if self.reductions is not None and stage.sums_rows:
            for output in self.reductions.outputs:
                for own, dtype in ((self._run, output.type.dtype), (self._chunk, self.reductions.dtype)):
                    own.append((outer.reserve(volume(stage.columns) * dtype.itemsize), dtype))

    def enter(self, chunk: Index) -> None:
        outer = self.outer
        self._take_pointers(
            outer.memory(chunk) + outer.offsets[buffer]
            if (buffer := self._accesses[value].buffer) in outer.offsets
            else outer.code.memory(value)[0]
            for value in self._in_memory
        )

    def compute(
        self, point: Point, known: Mapping[Value, Expr] | None = None, nodes: Sequence[Node] | None = None
    ) -> dict[Value, Expr]:
        for owner, value in self.prefetched if nodes is None else ():
            start, strides = owner.memory(value)
            start += point.offset(strides) + strides[self.stage.rows[-1].axis]
            for lane in range(0, point.lanes, LINE_BYTES // start.dtype.itemsize):
                (start + lane).prefetch(level=2)
        return super().compute(point, known, nodes)

    def _columns(self, row: Point = ORIGIN) -> Iterator[Point]:
        return self.vector_loops(whole(self.stage.columns), self.lanes, row)

    def _sums(self, places: list[tuple[int, DType]], chunk: Index, point: Point) -> list[Pointer]:
        column = point.offset(dense_strides(self.stage.columns))
        return [(self.outer.memory(chunk) + offset).of(dtype) + column for offset, dtype in places]

    def take_row(self, row: Index, chunk: Index) -> None:
        start, reductions = unravel(row, self.stage.rows), self.reductions
        if reductions is None:
            for point in self._columns(start):
                self.compute(point)
        elif not self.stage.sums_rows:
            is_long = estimate(self.stage.columns[-1].extent) >= 4 * self.lanes
            lanes = 2 * self.lanes if is_long else self.lanes
            (totals,) = totals_along_terms(self, reductions, [start], whole(self.stage.columns), lanes)
            reductions.store(start, totals)
        else:
            for point in self._columns(start):
                for place, term in zip(
                    self._sums(self._run, chunk, point), reductions.terms(point), strict=True
                ):
                    place.store(
                        reductions.combine(place.load(point.lanes, 1, point.count), term), 1, point.count
                    )

    def start_sums(self, chunk: Index) -> None:
        assert self.reductions is not None
        for point in self._columns():
            for place in self._sums([*self._run, *self._chunk], chunk, point):
                neutral = self.builder.constant(self.reductions.neutral, place.dtype, point.lanes)
                place.store(neutral, 1, point.count)

    def end_run(self, chunk: Index) -> None:
        assert self.reductions is not None
        for point in self._columns():
            pairs = zip(
                self._sums(self._run, chunk, point), self._sums(self._chunk, chunk, point), strict=True
            )
            for run, total in pairs:
                old, new = (place.load(point.lanes, 1, point.count) for place in (total, run))
                total.store(self.reductions.combine(old, new.astype(old.dtype)), 1, point.count)
                run.store(new.constant(self.reductions.neutral), 1, point.count)

    def finish_sums(self, chunks: int) -> None:
        assert self.reductions is not None
        for point in self._columns():
            totals = self.reductions.accumulators(point.lanes, self.reductions.dtype)
            for chunk in self.builder.range(0, chunks):
                places = self._sums(self._chunk, chunk, point)
                self.reductions.add(totals, [place.load(point.lanes, 1, point.count) for place in places])
            self.reductions.store(point, [total.value for total in totals])


class _StagedKernel:
    """Each chunk has memory of its own, for one row of each private buffer and for its sums."""

    def __init__(self, code: KernelCode) -> None:
        self.code, self.chunk_bytes = code, 0
        self.offsets: dict[Allocation | None, int] = {
            buffer: self.reserve(buffer.nbytes) for buffer in code.kernel.private
        }
        self.stages = [_StageCode(stage, self) for stage in code.kernel.stages]
        self.reserve(LINE_BYTES)  # cores fetch lines in pairs
        self._share_out_prefetches()

    def _share_out_prefetches(self) -> None:
        """Memory would idle during the stages that only compute, so the next row comes in meanwhile."""
        seen = set(self.offsets)
        for owner in (own for own in self.stages if own.stage.columns):
            loops = owner.stage.rows, owner.stage.columns
            alike = [own for own in self.stages if (own.stage.rows, own.stage.columns) == loops]
            for value, access in (owner.kernel.reads | owner.kernel.writes).items():
                is_far = access.buffer and estimate(access.buffer.nbytes) > 2 * self.code.target.level2_bytes
                is_stream = access in owner.streams and not access.layout.repeats
                if is_far and is_stream and access.buffer not in seen:
                    seen.add(access.buffer)
                    busiest = max(alike, key=lambda own: own.work_per_point / (1 + len(own.prefetched)))
                    busiest.prefetched.append((owner, value))

    def reserve(self, nbytes: int) -> int:
        offset, self.chunk_bytes = self.chunk_bytes, self.chunk_bytes + aligned(nbytes)
        return offset

    def memory(self, chunk: Index) -> Pointer:
        return self.code.shared + chunk * self.chunk_bytes

    def emit(self) -> None:
        code, builder, stages = self.code, self.code.builder, self.stages
        rows, summing = volume(stages[0].stage.rows), [own for own in stages if own.stage.sums_rows]
        work = rows * sum(volume(own.stage.columns) * own.work_per_point for own in stages)
        chunks = code.chunks_for(work)
        size = ceil_div(rows, chunks)
        code.note, code.shared_bytes = f"{len(stages)} stages", chunks * self.chunk_bytes
        with code.phase(chunks) as (chunk, _):
            for stage in stages:
                stage.enter(chunk)
            for stage in summing:
                stage.start_sums(chunk)
            stop = builder.minimum(chunk * size + size, rows)
            for first in builder.range(chunk * size, stop, MOST_FLOAT32_TERMS):
                for row in builder.range(first, builder.minimum(first + MOST_FLOAT32_TERMS, stop)):
                    for stage in stages:
                        stage.take_row(row, chunk)
                for stage in summing:
                    stage.end_run(chunk)
        if summing:
            with code.phase(1):
                for stage in summing:
                    stage.enter(0)
                    stage.finish_sums(chunks)


def emit_stages(code: KernelCode) -> None:
    _StagedKernel(code).emit()
