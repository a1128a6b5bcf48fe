"""Calling a function of JAX's: its arguments, its traces and its results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Number, Tensor
from gradloom.core.watched import Watched
from gradloom.jaxpr import control, indexing  # noqa: F401  (they fill the table of rules)
from gradloom.jaxpr.interpreter import Operand, array_of, checked, dtype_of, is_key, run_on_tensors
from gradloom.jaxpr.numerics import words_of


def _is_traced(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | jax.Array | float | np.floating)


class _Remainder(NamedTuple):
    """A nesting without its chosen leaves. Each of the others stands with its type, since 1 equals True."""

    structure: Any
    others: tuple[tuple[type, Any] | None, ...]


def _partition(nesting: Any, is_chosen: Callable[[Any], bool]) -> tuple[list[Any], _Remainder]:
    leaves, structure = jax.tree.flatten(nesting)
    others = tuple(None if is_chosen(leaf) else (type(leaf), leaf) for leaf in leaves)
    return list(filter(is_chosen, leaves)), _Remainder(structure, others)


def _combine(rest: _Remainder, chosen: Sequence[Any]) -> Any:
    remaining = iter(chosen)
    return jax.tree.unflatten(rest.structure, [next(remaining) if x is None else x[1] for x in rest.others])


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
        leaves, rest = _partition((args, kwargs), _is_traced)
        key = rest, *map(_described, leaves)
        if key not in self._traces:
            rests = []

            def of_leaves(*tracers: Any) -> list[Any]:
                own_args, own_kwargs = _combine(rest, tracers)
                results, own = _partition(self.__wrapped__(*own_args, **own_kwargs), _is_traced)
                rests.append(own)
                return results

            self._traces[key] = checked(jax.make_jaxpr(of_leaves)(*key[1:])), rests[0]
        closed, rest = self._traces[key]
        found = zip(
            run_on_tensors(closed, *map(_operand, leaves, closed.in_avals)), closed.out_avals, strict=True
        )
        return _combine(rest, [words_of(x) if is_key(aval.dtype) else x.copy() for x, aval in found])


def _split(node: Any) -> tuple[list[Any], _Remainder]:
    arrays, rest = _partition(node, lambda leaf: not (callable(leaf) or isinstance(leaf, int | float | str)))
    return [np.asarray(x) if isinstance(x, jax.Array) and not is_key(x.dtype) else x for x in arrays], rest


# So Gradloom's transforms see the arrays in such a thing as Equinox's module or Diffrax's solution.
tree.register_family(jax.tree_util.is_tree_node, _split, _combine)
