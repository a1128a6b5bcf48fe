"""Choosing how to compute a product: which operand is read as vectors, the register tile, and the blocks.

The names are those of a matrix product, rows × depth times depth × columns, but rows and depth may each be
several axes with any strides. That is how the same kernel runs a convolution.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gradloom.backends.cpu.kernels.code import KernelCode, strides_of
from gradloom.backends.cpu.kernels.loops import Blocks, Dim, Strides, ceil_div, coalesce, round_up, volume
from gradloom.ir import Node, Value

UNROLL = 4
_MOST_TILE_ROWS = 8  # each takes an address register
_LEAST_BLOCK_DEPTH, _MOST_BLOCK_DEPTH = 256, 640

# Rough costs in cycles. They only rank the candidates, so any recent core is close enough.
_FMA_LATENCY = 4
_PARALLEL_START = 4000
_CHUNK_START = 200


class Operand(NamedTuple):
    value: Value
    strides: Strides


@dataclass(frozen=True)
class Roles:
    """`left` is read where it lies, an element at a time. `right` is packed, and read as vectors."""

    left: Operand
    right: Operand
    batch: list[Dim]
    rows: list[Dim]
    columns: Dim
    depth: list[Dim]

    @property
    def transposes(self) -> bool:
        """Whether `right` lies along the depth, so that packing must turn it."""
        return self.right.strides[self.columns.axis] != 1 and self.right.strides[self.depth[-1].axis] == 1


@dataclass(frozen=True)
class Tiling:
    roles: Roles
    tile_rows: int
    tile_vectors: int
    block_rows: int
    block_columns: int
    depth_blocks: Blocks
    blocks_per_split: int
    cycles: float

    @property
    def splits(self) -> int:
        return ceil_div(self.depth_blocks.count, self.blocks_per_split)


def choose_tiling(code: KernelCode, node: Node) -> Tiling:
    tilings = (tiling for roles in _roles(code, node) for tiling in _tilings(code, node, roles))
    return min(tilings, key=lambda tiling: tiling.cycles)


def _roles(code: KernelCode, node: Node) -> Iterator[Roles]:
    labels = node.settings["labels"]
    axes = {label: axis for axis, label in enumerate(labels.result + labels.summed)}
    extents = labels.extents(*(value.type.shape for value in node.inputs))
    a, b = (
        Operand(
            value, dict(zip(map(axes.__getitem__, own), code.kernel.reads[value].layout.strides, strict=True))
        )
        for value, own in zip(node.inputs, (labels.a, labels.b), strict=True)
    )
    everything = [a.strides, b.strides, *map(strides_of, code.streams)]

    def dims(group: str, leader: Operand, agreeing: Sequence[Strides] = everything) -> list[Dim]:
        found = [Dim(axes[label], extents[label]) for label in group if extents[label] > 1]
        return coalesce(sorted(found, key=lambda dim: -abs(leader.strides[dim.axis])), agreeing)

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


def _tile(rows: int, vectors: int, registers: int) -> tuple[int, int, float]:
    """The tile's rows and vectors, and its cycles for one step of depth, with two FMAs or loads a cycle."""
    options = [
        (
            height,
            width,
            max(height * width / 2, (height + width) / 2, _FMA_LATENCY) + 0.1 * width + 0.02 * height,
        )
        for width in range(1, 5)
        for height in range(1, min(_MOST_TILE_ROWS, (registers - width - 1) // width) + 1)
    ]
    return min(options, key=lambda o: ceil_div(rows, o[0]) * ceil_div(vectors, o[1]) * o[2])


def _tilings(code: KernelCode, node: Node, roles: Roles) -> Iterator[Tiling]:
    dtype, threads = node.output.type.dtype, code.threads
    lanes, cached = code.target.lanes(dtype), code.target.level2_bytes // dtype.itemsize
    rows, columns, depth = volume(roles.rows), roles.columns.extent, volume(roles.depth)
    tile_rows, tile_vectors, step_cycles = _tile(rows, ceil_div(columns, lanes), code.target.registers)
    panel = tile_vectors * lanes
    pack_cycles = (
        2 / lanes if roles.right.strides[roles.columns.axis] == 1 else 0.6 if roles.transposes else 1.5
    )
    scattered = sum(strides_of(access)[roles.columns.axis] not in (0, 1) for access in code.streams)
    finish_cycles = 2 * scattered + code.work_per_point / lanes

    # The packed block takes a quarter of the second-level cache, and the partial results at most half.
    widest = max(panel, cached // 4 // min(depth, _LEAST_BLOCK_DEPTH) // panel * panel)
    for block_columns in _even_pieces(columns, panel, widest, threads):
        depth_blocks = Blocks(roles.depth, min(_MOST_BLOCK_DEPTH, cached // 4 // block_columns), UNROLL)
        tallest = rows if depth_blocks.count == 1 else cached // 2 // block_columns
        row_options = _even_pieces(rows, tile_rows, max(tile_rows, tallest // tile_rows * tile_rows), threads)
        for block_rows, blocks in itertools.product(
            row_options, _even_pieces(depth_blocks.count, 1, depth, threads)
        ):
            splits = ceil_div(depth_blocks.count, blocks)
            steps = depth * blocks / depth_blocks.count
            tiles = block_rows // tile_rows * (block_columns // panel)
            chunk_cycles = (
                tiles * (steps * step_cycles + blocks * tile_rows * tile_vectors)
                + steps * (block_columns * pack_cycles + block_rows * 2 / lanes)
                + block_rows * (block_columns * finish_cycles + 10) * (1 if splits == 1 else 1 / splits + 0.5)
                + _CHUNK_START
            )
            chunks = (
                volume(roles.batch) * ceil_div(rows, block_rows) * ceil_div(columns, block_columns) * splits
            )
            cycles = ceil_div(chunks, threads) * chunk_cycles
            if chunks > 1 and threads > 1:  # and the last chunk may leave the other threads waiting
                cycles += _PARALLEL_START * min(splits, 2) + 0.2 * chunk_cycles
            yield Tiling(
                roles, tile_rows, tile_vectors, block_rows, block_columns, depth_blocks, blocks, cycles
            )


def _even_pieces(extent: int, multiple: int, largest: int, threads: int) -> list[int]:
    """Sizes to try for cutting `extent` evenly: as few pieces as `largest` allows, and more for threads."""
    fewest = ceil_div(round_up(extent, multiple), max(largest, multiple))
    counts = {fewest, round_up(fewest, threads), *(threads * n for n in (1, 2, 4, 8, 16))}
    counts |= {2**power for power in range(threads.bit_length())}
    return sorted({round_up(ceil_div(extent, n), multiple) for n in counts if n >= fewest}, reverse=True)
