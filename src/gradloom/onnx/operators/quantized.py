"""Quantised operators. They are computed in floats, where that is exact, so they save no time."""

from typing import Any

import numpy as np

from gradloom.core.tensor import Tensor
from gradloom.ir import DType
from gradloom.ir.types import float32, float64, int32, uint8
from gradloom.onnx.operators.registry import Untrained, operator
from gradloom.onnx.operators.windows import convolve
from gradloom.onnx.tensors import dtype_of
from gradloom.ops.arguments import as_axis
from gradloom.ops.arithmetic import maximum, minimum
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import along
from gradloom.ops.selection import repeat


def _spread(setting: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """A scale or a zero point for the whole of `x`, for each slice of it, or for each block."""
    if setting.size == 1:
        return setting.reshape(())
    axis = as_axis("quantisation", axis, x.ndim)
    if block_size:
        return along(repeat(setting, min(block_size, x.shape[axis]), axis), axis, 0, x.shape[axis])
    return setting.reshape(-1, *[1] * (x.ndim - axis - 1))


def _centred(x: Tensor, zero: Tensor | None, axis: int, block_size: int = 0) -> Tensor:
    wide = x.astype(float64)
    if zero is not None and zero.ndim > 1 and not block_size:
        return wide - zero
    return wide if zero is None else wide - _spread(zero, x, axis, block_size)


def _saturated(steps: Tensor, zero: Tensor | int, dtype: DType) -> Tensor:
    return (steps.round() + zero).astype(dtype)


@operator("QuantizeLinear")
def quantize(
    x: Tensor,
    scale: Untrained,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    if zero is not None:
        dtype = zero.dtype
    elif output_dtype:
        dtype = dtype_of(output_dtype)
    else:
        dtype = uint8
    offset = 0 if zero is None else _spread(zero, x, axis, block_size)
    return _saturated(x / _spread(scale, x, axis, block_size), offset, dtype)


@operator("DequantizeLinear")
def dequantize(
    x: Tensor,
    scale: Untrained,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    steps = x.astype(int32) if zero is None else x.astype(int32) - _spread(zero, x, axis, block_size)
    y = steps * _spread(scale, x, axis, block_size)
    return y.astype(dtype_of(output_dtype)) if output_dtype else y


@operator("DynamicQuantizeLinear")
def quantize_by_range(x: Tensor) -> tuple[Tensor, ...]:
    low, high = minimum(x.min(), 0), maximum(x.max(), 0)
    scale = where(high == low, 1, (high - low) / np.iinfo(uint8).max)
    zero = _saturated(-low / scale, 0, uint8)
    return _saturated(x / scale, zero, uint8), scale, zero


@operator("MatMulInteger")
def multiply_integers(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).astype(int32)


@operator("QLinearMatMul")
def multiply_quantized(
    a: Tensor,
    a_scale: Untrained,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Untrained,
    b_zero: Tensor,
    scale: Untrained,
    zero: Tensor,
) -> Tensor:
    ratio = (a_scale if a_scale.ndim > 1 else _spread(a_scale, a, -2)) * b_scale / scale
    return _saturated(multiply_integers(a, b, a_zero, b_zero).astype(float32) * ratio, zero, zero.dtype)


@operator("ConvInteger")
def convolve_integers(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    return convolve(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), **window).astype(int32)


@operator("QLinearConv")
def convolve_quantized(
    x: Tensor,
    x_scale: Untrained,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Untrained,
    weight_zero: Tensor,
    scale: Untrained,
    zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = convolve(_centred(x, x_zero, 1), _centred(weight, weight_zero, 0), bias, **window).astype(float32)
    return _saturated(sums * _spread(x_scale * weight_scale / scale, sums, 1), zero, zero.dtype)
