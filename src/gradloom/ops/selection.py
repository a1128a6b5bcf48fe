"""Ops whose results' shapes depend on the data. Under `jit`, that data must be known while tracing."""

from typing import NamedTuple

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import constant
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array
from gradloom.ir.polynomials import Size
from gradloom.ir.sizes import example
from gradloom.ir.types import int64
from gradloom.ops.arguments import as_axis, takes_axis
from gradloom.ops.creation import device_for, on_device
from gradloom.ops.gather import take
from gradloom.ops.manipulation import broadcast_to, expand_dims, ravel, reshape


def known(name: str, x: TensorLike) -> Array:
    """The contents of `x`, which decide a shape. A NumPy array or a list is known in any trace."""
    if isinstance(x, Tensor):
        return x._contents(f"{name}, whose result's shape depends on the data,")
    return np.asarray(x)


def _indices(array: Array, x: TensorLike) -> Tensor:
    indices = constant(np.array(array, int64))
    return on_device(indices, device_for(x)) if isinstance(x, Tensor) else indices


@behind_method
def nonzero(x: TensorLike, /) -> tuple[Tensor, ...]:
    """For each axis, the positions along it of the elements that are not zero."""
    contents = known("nonzero", x)
    if not contents.ndim:
        raise ValueError("nonzero: expected one or more axes, got a 0-d tensor; add one with x[None]")
    return tuple(_indices(positions, x) for positions in np.nonzero(contents))


@behind_method
@takes_axis
def repeat(x: TensorLike, repeats: TensorLike, /, axis: int | None = None) -> Tensor:
    """Each element several times in a row, as in NumPy. One count for all needs no contents."""
    x = ravel(x) if axis is None else as_tensor(x)
    counts = known("repeat", example(repeats) if isinstance(repeats, Size) else repeats)
    axis = as_axis("repeat", axis or 0, x.ndim)
    before, extent, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    whole = counts.dtype.kind in "iu" or not counts.size
    if not whole or counts.shape not in ((), (1,), (extent,)) or np.any(counts < 0):
        raise ValueError(
            f"repeat: expected one count of zero or more, or {extent} of them, got {counts}; "
            "to repeat the whole tensor, use gl.tile"
        )
    if counts.size != 1:
        return take(x, _indices(np.repeat(np.arange(extent), counts.astype(int64)), x), axis)
    count = repeats if isinstance(repeats, Size) else counts.item()
    spread = broadcast_to(expand_dims(x, axis + 1), (*before, extent, count, *after))
    return reshape(spread, (*before, extent * count, *after), copy=True)


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


def unique_all(x: TensorLike, /) -> UniqueAll:
    """The distinct values in order, where each first occurs, which each element is, and how many each has."""
    first, inverse, counts = (_indices(part, x) for part in np.unique_all(known("unique", x))[1:])
    return UniqueAll(take(x, first), first, inverse, counts)


def unique_counts(x: TensorLike, /) -> UniqueCounts:
    found = unique_all(x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: TensorLike, /) -> UniqueInverse:
    found = unique_all(x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: TensorLike, /) -> Tensor:
    return unique_all(x).values
