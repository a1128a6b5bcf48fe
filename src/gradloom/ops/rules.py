"""The recurring forms of derivative rule and batching rule."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradloom.core.dispatch import bind, bind_all, constant
from gradloom.core.namespaces import showing
from gradloom.core.tensor import Tensor
from gradloom.ir import Type
from gradloom.ir.primitive import Rule, registry
from gradloom.ir.types import is_inexact

__all__ = [
    "all_batched",
    "batch_size",
    "bilinear",
    "leading",
    "linear",
    "next_axes",
    "next_axis",
    "no_slope",
    "or_zeros",
    "slopes",
    "zeros_of",
]
__dir__ = showing(__all__)

Tangents: TypeAlias = Sequence[Tensor | None]


def zeros_of(type: Type | Tensor) -> Tensor:
    """Zeros that take no memory."""
    return bind(registry["broadcast"], constant(np.zeros((), type.dtype)), shape=type.shape)


def or_zeros(tangents: Tangents, like: Sequence[Type | Tensor]) -> list[Tensor]:
    return [zeros_of(x) if tangent is None else tangent for tangent, x in zip(tangents, like, strict=True)]


def placed(tensors: Iterable[Tensor], flags: Iterable[bool]) -> list[Tensor | None]:
    """One of `tensors` for each flag that is set, and None for the others."""
    remaining = iter(tensors)
    return [next(remaining) if flag else None for flag in flags]


def total(terms: Iterable[Tensor]) -> Tensor | None:
    terms = list(terms)
    return functools.reduce(operator.add, terms) if terms else None


def no_slope(*_: Any, **__: Any) -> None:
    """The derivative of an op that is constant almost everywhere."""


def linear(name: str) -> Rule:
    """The derivative of an op that is linear in its floating-point operands taken together: itself."""

    def derivative(tangents: Tangents, result: Tensor, *operands: Tensor, **settings: Any) -> Tensor:
        arguments = [
            (zeros_of(operand) if tangent is None else tangent) if is_inexact(operand.dtype) else operand
            for tangent, operand in zip(tangents, operands, strict=True)
        ]
        return bind(registry[name], *arguments, **settings)

    return derivative


def bilinear(name: str) -> Rule:
    """The product rule, for an op that is linear in each of its first two operands."""

    def derivative(
        tangents: Tangents, result: Tensor, a: Tensor, b: Tensor, *rest: Tensor, **settings: Any
    ) -> Any:
        pairs = [(tangents[0], b), (a, tangents[1])]
        return total(
            bind(registry[name], x, y, *rest, **settings) for x, y in pairs if x is not None and y is not None
        )

    return derivative


def slopes(*partials: Rule) -> Rule:
    """The chain rule for a pointwise op. Each partial derivative maps `(result, *operands)` to a slope."""

    def derivative(tangents: Tangents, result: Tensor, *operands: Tensor) -> Tensor | None:
        return total(
            bind(registry["scale"], tangent, partial(result, *operands))
            for tangent, partial in zip(tangents, partials, strict=True)
            if tangent is not None
        )

    return derivative


def batch_size(batched: Sequence[bool], operands: Sequence[Tensor]) -> int:
    return next(x.shape[0] for x, has_axis in zip(operands, batched, strict=True) if has_axis)


def repeated(x: Tensor, size: int) -> Tensor:
    """`x` as every example of a batch."""
    return bind(registry["broadcast"], x, shape=(size, *x.shape))


def all_batched(batched: Sequence[bool], operands: Sequence[Tensor]) -> list[Tensor]:
    size = batch_size(batched, operands)
    return [x if has_axis else repeated(x, size) for x, has_axis in zip(operands, batched, strict=True)]


def leading(name: str, **adapt: Callable[[Any, int], Any]) -> Rule:
    """The batching rule of an op that takes one more leading axis as it is.

    `adapt` maps a setting's name to a function from its value and the batch's size to its new value.
    """

    def batch(batched: Sequence[bool], *operands: Tensor, **settings: Any) -> list[Tensor]:
        settings |= {key: new(settings[key], batch_size(batched, operands)) for key, new in adapt.items()}
        return bind_all(registry[name], *all_batched(batched, operands), **settings)

    return batch


def next_axis(axis: int, size: int) -> int:
    return axis + 1


def next_axes(axes: Sequence[int], size: int) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)
