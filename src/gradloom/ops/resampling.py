"""Reading a tensor between its elements, and trading resolution for channels."""

import functools
import itertools
import math

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir.types import float64, int64, kind_of
from gradloom.ops.arithmetic import add, floor, multiply
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.gather import gather, take_p
from gradloom.ops.manipulation import moveaxis, reshape

# How many elements on each side of a place go into its value.
RADII = {"nearest": 0, "linear": 1, "cubic": 2}
# What lies outside an image that is sampled.
PADDINGS = ("zeros", "border", "reflection")


def _cubic(distance: Tensor, a: float) -> Tensor:
    """Keys's kernel, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def rows_near(rows: Tensor, places: Tensor) -> Tensor:
    """The rows at whole `places`. Beyond an edge, the row at that edge."""
    return bind(take_p, rows, places.astype(int64))


def rows_between(
    rows: Tensor,
    sources: Tensor,
    radius: int,
    a: float = -0.75,
    squeeze: float = 1,
    exclude_outside: bool = False,
) -> Tensor:
    """Rows interpolated at `sources`. A `squeeze` below 1 widens the kernel, against aliasing."""
    reach = math.ceil(radius / squeeze)
    places = floor(sources) + (iota(2 * reach) + 1 - reach)[:, None]
    distances = (abs(places - sources) * squeeze).clip(None, radius)
    weights = _cubic(distances, a) if radius == 2 else 1 - distances
    if exclude_outside:
        weights = where((places >= 0) & (places < rows.shape[0]), weights, 0)
    weights = (weights / weights.sum(0)).astype(rows.dtype if kind_of(rows.dtype) in "fc" else float64)
    column = (sources.shape[0], *[1] * (rows.ndim - 1))
    pairs = zip(places, weights, strict=True)
    return functools.reduce(add, [rows_near(rows, tap) * share.reshape(column) for tap, share in pairs])


def _reflected(place: Tensor, low: float, high: float) -> Tensor:
    span = high - low
    return high - abs((place - low) % (2 * span) - span) if span else place * 0


def sample(x: Tensor, grid: Tensor, radius: int, outside: str, aligned: bool) -> Tensor:
    """`x` at the points of `grid`, whose coordinates run from -1 to 1, and start with the last axis's."""

    def taps(unit: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        margin = 0 if aligned else 0.5
        place = (unit + 1) / 2 * (size - 1 + 2 * margin) - margin
        found = []
        for point in [floor(place) + step for step in range(1 - radius, radius + 1)] or [place.round()]:
            step = point - place
            distance = where(step > 0, step, -step)  # at a whole place, the slope is that towards the next
            share = [distance * 0 + 1, 1 - distance, _cubic(distance, -0.75)][radius]
            if outside == "zeros":
                share = where((point >= 0) & (point < size), share, 0)
            elif outside == "reflection":
                point = _reflected(point, -margin, size - 1 + margin).round()
            found.append((point.astype(int64).clip(0, size - 1), share))
        return found

    images, pixels = iota(x.shape[0]).reshape(x.shape[0], *[1] * (grid.ndim - 2)), moveaxis(x, 1, -1)
    terms = [
        gather("grid_sample", pixels, [images, *(point for point, _ in corner)])
        * functools.reduce(multiply, (share for _, share in corner))[..., None]
        for corner in itertools.product(
            *(taps(grid[..., -1 - axis], n) for axis, n in enumerate(x.shape[2:]))
        )
    ]
    return moveaxis(functools.reduce(add, terms), -1, 1).astype(x.dtype, copy=False)


def depth_to_space(x: Tensor, size: int, channels_first: bool = True) -> Tensor:
    """Channels become blocks of `size` × `size` pixels. With `channels_first`, a block's are adjacent."""
    (*leading, depth, height, width), block = x.shape, (size, size)
    channels = depth // size**2
    if channels_first:
        blocks = x.reshape(*leading, channels, *block, height, width)
    else:
        blocks = moveaxis(x.reshape(*leading, *block, channels, height, width), -3, -5)
    shape = (*leading, channels, height * size, width * size)
    return reshape(moveaxis(blocks, (-4, -3), (-3, -1)), shape, copy=True)


def space_to_depth(x: Tensor, size: int, channels_first: bool = True) -> Tensor:
    """The inverse of `depth_to_space`."""
    *leading, channels, height, width = x.shape
    rows, columns = height // size, width // size
    blocks = moveaxis(x.reshape(*leading, channels, rows, size, columns, size), (-3, -1), (-4, -3))
    if not channels_first:
        blocks = moveaxis(blocks, -5, -3)
    return reshape(blocks, (*leading, channels * size**2, rows, columns), copy=True)
