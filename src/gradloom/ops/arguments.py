"""Checking and normalising the axes, shapes and operands that users pass."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from gradloom.core.errors import TracingError
from gradloom.core.tensor import Number, Tensor
from gradloom.core.tracing import state
from gradloom.ir import Shape, Type
from gradloom.ir.polynomials import as_index
from gradloom.ir.primitive import refuse_negative

Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_PYTORCH_KEYWORDS = {"dim": "axis", "keepdim": "keepdims"}


def takes_axis(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Answer PyTorch's keywords with the ones to use here."""

    @functools.wraps(function)
    def checked(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if wrong := [key for key in kwargs if key in _PYTORCH_KEYWORDS]:
            right = " and ".join(f"{_PYTORCH_KEYWORDS[key]}=" for key in wrong)
            raise TypeError(f"{function.__name__}: got {'= and '.join(wrong)}=; write {right}, as in NumPy")
        return function(*args, **kwargs)

    return checked


def integers(values: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    several = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    return tuple(map(as_index, values if several else (values,)))


def as_integer(name: str, what: str, value: Any) -> int:
    """A Python integer, whose arithmetic cannot wrap. A float passes only if it is whole."""
    if isinstance(value, Number | float | np.floating):
        if not float(value).is_integer():
            raise TypeError(f"{name}: expected an integer as {what}, got {float(value)}")
        return int(value)
    return as_index(value)


def as_size(size: int | Tensor) -> int:
    """An integer that decides a shape. Under `jit`, each value of an outside tensor is compiled for."""
    if isinstance(size, Tensor) and state.trace is not None and not size.shape and size.dtype.kind in "iu":
        state.trace.specialise(size._storage)
    return as_index(size)


def as_shape(name: str, shape: ShapeLike) -> Shape:
    try:
        extents = integers(shape)
    except TracingError:
        raise
    except TypeError:
        raise TypeError(f"{name}: expected sizes as integers, got {shape!r}; round them with int()") from None
    refuse_negative(name, extents)
    return extents


def as_axis(name: str, axis: int, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        expected = f"an axis from {-ndim} to {ndim - 1}" if ndim else "no axis"
        raise IndexError(f"{name}: expected {expected} for a {ndim}-d tensor, got {axis}")
    return axis % ndim


def as_axes(name: str, axes: Axes, ndim: int) -> tuple[int, ...]:
    """Distinct, non-negative axes in the given order. None means all."""
    if axes is None:
        return tuple(range(ndim))
    found = tuple(as_axis(name, axis, ndim) for axis in integers(axes))
    if len(set(found)) != len(found):
        raise ValueError(f"{name}: expected each axis at most once, got {axes}")
    return found


def require_real(name: str, x: Type | Tensor) -> None:
    if x.dtype.kind == "c":
        raise TypeError(
            f"{name}: expected real numbers, which have an order, got {x.dtype}; take gl.abs first"
        )


def common_shape(name: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to."""
    common = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, extent in enumerate(shape, -len(shape)):
            if common[axis] == 1:
                common[axis] = extent
            elif extent not in (1, common[axis]):
                raise ValueError(
                    f"{name}: cannot broadcast the shapes {' and '.join(map(str, shapes))}; counted from "
                    "the last axis, sizes must be equal or 1, so reshape or transpose an operand"
                )
    return tuple(common)
