"""Convolution, pooling, and moving blocks of pixels to the batch or the channels and back."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import whole_numbers
from gradloom.ops import patterns, sliding
from gradloom.ops.manipulation import moveaxis
from gradloom.ops.window import Slide
from gradloom.samediff.operators.registry import argument, named
from gradloom.samediff.records import NodeRecord


def _over_images(
    node: NodeRecord,
    x: Tensor,
    rank: int,
    format_place: int,
    sizes: Sequence[int],
    way: Callable[[Tensor, list[Slide]], Tensor],
) -> Tensor:
    """The integers are the kernel's sizes, strides, pads and dilations, and whether to pad as needed."""
    numbers, channels_last = node.integers, argument(node.integers, format_place, 0)
    if len(numbers) <= 4 * rank or x.ndim != rank + 2:
        raise ValueError(
            f"expected {4 * rank + 1} integer arguments or more, and an input of {rank + 2} axes, "
            f"got {len(numbers)} and shape {x.shape}"
        )
    strides, pads, dilations = (numbers[start : start + rank] for start in (rank, 2 * rank, 3 * rank))
    x = moveaxis(x, -1, 1) if channels_last else x
    slides = list(map(Slide, sizes, strides, dilations, pads, pads))
    y = way(x, list(map(sliding.padded_to_cover, slides, x.shape[2:])) if numbers[4 * rank] else slides)
    return moveaxis(y, 1, -1) if channels_last else y


@named("conv2d")
def convolve(node: NodeRecord, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    stored = argument(node.integers, 10, 0) if node.layout == "B" else int(not argument(node.integers, 9, 0))
    filters = weight.transpose({0: (3, 2, 0, 1), 1: (0, 1, 2, 3), 2: (0, 3, 1, 2)}[stored])

    def filtered(x: Tensor, slides: list[Slide]) -> Tensor:
        y = sliding.convolve(x, filters, slides)
        return y if bias is None else y + bias.reshape(len(filters), 1, 1)

    sizes = [
        size if size > 0 else own for size, own in zip(node.integers[:2], filters.shape[2:], strict=True)
    ]
    return _over_images(node, x, 2, 9, sizes, filtered)


def _max_pool(rank: int, node: NodeRecord, x: Tensor) -> Tensor:
    return _over_images(node, x, rank, 4 * rank + 2, node.integers[:rank], sliding.max_pool)


def _average_pool(rank: int, node: NodeRecord, x: Tensor) -> Tensor:
    def averaged(x: Tensor, slides: list[Slide]) -> Tensor:
        counts_padding = argument(node.integers, 4 * rank + 1, 0)
        return sliding.average_pool(x, slides, slides if counts_padding else ())

    return _over_images(node, x, rank, 4 * rank + 2, node.integers[:rank], averaged)


named("maxpool2d", "maxpool", "MaxPool", "MaxPool2D")(functools.partial(_max_pool, 2))
named("avgpool2d", "avgpool", "AvgPool", "AvgPool2D")(functools.partial(_average_pool, 2))
named("maxpool3dnew")(functools.partial(_max_pool, 3))
named("avgpool3dnew")(functools.partial(_average_pool, 3))


def _blocks(node: NodeRecord, x: Tensor, given: Sequence[Tensor]) -> tuple[list[int], list[list[int]]]:
    """A block's sizes, and each axis's margins. With one input, the block is square and an argument."""
    sizes = whole_numbers(given[0]) if len(given) == 2 else [argument(node.integers, 0, 0)] * 2
    margins = whole_numbers(given[-1])
    if len(margins) != 2 * len(sizes) or not 0 < len(sizes) < x.ndim or min(sizes) < 1 or min(margins) < 0:
        raise ValueError(
            f"expected a positive block size and two margins for some axes of shape {x.shape} after the "
            f"first, got {sizes} and {margins}"
        )
    return sizes, np.reshape(margins, (-1, 2)).tolist()


def _block_first(rank: int, ndim: int) -> list[int]:
    """From (batch, count 0, size 0, count 1, size 1, ..., rest) to (sizes, batch, counts, rest)."""
    return [*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank, 2), *range(2 * rank + 1, ndim)]


