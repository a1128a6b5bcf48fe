"""Choosing how to compute a product: which operand is read as vectors, the register tile, and the blocks.

The names are those of a matrix product, rows × depth times depth × columns, but rows and depth may each be
several axes with any strides. That is how the same kernel runs a convolution.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gradloom.backends.body import product_axes, strides_of
from gradloom.backends.cpu.kernels.code import KernelCode
from gradloom.codegen.loops import Blocks, Dim, Strides, coalesce, volume
from gradloom.ir import DType, Kind, Node, Value
from gradloom.ir.sizes import (
    TYPICAL_SIZE,
    ceil_div,
    estimate,
    is_at_most,
    is_static,
    magnitude,
    maximum,
    minimum,
    round_up,
)
from gradloom.ops.contract import Contraction

LINE_BYTES = 64
UNROLL = 4
_MOST_TILE_ROWS = 8  # each takes an address register
_MOST_TILE_VECTORS = 4
_MOST_BLOCK_COLUMNS = 2048
_USUAL_BLOCK_SIDE = 256  # along a run-time size, this much repays the copy of the other operand
_USUAL_BLOCK_DEPTH, _MOST_BLOCK_DEPTH, _MOST_STRIDED_DEPTH = 256, 640, 128
_FAR_BYTES, _COPIED_TILES = 512, 8
_MOST_UNPACKED_TILES = 4

# Rough costs in cycles. They only rank the candidates, so any recent core is close enough.
_FMA_LATENCY = 4.5  # a tile with no accumulator to spare stalls now and then
_PARALLEL_START = 4000
_CHUNK_START = 200
_FAR_VECTOR_CYCLES = 12
_PARTIAL_CYCLES = 1  # to write a partial sum to shared memory, and read it on another core


class Operand(NamedTuple):
    value: Value
    strides: Strides


@dataclass(frozen=True)
class Roles:
    """`left` is read where it lies, an element at a time. `right` is read as vectors, usually from a copy."""

    left: Operand
    right: Operand
    batch: list[Dim]
    rows: list[Dim]
    columns: Dim
    depth: list[Dim]

    @property
    def transposes(self) -> bool:
        """Whether `right` lies along the depth, so that packing must transpose it."""
        return self.right.strides[self.columns.axis] != 1 and self.right.strides[self.depth[-1].axis] == 1


@dataclass(frozen=True)
class Tiling:
    roles: Roles
    tile_rows: int
    panel_width: int
    block_rows: int
    block_columns: int
    depth_blocks: Blocks
    blocks_per_split: int
    # How many rows of the left operand are copied together, or 0 where it is read in place.
    copied_rows: int
    packs: bool  # or else the right operand too is read where it lies

    @property
    def splits(self) -> int:
        return ceil_div(self.depth_blocks.count, self.blocks_per_split)


def odd_lines(count: int, line: int) -> int:
    """A pitch of an odd number of cache lines spreads rows over all cache sets. Both count elements."""
    return (ceil_div(count, line) | 1) * line


def choose_tiling(code: KernelCode, node: Node) -> Tiling:
    ranked = (
        TilingSearch(code, roles, node.output.type.dtype).best() for roles in choices_of_roles(code, node)
    )
    return min(ranked, key=lambda pair: pair[0])[1]


def choices_of_roles(code: KernelCode, node: Node, merged: bool = True) -> Iterator[Roles]:
    labels = Contraction.of(node).labels
    loops, strides = product_axes(code.kernel, node)
    a, b = map(Operand, node.inputs, strides)
    everything = [a.strides, b.strides, *map(strides_of, code.streams)]

    def dims(group: str, leader: Operand, agreeing: Sequence[Strides] = everything) -> list[Dim]:
        found = [loops[label] for label in group if loops[label].extent != 1]
        found.sort(key=lambda dim: -magnitude(leader.strides[dim.axis]))
        # A fused lookup finds its place from the coordinate of each axis of the result.
        is_looked_up = group != labels.summed and code.kernel.node_of(Kind.INDEXED) is not None
        return coalesce(found, agreeing) if merged and not is_looked_up else found

    for left, right, rows, columns in (
        (a, b, labels.rows, labels.columns),
        (b, a, labels.columns, labels.rows),
    ):
        candidates = dims(columns, right)
        for vector in candidates:
            batch = [*dims(labels.batch, left), *(dim for dim in candidates if dim is not vector)]
            yield Roles(
                left, right, batch, dims(rows, left), vector, dims(labels.summed, left, everything[:2])
            )


def _tile(rows: int, vectors: int, registers: int, widest: int) -> tuple[int, int, float]:
    """The tile's rows and vectors, and its cycles for one step of depth, with two FMAs or loads a cycle."""
    options = [
        (
            height,
            width,
            max(height * width / 2, (height + width) / 2, _FMA_LATENCY) + 0.1 * width + 0.02 * height,
        )
        for width in range(1, widest + 1)
        for height in range(1, min(_MOST_TILE_ROWS, (registers - width - 1) // width) + 1)
    ]

    def count(height: int) -> float:
        """A few rows do best in few tiles, since each reads the whole right operand from afar."""
        if is_static(rows) or estimate(rows) <= TYPICAL_SIZE:
            return ceil_div(estimate(rows), height)
        return estimate(rows) / height  # that a typical size divides evenly means nothing

    return min(options, key=lambda o: count(o[0]) * ceil_div(vectors, o[1]) * o[2])


class TilingSearch:
    """The tilings worth trying for one choice of roles, and what each would cost.

    Each block holds so many `terms`: products of this shape that are computed together.
    """

    def __init__(self, code: KernelCode, roles: Roles, dtype: DType, terms: int = 1) -> None:
        self.terms = terms
        self.code, self.roles, self.dtype, self.lanes = code, roles, dtype, code.target.lanes(dtype)
        # Terms are transformed in whole vectors, which must not straddle two blocks.
        self.steps_together = UNROLL if terms == 1 else max(UNROLL, self.lanes)
        self.sizes = volume(roles.rows), roles.columns.extent, volume(roles.depth)
        self.rows, self.columns, self.depth = map(estimate, self.sizes)
        self.cached = code.target.level2_bytes // dtype.itemsize // terms
        # Of a wide panel, much would lie past a last column that may be anywhere.
        widest = _MOST_TILE_VECTORS if is_static(roles.columns.extent) else _MOST_TILE_VECTORS // 2
        self.tile_rows, self.tile_vectors, self.step_cycles = _tile(
            self.sizes[0], ceil_div(self.columns, self.lanes), code.target.registers, widest
        )
        self.panel_width = self.tile_vectors * self.lanes
        self.left_step_bytes = abs(estimate(roles.left.strides[roles.depth[-1].axis])) * dtype.itemsize
        scattered = sum(strides_of(access)[roles.columns.axis] not in (0, 1) for access in code.streams)
        self.finish_cycles = 2 * scattered + code.work_per_point / self.lanes

    def best(self) -> tuple[float, Tiling]:
        cycles, tiling = min(((self.cycles(x), x) for x in self.tilings()), key=lambda pair: pair[0])
        return cycles, tiling if is_static(*self.sizes) else self._for_any_size(tiling)

    def _copied_rows(self) -> int:
        """Long strides along the depth fall into few cache sets, so such rows do not last between panels."""
        rows, count = self.roles.rows, _COPIED_TILES * self.tile_rows
        adjacent = (
            len(rows) == 1 and self.roles.left.strides[rows[0].axis] == 1 and is_at_most(count, self.sizes[0])
        )
        reused = self.columns > 2 * self.panel_width
        return count if self.left_step_bytes >= _FAR_BYTES and adjacent and reused else 0

    def _packs(self, rows: int) -> bool:
        """A copy does not pay for a few rows, if the operand is in the cache and lies as whole vectors."""
        right, columns = self.roles.right, self.roles.columns
        fits = self.depth * self.columns * self.dtype.itemsize <= self.code.target.level2_bytes
        ready = right.strides[columns.axis] == 1 and columns.extent % self.panel_width == 0
        return not (fits and ready and self.terms == 1 and rows <= _MOST_UNPACKED_TILES * self.tile_rows)

    def _depth_blocks(self, dims: Sequence[Dim], columns: int) -> Blocks:
        # Where each step of depth takes a cache line of its own, fewer steps fit in the first-level cache.
        deepest = _MOST_BLOCK_DEPTH if self.left_step_bytes < LINE_BYTES else _MOST_STRIDED_DEPTH
        return Blocks(dims, min(deepest, self.cached // 4 // columns), self.steps_together)

    def tilings(self) -> Iterator[Tiling]:
        """The packed block takes a quarter of the second-level cache, and the sums at most half."""
        threads, depth = self.code.threads, [Dim(axis, estimate(n)) for axis, n in self.roles.depth]
        widest = min(self.cached // 4 // min(self.depth, _USUAL_BLOCK_DEPTH), _MOST_BLOCK_COLUMNS)
        if not is_static(*self.sizes):  # the depth may be any
            widest = min(widest, 2 * _USUAL_BLOCK_SIDE)
        fixed = partial(Tiling, self.roles, self.tile_rows, self.panel_width, copied_rows=self._copied_rows())
        for columns in _even_pieces(self.columns, self.panel_width, widest, threads):
            depth_blocks = self._depth_blocks(depth, columns)
            keeps_sums = depth_blocks.count > 1 or not is_static(self.sizes[2])
            tallest = self.cached // 2 // columns if keeps_sums else round_up(self.rows, self.tile_rows)
            for rows in _even_pieces(self.rows, self.tile_rows, tallest, threads):
                for blocks in _even_pieces(depth_blocks.count, 1, depth_blocks.count, threads):
                    yield fixed(rows, columns, depth_blocks, blocks, packs=self._packs(rows))

    def _for_any_size(self, typical: Tiling) -> Tiling:
        """The best tiling at typical sizes, with blocks that are cut evenly for each call's own."""
        (rows, columns, depth), batch, threads = self.sizes, volume(self.roles.batch), self.code.threads
        block_rows, block_columns = typical.block_rows, typical.block_columns
        splits = typical.splits if threads > 1 else 1
        wanted = minimum(self.code.chunks_for(batch * rows * columns * depth), threads)

        def even_block(extent: int, largest: int, multiple: int, other_blocks: int) -> int:
            largest = max(largest // multiple, 1) * multiple
            pieces = round_up(ceil_div(extent, largest), ceil_div(wanted, batch * splits * other_blocks))
            return maximum(multiple, minimum(round_up(ceil_div(extent, pieces), multiple), largest))

        widest = block_columns
        if not is_static(columns):
            widest = max(block_columns, min(_USUAL_BLOCK_SIDE, self.cached // 2 // block_rows))
            block_columns = even_block(columns, widest, self.panel_width, ceil_div(rows, block_rows))
        if not is_static(rows):
            tallest = min(max(block_rows, _USUAL_BLOCK_SIDE), self.cached // 2 // widest)
            block_rows = even_block(rows, tallest, self.tile_rows, ceil_div(columns, block_columns))
        depth_blocks = self._depth_blocks(self.roles.depth, widest)
        if batch * ceil_div(rows, block_rows) * ceil_div(columns, block_columns) == 1 and not is_static(
            depth
        ):
            splits = wanted  # nothing else could be shared, however deep it turns out
        blocks = ceil_div(depth_blocks.count, splits)
        return replace(
            typical,
            block_rows=block_rows,
            block_columns=block_columns,
            depth_blocks=depth_blocks,
            blocks_per_split=blocks,
        )

    def _copy_cycles(self, operand: Operand) -> float:
        """For an element of a vector. Nothing overlaps the wait for an operand that the cache cannot hold."""
        is_far = estimate(operand.value.type.nbytes) > self.code.target.level2_bytes // 2
        if self.code.kernel.reads[operand.value].layout.has_windows:  # which read each line several times
            is_far = False
        return (_FAR_VECTOR_CYCLES if is_far else 2) / self.lanes

    def cycles(self, tiling: Tiling) -> float:
        roles, threads, splits = self.roles, self.code.threads, tiling.splits
        rows, columns, blocks = tiling.block_rows, tiling.block_columns, tiling.blocks_per_split
        steps, tiles = (
            self.depth * blocks / tiling.depth_blocks.count,
            rows * columns / self.tile_rows / self.panel_width,
        )
        adjacent = roles.right.strides[roles.columns.axis] == 1
        pack_cycles = self._copy_cycles(roles.right) if adjacent else 0.6 if roles.transposes else 1.5
        left_cycles = self._copy_cycles(roles.left) if tiling.copied_rows else 2 / self.lanes
        chunk = (
            self.terms * tiles * (steps * self.step_cycles + blocks * self.tile_rows * self.tile_vectors)
            + self.terms * steps * (columns * pack_cycles * (1 if tiling.packs else 0.5) + rows * left_cycles)
            + rows * (columns * self.finish_cycles + 10) / splits
            + rows * columns * _PARTIAL_CYCLES * (splits > 1)
            + _CHUNK_START
        )
        chunks = (
            estimate(volume(roles.batch))
            * ceil_div(self.rows, rows)
            * ceil_div(self.columns, columns)
            * splits
        )
        if chunks == 1 or threads == 1:
            return chunks * chunk
        # The last chunk may leave the other threads waiting.
        return (ceil_div(chunks, threads) + 0.2) * chunk + _PARALLEL_START * min(splits, 2)


def _even_pieces(extent: int, multiple: int, largest: int, threads: int) -> list[int]:
    """Sizes to try for cutting `extent` evenly: as few pieces as `largest` allows, and more for threads."""
    fewest = ceil_div(extent, max(largest // multiple, 1) * multiple)
    counts = {fewest, round_up(fewest, threads), *(threads * n for n in (1, 2, 4, 8, 16))}
    counts |= {2**power for power in range(threads.bit_length())}
    return sorted({round_up(ceil_div(extent, n), multiple) for n in counts if n >= fewest}, reverse=True)
