"""Testing a function's gradients against finite differences."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.module import Module
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor
from gradloom.ir.types import float64
from gradloom.ops import generator
from gradloom.ops.creation import astype
from gradloom.transforms.grad import jvp, vjp

# Central differences in float64 are good to about the square of this, and to 1e-16 over it.
_STEP = 1e-6


@beside_operands
def check_gradients(
    function: Callable[..., Any],
    args: Sequence[Any],
    order: int = 1,
    modes: Sequence[str] = ("fwd", "rev"),
    atol: float = 1e-6,
    rtol: float = 1e-5,
    eps: float = _STEP,
) -> None:
    """Raise AssertionError unless derivatives up to `order` agree with central differences.

    It works on float64 copies of `args`, along random directions. Each evaluation draws the same numbers.
    """
    if order < 1 or not modes or not set(modes) <= {"fwd", "rev"}:
        raise ValueError(
            f"check_gradients: expected an order from 1 and modes among 'fwd' and 'rev', "
            f"got {order} and {modes}"
        )
    if not isinstance(args, tuple | list):
        raise TypeError(
            f"check_gradients: expected a tuple of arguments, got {type(args).__name__}; write (x,)"
        )
    rng, state = np.random.default_rng(0), generator.get_state()
    leaves, structure = tree.flatten(tuple(args), with_fixed=False)
    wide = [copy.deepcopy(x).astype(float64) if isinstance(x, Module) else astype(x, float64) for x in leaves]
    point = tree.unflatten(structure, wide)

    def direction_like(values: Any) -> Any:
        return tree.map(lambda x: rng.normal(size=x.shape), values)

    def moved(distance: float) -> Any:
        generator.set_state(state)
        return tree.map(lambda x, step: x + distance * step, point, direction)

    def compare(mode: str, automatic: float, numerical: float) -> None:
        if not abs(automatic - numerical) <= atol + rtol * abs(numerical):
            raise AssertionError(
                f"check_gradients: in mode {mode!r} the slope along a random direction is {automatic:.9g}, "
                f"but finite differences give {numerical:.9g}; check the rules, move away from "
                "any kink, and pass as arguments any float32 tensors that the function differentiates"
            )

    direction = direction_like(point)
    up, down = function(*moved(eps)), function(*moved(-eps))
    cotangent = direction_like(up)
    numerical = (_dot(up, cotangent) - _dot(down, cotangent)) / (2 * eps)
    derived: dict[str, Callable[..., Any]] = {
        "fwd": lambda *x: jvp(function, x, direction)[1],
        "rev": lambda *x: vjp(function, *x)[1](cotangent),
    }
    for mode in modes:
        compare(mode, _dot(derived[mode](*moved(0)), cotangent if mode == "fwd" else direction), numerical)
        if order > 1:
            check_gradients(derived[mode], moved(0), order - 1, modes, atol, rtol, eps)
    generator.set_state(state)


def _dot(first: Any, second: Any) -> float:
    products: list[Tensor] = tree.leaves(tree.map(lambda a, b: (a * b).sum(), first, second))
    return sum(map(float, products))
