"""Running sums and products along an axis, and differences, which undo the sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array, Kind, Primitive
from gradloom.ir.settings import AlongAxis
from gradloom.ir.types import accumulator_dtype, as_dtype, bool_, is_inexact, total_dtype
from gradloom.ops.arguments import as_axis, as_integer, takes_axis
from gradloom.ops.creation import device_for, full
from gradloom.ops.elementwise import scale_p
from gradloom.ops.gaps import without_gaps
from gradloom.ops.manipulation import along, broadcast_to, concat, flip, moveaxis, ravel
from gradloom.ops.rules import leading, linear, next_axis


def _running(function: Any) -> Any:
    def reference(x: Array, *, axis: int) -> Any:
        return function(x, axis, accumulator_dtype(x.dtype)).astype(x.dtype)

    return reference


cumulative_sum_p: Primitive = Primitive(
    "cumulative_sum",
    Kind.OPAQUE,
    settings=AlongAxis,
    shape=lambda x, axis: x,
    reference=_running(np.cumsum),
    scalar=lambda a, b: a + b,
    derivative=linear("cumulative_sum"),
    transpose=lambda y, x, axis: [flip(bind(cumulative_sum_p, flip(y, axis=axis), axis=axis), axis=axis)],
    batch=leading("cumulative_sum", axis=next_axis),
)


def _recurrence(factors: Tensor, terms: Tensor) -> Tensor:
    """y[i] = factors[i] * y[i - 1] + terms[i]. Solving the odd places first keeps the work linear."""
    result, count = terms.copy(), len(terms)
    if count > 1:
        paired = bind(scale_p, terms[:-1:2], factors[1::2]) + terms[1::2]
        result[1::2] = odd = _recurrence(factors[:-1:2] * factors[1::2], paired)
        result[2::2] = bind(scale_p, odd[: (count - 1) // 2], factors[2::2]) + terms[2::2]
    return result


def _product_rule(tangents: Sequence[Tensor], result: Tensor, x: Tensor, *, axis: int) -> Tensor:
    """It divides by nothing, so it holds at zeros. Partial products are as wide as those of the op itself."""
    tangent, wide = (as_tensor(t, accumulator_dtype(x.dtype)) for t in (tangents[0], x))
    products = result if wide.dtype == x.dtype else bind(cumulative_prod_p, wide, axis=axis)
    terms = bind(scale_p, tangent, along(_led_by(1, products, axis), axis, 0, -1))
    slopes = _recurrence(moveaxis(wide, axis, 0), moveaxis(terms, axis, 0))
    return as_tensor(moveaxis(slopes, 0, axis), x.dtype)


cumulative_prod_p: Primitive = Primitive(
    "cumulative_prod",
    Kind.OPAQUE,
    settings=AlongAxis,
    shape=lambda x, axis: x,
    reference=_running(np.cumprod),
    scalar=lambda a, b: a * b,
    derivative=_product_rule,
    batch=leading("cumulative_prod", axis=next_axis),
)


def _led_by(number: int, x: Tensor, axis: int) -> Tensor:
    return concat(
        [full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), number, x.dtype, device=device_for(x)), x],
        axis=axis,
    )


def as_summand(x: TensorLike, dtype: Any) -> Tensor:
    """`x` in the dtype of its sum or product. Python's numbers go to that dtype directly."""
    if dtype is not None and is_inexact(as_dtype(dtype)):
        return as_tensor(x, as_dtype(dtype))
    x = as_tensor(x)
    return as_tensor(x, total_dtype(x.dtype, dtype))


def _accumulate(
    primitive: Primitive, neutral: int, x: TensorLike, axis: int | None, dtype: Any, include_initial: bool
) -> Tensor:
    x = as_summand(x, dtype)
    if axis is None and x.ndim > 1:
        raise ValueError(f"{primitive.name}: expected an axis for the shape {x.shape}, got None; pass axis=")
    x = x if x.ndim else x[None]
    if x.dtype == bool_:
        raise TypeError(f"{primitive.name}: expected a numeric dtype, got bool; leave dtype= out")
    axis = as_axis(primitive.name, axis or 0, x.ndim)
    result = bind(primitive, without_gaps(x, [axis], neutral), axis=axis)
    return _led_by(neutral, result, axis) if include_initial else result


@takes_axis
def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The sum up to each element. With `include_initial`, a zero comes first."""
    return _accumulate(cumulative_sum_p, 0, x, axis, dtype, include_initial)


@takes_axis
def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The product up to each element. With `include_initial`, a one comes first."""
    return _accumulate(cumulative_prod_p, 1, x, axis, dtype, include_initial)


@behind_method
@takes_axis
def cumsum(x: TensorLike, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """NumPy's form of `cumulative_sum`, which flattens when it has no axis."""
    return cumulative_sum(ravel(as_summand(x, dtype)) if axis is None else x, axis=axis, dtype=dtype)


@behind_method
@takes_axis
def cumprod(x: TensorLike, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """NumPy's form of `cumulative_prod`, which flattens when it has no axis."""
    return cumulative_prod(ravel(as_summand(x, dtype)) if axis is None else x, axis=axis, dtype=dtype)


@takes_axis
def diff(
    x: TensorLike,
    /,
    n: int = 1,
    axis: int = -1,
    *,
    prepend: TensorLike | None = None,
    append: TensorLike | None = None,
) -> Tensor:
    """The differences between neighbours, taken `n` times."""
    parts = promote(*(part for part in (prepend, x, append) if part is not None))
    x, n = as_tensor(x), as_integer("diff", "n", n)
    axis = as_axis("diff", axis, x.ndim)
    if n < 0:
        raise ValueError(f"diff: expected an order n of zero or more, got {n}")
    if n == 0:  # NumPy and PyTorch then add nothing at the ends
        return x.copy()
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis=axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = along(x, axis, 1, None), along(x, axis, 0, -1)
        x = later != earlier if x.dtype == bool_ else later - earlier
    return x
