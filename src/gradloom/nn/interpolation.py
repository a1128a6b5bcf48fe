"""Resizing images and sequences by interpolation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from gradloom.core.convert import promote
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import state
from gradloom.ir.polynomials import exact_quotient
from gradloom.ir.types import float32, float64, int64
from gradloom.ops.arguments import as_integer
from gradloom.ops.creation import device_for, positions
from gradloom.ops.gather import take
from gradloom.ops.selection import repeat

_MOST_EXACT = 1024  # with no larger a denominator, a product of floats has no rounding


def _resized(x: Tensor, axis: int, size: int, step: Any, linear: bool, align_corners: bool) -> Tensor:
    """`size` samples along `axis`, `step` input places apart."""
    extent, places = x.shape[axis], positions(size, device_for(x))
    if not linear:
        nearest = (places.astype(float32) * step).astype(int64)  # rounded as PyTorch does
        return take(x, nearest.clip(None, extent - 1), axis)
    places = places.astype(float64)
    sources = (
        places * (extent - 1) / max(size - 1, 1) if align_corners else ((places + 0.5) * step - 0.5).clip(0)
    )
    below = sources.astype(int64).clip(None, extent - 1)
    share = (sources - below).astype(x.dtype).reshape(size, *[1] * (x.ndim - axis - 1))
    return take(x, below, axis) * (1 - share) + take(x, (below + 1).clip(None, extent - 1), axis) * share


def _scaled(extent: int, factor: float) -> int:
    numerator, denominator = factor.as_integer_ratio()
    return extent * numerator // denominator if denominator <= _MOST_EXACT else math.floor(extent * factor)


@per_frame
def interpolate(
    input: TensorLike,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize all axes after (batch, channels), to `size` or by `scale_factor`."""
    (x,) = promote(input, floating=mode != "nearest")
    extents, given = x.shape[2:], scale_factor if size is None else size
    modes = ("nearest", *("linear", "bilinear", "trilinear")[len(extents) - 1 : len(extents)])
    amounts: Sequence[Any] = given if isinstance(given, Sequence) else [given] * len(extents)
    if (
        (size is None) == (scale_factor is None)
        or mode not in modes
        or not extents
        or len(amounts) != len(extents)
    ):
        raise ValueError(
            f"interpolate: for shape {x.shape}, expected a mode among {modes} and either a size or a "
            f"scale_factor for {len(extents)} axes, got {mode!r}, {size} and {scale_factor}"
        )
    if align_corners and mode == "nearest":
        raise ValueError("interpolate: expected a linear mode with align_corners=True, got 'nearest'")
    # They decide the result's shape, so `jit` compiles for each value.
    for axis, (extent, amount) in enumerate(zip(extents, amounts, strict=True), 2):
        if size is not None and not isinstance(amount, int) and not float(amount).is_integer():
            raise ValueError(
                f"interpolate: expected whole sizes, got {float(amount)}; a ratio is a scale_factor"
            )
        count = (
            _scaled(extent, float(amount)) if size is None else as_integer("interpolate", "a size", amount)
        )
        if count < 1 or extent < 1:
            raise ValueError(f"interpolate: expected sizes of at least 1, got {extent} to resize to {count}")
        if size is None:
            step, times = 1 / float(amount), int(amount) if float(amount).is_integer() else None
        else:
            step, times = extent / count, None if state.any_size else exact_quotient(count, extent)
        if mode == "nearest" and times:  # plain repetition needs no lookup
            x = repeat(x, times, axis)
        else:
            x = _resized(x, axis, count, step, mode != "nearest", bool(align_corners))
    return x


class Upsample(Module):
    def __init__(
        self,
        size: int | Sequence[int] | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
    ) -> None:
        self.size, self.scale_factor, self.mode, self.align_corners = size, scale_factor, mode, align_corners

    def forward(self, input: TensorLike) -> Tensor:
        return interpolate(input, self.size, self.scale_factor, self.mode, self.align_corners)
