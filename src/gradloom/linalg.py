"""Norms. The rest of the Array API's `linalg` extension is absent."""

import math
from typing import Any

from gradloom.core.convert import as_tensor, is_scalar, promote
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ops.arguments import Axes, as_axes, takes_axis
from gradloom.ops.elementary import sqrt
from gradloom.ops.elementwise import where

__all__ = ["vector_norm"]


@takes_axis
def vector_norm(x: TensorLike, /, *, axis: Axes = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    """The `ord`-norm of the elements along `axis`. Its slope at 0 is 0."""
    (x,) = promote(x, floating=True)
    axes = as_axes("vector_norm", axis, x.ndim)
    if not is_scalar(ord):  # a learned exponent
        total = (abs(x) ** ord).sum(axes, keepdims=keepdims)
        return where(total == 0, 0, total ** (1 / as_tensor(ord)))
    ord = float(ord)
    sizes = x if ord == 2 and x.dtype.kind == "f" else abs(x)  # without abs, curvature at a zero stays right
    if ord == -math.inf or (ord == math.inf and x.size):
        return (sizes.max if ord > 0 else sizes.min)(axes, keepdims=keepdims)
    if ord == 0:
        return (sizes != 0).sum(axes, dtype=sizes.dtype, keepdims=keepdims)
    if ord in (1, math.inf):
        return sizes.sum(axes, keepdims=keepdims)
    total = (sizes**ord).sum(axes, keepdims=keepdims)
    return where(total == (0 if ord > 0 else math.inf), 0, sqrt(total) if ord == 2 else total ** (1 / ord))
