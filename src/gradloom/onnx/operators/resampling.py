"""Resizing images, and sampling them at given points."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core.dispatch import bind, constant
from gradloom.core.tensor import Tensor
from gradloom.ir import Array
from gradloom.ir.types import check_fits, float64, int64
from gradloom.onnx.operators.registry import Ints, Numbers, chosen, operator
from gradloom.ops.arguments import as_axes
from gradloom.ops.arithmetic import add, floor, multiply
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.gather import gather, take_p
from gradloom.ops.manipulation import moveaxis

_ROUNDINGS: dict[str, Callable[[Array], Any]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _cubic(distance: Any, a: float, select: Callable[..., Any]) -> Any:
    """Keys's kernel, for distances up to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return select(distance <= 1, near, a * (((distance - 5) * distance + 8) * distance - 4))


def _sources(way: str, old: int, new: int, scale: float, region: Sequence[float]) -> Array:
    """Where each place of the result lies in the input."""
    check_fits(64 * new, "Resize")
    places, exact, (start, end) = np.arange(new, dtype=float64), old * scale, region
    centres = (places + 0.5) / scale - 0.5
    span = places * (old - 1) / (new - 1) if new > 1 else np.zeros(new)
    ways = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + old / 2 * (1 - new / exact),
        "pytorch_half_pixel": centres if new > 1 else np.zeros(new),
        "tf_half_pixel_for_nn": centres + 0.5,
        "align_corners": span,
        "asymmetric": places / scale,
        "tf_crop_and_resize": span * (end - start) + (start if new > 1 else (start + end) / 2) * (old - 1),
    }
    found: Array = chosen("a coordinate transformation", way, ways)
    return found


@operator("Resize", since=11)
def resize(
    x: Tensor,
    roi: Numbers | None = None,
    scales: Numbers | None = None,
    sizes: Ints | None = None,
    *,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Tensor:
    named = as_axes("Resize", axes, x.ndim)
    olds, dtype = np.array([x.shape[axis] for axis in named]), x.dtype
    if sizes:
        factors = np.array(sizes) / olds
        policies = {"stretch": None, "not_larger": np.min, "not_smaller": np.max}
        if common := chosen("an aspect ratio policy", keep_aspect_ratio_policy, policies):
            factors = np.full(len(named), common(factors))
            sizes = [int(size + 0.5) for size in olds * factors]
    elif scales is not None and scales.size:
        factors, sizes = scales.astype(float64), [int(size) for size in olds.astype(scales.dtype) * scales]
    else:
        raise ValueError("expected scales or sizes, got neither")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(named)
    radius = chosen("a mode", mode, {"nearest": 0, "linear": 1, "cubic": 2})
    for axis, new, scale, region in zip(named, sizes, factors, regions, strict=True):
        old = x.shape[axis]
        if scale == 1 and tuple(region) == (0, 1):
            continue
        rows = moveaxis(x, axis, 0)
        sources = _sources(coordinate_transformation_mode, old, new, scale, region)
        column = (new, *[1] * (x.ndim - 1))
        if radius:
            squeeze = min(scale, 1) if antialias else 1  # shrinking widens the kernel
            reach = math.ceil(radius / squeeze)
            places = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
            distances = np.minimum(abs(places - sources) * squeeze, radius)
            weights = _cubic(distances, cubic_coeff_a, np.where) if radius == 2 else 1 - distances
            if exclude_outside:
                weights = np.where((places >= 0) & (places < old), weights, 0)
            weights = (weights / weights.sum(0)).astype(dtype if dtype.kind == "f" else float64)
            pairs = zip(places, weights, strict=True)
            rows = _total([_rows_at(rows, tap) * constant(share.reshape(column)) for tap, share in pairs])
        else:
            rows = _rows_at(rows, chosen("a nearest mode", nearest_mode, _ROUNDINGS)(sources))
        if crops:
            outside = constant(((sources < 0) | (sources > old - 1)).reshape(column))
            rows = where(outside, extrapolation_value, rows)
        x = moveaxis(rows, 0, axis)
    return x if x.dtype == dtype else x.astype(dtype)


def _rows_at(rows: Tensor, places: Array) -> Tensor:
    return bind(take_p, rows, constant(places.clip(0, len(rows) - 1).astype(int64)))


def _total(terms: Sequence[Tensor]) -> Tensor:
    return functools.reduce(add, terms)


@operator("Resize", "Upsample")
def scale_up(x: Tensor, scales: Numbers, *, mode: str = "nearest") -> Tensor:
    return resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _reflected(place: Tensor, low: float, high: float) -> Tensor:
    span = high - low
    return high - abs((place - low) % (2 * span) - span) if span else place * 0


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    radius = chosen("a mode", mode.removeprefix("bi"), {"nearest": 0, "linear": 1, "cubic": 2})
    reflects = chosen("a padding mode", padding_mode, {"zeros": False, "border": False, "reflection": True})
    if grid.shape[-1] != x.ndim - 2 or grid.shape[0] != x.shape[0]:
        raise ValueError(f"expected a grid of points in images of shape {x.shape}, got shape {grid.shape}")

    def taps(unit: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
        margin = 0 if align_corners else 0.5
        place = (unit + 1) / 2 * (size - 1 + 2 * margin) - margin
        found = []
        for point in [floor(place) + step for step in range(1 - radius, radius + 1)] or [place.round()]:
            step = point - place
            distance = where(step > 0, step, -step)  # at a whole place, the slope is that towards the next
            share = [distance * 0 + 1, 1 - distance, _cubic(distance, -0.75, where)][radius]
            if padding_mode == "zeros":
                share = where((point >= 0) & (point < size), share, 0)
            point = _reflected(point, -margin, size - 1 + margin).round() if reflects else point
            found.append((point.astype(int64).clip(0, size - 1), share))
        return found

    images, pixels = iota(x.shape[0]).reshape(x.shape[0], *[1] * (grid.ndim - 2)), moveaxis(x, 1, -1)
    terms = [
        gather("GridSample", pixels, [images, *(point for point, _ in corner)])
        * functools.reduce(multiply, (share for _, share in corner))[..., None]
        for corner in itertools.product(
            *(taps(grid[..., -1 - axis], n) for axis, n in enumerate(x.shape[2:]))
        )
    ]
    return moveaxis(_total(terms), -1, 1).astype(x.dtype, copy=False)
