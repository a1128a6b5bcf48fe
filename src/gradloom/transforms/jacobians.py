"""Whole matrices of derivatives, with JAX's signatures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.ir.types import kind_of
from gradloom.ops.creation import device_for, eye
from gradloom.ops.rules import zeros_of
from gradloom.transforms.grad import positions_of, vjp
from gradloom.transforms.vmap import vmap


def jacobian(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the slope of each element of the result in each element of the arguments.

    It is nested like the result, and within that like the arguments. Each tensor has the axes of the one,
    then those of the other. It takes a backward pass for each element of the result, all under one `vmap`.
    """

    @functools.wraps(function, updated=())
    def slopes(*args: Any, **kwargs: Any) -> Any:
        positions = positions_of("jacobian", argnums, len(args))

        def of_chosen(*chosen: Any) -> Any:
            given = dict(zip(positions, chosen, strict=True))
            return function(*(given.get(place, x) for place, x in enumerate(args)), **kwargs)

        result, pullback, *aux = vjp(of_chosen, *(args[place] for place in positions), has_aux=has_aux)
        outputs, structure = tree.flatten(result)

        def rows_of(output: Tensor, number: int) -> Any:
            if kind_of(output.dtype) != "f":
                raise TypeError(f"jacobian: expected real floats as results, got {output.type}")

            def row(seed: Tensor) -> Any:
                seeds = [seed.reshape(x.shape) if n == number else zeros_of(x) for n, x in enumerate(outputs)]
                found = pullback(tree.unflatten(structure, seeds))
                return found if np.ndim(argnums) else found[0]

            rows = vmap(row)(eye(output.size, dtype=output.dtype, device=device_for(output)))
            return tree.map(lambda x: x.reshape((*output.shape, *x.shape[1:])), rows)

        found = tree.unflatten(structure, [rows_of(x, number) for number, x in enumerate(outputs)])
        return (found, *aux) if has_aux else found

    return slopes


def hessian(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives all second derivatives: the `jacobian` of the `jacobian`."""
    return jacobian(jacobian(function, argnums, has_aux), argnums, has_aux)