@named("space_to_batch", "space_to_batch_nd", fixed={1, 2})
def space_to_batch(node: NodeRecord, x: Tensor, first: Tensor, second: Tensor | None = None) -> Tensor:
    sizes, pads = _blocks(node, x, [first] if second is None else [first, second])
    rank = len(sizes)
    x = patterns.pad(x, [(0, 0), *pads, *[(0, 0)] * (x.ndim - rank - 1)])
    extents, rest = x.shape[1 : rank + 1], x.shape[rank + 1 :]
    if any(extent % size for extent, size in zip(extents, sizes, strict=True)):
        raise ValueError(f"expected padded sizes that blocks of {sizes} divide, got {extents}")
    counts = [extent // size for extent, size in zip(extents, sizes, strict=True)]
    cut = x.reshape(x.shape[0], *(n for pair in zip(counts, sizes, strict=True) for n in pair), *rest)
    return cut.transpose(_block_first(rank, cut.ndim)).reshape(math.prod(sizes) * x.shape[0], *counts, *rest)


@named("batch_to_space", "batch_to_space_nd", fixed={1, 2})
def batch_to_space(node: NodeRecord, x: Tensor, first: Tensor, second: Tensor | None = None) -> Tensor:
    sizes, crops = _blocks(node, x, [first] if second is None else [first, second])
    rank, batch = len(sizes), x.shape[0] // math.prod(sizes)
    extents = [count * size for count, size in zip(x.shape[1:], sizes, strict=False)]
    kept = [slice(before, extent - after) for extent, (before, after) in zip(extents, crops, strict=True)]
    if x.shape[0] % math.prod(sizes) or any(part.start > part.stop for part in kept):
        raise ValueError(
            f"expected a batch of whole blocks of {sizes}, and crops within {extents}, "
            f"got shape {x.shape} and {crops}"
        )
    cut = x.reshape(*sizes, batch, *x.shape[1:])
    whole = cut.transpose(np.argsort(_block_first(rank, cut.ndim)).tolist())
    return whole.reshape(batch, *extents, *x.shape[rank + 1 :])[:, *kept]


def _regrouped(node: NodeRecord, x: Tensor, way: Callable[[Tensor, int], Tensor]) -> Tensor:
    """The integers are a block's side, and whether the channels come last, as they do for `way`."""
    side, channels_last = argument(node.integers, 0, 0), argument(node.integers, 1, 1)
    if side < 1 or x.ndim != 4:
        raise ValueError(f"expected a positive block size and 4 axes, got {side} and shape {x.shape}")
    return way(x, side) if channels_last else moveaxis(way(moveaxis(x, 1, -1), side), -1, 1)


@named("space_to_depth")
def space_to_depth(node: NodeRecord, x: Tensor) -> Tensor:
    def gathered(x: Tensor, side: int) -> Tensor:
        batch, height, width, channels = x.shape
        if height % side or width % side:
            raise ValueError(f"expected sides that {side} divides, got {height} and {width}")
        cut = x.reshape(batch, height // side, side, width // side, side, channels).swapaxes(2, 3)
        return cut.reshape(*cut.shape[:3], side * side * channels)

    return _regrouped(node, x, gathered)


@named("depth_to_space")
def depth_to_space(node: NodeRecord, x: Tensor) -> Tensor:
    def spread(x: Tensor, side: int) -> Tensor:
        batch, height, width, channels = x.shape
        if channels % side**2:
            raise ValueError(f"expected channels that {side**2} divides, got {channels}")
        cut = x.reshape(batch, height, width, side, side, channels // side**2).swapaxes(2, 3)
        return cut.reshape(batch, height * side, width * side, cut.shape[-1])

    return _regrouped(node, x, spread)
