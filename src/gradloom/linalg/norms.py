"""Norms of vectors."""

import math
from typing import Any

from gradloom.core.convert import as_tensor, is_scalar, promote
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.types import float64, real_dtype
from gradloom.ops.arguments import Axes, as_axes, takes_axis
from gradloom.ops.elementary import sqrt
from gradloom.ops.elementwise import where
from gradloom.ops.logic import isfinite
from gradloom.ops.reduction import in_safe_range


@takes_axis
@rounds_once
def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    """The `ord`-norm of the elements along `axis`. Its slope at 0 is 0."""
    (x,) = promote(x, floating=True)
    axes = as_axes("vector_norm", axis, x.ndim)
    if isinstance(ord, str) or ord is None or (isinstance(ord, float) and math.isnan(ord)):
        raise ValueError(f"vector_norm: expected a number as ord, got {ord!r}; the Frobenius norm is ord=2")
    if not is_scalar(ord):  # a learned exponent
        return _general_norm(x, axes, keepdims, promote(abs(x), ord)[1])
    ord = float(ord)
    if ord == 2:
        return _euclidean_norm(x, axes, keepdims)
    if ord == math.inf and x.size:
        return abs(x).max(axes, keepdims=keepdims)
    if ord == -math.inf:
        return abs(x).min(axes, keepdims=keepdims)
    if ord == 0:
        return (x != 0).sum(axes, dtype=real_dtype(x.dtype), keepdims=keepdims)
    if ord in (1, math.inf):
        return abs(x).sum(axes, keepdims=keepdims)
    return _general_norm(x, axes, keepdims, as_tensor(ord, real_dtype(x.dtype)))


def _euclidean_norm(x: Tensor, axes: Axes, keepdims: bool) -> Tensor:
    scaled, unit = in_safe_range(x, axes)
    sizes = abs(scaled) if x.dtype.kind == "c" else scaled  # without abs, curvature at a zero stays right
    total = (sizes * sizes).sum(axes, keepdims=keepdims)
    root = where(total == 0, 0, sqrt(total))
    return as_tensor(root if unit is None else root * unit.reshape(root.shape), real_dtype(x.dtype))


def _general_norm(x: Tensor, axes: Axes, keepdims: bool, ord: Tensor) -> Tensor:
    """Taken relative to the element with the largest power, so that no power is above 1."""
    sizes, power = as_tensor(abs(x), float64), as_tensor(ord, float64)
    unit: Any = 1.0
    if x.size and not ord.ndim:
        fixed = sizes.detach()
        extreme = where(power > 0, fixed.max(axes, keepdims=True), fixed.min(axes, keepdims=True))
        unit = where((extreme > 0) & isfinite(extreme), extreme, 1)
    total = ((sizes / unit) ** power).sum(axes, keepdims=keepdims)
    vanishes = where(power > 0, total == 0, total == math.inf)
    norm = where(vanishes, 0, total ** (1 / power))
    return as_tensor(norm * unit.reshape(total.shape) if isinstance(unit, Tensor) else norm, ord.dtype)
