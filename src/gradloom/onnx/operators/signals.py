"""Fourier transforms, as products with the transform's matrix."""

import math

from gradloom.core.tensor import Tensor
from gradloom.ir.types import float64
from gradloom.onnx.operators.registry import Int, operator
from gradloom.ops.creation import iota
from gradloom.ops.elementary import cos, sin
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import moveaxis, stack


def _transform(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Along the last axis but one. The last holds a real part and perhaps an imaginary one."""
    half = length // 2 + 1
    x = x[..., : half if inverse and onesided else length, :]
    given, wanted = iota(x.shape[-2])[:, None], iota(half if onesided and not inverse else length)
    angles = (given * wanted % length).astype(float64) * (math.tau / length * (1 if inverse else -1))
    share: Tensor | float = 1 / length if inverse else 1
    if inverse and onesided:  # each frequency stands for its mirror image too
        share = where((given == 0) | (2 * given == length), 1, 2).astype(float64) / length
    even, odd = ((wave(angles) * share).astype(x.dtype) for wave in (cos, sin))
    real, imaginary = x[..., 0] @ even, x[..., 0] @ odd
    if x.shape[-1] == 2:
        real, imaginary = real - x[..., 1] @ odd, imaginary + x[..., 1] @ even
    return stack([real] if inverse and onesided else [real, imaginary], -1)


@operator("DFT", since=20)
def fourier(
    x: Tensor, length: Int | None = None, axis: Int | None = None, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    axis = -2 if axis is None else axis
    length = length or (2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis])
    return moveaxis(_transform(moveaxis(x, axis, -2), length, bool(inverse), bool(onesided)), -2, axis)


@operator("DFT")
def fourier_of_second_axis(
    x: Tensor, length: Int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return fourier(x, length, axis, inverse=inverse, onesided=onesided)


@operator("STFT")
def short_time_fourier(
    signal: Tensor, step: Int, window: Tensor | None = None, length: Int | None = None, *, onesided: int = 1
) -> Tensor:
    length = length or (signal.shape[1] if window is None else len(window))
    frames = signal[:, iota((signal.shape[1] - length) // step + 1)[:, None] * step + iota(length)]
    return _transform(frames if window is None else frames * window[:, None], length, False, bool(onesided))
