"""Nestings of tuples, lists, dicts and modules. None is an empty nesting; all else is a leaf."""

from __future__ import annotations

import builtins
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from gradloom.core.module import Module, state_of, with_state
from gradloom.core.namespaces import showing
from gradloom.core.tensor import Tensor

__all__ = ["flatten", "leaves", "map", "named_leaves", "paths", "register", "unflatten"]
__dir__ = showing(__all__)

# None for a leaf, else (type, what rebuilds it, the children's structures). Plain tuples hash quickly.
Structure: TypeAlias = tuple[type, Any, tuple["Structure", ...]] | None


class _Container(NamedTuple):
    split: Callable[[Any], tuple[Iterable[Any], Any]]
    join: Callable[[Any, list[Any]], Any]
    fixed: int = 0
    check: Callable[[Any, Any], None] | None = None


class _Fixed:
    """In a structure, it holds a child that is put back as it was."""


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
_containers[_Fixed] = _Container(lambda _: ((), None), lambda child, _: child)
_NAMED_TUPLE = _Container(lambda node: (node, type(node)), lambda kind, items: kind(*items))
_OTHER_DICT = _mapping(dict)
_families: list[tuple[Callable[[type], bool], _Container]] = []
_MOST_REMEMBERED = 1024


def register(
    kind: type,
    split: Callable[[Any], tuple[Iterable[Any], Hashable]],
    join: Callable[[Any, list[Any]], Any],
    fixed: int = 0,
    check: Callable[[Any, Any], None] | None = None,
) -> None:
    """Make `kind` a nesting: `split(node)` gives `(children, extra)`, and `join(extra, children)` a node.

    The last `fixed` children, such as indices, are run-time data that is neither mapped nor differentiated.
    Before two nodes are mapped together, `check(node, other)` may raise if those differ.
    """
    _containers[kind] = _Container(split, join, fixed, check)
    _found.clear()


def register_family(
    includes: Callable[[type], bool],
    split: Callable[[Any], tuple[Iterable[Any], Hashable]],
    join: Callable[[Any, list[Any]], Any],
) -> None:
    """Like `register`, for all the types that another library counts as nestings."""
    _families.append((includes, _Container(split, join)))
    _found.clear()


class _Found(dict[type, _Container | None]):
    """The container of each type met so far, or None for a leaf."""

    def __missing__(self, kind: type) -> _Container | None:
        if len(self) > _MOST_REMEMBERED:  # a program may keep making classes
            self.clear()
        named = issubclass(kind, tuple) and hasattr(kind, "_fields")
        other = _NAMED_TUPLE if named else _OTHER_DICT if issubclass(kind, dict) else None
        other = other or next((container for includes, container in _families if includes(kind)), None)
        found = self[kind] = _containers.get(kind, other)
        return found


_found = _Found()


def flatten(tree: Any, with_fixed: bool = True) -> tuple[list[Any], Structure]:
    """The leaves and the structure. A module stays whole, as one leaf."""
    found: list[Any] = []
    return found, _flatten(tree, found, with_fixed)


def _flatten(node: Any, found: list[Any], with_fixed: bool) -> Structure:
    container = _found[type(node)]
    if container is None:
        found.append(node)
        return None
    children, extra = container.split(node)
    if container.fixed and not with_fixed:
        children = list(children)
        free, fixed = children[: -container.fixed], children[-container.fixed :]
        own = [_flatten(child, found, with_fixed) for child in free]
        return type(node), extra, (*own, *((_Fixed, child, ()) for child in fixed))
    structures: list[Structure] = []
    for child in children:
        if type(child) is Tensor:  # each call of a jitted function comes here, so this spares a call
            found.append(child)
            structures.append(None)
        else:
            structures.append(_flatten(child, found, with_fixed))
    return type(node), extra, tuple(structures)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _unflatten(structure, iter(leaves))


def _unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, extra, children = structure
    container = _found[kind]
    assert container is not None
    return container.join(extra, [_unflatten(child, leaves) for child in children])


def paths(tree: Any, name: str = "") -> Iterator[str]:
    """The dotted path of each leaf that `flatten` gives."""
    container = _found[type(tree)]
    if container is None:
        yield name
        return
    for key, child in tree.items() if isinstance(tree, dict) else enumerate(container.split(tree)[0]):
        yield from paths(child, f"{name}.{key}" if name else str(key))


