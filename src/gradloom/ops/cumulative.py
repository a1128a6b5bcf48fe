"""Running sums and products along an axis, and differences, which undo the sums."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array, Kind, Primitive
from gradloom.ir.settings import AlongAxis
from gradloom.ir.types import accumulator_dtype, bool_, total_dtype
from gradloom.ops.arguments import as_axis, takes_axis
from gradloom.ops.creation import full, home
from gradloom.ops.elementwise import scale_p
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
    """It divides by nothing, so it holds at zeros."""
    terms = bind(scale_p, tangents[0], along(_led_by(1, result, axis), axis, 0, -1))
    return moveaxis(_recurrence(moveaxis(x, axis, 0), moveaxis(terms, axis, 0)), 0, axis)


cumulative_prod_p = Primitive(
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
        [full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), number, x.dtype, device=home(x)), x], axis=axis
    )


def _accumulate(
    primitive: Primitive, x: TensorLike, axis: int | None, dtype: Any, first: int | None
) -> Tensor:
    x = as_tensor(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"{primitive.name}: expected an axis for the shape {x.shape}, got None; pass axis=")
    x = as_tensor(x if x.ndim else x[None], total_dtype(x.dtype, dtype))
    if x.dtype == bool_:
        raise TypeError(f"{primitive.name}: expected a numeric dtype, got bool; leave dtype= out")
    axis = as_axis(primitive.name, axis or 0, x.ndim)
    result = bind(primitive, x, axis=axis)
    return result if first is None else _led_by(first, result, axis)


@takes_axis
def cumulative_sum(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The sum up to each element. With `include_initial`, a zero comes first."""
    return _accumulate(cumulative_sum_p, x, axis, dtype, 0 if include_initial else None)


@takes_axis
def cumulative_prod(
    x: TensorLike, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The product up to each element. With `include_initial`, a one comes first."""
    return _accumulate(cumulative_prod_p, x, axis, dtype, 1 if include_initial else None)


@behind_method
@takes_axis
def cumsum(x: TensorLike, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """NumPy's form of `cumulative_sum`, which flattens when it has no axis."""
    return cumulative_sum(ravel(x) if axis is None else x, axis=axis, dtype=dtype)


@behind_method
@takes_axis
def cumprod(x: TensorLike, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """NumPy's form of `cumulative_prod`, which flattens when it has no axis."""
    return cumulative_prod(ravel(x) if axis is None else x, axis=axis, dtype=dtype)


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
    x = as_tensor(x)
    axis = as_axis("diff", axis, x.ndim)
    if n < 0:
        raise ValueError(f"diff: expected an order n of zero or more, got {n}")
    parts = promote(*(part for part in (prepend, x, append) if part is not None))
    edge = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    x = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis=axis)
    for _ in range(min(n, x.shape[axis])):
        later, earlier = along(x, axis, 1, None), along(x, axis, 0, -1)
        x = later != earlier if x.dtype == bool_ else later - earlier
    return x
