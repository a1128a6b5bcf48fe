"""Following what objects hold, and what functions name."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradloom.core.tensor import Tensor
from gradloom.transforms.jit.function import Jitted
from gradloom.transforms.jit.names import mentions
from gradloom.transforms.jit.watcher import is_followed

_OPAQUE = (type(None), int, float, complex, str, bytes, np.generic, np.ndarray, Tensor, type, ModuleType)


def named_globals(function: FunctionType) -> dict[str, Any]:
    """A library's globals are not followed."""
    if not is_followed(function):
        return {}
    names = [mention.name for mention in mentions(function.__code__) if mention.scope == "global"]
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def held_by(thing: Any) -> list[Any]:
    if isinstance(thing, _OPAQUE):
        return []
    if isinstance(thing, FunctionType):
        cells = thing.__closure__ or ()
        return [*cells, thing.__defaults__, thing.__kwdefaults__, *named_globals(thing).values()]
    if isinstance(thing, CellType):
        with contextlib.suppress(ValueError):  # it is empty
            return [thing.cell_contents]
        return []
    if isinstance(thing, MethodType):
        return [thing.__self__, thing.__func__]
    if isinstance(thing, functools.partial):
        return [thing.func, thing.args, thing.keywords]
    if isinstance(thing, Jitted):
        return [thing.__wrapped__]
    if isinstance(thing, list | tuple | set | frozenset):
        return list(thing)
    if isinstance(thing, dict):
        return [*thing, *thing.values()]
    return _attributes(thing)


def _attributes(thing: Any) -> list[Any]:
    state: Any = object.__getstate__(thing)  # a pair of dicts, if it has slots
    dicts = state if isinstance(state, tuple) else [state]
    return [item for attributes in dicts if attributes for item in (*attributes, *attributes.values())]


def reached(roots: Iterable[Any], follow: Callable[[Any], list[Any]]) -> dict[int, tuple[Any, list[Any]]]:
    """By its id, each object that `follow` leads to, with what it gives for that object."""
    found: dict[int, tuple[Any, list[Any]]] = {}
    waiting = list(roots)
    while waiting:
        thing = waiting.pop()
        if id(thing) not in found:
            held = follow(thing)
            found[id(thing)] = thing, held
            waiting += held
    return found
