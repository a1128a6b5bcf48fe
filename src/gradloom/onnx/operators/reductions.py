"""Operators that combine elements along axes, and products."""

import functools
from collections.abc import Callable
from typing import Any

from gradloom import linalg, nn
from gradloom.core.tensor import Tensor
from gradloom.ir.types import float64, kind_of
from gradloom.onnx.operators.registry import Int, Ints, operator
from gradloom.onnx.operators.shapes import flatten
from gradloom.ops import cumulative, reduction
from gradloom.ops.arguments import as_axes, as_axis
from gradloom.ops.creation import full, iota, ones
from gradloom.ops.elementary import log
from gradloom.ops.elementwise import where
from gradloom.ops.gather import take_along_axis
from gradloom.ops.manipulation import along, flip, moveaxis
from gradloom.ops.products import einsum, matmul

operator("MatMul")(matmul)


def _extreme(largest: bool, x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    if x.size:
        return (x.max if largest else x.min)(axes, keepdims=keepdims)
    primitive = reduction.max_p if largest else reduction.min_p
    assert primitive.neutral is not None
    return full(x.sum(axes, keepdims=keepdims).shape, primitive.neutral(x.dtype), x.dtype)


def _widened(x: Tensor) -> Tensor:
    return x if kind_of(x.dtype) == "f" else x.astype(float64)


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "L1": lambda x, axes, keepdims: abs(x).sum(axes, keepdims=keepdims),
    "L2": lambda x, axes, keepdims: linalg.vector_norm(_widened(x), axis=axes, keepdims=keepdims),
    "LogSum": lambda x, axes, keepdims: log(_widened(x).sum(axes, keepdims=keepdims)),
    "LogSumExp": lambda x, axes, keepdims: reduction.logsumexp(_widened(x), axes, keepdims=keepdims),
    "Max": functools.partial(_extreme, True),
    "Mean": lambda x, axes, keepdims: _widened(x).mean(axes, keepdims=keepdims),
    "Min": functools.partial(_extreme, False),
    "Prod": reduction.prod,
    "Sum": reduction.sum,
    "SumSquare": lambda x, axes, keepdims: (x * x).sum(axes, keepdims=keepdims),
}


def _reduce(
    way: Callable[..., Tensor],
    x: Tensor,
    axes: Ints | None = None,
    *,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Tensor:
    named = as_axes("reduction", axes or (() if noop_with_empty_axes else None), x.ndim)
    return way(x, named, keepdims=bool(keepdims)).astype(x.dtype, copy=False)


def _position(
    way: Callable[..., Tensor], x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Tensor:
    found = way(flip(x, axis=axis) if select_last_index else x, axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - found if select_last_index else found


def _accumulate(
    way: Callable[..., Tensor], x: Tensor, axis: Int, *, exclusive: int = 0, reverse: int = 0
) -> Tensor:
    axis = as_axis("accumulation", axis, x.ndim)
    found = way(
        flip(x, axis=axis) if reverse else x, axis=axis, dtype=x.dtype, include_initial=bool(exclusive)
    )
    found = along(found, axis, 0, -1) if exclusive else found
    return flip(found, axis=axis) if reverse else found


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return moveaxis(x.argmax(axis)[..., None] == iota(x.shape[axis]), -1, axis).astype(x.dtype)


def _along_axis(way: Callable[..., Tensor], x: Tensor, *, axis: int = -1) -> Tensor:
    return way(x, axis)


def _from_axis_on(way: Callable[..., Tensor], x: Tensor, *, axis: int = 1) -> Tensor:
    return way(x, -1) if axis in (-1, x.ndim - 1) else way(flatten(x, axis=axis), -1).reshape(x.shape)


_NORMALISATIONS: dict[str, Any] = {"Softmax": nn.softmax, "LogSoftmax": nn.log_softmax, "Hardmax": _hardmax}

for _name, _way in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(functools.partial(_reduce, _way))
for _name, _way in _NORMALISATIONS.items():
    operator(_name)(functools.partial(_from_axis_on, _way))
    operator(_name, since=13)(functools.partial(_along_axis, _way))
operator("ArgMax")(functools.partial(_position, reduction.argmax))
operator("ArgMin")(functools.partial(_position, reduction.argmin))
operator("CumSum")(functools.partial(_accumulate, cumulative.cumulative_sum))
operator("CumProd")(functools.partial(_accumulate, cumulative.cumulative_prod))


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if b.ndim != 2:
        raise ValueError(f"expected a matrix as the second input, got shape {b.shape}")
    product = (a.mT if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    result = product if alpha == 1 else product * alpha
    result = result if c is None or beta == 0 else result + (c if beta == 1 else c * beta)
    return result.astype(product.dtype, copy=False)


@operator("Einsum")
def einstein_sum(*operands: Tensor, equation: str) -> Tensor:
    return einsum(equation, *operands)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    """By elimination with partial pivoting."""
    result = ones(x.shape[:-2], x.dtype)
    for size in range(x.shape[-1], 0, -1):
        best = abs(x[..., 0]).argmax(-1)[..., None, None]
        pivot = take_along_axis(x, best, -2)
        others = where(iota(size)[:, None] == best, x[..., :1, :], x)[..., 1:, :]
        result = result * where(best == 0, pivot, -pivot)[..., 0, 0]
        factors = others[..., :1] / where(pivot[..., :1] == 0, 1, pivot[..., :1])
        x = others[..., 1:] - factors * pivot[..., 1:]
    return result
