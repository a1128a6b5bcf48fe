"""Nestings of tuples, lists, dicts and modules. None is an empty nesting; all else is a leaf."""

from __future__ import annotations

import builtins
import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradloom.core.module import Module, Parameter

# None for a leaf, else (type, what rebuilds it, the children's structures). Plain tuples hash quickly.
Structure: TypeAlias = tuple[type, Any, tuple["Structure", ...]] | None


class _Container(NamedTuple):
    split: Callable[[Any], tuple[Iterable[Any], Any]]
    join: Callable[[Any, list[Any]], Any]


def _mapping(kind: type) -> _Container:
    return _Container(
        lambda node: (node.values(), tuple(node)), lambda keys, items: kind(zip(keys, items, strict=True))
    )


_containers: dict[type, _Container] = {
    tuple: _Container(lambda node: (node, None), lambda _, items: tuple(items)),
    list: _Container(lambda node: (node, None), lambda _, items: items),
    dict: _mapping(dict),
    OrderedDict: _mapping(OrderedDict),
    type(None): _Container(lambda _: ((), None), lambda _, items: None),
}
_NAMED_TUPLE = _Container(lambda node: (node, type(node)), lambda kind, items: kind(*items))
_OTHER_DICT = _mapping(dict)


def register(
    kind: type,
    split: Callable[[Any], tuple[Iterable[Any], Hashable]],
    join: Callable[[Any, list[Any]], Any],
) -> None:
    """Make `kind` a nesting: `split(node)` gives `(children, extra)`, and `join(extra, children)` a node."""
    _containers[kind] = _Container(split, join)


def _container(kind: type) -> _Container | None:
    if kind in _containers:
        return _containers[kind]
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        return _NAMED_TUPLE
    return _OTHER_DICT if issubclass(kind, dict) else None


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves and the structure. A module stays whole, as one leaf."""
    found: list[Any] = []
    return found, _flatten(tree, found)


def _flatten(node: Any, found: list[Any]) -> Structure:
    container = _container(type(node))
    if container is None:
        found.append(node)
        return None
    children, extra = container.split(node)
    return type(node), extra, tuple([_flatten(child, found) for child in children])


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, extra, children = structure
    container = _container(kind)
    assert container is not None
    return container.join(extra, [_unflatten(child, leaves) for child in children])


def paths(tree: Any, name: str = "") -> Iterator[str]:
    """The dotted path of each leaf that `flatten` gives."""
    container = _container(type(tree))
    if container is None:
        yield name
        return
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(container.split(tree)[0]):
        yield from paths(child, f"{name}.{key}" if name else str(key))


def _children(node: Any) -> dict[Any, Any] | None:
    """A nesting's children by key or position; a module's are its parameters."""
    if isinstance(node, Module):
        return node.parameters()
    if isinstance(node, dict):
        return node
    container = _container(type(node))
    return None if container is None else dict(enumerate(container.split(node)[0]))


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, and each None, with its dotted path."""
    children = None if tree is None else _children(tree)
    if children is None:
        yield name, tree
        return
    for key, child in children.items():
        yield from named_leaves(child, f"{name}.{key}" if name else str(key))


def leaves(tree: Any) -> list[Any]:
    """The leaves in order. A module's are its parameters."""
    return [leaf for _, leaf in named_leaves(tree) if leaf is not None]


def with_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    """A tree like `tree` with other `leaves`. A module is copied only if one of its parameters differs."""
    remaining, (parts, structure) = iter(replacements), flatten(tree)

    def replaced(part: Any) -> Any:
        if not isinstance(part, Module):
            return next(remaining)
        own = part.parameters()
        new = {name: next(remaining) for name in own}
        return part if all(new[name] is own[name] for name in own) else map(lambda _, x: x, part, new)

    return unflatten(structure, [replaced(part) for part in parts])


def spread(what: str, prefix: Any, tree: Any) -> list[Any]:
    """For each of the leaves of `tree`, the leaf or None that stands at or above its place in `prefix`."""
    outline, children = None if prefix is None else _children(prefix), _children(tree)
    if outline is None:
        return [prefix] * len(leaves(tree))
    if children is None or outline.keys() != children.keys():
        expected = "one item" if children is None else f"one item, or one for each of {list(children)}"
        raise ValueError(f"{what}: expected {expected}, got items for {list(outline)}")
    return [leaf for key, child in children.items() for leaf in spread(what, outline[key], child)]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree like the first, of `function` applied to the matching leaves of all.

    A module gives a copy with new parameters, and matches a dict with the keys of its `parameters()`.
    """
    children = _children(tree)
    if children is None:
        return function(tree, *others)
    matching = [_matching(children, other) for other in others]
    mapped = [map(function, child, *(other[key] for other in matching)) for key, child in children.items()]
    if isinstance(tree, Module):
        replaced = zip(builtins.map(id, children.values()), builtins.map(Parameter, mapped), strict=True)
        return copy.deepcopy(tree, dict(replaced))
    container = _container(type(tree))
    assert container is not None
    return container.join(container.split(tree)[1], mapped)


def _matching(children: dict[Any, Any], other: Any) -> dict[Any, Any]:
    found = _children(other)
    if found is None or found.keys() != children.keys():
        arrived: Sequence[Any] | str = "a leaf" if found is None else list(found)
        raise ValueError(
            f"tree.map: expected the keys {list(children)} of the first tree, got {arrived}; "
            "all trees need the same structure"
        )
    return found
