"""Resizing images and sequences by interpolation, and sampling them at given points."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradloom.core.convert import promote
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import rounds_once
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import state
from gradloom.ir.polynomials import exact_quotient
from gradloom.ir.types import float32, float64
from gradloom.nn.pooling import adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d
from gradloom.ops import resampling
from gradloom.ops.arguments import as_integer, as_shape
from gradloom.ops.creation import iota
from gradloom.ops.manipulation import moveaxis
from gradloom.ops.selection import repeat

_MOST_EXACT = 1024  # with no larger a denominator, a product of floats has no rounding
_SMOOTH_MODES = {1: ("linear",), 2: ("bilinear", "bicubic"), 3: ("trilinear",)}


def _scaled(extent: int, factor: float) -> int:
    numerator, denominator = factor.as_integer_ratio()
    return extent * numerator // denominator if denominator <= _MOST_EXACT else math.floor(extent * factor)


def _count(extent: int, size: Any, factor: float | None) -> int:
    """It decides the result's shape, so `jit` compiles for each size or factor."""
    if factor is None and not isinstance(size, int) and not float(size).is_integer():
        raise ValueError(f"interpolate: expected whole sizes, got {float(size)}; a ratio is a scale_factor")
    count = as_integer("interpolate", "a size", size) if factor is None else _scaled(extent, factor)
    if count < 1 or extent < 1:
        raise ValueError(f"interpolate: expected sizes of at least 1, got {extent} to resize to {count}")
    return count


def _nearest(x: Tensor, axis: int, count: int, factor: float | None, exact: bool) -> Tensor:
    extent = x.shape[axis]
    if factor is None:
        step, times = extent / count, None if state.any_size else exact_quotient(count, extent)
    else:
        step, times = 1 / factor, int(factor) if factor.is_integer() else None
    if times:  # plain repetition needs no lookup
        return repeat(x, times, axis)
    places = iota(count).astype(float32)  # rounded as PyTorch does
    sources = (places + 0.5 if exact else places) * step
    return moveaxis(resampling.rows_near(moveaxis(x, axis, 0), sources), 0, axis)


@rounds_once
def _smooth(
    x: Tensor, counts: Sequence[int], factors: Sequence[Any], radius: int, aligned: bool, antialias: bool
) -> Tensor:
    for axis, (extent, count, factor) in enumerate(zip(x.shape[2:], counts, factors, strict=True), 2):
        rows, places = moveaxis(x, axis, 0), iota(count).astype(float64)
        if aligned:
            step = (extent - 1) / (count - 1) if count > 1 else 0
        else:
            step = extent / count if factor is None else 1 / factor
        if antialias:  # as in Pillow, whose kernel is another, and which never aligns corners
            sources, squeeze = (places + 0.5) * step - 0.5, 1 / max(float(step), 1)
            rows = resampling.rows_between(rows, sources, radius, -0.5, squeeze, exclude_outside=True)
        else:
            sources = places * (extent - 1) / max(count - 1, 1) if aligned else (places + 0.5) * step - 0.5
            rows = resampling.rows_between(rows, sources.clip(0) if radius == 1 else sources, radius)
        x = moveaxis(rows, 0, axis)
    return x


@per_frame
@beside_operands
def interpolate(
    input: TensorLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize all axes after (batch, channels), to `size` or by `scale_factor`."""
    (x,) = promote(input, floating=mode not in ("nearest", "nearest-exact"))
    rank, given = x.ndim - 2, scale_factor if size is None else size
    smooth = _SMOOTH_MODES.get(rank, ())
    modes = ("nearest", "nearest-exact", *smooth, "area") if smooth else ("nearest", "nearest-exact")
    amounts: Sequence[Any] = given if isinstance(given, Sequence) else [given] * rank
    if (size is None) == (scale_factor is None) or mode not in modes or rank < 1 or len(amounts) != rank:
        raise ValueError(
            f"interpolate: for shape {x.shape}, expected a mode among {modes} and either a size or a "
            f"scale_factor for {max(rank, 0)} axes, got {mode!r}, {size} and {scale_factor}"
        )
    if align_corners and mode not in smooth:
        raise ValueError(f"interpolate: expected a linear mode with align_corners=True, got {mode!r}")
    if antialias and mode not in _SMOOTH_MODES[2]:
        raise ValueError(f"interpolate: expected 'bilinear' or 'bicubic' with antialias=True, got {mode!r}")
    factors = [float(amount) if size is None else None for amount in amounts]
    counts = list(map(_count, x.shape[2:], amounts, factors))
    if recompute_scale_factor:
        factors = [None] * rank
    if mode == "area":
        return (adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d)[rank - 1](x, counts)
    if mode in smooth:
        return _smooth(x, counts, factors, 2 if mode == "bicubic" else 1, bool(align_corners), antialias)
    for axis, (count, factor) in enumerate(zip(counts, factors, strict=True), 2):
        x = _nearest(x, axis, count, factor, mode == "nearest-exact")
    return x


class Upsample(Module):
    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: TensorLike) -> Tensor:
        options = self.mode, self.align_corners, self.recompute_scale_factor
        return interpolate(input, self.size, self.scale_factor, *options)


@beside_operands
@rounds_once
def grid_sample(
    input: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Images (batch, channels, height, width) at the points (batch, rows, columns, 2), or volumes likewise.

    A point is (x, y), each from -1 to 1 across the image.
    """
    x, grid = promote(input, grid, floating=True)
    modes, paddings = ("nearest", "bilinear", "bicubic"), resampling.PADDINGS
    if mode not in modes or padding_mode not in paddings:
        raise ValueError(
            f"grid_sample: expected a mode among {modes} and a padding_mode among {paddings}, "
            f"got {mode!r} and {padding_mode!r}"
        )
    fits = x.ndim in (4, 5) and grid.ndim == x.ndim and 0 not in x.shape[2:]
    if not fits or grid.shape[0] != x.shape[0] or grid.shape[-1] != x.ndim - 2:
        raise ValueError(
            "grid_sample: expected images (batch, channels, height, width) and a grid (batch, rows, columns, "
            f"2), or volumes and a grid (batch, planes, rows, columns, 3), got {x.shape} and {grid.shape}"
        )
    return resampling.sample(x, grid, modes.index(mode), padding_mode, bool(align_corners))


@beside_operands
@rounds_once
def affine_grid(theta: TensorLike, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for a `grid_sample` of `size`, from matrices (batch, 2, 3) or (batch, 3, 4)."""
    (theta,), shape = promote(theta, floating=True), as_shape("affine_grid", size)
    rank = len(shape) - 2
    if rank not in (2, 3) or theta.shape != (shape[0], rank, rank + 1):
        raise ValueError(
            "affine_grid: expected matrices (batch, 2, 3) with a size (batch, channels, height, width), or "
            f"(batch, 3, 4) with that of volumes, got {theta.shape} and {shape}"
        )
    matrices = theta.reshape(shape[0], *[1] * rank, rank, rank + 1)
    grid = matrices[..., rank]
    for column, extent in enumerate(reversed(shape[2:])):
        span = max(extent - 1, 1) if align_corners else extent
        line = (2 * iota(extent) + 1 - extent).astype(theta.dtype) / span
        grid = grid + matrices[..., column] * line.reshape(extent, *[1] * (column + 1))
    return grid
