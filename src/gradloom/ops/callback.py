"""Calling a function of NumPy arrays from compiled code."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Primitive, Type
from gradloom.ir.devices import CPU, moved
from gradloom.ir.settings import Settings
from gradloom.ir.types import as_dtype, is_inexact
from gradloom.ops.rules import all_batched, batch_size

_METHODS = (None, "sequential", "expand_dims", "broadcast_all")


class _Calling(Settings):
    function: Callable[..., Any]  # of the operands alone
    types: tuple[Type, ...]
    method: str | None


def _call(*arrays: Array, function: Callable[..., Any], types: Sequence[Type], **_: Any) -> list[Array]:
    results = list(map(np.asarray, tree.leaves(function(*(np.array(moved(x, CPU)) for x in arrays)))))
    fits = len(results) == len(types) and all(
        x.shape == type.shape and is_inexact(x.dtype) == is_inexact(type.dtype)
        for x, type in zip(results, types, strict=True)
    )
    if not fits:
        expected, found = (", ".join(str(Type(x.shape, x.dtype)) for x in own) for own in (types, results))
        raise ValueError(
            f"pure_callback: expected the callback to return {expected}, got {found or 'nothing'}"
        )
    return [x.astype(type.dtype, casting="same_kind") for x, type in zip(results, types, strict=True)]


def _refuse_gradient(*_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        "pure_callback has no gradient; give it one with gl.custom_jvp, or detach() its arguments"
    )


def _batch(batched: Sequence[bool], *operands: Tensor, types: Sequence[Type], **settings: Any) -> Any:
    size, method = batch_size(batched, operands), settings["method"]
    if method in (None, "sequential"):
        return None
    if method == "broadcast_all":
        given = all_batched(batched, operands)
    else:
        given = [x if has_axis else x[None] for x, has_axis in zip(operands, batched, strict=True)]
    return bind_all(
        callback_p, *given, types=tuple(Type((size, *x.shape), x.dtype) for x in types), **settings
    )


callback_p: Primitive = Primitive(
    "pure_callback",
    Kind.OPAQUE,
    settings=_Calling,
    shape=lambda *_, types, **__: list(types),
    reference=_call,
    derivative=_refuse_gradient,
    batch=_batch,
    takes_narrow=True,
)


def pure_callback(
    callback: Callable[..., Any],
    result_shape_dtypes: Any,
    *args: Any,
    vmap_method: str | None = None,
    **kwargs: Any,
) -> Any:
    """`callback(*args, **kwargs)`, on NumPy arrays, at every call that needs its result.

    `result_shape_dtypes` is nested like that result, and holds anything with its `shape` and `dtype`. Under
    `vmap` it is called for each example, or else once, as `vmap_method` says: shared arguments get an axis
    of size 1 with "expand_dims", and are repeated with "broadcast_all".
    """
    if vmap_method not in _METHODS:
        raise ValueError(f"pure_callback: expected a vmap_method among {_METHODS}, got {vmap_method!r}")
    models, result_structure = tree.flatten(result_shape_dtypes)
    if not all(hasattr(x, "shape") and hasattr(x, "dtype") for x in models):
        raise TypeError("pure_callback: expected each result's shape and dtype second, as in gl.empty(3)")
    leaves, structure = tree.flatten((args, kwargs))

    def function(*arrays: Array) -> Any:
        own_args, own_kwargs = tree.unflatten(structure, arrays)
        return callback(*own_args, **own_kwargs)

    types = tuple(Type(tuple(map(int, x.shape)), as_dtype(x.dtype)) for x in models)
    found = bind_all(callback_p, *map(as_tensor, leaves), function=function, types=types, method=vmap_method)
    return tree.unflatten(result_structure, found)
