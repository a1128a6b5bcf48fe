"""Calling a function of JAX's: its arguments, its traces and its results."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Number, Tensor
from gradloom.core.watched import Watched
from gradloom.jaxpr import control, indexing  # noqa: F401  (they fill the table of rules)
from gradloom.jaxpr.interpreter import Operand, array_of, checked, dtype_of, is_key, run_on_tensors
from gradloom.jaxpr.numerics import words_of


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | jax.Array | float | np.floating)


def _described(leaf: Any) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, float | Number):  # it takes the dtype of what it meets
        return jax.ShapeDtypeStruct((), jax.dtypes.canonicalize_dtype(float), weak_type=True)
    dtype = leaf.dtype if is_key(leaf.dtype) else jax.dtypes.canonicalize_dtype(leaf.dtype)
    return jax.ShapeDtypeStruct(tuple(map(int, leaf.shape)), dtype)


def _operand(leaf: Any, aval: Any) -> Operand:
    return array_of(leaf, aval) if isinstance(leaf, jax.Array) else as_tensor(leaf, dtype_of(aval))


class JaxFunction(Watched):
    """As under `jax.jit`, it is traced once for each set of shapes, and reads what it captures then."""

    _unguarded = frozenset({"__wrapped__", "_traces"})
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._traces: dict[tuple[Any, ...], Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        traced = [leaf for leaf in leaves if _is_traced(leaf)]
        key = structure, *(_described(x) if _is_traced(x) else (type(x), x) for x in leaves)

        def of_traced(*tracers: Any) -> Any:
            remaining = iter(tracers)
            own = jax.tree.unflatten(structure, [next(remaining) if _is_traced(x) else x for x in leaves])
            return self.__wrapped__(*own[0], **own[1])

        if key not in self._traces:
            closed, shapes = jax.make_jaxpr(of_traced, return_shape=True)(*map(_described, traced))
            self._traces[key] = checked(closed), jax.tree.structure(shapes)
        closed, result_structure = self._traces[key]
        found = zip(
            run_on_tensors(closed, *map(_operand, traced, closed.in_avals)), closed.out_avals, strict=True
        )
        return jax.tree.unflatten(
            result_structure, [words_of(x) if is_key(a.dtype) else x.copy() for x, a in found]
        )
