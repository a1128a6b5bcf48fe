"""NumPy's indexing, for reading and for writing."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, read_only, write
from gradloom.core.errors import TracingError, user_line
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.core.tracing import state
from gradloom.ir import Shape
from gradloom.ir.devices import CUDA
from gradloom.ir.formulas import field
from gradloom.ir.polynomials import Size, as_index
from gradloom.ir.ranges import Range, length, sliced, span
from gradloom.ir.sizes import example
from gradloom.ir.types import computed_dtype
from gradloom.ops.arguments import common_shape
from gradloom.ops.creation import operand
from gradloom.ops.cumulative import cumsum
from gradloom.ops.elementwise import where
from gradloom.ops.gather import (
    as_rows,
    assign_in_order,
    check_range_p,
    checked,
    gather,
    out_of_range,
    scatter_p,
    take_p,
)
from gradloom.ops.manipulation import broadcast_to, moveaxis, reshape
from gradloom.ops.selection import known, nonzero
from gradloom.ops.views import slice_p


def _is_array(item: Any) -> bool:
    return isinstance(item, Tensor | np.ndarray)


def _is_mask(item: Any) -> bool:
    return _is_array(item) and item.dtype.kind == "b"


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer | Size)


def _items(index: Any) -> list[Any]:
    """The parts of an index, with lists and bools as arrays."""

    def converted(item: Any) -> Any:
        if not isinstance(item, list | tuple | range | bool | np.bool_):
            return item
        found = operand(list(item) if isinstance(item, range) else item)
        return found if found.size else found.astype(int)

    return [converted(item) for item in (index if isinstance(index, tuple) else (index,))]


def _axes_used(item: Any) -> int:
    if _is_mask(item):
        return int(item.ndim)
    return 0 if item is None or item is Ellipsis else 1


def _spelled_out(items: list[Any], ndim: int) -> list[Any]:
    """The items with a full slice for each axis that they leave out."""
    gaps, given = [place for place, item in enumerate(items) if item is Ellipsis], sum(map(_axes_used, items))
    if len(gaps) > 1 or given > ndim:
        raise IndexError(
            f"indexing: expected at most {ndim} indices and one ellipsis, got {given} and {len(gaps)}; "
            "leave some out, or add axes with None"
        )
    place = gaps[0] if gaps else len(items)
    return [*items[:place], *[slice(None)] * (ndim - given), *items[place + 1 :]]


def _span(extent: int, item: slice) -> Range:
    try:
        return sliced(extent, item)
    except TracingError:
        raise TracingError(
            f"indexing: a slice decides a shape, so its bounds cannot be traced tensors.{user_line()}\n"
            "For n elements from a traced start, index with start + gl.arange(n)."
        ) from None


def _basic(x: Tensor, items: Sequence[Any]) -> Tensor:
    ranges: list[Range] = []
    shape = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        extent = x.shape[len(ranges)]
        if isinstance(item, slice):
            ranges.append(_span(extent, item))
            shape.append(length(ranges[-1]))
        elif not _is_integer(item):
            raise IndexError(f"indexing: expected integers, slices, arrays, None or ..., got {item!r}")
        elif -extent <= item < extent:
            ranges.append(span(as_index(item) + extent if item < 0 else as_index(item), 1))
        else:
            raise IndexError(out_of_range("indexing", len(ranges), example(extent)).format(item))
    view = bind(slice_p, x, ranges=tuple(ranges))
    return view if view.shape == tuple(shape) else reshape(view, shape)


class _Advanced(NamedTuple):
    """An index with arrays in it: they and its integers index the first axes of `view`, in order."""

    view: Tensor
    arrays: list[tuple[Any, int]]  # each with the axis of the whole tensor at which it starts
    place: int  # where their own axes go in the result

    def indices(self) -> list[Tensor]:
        """Valid integer indices, one for each axis."""
        found: list[Tensor] = []
        for item, axis in self.arrays:
            if _is_mask(item):
                found += nonzero(known("indexing by a mask", item))
            else:
                found.append(checked("indexing", item, axis, self.view.shape[len(found)]))
        return found

    def arranged(self, value: Tensor, own: Shape) -> Tensor:
        """`value` spread over what is selected, with the indices' `own` axes first."""
        rest = self.view.shape[sum(map(_axes_used, (item for item, _ in self.arrays))) :]
        spread = _fitted(value, (*rest[: self.place], *own, *rest[self.place :]))
        return moveaxis(spread, range(self.place, self.place + len(own)), range(len(own)))


def _fitted_mask(mask: Any, shape: Shape, axis: int) -> Any:
    """As in NumPy, an axis of length 0 in a mask fits any, and selects nothing."""
    if any(own not in (0, extent) for own, extent in zip(mask.shape, shape, strict=True)):
        raise IndexError(
            f"indexing: expected a mask of shape {shape} from axis {axis}, got {mask.shape}; "
            "a mask is not broadcast"
        )
    return mask if mask.size else np.zeros(shape, bool)


