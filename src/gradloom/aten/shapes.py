"""Rules for views, new tensors, joining and indexing."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from gradloom import nn
from gradloom.aten.elementwise import scaled
from gradloom.aten.registry import Casting, rule
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Type
from gradloom.ir.types import float64, int64, is_inexact
from gradloom.ops import creation, manipulation, patterns
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.gather import as_rows, checked, grid, scatter_add, scatter_add_p, scatter_p, take
from gradloom.ops.manipulation import broadcast_to, moveaxis, reshape
from gradloom.ops.scatter import scatter_reduce
from gradloom.ops.selection import repeat

_LAST = 2**63 - 1


def _along(axis: int, x: Tensor, index: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % x.ndim), index)


rule("alias", "detach", "lift_fresh", "contiguous", "resolve_conj", "resolve_neg")(lambda x: x)
rule("to.dtype", "to.dtype_layout", "to.device", "_to_copy")(lambda x: x)
rule("clone", "lift_fresh_copy")(lambda x: x.copy())
rule("copy")(lambda x, src: broadcast_to(as_tensor(src, x.dtype), x.shape).copy())
rule("copy_")(lambda x, src: x)  # the interpreter makes the write


# Their arguments say nothing that the result's shape does not.
_SHAPING = "size", "sizes", "shape", "dim", "start_dim", "end_dim"


@rule("view.default", "_unsafe_view", "reshape", "flatten.using_ints", "unflatten.int", ignoring=_SHAPING)
@rule("squeeze", "unsqueeze", ignoring=_SHAPING)
def _reshape(x: Tensor, result: Type) -> Tensor:
    return reshape(x, result.shape)


rule("expand", ignoring=_SHAPING)(lambda x, result: broadcast_to(x, result.shape))
rule("permute")(lambda x, dims: manipulation.permute_dims(x, dims))
rule("transpose.int")(lambda x, dim0, dim1: manipulation.swapaxes(x, dim0, dim1) if x.ndim else x)
rule("t")(lambda x: x.T)
rule("select.int")(lambda x, dim, index: x[_along(dim, x, index)])
rule("diagonal.default")(lambda x, offset, dim1, dim2: patterns.diagonal(x, offset, dim1, dim2))
rule("flip")(lambda x, dims: manipulation.flip(x, axis=dims).copy() if x.ndim else x.copy())
rule("tril")(lambda x, diagonal: patterns.tril(x, diagonal))
rule("triu")(lambda x, diagonal: patterns.triu(x, diagonal))
rule("repeat")(lambda x, repeats: patterns.tile(x, repeats))
rule("repeat_interleave.self_int")(lambda x, repeats, dim: repeat(x, repeats, dim))
rule("unbind.int")(lambda x, dim: manipulation.unstack(x, axis=dim))
rule("stack", casting=Casting.RESULT)(lambda tensors, dim: manipulation.stack(tensors, dim))
rule("pad", when=lambda mode, **_: mode == "constant")(
    lambda x, pad, mode, value: nn.pad(x, pad, mode, value)
)
rule("constant_pad_nd")(lambda x, pad, value: nn.pad(x, pad, "constant", value))


@rule("slice.Tensor")
def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x[_along(dim, x, slice(start, None if type(end) is int and end == _LAST else end, step))]


@rule("split_with_sizes", "unsafe_split_with_sizes")
def _split(x: Tensor, split_sizes: Sequence[int], dim: int) -> list[Tensor]:
    ends = itertools.pairwise(itertools.accumulate(split_sizes, initial=0))
    return [x[_along(dim, x, slice(*pair))] for pair in ends]


@rule("unfold")
def _unfold(x: Tensor, dimension: int, size: int, step: int, result: Type) -> Tensor:
    if not x.ndim:
        return x[None][:size]
    axis = dimension % x.ndim
    return moveaxis(take(x, iota(result.shape[axis])[:, None] * step + iota(size), axis), axis + 1, -1)


def _is_whole(self: Any, **_: Any) -> bool:
    """Whether its elements are all of its memory, in order."""
    return bool(
        self.is_contiguous() and self.untyped_storage().nbytes() == self.numel() * self.element_size()
    )


@rule("as_strided", when=_is_whole)
def _as_strided(x: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None) -> Tensor:
    lines = grid(size, iota(0), -1)
    return take(
        x,
        functools.reduce(
            operator.add, map(operator.mul, lines, stride), as_tensor(storage_offset or 0, int64)
        ),
    )


@rule("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    return patterns.roll(x, shifts, dims) if dims and x.ndim else patterns.roll(x, shifts[0])


@rule("cat.default")
def _concatenate(tensors: Sequence[Tensor], dim: int, result: Type) -> Tensor:
    # An empty vector joins anything.
    parts = [as_tensor(x, result.dtype) for x in tensors if x.ndim == len(result.shape)]
    return manipulation.concat(parts, dim)


@rule("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", ignoring=_SHAPING)
def _zeros(_: Any, result: Type) -> Tensor:
    return creation.zeros(*result)


@rule("ones", "ones_like", "new_ones", ignoring=_SHAPING)
def _ones(_: Any, result: Type) -> Tensor:
    return creation.ones(*result)


@rule("full", "full_like", "new_full", "fill", ignoring=_SHAPING)
def _full(_: Any, result: Type, fill_value: Any = None, value: Any = None) -> Tensor:
    return broadcast_to(
        as_tensor(value if fill_value is None else fill_value, result.dtype), result.shape
    ).copy()


rule("scalar_tensor")(lambda value, result: as_tensor(value, result.dtype))
rule("eye")(lambda n, result, m=None: creation.eye(*result.shape, dtype=result.dtype))
rule("arange.default")(lambda end, result: iota(result.shape[0]))


@rule("arange.start", "arange.start_step")
def _arange(start: Any, end: Any, result: Type, step: Any = 1) -> Any:
    counts = iota(result.shape[0])
    return scaled(counts.astype(float64) if is_inexact(result.dtype) else counts, step) + start


@rule("linspace.default")
def _linspace(start: Any, end: Any, steps: int) -> Any:
    return start + iota(steps).astype(float64) * ((end - start) / max(steps - 1, 1))


def _index(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if x is None else x for x in indices)


def _masks(indices: Sequence[Any]) -> int:
    return sum(x is not None and x.dtype in (torch.bool, torch.uint8) for x in indices)


rule("index.Tensor", "_unsafe_index", when=lambda indices, **_: not _masks(indices))(
    lambda x, indices: x[_index(indices)]
)
rule("index_select")(lambda x, dim, index: take(x, index.reshape(-1), dim))
rule("take")(lambda x, index: take(x, index))


def _can_put(indices: Sequence[Any], accumulate: bool, **_: Any) -> bool:
    return not _masks(indices) or (not accumulate and sum(x is not None for x in indices) == 1)


@rule("index_put", "_unsafe_index_put", when=_can_put)
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    if accumulate:
        places = iota(x.size).reshape(x.shape)[_index(indices)]
        return bind(scatter_add_p, x.reshape(-1), places, broadcast_to(values, places.shape)).reshape(x.shape)
    changed = x.copy()
    changed[_index(indices)] = values
    return changed


def _elements(name: str, x: Tensor, dim: int, index: Tensor) -> tuple[Tensor, Tensor]:
    """`x` as a vector, and the places in it that the index names along `dim`."""
    index, axis = index if index.ndim else index[None], dim % x.ndim
    return as_rows(name, x, grid(index.shape, checked(name, index, axis, x.shape[axis]), axis))


@rule("gather.default", when=lambda self, index, **_: max(self.ndim, 1) == max(index.ndim, 1))
def _gather(x: Tensor, dim: int, index: Tensor) -> Tensor:
    return take(*_elements("gather", x, dim, index))


def _scatter(
    primitive: Any, x: Tensor, dim: int, index: Tensor, src: Any = None, value: Any = None
) -> Tensor:
    table, places = _elements("scatter", x, dim, index)
    rows = as_tensor(value, x.dtype) if src is None else src[tuple(map(slice, index.shape))]
    return bind(primitive, table, places, broadcast_to(rows, places.shape)).reshape(x.shape)


rule("scatter.src", "scatter.value")(functools.partial(_scatter, scatter_p))
rule("scatter_add.default")(functools.partial(_scatter, scatter_add_p))


@rule("index_add.default")
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any) -> Tensor:
    return scatter_add(x, index.reshape(-1), scaled(source, alpha), dim)


@rule("scatter_reduce.two")
def _scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> Tensor:
    table, places = _elements("scatter_reduce", x, dim, index)
    rows = src[tuple(map(slice, index.shape))].reshape(-1)
    return scatter_reduce(table, places.reshape(-1), rows, reduce, include_self=include_self).reshape(x.shape)


@rule("index_reduce")
def _index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, include_self: bool
) -> Tensor:
    return scatter_reduce(x, index.reshape(-1), source, reduce, dim, include_self=include_self)


@rule("diagonal_scatter")
def _diagonal_scatter(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    places = patterns.diagonal(iota(x.size).reshape(x.shape), offset, dim1, dim2)
    return bind(scatter_p, x.reshape(-1), places, src).reshape(x.shape)


@rule("slice_scatter")
def _slice_scatter(x: Tensor, src: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    changed = x.copy()
    _slice(changed, dim, start, end, step)[...] = src
    return changed


@rule("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor, result: Type) -> Tensor:
    mask = broadcast_to(mask, result.shape)
    places = (mask.reshape(-1).cumsum() - 1).reshape(result.shape)
    return where(mask, take(source, where(mask, places, 0)), x)
