"""Sorting, and selecting and searching by order. NaN is larger than any number."""

from typing import Any, Literal, NamedTuple

import numpy as np

from gradloom.codegen import Expr, Grid, Ref
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array, Kind, Primitive, Type
from gradloom.ir.devices import on_gpu
from gradloom.ir.settings import Settings
from gradloom.ir.sizes import estimate
from gradloom.ir.types import int64
from gradloom.ops.arguments import as_axis, as_size, require_real, takes_axis
from gradloom.ops.gather import as_indices, pick_along, take
from gradloom.ops.manipulation import moveaxis, ravel
from gradloom.ops.rules import leading, no_slope


def _argsort(x: Array, *, count: int, descending: bool) -> Any:
    if x.dtype.kind == "f" and on_gpu(x):  # CuPy sorts a vector by its bits, so the sign of a NaN would count
        x = np.where(np.isnan(x), np.nan, x)
    if descending:  # sorting the reverse, and reversing that, keeps ties in order
        order = x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")
        return order[..., ::-1][..., :count].astype(int64)
    return np.argsort(x, kind="stable")[..., :count].astype(int64)


class Sorting(Settings):
    count: int
    descending: bool


# The first `count` of the positions that sort the last axis, with ties in their given order.
argsort_p = Primitive(
    "argsort",
    Kind.OPAQUE,
    settings=Sorting,
    shape=lambda x, count, descending: Type((*x.shape[:-1], count), int64),
    reference=_argsort,
    derivative=no_slope,
    batch=leading("argsort"),
)


def _ranked(
    name: str, x: Tensor, axis: int, descending: bool, count: int | None = None
) -> tuple[Tensor, int]:
    require_real(name, x)
    axis = as_axis(name, axis, x.ndim)
    count = x.shape[axis] if count is None else count
    if not 0 <= count <= x.shape[axis]:
        raise ValueError(
            f"{name}: expected k from 0 to {x.shape[axis]}, the size of axis {axis}, got {count}; "
            "use a smaller k or another axis"
        )
    order = bind(argsort_p, moveaxis(x, axis, -1), count=count, descending=bool(descending))
    return order if axis == x.ndim - 1 else moveaxis(order, -1, axis).copy(), axis


@behind_method
@takes_axis
def argsort(
    x: TensorLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True
) -> Tensor:
    """The positions that sort `x`. Ties always keep their order."""
    if axis is None:
        x, axis = ravel(x), 0
    return _ranked("argsort", as_tensor(x), axis, descending)[0]


@takes_axis
def sort(x: TensorLike, /, axis: int | None = -1, *, descending: bool = False, stable: bool = True) -> Tensor:
    if axis is None:
        x, axis = ravel(x), 0
    x = as_tensor(x)
    return pick_along("sort", x, *_ranked("sort", x, axis, descending))


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


@takes_axis
def topk(x: TensorLike, k: int | Tensor, axis: int = -1, largest: bool = True) -> TopK:
    """The `k` largest or smallest elements, in order, and their positions. The lower position wins a tie."""
    x = as_tensor(x)
    indices, axis = _ranked("topk", x, axis, largest, as_size(k))
    return TopK(pick_along("topk", x, indices, axis), indices)


class Searching(Settings):
    side: Literal["left", "right"]


def _precedes(a: Expr, b: Expr) -> Expr:
    """In NumPy's order, which puts NaN last."""
    return (a < b) | (b.is_nan() & ~a.is_nan())


def _bisect(grid: Grid, ordered: Ref, x: Ref, places: Ref, *, side: str) -> None:
    builder, (count,) = grid.builder, ordered.shape
    for index in grid.parallel(x.shape, work=64 * estimate(count).bit_length()):
        wanted, low, high = x[index], builder.variable(0), builder.variable(count)
        with builder.loop() as loop:
            loop.leave_if(low.value >= high.value)
            middle = (low.value + high.value) >> 1
            if side == "left":
                beyond = _precedes(ordered[middle], wanted)
            else:
                beyond = ~_precedes(wanted, ordered[middle])
            low.value, high.value = beyond.select(middle + 1, low.value), beyond.select(high.value, middle)
        places[index] = low.value


searchsorted_p: Primitive = Primitive(
    "searchsorted",
    Kind.OPAQUE,
    settings=Searching,
    shape=lambda ordered, x, side: Type(x.shape, int64),
    reference=lambda ordered, x, side: np.searchsorted(ordered, x, side).astype(int64),
    kernel=_bisect,
    derivative=no_slope,
    batch=lambda batched, ordered, x, side: (
        None if batched[0] else bind(searchsorted_p, ordered, x, side=side)
    ),
)


def searchsorted(
    x1: TensorLike,
    x2: TensorLike,
    /,
    side: Literal["left", "right"] = "left",
    sorter: TensorLike | None = None,
) -> Tensor:
    """Where each of `x2` belongs in the ascending vector `x1`, or in `x1[sorter]`."""
    ordered, wanted = promote(x1, [x2] if isinstance(x2, int) else x2)  # in a list, it may be out of range
    wanted = wanted[0] if isinstance(x2, int) else wanted
    require_real("searchsorted", ordered)
    if ordered.ndim != 1 or side not in ("left", "right"):
        raise ValueError(
            f"searchsorted: expected a vector to search and side='left' or 'right', "
            f"got shape {ordered.shape} and {side!r}"
        )
    if sorter is not None:
        positions = ravel(as_indices("searchsorted", sorter))
        if positions.shape != ordered.shape:
            raise ValueError(
                f"searchsorted: expected a sorter with a position for each of {len(ordered)} elements, "
                f"got {len(positions)}; make it with gl.argsort"
            )
        ordered = take(ordered, positions)
    return bind(searchsorted_p, ordered, wanted, side=side)