def _children(node: Any, with_buffers: bool = False) -> dict[Any, Any] | None:
    """A nesting's children by key or position; a module's are its parameters."""
    if isinstance(node, Module):
        return state_of(node) if with_buffers else node.parameters()
    if isinstance(node, dict):
        return node
    container = _found[type(node)]
    return (
        None
        if container is None
        else dict(enumerate([*container.split(node)[0]][: -container.fixed or None]))
    )


def named_leaves(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf, and each None, with its dotted path."""
    children = None if tree is None else _children(tree)
    if children is None:
        yield name, tree
        return
    for key, child in children.items():
        yield from named_leaves(child, f"{name}.{key}" if name else str(key))


def leaves(tree: Any, with_buffers: bool = False) -> list[Any]:
    """The leaves in order. A module's are its trainable parameters or, `with_buffers`, all its state."""
    children = _children(tree, with_buffers)
    if children is None:
        return [tree]
    return [leaf for child in children.values() for leaf in leaves(child, with_buffers)]


def parts(tree: Any) -> list[Any]:
    """Like `leaves`, but a module stays whole, and so does a nesting with fixed children."""
    container = _found[type(tree)]
    if container is None or container.fixed:
        return [tree]
    return [part for child in container.split(tree)[0] for part in parts(child)]


def with_parts(tree: Any, replacements: Iterator[Any]) -> Any:
    """A tree like `tree`, with the next of `replacements` for each of its `parts`."""
    container = _found[type(tree)]
    if container is None or container.fixed:
        return next(replacements)
    children, extra = container.split(tree)
    return container.join(extra, [with_parts(child, replacements) for child in children])


def with_leaves(tree: Any, replacements: Iterable[Any]) -> Any:
    """A tree like `tree` with other leaves, buffers among them. A module is copied only if one differs."""
    remaining, (found, structure) = iter(replacements), flatten(tree, with_fixed=False)

    def replaced(part: Any) -> Any:
        if not isinstance(part, Module):
            return next(remaining)
        own = state_of(part).values()
        new = [next(remaining) for _ in own]
        return part if all(builtins.map(operator.is_, own, new)) else with_state(part, own, iter(new))

    return unflatten(structure, [replaced(part) for part in found])


def spread(what: str, prefix: Any, tree: Any, with_buffers: bool = False) -> list[Any]:
    """For each of the leaves of `tree`, the leaf or None that stands at or above its place in `prefix`."""
    shallow, children = None if prefix is None else _children(prefix), _children(tree, with_buffers)
    if shallow is None:
        return [prefix] * len(leaves(tree, with_buffers))
    if children is None or shallow.keys() != children.keys():
        expected = "one item" if children is None else f"one item, or one for each of {list(children)}"
        raise ValueError(f"{what}: expected {expected}, got items for {list(shallow)}")
    return [
        leaf for key, child in children.items() for leaf in spread(what, shallow[key], child, with_buffers)
    ]


def map(function: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """A tree like the first, of `function` applied to the matching leaves of all.

    A module gives a copy with new parameters, and matches a dict with the keys of its `parameters()`.
    """
    children = _children(tree)
    if children is None:
        return function(tree, *others)
    container = _found[type(tree)]
    for other in others:
        if container and container.check and type(other) is type(tree):
            container.check(tree, other)
    matching = [_matching(children, other) for other in others]
    mapped = [map(function, child, *(other[key] for other in matching)) for key, child in children.items()]
    if isinstance(tree, Module):
        return with_state(tree, children.values(), iter([Tensor(x) for x in mapped]))
    assert container is not None
    every, extra = container.split(tree)
    return container.join(extra, [*mapped, *list(every)[len(mapped) :]])


def _matching(children: dict[Any, Any], other: Any) -> dict[Any, Any]:
    found = _children(other)
    if found is None or found.keys() != children.keys():
        arrived: Sequence[Any] | str = "a leaf" if found is None else list(found)
        raise ValueError(
            f"tree.map: expected the keys {list(children)} of the first tree, got {arrived}; "
            "all trees need the same structure, and a module's frozen parameters are no part of it"
        )
    return found
