"""Letting Gradloom's transforms see the tensors in what PyTorch models return, such as Hugging Face's."""

import functools
import types
from collections.abc import Iterator
from typing import Any

import torch

from gradloom.core import tree

_OPAQUE = torch.Tensor, torch.nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType


def _split(node: Any) -> tuple[list[Any], Any]:
    items = dict(node) if isinstance(node, dict) else {}
    attributes = {name: x for name, x in vars(node).items() if name not in items}
    return [*items.values(), *attributes.values()], (tuple(items), tuple(attributes))


def _join(kind: Any, names: tuple[tuple[Any, ...], tuple[str, ...]], children: list[Any]) -> Any:
    """Without its constructor, which may look at the tensors."""
    node, (keys, attributes) = kind.__new__(kind), names
    vars(node).update(zip(attributes, children[len(keys) :], strict=True))
    for key, child in zip(keys, children, strict=False):
        node[key] = child
    return node


def _children(node: Any) -> Iterator[Any]:
    if isinstance(node, list | tuple):
        yield from node
    elif isinstance(node, dict):
        yield from node.values()
    if hasattr(node, "__dict__") and not isinstance(node, _OPAQUE):
        yield from vars(node).values()


@functools.cache
def _register(kind: type) -> None:
    if issubclass(kind, tuple):  # what torch.max and its kin give
        tree.register(kind, lambda node: (node, None), lambda _, children: kind(children))
    else:
        tree.register(kind, _split, functools.partial(_join, kind))


def register_holders(node: Any, path: tuple[int, ...] = ()) -> bool:
    """Make nestings of the classes whose objects hold its tensors. It gives whether there is any tensor."""
    if isinstance(node, torch.Tensor) or id(node) in path:
        return isinstance(node, torch.Tensor)
    holding = [register_holders(child, (*path, id(node))) for child in _children(node)]
    kind: Any = type(node)
    is_new = hasattr(node, "__dict__") and not isinstance(node, list | tuple)
    if (
        any(holding)
        and (is_new or kind.__module__ == "torch.return_types")
        and kind.__module__ != "collections"
    ):
        _register(kind)
    return any(holding)
