"""Looking inside compiled functions."""

import builtins
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Number, Tensor
from gradloom.ir import Array, Kind, Primitive
from gradloom.ops.rules import no_slope

__all__ = ["print"]

_TENSOR = object()


def _print(*arrays: Array, template: str, structure: tree.Structure, others: tuple[Any, ...]) -> list[Array]:
    values = (array[()] for array in arrays)
    args, kwargs = tree.unflatten(structure, [next(values) if x is _TENSOR else x for x in others])
    builtins.print(template.format(*args, **kwargs))
    return []


print_p = Primitive(
    "print", Kind.OPAQUE, shape=lambda *_, **__: [], reference=_print, derivative=no_slope, effect=True
)


def print(template: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `template.format(*args, **kwargs)` at every call, and not only while tracing."""
    leaves, structure = tree.flatten((args, kwargs))
    others = tuple(_TENSOR if isinstance(leaf, Tensor | np.ndarray) else leaf for leaf in leaves)
    tensors = [
        leaf if isinstance(leaf, Number) else as_tensor(leaf)
        for leaf, other in zip(leaves, others, strict=True)
        if other is _TENSOR
    ]
    bind_all(print_p, *tensors, template=template, structure=structure, others=others)
