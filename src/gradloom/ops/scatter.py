"""Scatters that keep the maximum, the minimum, the product or the mean of what meets at each place."""

import functools

import numpy as np

from gradloom.codegen import arithmetic
from gradloom.core.dispatch import bind
from gradloom.core.narrow import rounds_once
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Primitive
from gradloom.ir.types import int64, is_inexact
from gradloom.ops.arguments import require_real, takes_axis
from gradloom.ops.creation import full, ones, zeros
from gradloom.ops.elementwise import scale_p, where
from gradloom.ops.gather import scatter_add_p, scatter_along, scatter_primitive, take_p
from gradloom.ops.logic import isnan
from gradloom.ops.reduction import max_p, min_p, prod_p, sum_p
from gradloom.ops.rules import Tangents, zeros_of


def _summed(tangents: Tangents, indices: Tensor, slopes: tuple[Tensor, Tensor]) -> Tensor:
    """The table's and the rows' tangents, each times its slope."""
    of_table, _, of_rows = tangents
    total = zeros_of(slopes[0].type) if of_table is None else bind(scale_p, of_table, slopes[0])
    return (
        total if of_rows is None else bind(scatter_add_p, total, indices, bind(scale_p, of_rows, slopes[1]))
    )


def _share_among_ties(
    tangents: Tangents, result: Tensor, table: Tensor, indices: Tensor, rows: Tensor
) -> Tensor:
    stays = ((table == result) | isnan(table)).astype(table.dtype)
    wins = ((rows == bind(take_p, result, indices)) | isnan(rows)).astype(table.dtype)
    ties = bind(scatter_add_p, stays, indices, wins)
    return _summed(tangents, indices, (stays / ties, wins / bind(take_p, ties, indices)))


def _product_of_others(tangents: Tangents, _: Tensor, table: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """Zeros are set apart, so that nothing is divided by one."""

    def parts(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return where(x == 0, 1, x), (x == 0).astype(int64), where(x == 0, x, 0)

    def slope(x: Tensor, product: Tensor, count: Tensor, zero: Tensor) -> Tensor:
        factor, is_zero, own_zero = parts(x)
        others = count - is_zero
        # One other zero stays a factor, for the sake of second derivatives.
        return product / factor * where(others == 0, 1, where(others == 1, zero - own_zero, 0))

    ways = scatter_prod_p, scatter_add_p, scatter_add_p
    totals = [bind(way, a, indices, b) for way, a, b in zip(ways, parts(table), parts(rows), strict=True)]
    at_rows = [bind(take_p, total, indices) for total in totals]
    return _summed(tangents, indices, (slope(table, *totals), slope(rows, *at_rows)))


scatter_max_p = scatter_primitive(
    "scatter_max", np.maximum.at, arithmetic.maximum, derivative=_share_among_ties
)
scatter_min_p = scatter_primitive(
    "scatter_min", np.minimum.at, arithmetic.minimum, derivative=_share_among_ties
)
scatter_prod_p: Primitive = scatter_primitive(
    "scatter_prod",
    np.multiply.at,
    lambda old, new: old & new if old.dtype.kind == "b" else old * new,
    derivative=_product_of_others,
)

# Each way to reduce: its scatter, and the reduction whose neutral element it shares.
_REDUCTIONS = {
    "sum": (scatter_add_p, sum_p),
    "mean": (scatter_add_p, sum_p),
    "prod": (scatter_prod_p, prod_p),
    "amax": (scatter_max_p, max_p),
    "amin": (scatter_min_p, min_p),
}


def reduce_rows(
    table: Tensor, indices: Tensor, rows: Tensor, reduce: str, include_self: bool = True
) -> Tensor:
    """`scatter_reduce` of whole rows, at indices that are known to be valid."""
    scatter, reduction = _REDUCTIONS[reduce]
    if reduce in ("amax", "amin"):
        require_real("scatter_reduce", table)
    if include_self and reduce != "mean":
        return bind(scatter, table, indices, rows)
    counts = bind(scatter_add_p, zeros(table.shape[0], int64), indices, ones(indices.shape, int64))
    counts = counts.reshape(table.shape[0], *[1] * (table.ndim - 1))
    if not include_self:
        assert reduction.neutral is not None
        table = where(counts > 0, full((), reduction.neutral(table.dtype), table.dtype), table)
    result = bind(scatter, table, indices, rows)
    if reduce != "mean":
        return result
    counts = counts + 1 if include_self else counts.clip(1)
    return (
        result / counts.astype(table.dtype)
        if is_inexact(table.dtype)
        else (result // counts).astype(table.dtype)
    )


@takes_axis
@beside_operands
@rounds_once
def scatter_reduce(
    x: TensorLike,
    indices: TensorLike,
    values: TensorLike,
    /,
    reduce: str,
    axis: int = 0,
    *,
    include_self: bool = True,
) -> Tensor:
    """`scatter_add`, by "sum", "mean", "prod", "amax" or "amin". Ties share the gradient.

    Without `include_self`, a place that gets any value forgets what `x` had there.
    """
    if not isinstance(reduce, str) or reduce not in _REDUCTIONS:
        raise ValueError(
            f"scatter_reduce: expected (x, indices, values, reduce, axis), with a reduce among "
            f"{list(_REDUCTIONS)}, got {reduce if isinstance(reduce, str) else type(reduce).__name__!r}"
        )
    change = functools.partial(reduce_rows, reduce=reduce, include_self=include_self)
    return scatter_along("scatter_reduce", change, x, indices, values, axis)
