"""Resizing images, and sampling them at given points."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core.tensor import Tensor
from gradloom.ir.sizes import maximum
from gradloom.ir.types import check_fits, float64
from gradloom.onnx.operators.registry import Ints, Numbers, chosen, operator
from gradloom.ops import resampling
from gradloom.ops.arguments import as_axes
from gradloom.ops.arithmetic import ceil, floor
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import moveaxis

_MOST_EXACT = 16
_ROUNDINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "round_prefer_floor": lambda x: ceil(x - 0.5),
    "round_prefer_ceil": lambda x: floor(x + 0.5),
    "floor": floor,
    "ceil": ceil,
}


def _sources(way: str, old: int, new: int, scale: Any, region: Sequence[float]) -> Tensor:
    """Where each place of the result lies in the input."""
    check_fits(64 * new, "Resize")
    places, (start, end) = iota(new).astype(float64), region
    centres, span = (places + 0.5) / scale - 0.5, places * (old - 1) / maximum(new - 1, 1)
    ways = {
        "half_pixel": lambda: centres,
        "half_pixel_symmetric": lambda: centres + old / 2 * (1 - new / (old * scale)),
        "pytorch_half_pixel": lambda: centres if new > 1 else places,
        "tf_half_pixel_for_nn": lambda: centres + 0.5,
        "align_corners": lambda: span,
        "asymmetric": lambda: places / scale,
        "tf_crop_and_resize": lambda: (
            span * (end - start) + (start if new > 1 else (start + end) / 2) * (old - 1)
        ),
    }
    found: Tensor = chosen("a coordinate transformation", way, ways)()
    return found


def _scaled(old: int, scale: np.floating[Any]) -> int:
    """Rounded down from a product in the scale's own precision, unless that is exact anyway."""
    numerator, denominator = float(scale).as_integer_ratio()
    return (
        old * numerator // denominator if denominator <= _MOST_EXACT else int(type(scale)(int(old)) * scale)
    )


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
    olds, dtype = [x.shape[axis] for axis in named], x.dtype
    if sizes:
        # For an axis that keeps its size, this stays a plain 1.
        factors = [1 if new == old else new / old for new, old in zip(sizes, olds, strict=True)]
        policies = {"stretch": None, "not_larger": min, "not_smaller": max}
        if common := chosen("an aspect ratio policy", keep_aspect_ratio_policy, policies):
            factors = [common(map(float, factors))] * len(named)
            sizes = [int(old * factors[0] + 0.5) for old in olds]
    elif scales is not None and scales.size:
        factors, sizes = scales.tolist(), [_scaled(*pair) for pair in zip(olds, scales, strict=True)]
    else:
        raise ValueError("expected scales or sizes, got neither")
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = roi.reshape(2, -1).T.tolist() if crops and roi is not None else [(0, 1)] * len(named)
    radius = chosen("a mode", mode, resampling.RADII)
    for axis, new, scale, region in zip(named, sizes, factors, regions, strict=True):
        old = x.shape[axis]
        if not isinstance(scale, Tensor) and scale == 1 and tuple(region) == (0, 1):
            continue
        rows = moveaxis(x, axis, 0)
        sources = _sources(coordinate_transformation_mode, old, new, scale, region)
        column = (new, *[1] * (x.ndim - 1))
        if radius:
            squeeze = min(float(scale), 1) if antialias else 1  # shrinking widens the kernel
            rows = resampling.rows_between(
                rows, sources, radius, cubic_coeff_a, squeeze, bool(exclude_outside)
            )
        else:
            rows = resampling.rows_near(rows, chosen("a nearest mode", nearest_mode, _ROUNDINGS)(sources))
        if crops:
            rows = where(((sources < 0) | (sources > old - 1)).reshape(column), extrapolation_value, rows)
        x = moveaxis(rows, 0, axis)
    return x if x.dtype == dtype else x.astype(dtype)


@operator("Resize", "Upsample")
def scale_up(x: Tensor, scales: Numbers, *, mode: str = "nearest") -> Tensor:
    return resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


@operator("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Tensor:
    radius = chosen("a mode", mode.removeprefix("bi"), resampling.RADII)
    chosen("a padding mode", padding_mode, dict.fromkeys(resampling.PADDINGS))
    if grid.shape[-1] != x.ndim - 2 or grid.shape[0] != x.shape[0]:
        raise ValueError(f"expected a grid of points in images of shape {x.shape}, got shape {grid.shape}")
    return resampling.sample(x, grid, radius, padding_mode, bool(align_corners))
