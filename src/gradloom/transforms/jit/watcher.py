"""Finding the Python state that a traced function depends on, and guarding it.

Attributes of modules and optimisers are guarded as the trace reads them. Globals and closure cells cannot
report reads, so they are found in the bytecode, of the function and of the user's functions that it reaches.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.module import Buffer, Parameter, members_of
from gradloom.core.tensor import Tensor
from gradloom.core.watched import Watched
from gradloom.transforms.jit.guards import PLAIN, Guard, Read
from gradloom.transforms.jit.names import Lookup, mentions

_MISSING = object()
_METADATA = {"shape", "ndim", "size", "dtype"}
_NAMESPACES = {"SimpleNamespace", "Namespace"}
_DEEPEST = 32  # containers within containers; it also ends a cycle


class Source(NamedTuple):
    """A way to reach a value: its name for messages, and a function that fetches it."""

    name: str
    read: Read
    announced: bool = False
    containers: tuple[int, ...] = ()  # the ids of those passed on the way

    def guard(self, aspect: Any = None) -> Guard:
        """A guard on the value as it is now, or on `aspect(value)`."""
        fetch = self.read
        read = fetch if aspect is None else lambda: aspect(fetch())
        return Guard(self.name, read, read(), self.announced)


@dataclass
class Capture:
    """A tensor or NumPy array that the function reaches, with each way to it."""

    value: Any
    sources: dict[str, Source] = field(default_factory=dict)
    uses: int = 0  # mentions of more than its shape


def _outline(container: Any) -> tuple[Any, ...]:
    return type(container), tuple(container) if isinstance(container, Mapping) else len(container)


def _attribute(holder: Any, key: str, name: str) -> Source:
    return Source(f"{name}.{key}", functools.partial(getattr, holder, key, _MISSING))


def _package(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


class Watcher:
    def __init__(self, function: Any) -> None:
        self.captures: dict[int, Capture] = {}
        self._guards: dict[Any, tuple[Guard, tuple[int, ...]]] = {}
        self._outlines: list[tuple[int, Guard]] = []
        self._visited: dict[Any, Any] = {}  # holds what it names, so that no id is reused
        # The user's own code may be an installed package too.
        self._own_packages = {_package(inspect.unwrap(function))}
        self.enter(function, getattr(function, "__name__", "function"))

    def guards(self) -> list[Guard]:
        """The guards, once tracing has ended.

        What the function changes itself, such as a count of its calls, is an effect and not a setting, and
        guarding it would recompile for ever. Flags stay guarded: they have only two values.
        """
        grown = {container for container, outline in self._outlines if not outline.holds()}
        return [
            guard
            for guard, containers in self._guards.values()
            if grown.isdisjoint(containers) and (guard.holds() or isinstance(guard.expected, bool))
        ]

    def _first_visit(self, thing: Any, aspect: Any = None) -> bool:
        key = id(thing), aspect
        if key in self._visited:
            return False
        self._visited[key] = thing
        return True

    def _is_users(self, thing: Any) -> bool:
        package = _package(thing)
        if package in ("gradloom", "numpy") or package in sys.stdlib_module_names:
            return False
        path = str(getattr(sys.modules.get(package), "__file__", ""))
        return package in self._own_packages or not ("site-packages" in path or "dist-packages" in path)

    def _add(self, key: Any, source: Source, aspect: Any = None) -> Guard:
        return self._guards.setdefault((key, aspect), (source.guard(aspect), source.containers))[0]

    def notice(self, holder: Watched, name: str, assigned: bool) -> None:
        kind, attributes = type(holder), object.__getattribute__(holder, "__dict__")
        # What the trace assigns before it reads does not depend on the state outside.
        if not self._first_visit(holder, name) or assigned or name in kind._unguarded:
            return
        self._own_packages.add(_package(kind))
        label, inherited = f"{kind.__name__}.{name}", inspect.getattr_static(kind, name, _MISSING)
        if name == "__dict__":
            self._watch_members(holder, attributes)
        elif name in attributes or inherited is _MISSING or name == "training":
            self._follow(
                (id(holder), name), Source(label, functools.partial(attributes.get, name, _MISSING), True)
            )
        elif hasattr(inherited, "__get__"):
            self.enter(inherited, label)
        else:
            self._follow(
                (id(holder), name), Source(label, functools.partial(object.__getattribute__, holder, name))
            )

    def _watch_members(self, holder: Watched, attributes: dict[str, Any]) -> None:
        def names() -> tuple[str, ...]:
            return tuple(key for key, value in attributes.items() if any(members_of([value])))

        self._add((id(holder), "__dict__"), Source(f"the members of {type(holder).__name__}", names, True))
        for key in names():
            self.notice(holder, key, assigned=False)

    def _follow(self, key: Any, source: Source, lookups: Sequence[Lookup] = ()) -> None:
        """Guard what `source` gives, then go on along `lookups` or, past their end, into all of it."""
        value = source.read()
        if isinstance(value, Tensor | np.ndarray) and not isinstance(value, Buffer):
            capture = self.captures.setdefault(id(value), Capture(value))
            capture.sources.setdefault(repr(key), source)
            capture.uses += not (lookups and lookups[0].is_attribute and lookups[0].key in _METADATA)
        elif isinstance(value, list | tuple | Mapping):
            self._follow_items(key, source, value, lookups)
        elif not isinstance(value, ModuleType) or self._is_users(value):
            self._add(key, source)
            if lookups and lookups[0].is_attribute and not isinstance(value, (Watched, Buffer, *PLAIN)):
                self._follow_attribute(value, source.name, lookups)
            else:
                self.enter(value, source.name)

    def _follow_items(self, key: Any, source: Source, container: Any, lookups: Sequence[Lookup]) -> None:
        """Items are fetched through `source`, so a container may be replaced by one just like it."""
        if id(container) in source.containers or len(source.containers) > _DEEPEST:
            return
        announced = source.announced and isinstance(container, tuple)
        inside = source._replace(announced=announced, containers=(*source.containers, id(container)))
        items: Any = list(container) if isinstance(container, Mapping) else range(len(container))
        if lookups and not lookups[0].is_attribute and lookups[0].key in items:
            items, lookups = [lookups[0].key], lookups[1:]
        else:
            self._outlines.append((id(container), self._add(key, inside, _outline)))
            lookups = ()
        for item in items:
            read = functools.partial(_item, source.read, item)
            self._follow((key, item), inside._replace(name=f"{source.name}[{item!r}]", read=read), lookups)

    def _follow_attribute(self, holder: Any, name: str, lookups: Sequence[Lookup]) -> None:
        key = lookups[0].key
        found = inspect.getattr_static(holder, key, _MISSING)
        computed = hasattr(found, "__get__") and not isinstance(found, MemberDescriptorType)
        if not computed or isinstance(holder, ModuleType | type) or key in getattr(holder, "__dict__", ()):
            source = _attribute(holder, key, name)
            if found is not _MISSING or source.guard().holds():  # __getattr__ may make a new object each time
                self._follow((id(holder), key), source, lookups[1:])
        elif isinstance(function := found.fget if isinstance(found, property) else found, FunctionType):
            self._enter_function(function, holder)
        else:
            self.enter(holder, name)

    def enter(self, thing: Any, name: str) -> None:
        """Guard all that the function could reach from `thing`."""
        if isinstance(thing, Watched) or not self._first_visit(thing):
            return
        if isinstance(thing, Buffer):
            for key in ("_storage", "requires_grad") if isinstance(thing, Parameter) else ("_storage",):
                self._add((id(thing), key), _attribute(thing, key, name)._replace(announced=True))
        elif isinstance(thing, FunctionType):
            self._enter_function(thing)
        elif isinstance(thing, MethodType) and isinstance(thing.__func__, FunctionType):
            self._enter_function(thing.__func__, thing.__self__)
        elif isinstance(thing, functools.partial):
            for key in ("func", "args", "keywords"):
                self._follow((id(thing), key), _attribute(thing, key, name)._replace(announced=True))
        elif isinstance(thing, property):
            self.enter(thing.fget, name)
        elif isinstance(thing, set):
            self._add(id(thing), Source(name, lambda frozen=frozenset(thing): thing == frozen))  # type: ignore[misc]
        elif (wrapped := inspect.getattr_static(thing, "__wrapped__", None)) is not None:
            self.enter(thing.__wrapped__ if isinstance(wrapped, MemberDescriptorType) else wrapped, name)
        elif type(thing).__name__ in _NAMESPACES or self._is_users(
            thing if isinstance(thing, type | ModuleType) else type(thing)
        ):
            self._enter_object(thing, name)

    def _enter_object(self, thing: Any, name: str) -> None:
        classes = (thing if isinstance(thing, type) else type(thing)).__mro__
        keys = [
            *getattr(thing, "__dict__", ()),
            *(key for kind in classes if self._is_users(kind) for key in vars(kind)),
        ]
        for key in keys:
            if key in ("__call__", "__getitem__") or not key.startswith("__"):
                self._follow_attribute(thing, name, [Lookup(key, is_attribute=True)])

    def _enter_function(self, function: FunctionType, owner: Any = _MISSING) -> None:
        if not self._first_visit(function, id(owner)):
            return
        code, is_users = (
            function.__code__,
            self._is_users(sys.modules.get(function.__globals__.get("__name__", ""), function)),
        )
        if not is_users and not isinstance(owner, Watched) and owner is not _MISSING:
            return
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        owner_name = code.co_varnames[0] if owner is not _MISSING and code.co_argcount else None
        for scope, name, lookups in mentions(code):
            if scope == "global" and is_users and name in function.__globals__:
                read: Read = functools.partial(function.__globals__.get, name, _MISSING)
                self._follow((id(function.__globals__), name), Source(name, read), lookups)
            elif scope == "cell" and name in cells and _is_filled(cells[name]):
                read = functools.partial(getattr, cells[name], "cell_contents")
                self._follow(id(cells[name]), Source(name, read), lookups)
            elif scope != "global" and name == owner_name:
                self._follow(id(owner), Source(name, lambda: owner, announced=True), lookups)
        for key in ("__defaults__", "__kwdefaults__") if is_users else ():
            if getattr(function, key):
                self._follow(
                    (id(function), key), _attribute(function, key, function.__name__)._replace(announced=True)
                )


def _item(read: Read, key: Any) -> Any:
    return read()[key]


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not _MISSING
    except ValueError:
        return False