def _advanced(x: Tensor, items: list[Any]) -> _Advanced:
    basic: list[Any] = []
    arrays, axes = [], list[int]()
    for item in _spelled_out(items, x.ndim):
        axis, used = sum(map(_axes_used, basic)), _axes_used(item)
        if not (_is_array(item) or _is_integer(item)):
            basic.append(item)
            continue
        if _is_mask(item):
            item = _fitted_mask(item, x.shape[axis : axis + used], axis)
        arrays.append((item if used else item[None], axis))  # a 0-d mask indexes an axis that it adds
        axes += range(len(basic), len(basic) + max(used, 1))
        basic += [slice(None)] * used if used else [None]
    # As in NumPy, even an ellipsis that stands for no axis separates the indices around it.
    places = [place for place, item in enumerate(items) if _is_array(item) or _is_integer(item)]
    adjacent = places[-1] - places[0] == len(places) - 1
    return _Advanced(moveaxis(_basic(x, basic), axes, range(len(axes))), arrays, axes[0] if adjacent else 0)


@behind_method
def getitem(x: Tensor, index: Any) -> Tensor:
    """Basic indexing gives a view. Indexing by arrays of integers or bools gives a copy."""
    items = _items(index)
    if not any(map(_is_array, items)):
        return _basic(x, _spelled_out(items, x.ndim))
    selection = _advanced(x, items)
    return gather("indexing", selection.view, selection.indices(), selection.place)


def _fitted(value: Tensor, shape: Shape) -> Tensor:
    if value.shape == shape:
        return value
    extra = max(0, value.ndim - len(shape))
    sizes = zip(reversed(value.shape), reversed((1,) * extra + shape), strict=False)
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"assignment: expected a value that broadcasts to the shape {shape}, got {value.shape}; "
            "reshape the value, or change the index"
        )
    return broadcast_to(reshape(value, value.shape[extra:]) if extra else value, shape)


@behind_method
def setitem(x: Tensor, index: Any, value: TensorLike) -> None:
    """Of repeated indices the last wins, and alone gets a gradient."""
    if index is ...:  # as in every optimiser's step, which needs no view
        write(x, _fitted(operand(value, x.dtype), x.shape))
        return
    items, source = _items(index), operand(value, x.dtype)
    if not any(map(_is_array, items)):
        target = _basic(x, _spelled_out(items, x.ndim))
        write(target, _fitted(source, target.shape))
        return
    selection = _advanced(x, items)
    if sum(map(_is_array, items)) == sum(map(_is_mask, items)) == 1:
        _write_masked(selection, source)
        return
    view, indices = selection.view, selection.indices()
    rows = selection.arranged(source, common_shape("assignment", *(index.shape for index in indices)))
    if state.trace is not None or any(t.device == CUDA for t in (view, rows, *indices)):
        write(view, reshape(bind(scatter_p, *as_rows("assignment", view, indices), rows), view.shape))
    elif view._array().flags.writeable:  # in place, so that the cost is that of the rows alone
        assign_in_order(view._array(), [index._array() for index in indices], rows._array())
    else:
        raise read_only()


def _write_masked(selection: _Advanced, source: Tensor) -> None:
    """One mask, with any integers. No shape here depends on its contents, so it compiles."""
    (mask,) = (as_tensor(item) for item, _ in selection.arrays if _is_mask(item))
    parts = ([slice(None)] * mask.ndim if _is_mask(item) else [item] for item, _ in selection.arrays)
    view = selection.view[tuple(itertools.chain(*parts))]
    selection = _Advanced(view, [(mask, 0)], selection.place)
    from_end = view.ndim - mask.ndim - selection.place + 1
    count = source.shape[-from_end] if source.ndim >= from_end else 1
    rows = selection.arranged(source, (count,))
    if count == 1:
        new = rows[0]
    else:
        message = (
            f"assignment: got {field(count)} values for a mask that selects {{}}; "
            "give one for each, or one for all"
        )
        bind(check_range_p, mask.sum(), low=count, high=count + 1, message=message, error=ValueError)
        new = bind(take_p, rows, reshape(cumsum(mask) - 1, mask.shape))
    write(view, where(reshape(mask, (*mask.shape, *[1] * (view.ndim - mask.ndim))), new, view))


@behind_method
def write_result(target: Tensor, result: Tensor, name: str) -> None:
    """Finish an in-place operator, which may change neither the shape nor the kind of number."""
    if result.shape != target.shape:
        raise ValueError(
            f"in-place {name}: expected a result of shape {target.shape}, got {result.shape}; "
            "use the plain operator to make a new tensor"
        )
    if not np.can_cast(computed_dtype(result.dtype), computed_dtype(target.dtype), "same_kind"):
        raise TypeError(
            f"in-place {name}: cannot store a {result.dtype} result in a {target.dtype} tensor; "
            "use the plain operator, or convert with astype() first"
        )
    write(target, as_tensor(result, target.dtype))
