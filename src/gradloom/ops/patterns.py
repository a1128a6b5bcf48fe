"""Placing a tensor's elements in a pattern: padded, tiled, rolled, or on and about a diagonal."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Number, Tensor, TensorLike, behind_method
from gradloom.ir import Shape
from gradloom.ir.sizes import example
from gradloom.ir.substitution import sizes_in, with_sizes
from gradloom.ops.arguments import (
    Axes,
    ShapeLike,
    as_axes,
    as_axis,
    as_integer,
    as_shape,
    integers,
    takes_axis,
)
from gradloom.ops.arithmetic import minimum
from gradloom.ops.creation import device_for, full, iota, zeros
from gradloom.ops.elementwise import where
from gradloom.ops.gather import take_p
from gradloom.ops.manipulation import along, broadcast_to, concat, matrices, moveaxis, ravel, reshape

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def pad(x: TensorLike, pad_width: Any, mode: str = "constant", *, constant_values: TensorLike = 0) -> Tensor:
    """`x` with a border, as in NumPy: `pad_width` is a `(before, after)` for each axis, or one for all."""
    x, given = as_tensor(x), np.asarray(with_sizes(pad_width, example))
    fits = given.shape[-2:-1] in ((), (1,), (x.ndim,)) and given.shape[-1:] in ((), (1,), (2,))
    if given.ndim > 2 or not fits or given.dtype.kind not in "iu" or np.any(given < 0):
        raise ValueError(
            f"pad: expected widths of zero or more as (before, after) for each of {x.ndim} axes, "
            f"got {pad_width}; for PyTorch's flat order, use nn.pad"
        )
    if mode not in _PAD_MODES:
        raise ValueError(f"pad: expected a mode among {_PAD_MODES}, got {mode!r}")
    widths = np.broadcast_to(given, (x.ndim, 2)).tolist()
    if sizes_in(pad_width):
        widths = _with_run_time_widths(pad_width, given.shape, x.ndim)
    if mode == "constant":
        if as_tensor(constant_values).ndim:
            raise ValueError(f"pad: expected one number as constant_values, got {constant_values}")
        padded = full(
            [n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)],
            constant_values,
            x.dtype,
            device=device_for(x),
        )
        padded[tuple(slice(start, start + n) for n, (start, _) in zip(x.shape, widths, strict=True))] = x
        return padded
    for axis, (before, after) in enumerate(widths):
        if before or after:
            if not x.shape[axis]:
                raise ValueError(f"pad: mode {mode!r} needs elements to repeat, got the shape {x.shape}")
            rows, extent = moveaxis(x, axis, 0), x.shape[axis]
            head, tail = (
                moveaxis(bind(take_p, rows, _folded_back(places, extent, mode)), 0, axis)
                for places in (iota(before) - before, iota(after) + extent)
            )
            x = concat([head, x, tail], axis=axis)
    return x.copy()


def _with_run_time_widths(pad_width: Any, shape: Shape, ndim: int) -> list[Shape]:
    """NumPy would pin them, so it only spreads their places."""
    flat = integers(tree.leaves(pad_width))
    if any(width < 0 for width in flat):
        raise ValueError(f"pad: expected widths of zero or more, got {pad_width}")
    places = np.broadcast_to(np.arange(len(flat)).reshape(shape), (ndim, 2))
    return [(flat[before], flat[after]) for before, after in places]


def _folded_back(places: Tensor, extent: int, mode: str) -> Tensor:
    """For places outside an axis, those inside it whose elements they repeat."""
    if mode == "edge":
        return places.clip(0, extent - 1)
    if mode == "wrap":
        return places % extent
    repeated_ends = 1 if mode == "symmetric" else 0
    period = max(1, 2 * (extent - 1 + repeated_ends))
    return minimum(places % period, period - repeated_ends - places % period)


def tile(x: TensorLike, repetitions: ShapeLike, /) -> Tensor:
    """The whole of `x`, repeated along each of its last axes."""
    x, counts = as_tensor(x), as_shape("tile", repetitions)
    rank = max(x.ndim, len(counts))
    pairs = list(zip(((1,) * rank + counts)[len(counts) :], ((1,) * rank + x.shape)[x.ndim :], strict=True))
    spaced = reshape(x, [n for _, extent in pairs for n in (1, extent)])
    spread = broadcast_to(spaced, [n for pair in pairs for n in pair])
    return reshape(spread, [count * extent for count, extent in pairs], copy=True)


@takes_axis
def roll(x: TensorLike, /, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """The elements moved on by `shift`. Those that leave the end come back at the start."""
    x, shifts = as_tensor(x), integers(shift)
    if axis is None:
        return reshape(roll(ravel(x), sum(shifts), 0), x.shape)
    axes = [as_axis("roll", one, x.ndim) for one in integers(axis)]
    if len(axes) == 1 and shifts:
        shifts = (sum(shifts),)
    if len(shifts) not in (1, len(axes)):
        raise ValueError(f"roll: expected one shift, or one for each of the axes {axis}, got {shift}")
    for one, distance in zip(axes, shifts * len(axes), strict=False):
        cut = -distance % max(x.shape[one], 1)
        x = concat([along(x, one, cut, None), along(x, one, 0, cut)], axis=one)
    return x if axes else x.copy()


def _above_diagonal(x: Tensor) -> Tensor:
    """How far each place of a matrix is above the main diagonal."""
    return iota(x.shape[-1]) - iota(x.shape[-2])[:, None]


def _offset(name: str, k: int | Tensor) -> int | Tensor:
    return k if isinstance(k, Tensor) and not isinstance(k, Number) else as_integer(name, "k", k)


@beside_operands
def tril(x: TensorLike, /, k: int = 0) -> Tensor:
    """Each matrix with zeros above its `k`th diagonal."""
    x = matrices("tril", x)
    return where(_above_diagonal(x) <= _offset("tril", k), x, zeros((), x.dtype))


@beside_operands
def triu(x: TensorLike, /, k: int = 0) -> Tensor:
    """Each matrix with zeros below its `k`th diagonal."""
    x = matrices("triu", x)
    return where(_above_diagonal(x) >= _offset("triu", k), x, zeros((), x.dtype))


@behind_method
def diagonal(x: TensorLike, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """A copy of the diagonal of two axes, as the last axis."""
    x, offset = matrices("diagonal", x), as_integer("diagonal", "offset", offset)
    x = moveaxis(x, as_axes("diagonal", (axis1, axis2), x.ndim), (-2, -1))[
        ..., max(0, -offset) :, max(0, offset) :
    ]
    places = iota(min(x.shape[-2:]))
    return x[..., places, places]


def diag(x: TensorLike, /, k: int = 0) -> Tensor:
    """The `k`th diagonal of a matrix or, given a vector, the matrix with that diagonal."""
    x, k = as_tensor(x), as_integer("diag", "k", k)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag: expected a vector or a matrix, got shape {x.shape}; use gl.diagonal")
    if x.ndim == 2:
        return diagonal(x, k)
    matrix = zeros((x.shape[0] + abs(k),) * 2, x.dtype, device=device_for(x))
    matrix[iota(x.shape[0]) + max(0, -k), iota(x.shape[0]) + max(0, k)] = x
    return matrix
