"""The recurring forms of derivative rule."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradloom.core.dispatch import bind, constant
from gradloom.core.tensor import Tensor
from gradloom.ir import Type
from gradloom.ir.primitive import Rule, registry

Tangents: TypeAlias = Sequence[Tensor | None]


def zeros_of(type: Type | Tensor) -> Tensor:
    """Zeros that take no memory."""
    return bind(registry["broadcast"], constant(np.zeros((), type.dtype)), shape=type.shape)


def total(terms: Iterable[Tensor]) -> Tensor | None:
    terms = list(terms)
    return functools.reduce(operator.add, terms) if terms else None


def no_slope(*_: Any, **__: Any) -> None:
    """The derivative of an op that is constant almost everywhere."""


def linear(name: str) -> Rule:
    """The derivative of an op that is linear in its floating-point operands taken together: itself."""

    def derivative(tangents: Tangents, result: Tensor, *operands: Tensor, **settings: Any) -> Tensor:
        moved = [
            operand if operand.dtype.kind != "f" else zeros_of(operand) if tangent is None else tangent
            for tangent, operand in zip(tangents, operands, strict=True)
        ]
        return bind(registry[name], *moved, **settings)

    return derivative


def bilinear(name: str) -> Rule:
    """The product rule, for an op that is linear in each of its two operands."""

    def derivative(tangents: Tangents, result: Tensor, a: Tensor, b: Tensor, **settings: Any) -> Any:
        pairs = [(tangents[0], b), (a, tangents[1])]
        return total(
            bind(registry[name], x, y, **settings) for x, y in pairs if x is not None and y is not None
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
