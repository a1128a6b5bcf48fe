"""Resizing images and sequences by interpolation."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.convert import promote
from gradloom.core.dispatch import constant
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ops.gather import take
from gradloom.ops.selection import repeat


def _resized(x: Tensor, axis: int, size: int, step: float, linear: bool, align_corners: bool) -> Tensor:
    """`size` samples along `axis`, `step` input places apart."""
    extent, places = x.shape[axis], np.arange(size)
    if not linear:
        if size % extent == 0 and step == extent / size:  # plain repetition needs no lookup
            return repeat(x, size // extent, axis)
        nearest = (places.astype(np.float32) * np.float32(step)).astype(np.int64)  # rounded as PyTorch does
        return take(x, constant(np.minimum(nearest, extent - 1)), axis)
    sources = (
        places * (extent - 1) / max(size - 1, 1)
        if align_corners
        else np.maximum((places + 0.5) * step - 0.5, 0)
    )
    below = np.minimum(sources.astype(np.int64), extent - 1)
    share = constant((sources - below).astype(x.dtype).reshape(size, *[1] * (x.ndim - axis - 1)))
    return (
        take(x, constant(below), axis) * (1 - share)
        + take(x, constant(np.minimum(below + 1, extent - 1)), axis) * share
    )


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
    for axis, (extent, amount) in enumerate(zip(extents, map(float, amounts), strict=True), 2):
        if size is not None and not amount.is_integer():
            raise ValueError(f"interpolate: expected whole sizes, got {amount}; a ratio is a scale_factor")
        count = math.floor(extent * amount) if size is None else int(amount)
        if min(count, extent) < 1:
            raise ValueError(f"interpolate: expected sizes of at least 1, got {extent} to resize to {count}")
        step = 1 / amount if size is None else extent / count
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
