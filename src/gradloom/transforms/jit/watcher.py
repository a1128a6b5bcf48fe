"""Finding the Python state that a traced function depends on, and guarding it.

Attributes of modules and optimisers are guarded as the trace reads them. Globals and closure cells cannot
report reads, so they are found in the bytecode, of the function and of the functions that it reaches.
"""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradloom.core.module import members_of
from gradloom.core.parameter import Buffer, Parameter
from gradloom.core.tensor import Tensor
from gradloom.core.watched import Watched
from gradloom.transforms.jit.guards import PLAIN, Guard
from gradloom.transforms.jit.names import LENGTH, Lookup, mentions
from gradloom.transforms.jit.packages import Boundary, holds_no_settings, package_of
from gradloom.transforms.jit.sites import Site, user_site
from gradloom.transforms.jit.sources import MISSING, Accessor, attribute, fixed, item_of, unchanged

_METADATA = {"shape", "ndim", "size", "dtype", LENGTH.key}
_NAMESPACES = {"SimpleNamespace", "Namespace"}
_CONSTRUCTORS, _OPERATORS = {"__init__", "__post_init__", "__call__"}, {"__call__", "__getitem__", "__iter__"}
_MOST_SEPARATE_ITEMS = 32  # a longer table of numbers or strings is compared in one go
_DEEPEST = 32  # containers within containers; it also ends a cycle
_MOST_STEPS, _MOST_TRIAL_STEPS = 200_000, 300


class _TooFar(Exception):
    pass


@dataclass
class Capture:
    """A tensor or NumPy array that the function reaches, with each way to it."""

    value: Any
    sources: dict[str, Accessor] = field(default_factory=dict)
    uses: int = 0  # mentions of more than its shape
    sites: set[Site | None] = field(default_factory=set)  # of those


def _structure_of(container: Any) -> tuple[Any, ...]:
    return type(container), tuple(container) if isinstance(container, Mapping) else len(container)


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | Sequence) and not isinstance(value, (Watched, bytearray, *PLAIN))


def _has_own_length(value: Any) -> bool:
    """Whether `len` works on it, and no other guard tells when that changes."""
    if isinstance(value, (Watched, Buffer, *PLAIN)):
        return False
    try:
        len(value)
    except Exception:  # the function may never reach that call
        return False
    return True


def _holds_plain_values(container: Any) -> bool:
    values = container.values() if isinstance(container, dict) else container
    return isinstance(container, dict | list | tuple) and set(map(type, values)) <= {int, float, bool, str}


def _names_own_attribute(container: Any, lookups: Sequence[Lookup]) -> bool:
    return bool(lookups) and lookups[0].is_attribute and lookups[0].key in getattr(container, "__dict__", ())


class Watcher:
    def __init__(self, is_trial: bool = False) -> None:
        self.captures: dict[int, Capture] = {}
        self._guards: dict[Any, tuple[Guard, tuple[int, ...]]] = {}
        self._lengths: list[tuple[int, Guard]] = []
        self._visited: dict[Any, Any] = {}  # holds what it names, so that no id is reused
        self._is_trial, self._steps_left = is_trial, _MOST_TRIAL_STEPS
        self.boundary = Boundary(None if is_trial else _trial)

    @contextlib.contextmanager
    def _walking(self, name: str) -> Iterator[None]:
        self._steps_left = _MOST_STEPS
        try:
            yield
        except (_TooFar, RecursionError):
            raise ValueError(
                f"jit: {name} reaches more than {_MOST_STEPS:,} Python objects, or nests them too deeply, "
                "to be checked at each call; keep its data in arrays, or pass what it needs as arguments"
            ) from None

    def _step(self, count: int = 1) -> None:
        self._steps_left -= count
        if self._steps_left < 0:
            raise _TooFar

    def watch(self, function: Any, arguments: Mapping[str, Any]) -> None:
        """`arguments` are those that the function receives as they are, by position or keyword."""
        with self._walking(getattr(function, "__name__", type(function).__name__)):
            self.boundary.enters(function if isinstance(function, FunctionType) else type(function))
            self._watch(function, arguments)

    def _watch(self, function: Any, arguments: Mapping[str, Any]) -> None:
        bound = {}
        if isinstance(function, FunctionType):
            names = function.__code__.co_varnames[: function.__code__.co_argcount]
            bound = {
                key: name
                for place, name in enumerate(names)
                for key in (str(place), name)
                if key in arguments
            }
            self._enter_function(function, {name: arguments[key] for key, name in bound.items()})
        self.enter(function, getattr(function, "__name__", "function"))
        for key in arguments.keys() - bound.keys():
            self._follow(("argument", key), fixed(f"argument {key}", arguments[key]))

    def guards(self) -> list[Guard]:
        """The guards, once tracing has ended.

        What the function changes itself, such as a count of its calls or a list it appends to, is an effect
        and not a setting, and guarding it would recompile for ever. Flags stay: they have only two values.
        """
        grown = {sequence for sequence, length in self._lengths if not length.holds()}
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

    def _add(self, key: Any, source: Accessor, aspect: Any = None) -> Guard:
        return self._guards.setdefault((key, aspect), (source.guard(aspect), source.containers))[0]

    def notice(self, holder: Watched, name: str, assigned: bool) -> None:
        kind, attributes = type(holder), object.__getattribute__(holder, "__dict__")
        # What the trace assigns before it reads does not depend on the state outside.
        if self._first_visit(holder, name) and not assigned and name not in kind._unguarded:
            with self._walking(f"{kind.__name__}.{name}"):
                self._watch_attribute(holder, attributes, name)
        elif isinstance(array := attributes.get(name), np.ndarray) and id(array) in self.captures:
            self.captures[id(array)].sites.add(user_site())

    def _watch_attribute(self, holder: Watched, attributes: dict[str, Any], name: str) -> None:
        kind = type(holder)
        label, inherited = f"{kind.__name__}.{name}", inspect.getattr_static(kind, name, MISSING)
        if name == "__dict__":
            self._watch_members(holder, attributes)
        elif name in attributes or inherited is MISSING or name == "training":
            site = user_site() if isinstance(attributes.get(name), np.ndarray) else None
            self._follow(
                (id(holder), name), Accessor(label, partial(attributes.get, name, MISSING), True, site=site)
            )
        elif isinstance(method := _function_behind(inherited), FunctionType):
            self._enter_method(method, holder)
        elif hasattr(inherited, "__get__"):
            self.enter(inherited, label)
        else:
            self._follow((id(holder), name), Accessor(label, partial(object.__getattribute__, holder, name)))

    def _watch_members(self, holder: Watched, attributes: dict[str, Any]) -> None:
        def names() -> tuple[str, ...]:
            return tuple(key for key, value in attributes.items() if any(members_of([value])))

        self._add((id(holder), "__dict__"), Accessor(f"the members of {type(holder).__name__}", names, True))
        for key in names():
            self.notice(holder, key, assigned=False)

    def _follow(self, key: Any, source: Accessor, lookups: Sequence[Lookup] = ()) -> None:
        """Guard what `source` gives, then go on along `lookups` or, past their end, into all of it."""
        self._step()
        value = source.read()
        if isinstance(value, Tensor | np.ndarray) and not isinstance(value, Buffer):
            capture = self.captures.setdefault(id(value), Capture(value))
            capture.sources.setdefault(repr(key), source)
            if not (lookups and lookups[0].is_attribute and lookups[0].key in _METADATA):
                capture.uses += 1
                capture.sites.add(source.site)
        elif _is_container(value) and not _names_own_attribute(value, lookups):
            self._follow_items(key, source, value, lookups)
        elif lookups and lookups[0] == LENGTH and _has_own_length(value):
            self._add(key, source, len)
        elif not isinstance(value, ModuleType) or not holds_no_settings(package_of(value)):
            self._add(key, source)
            if lookups and lookups[0].is_attribute and not isinstance(value, (Watched, Buffer, *PLAIN)):
                self._follow_attribute(value, source.name, lookups, source.site)
            else:
                self.enter(value, source.name)

    def _follow_items(self, key: Any, source: Accessor, container: Any, lookups: Sequence[Lookup]) -> None:
        """Items are fetched through `source`, so a container may be replaced by one just like it."""
        if id(container) in source.containers or len(source.containers) > _DEEPEST:
            return
        announced = source.announced and isinstance(container, tuple)
        inside = source._replace(announced=announced, containers=(*source.containers, id(container)))
        items: Any = list(container) if isinstance(container, Mapping) else range(len(container))
        if lookups and not lookups[0].is_attribute and lookups[0].key in items:
            items, lookups = [lookups[0].key], lookups[1:]
        elif lookups and lookups[0] == LENGTH:
            items = ()
            self._add(key, inside, len)
        elif len(container) > _MOST_SEPARATE_ITEMS and _holds_plain_values(container):
            items = ()
            self._step(len(container) // _MOST_SEPARATE_ITEMS if self._is_trial else 0)
            if self._first_visit(container, key):
                self._add((key, "contents"), inside._replace(read=unchanged(source.read)))
        else:
            outline = self._add(key, inside, _structure_of)
            if isinstance(container, Sequence):
                self._lengths.append((id(container), outline))
            lookups = ()
        for item in items:
            read = partial(item_of, source.read, item)
            self._follow((key, item), inside._replace(name=f"{source.name}[{item!r}]", read=read), lookups)

    def _follow_attribute(self, holder: Any, name: str, lookups: Sequence[Lookup], site: Site | None) -> None:
        key = lookups[0].key
        found = inspect.getattr_static(holder, key, MISSING)
        computed = hasattr(found, "__get__") and not isinstance(found, MemberDescriptorType)
        # In a library's module, __getattr__ may import more or warn, for a line that never runs.
        if found is MISSING and (
            self._is_trial or (isinstance(holder, ModuleType) and not self.boundary.enters(holder))
        ):
            return
        if not computed or isinstance(holder, ModuleType | type) or key in getattr(holder, "__dict__", ()):
            source = attribute(holder, key, name)._replace(site=site)
            if found is not MISSING or source.guard().holds():  # __getattr__ may make a new object each time
                self._follow((id(holder), key), source, lookups[1:])
        elif isinstance(method := _function_behind(found), FunctionType):
            self._enter_method(method, holder)
        else:
            self.enter(holder, name)

    def enter(self, thing: Any, name: str) -> None:
        """Guard all that the function could reach from `thing`."""
        if isinstance(thing, Watched) or not self._first_visit(thing):
            return
        if isinstance(thing, Buffer):
            for key in ("_storage", "requires_grad") if isinstance(thing, Parameter) else ("_storage",):
                self._add((id(thing), key), attribute(thing, key, name)._replace(announced=True))
        elif isinstance(thing, FunctionType):
            self._enter_function(thing, {})
        elif isinstance(thing, MethodType):
            if isinstance(method := _function_behind(thing.__func__), FunctionType):
                self._enter_method(method, thing.__self__)
            else:
                self.enter(thing.__func__, name)
        elif isinstance(thing, partial):
            for key in ("func", "args", "keywords"):
                self._follow((id(thing), key), attribute(thing, key, name)._replace(announced=True))
        elif isinstance(thing, set):
            self._add(id(thing), Accessor(name, unchanged(lambda: thing)))
        elif inspect.getattr_static(thing, "__wrapped__", None) is not None:
            self.enter(thing.__wrapped__, name)
        elif type(thing).__name__ in _NAMESPACES or self.boundary.enters(
            thing if isinstance(thing, type | ModuleType) else type(thing)
        ):
            self._enter_object(thing, name)

    def _enter_object(self, thing: Any, name: str) -> None:
        is_class = isinstance(thing, type)
        classes = [
            kind for kind in (thing if is_class else type(thing)).__mro__ if self.boundary.enters(kind)
        ]
        keys = [*getattr(thing, "__dict__", ()), *(key for kind in classes for key in vars(kind))]
        is_foreign = not self._is_trial and bool(classes) and not self.boundary.is_own(type(thing))
        if is_foreign and not is_class and not self.boundary.is_small(thing):
            keys = [key for key in keys if key in _OPERATORS]  # and so only what these name
        for key in keys:
            if not key.startswith("__") or key in (_CONSTRUCTORS if is_class else _OPERATORS):
                self._follow_attribute(thing, name, [Lookup(key, is_attribute=True)], None)

    def _enter_method(self, method: FunctionType, owner: Any) -> None:
        code = method.__code__
        if not self._first_visit(method, id(owner)):
            return
        self.boundary.enters(
            type(owner)
        )  # a whole class shows better than one method whether this is a library
        if hasattr(method, "__wrapped__"):  # a decorator passes the instance on in ways that cannot be read
            self.enter(owner, type(owner).__name__)
        elif not self.boundary.enters(method):
            return
        self._enter_function(method, dict.fromkeys(code.co_varnames[: min(1, code.co_argcount)], owner))
        if "super" in code.co_names:
            for kind, name in itertools.product(type(owner).__mro__, code.co_names):
                if isinstance(inherited := _function_behind(vars(kind).get(name)), FunctionType):
                    self._enter_method(inherited, owner)

    def _enter_function(self, function: FunctionType, arguments: Mapping[str, Any]) -> None:
        """A library's function may close over the user's, so its cells are followed, but not its globals."""
        self._first_visit(function)
        code, is_own = function.__code__, self.boundary.enters(function)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for scope, name, lookups, site in mentions(code):
            if scope == "global" and is_own and name in function.__globals__:
                source = Accessor(name, partial(function.__globals__.get, name, MISSING), site=site)
                self._follow((id(function.__globals__), name), source, lookups)
            elif scope == "cell" and name in cells and _is_filled(cells[name]):
                self._follow(
                    id(cells[name]),
                    Accessor(name, partial(getattr, cells[name], "cell_contents"), site=site),
                    lookups,
                )
            elif scope != "global" and name in arguments:
                self._follow(id(arguments[name]), fixed(name, arguments[name]), lookups)
        for key in ("__defaults__", "__kwdefaults__") if is_own else ():
            self._follow(
                (id(function), key), fixed(f"a default of {function.__name__}", getattr(function, key))
            )


def _trial(thing: Any) -> Boundary | None:
    trial = Watcher(is_trial=True)
    try:
        trial.enter(thing, "a trial")
    except Exception:  # a library's objects may also raise anything when they are looked at
        return None
    return trial.boundary


def is_followed(thing: Any) -> bool:
    """Whether a walk goes into a function, a class or a module, and so takes it for the user's code."""
    return Boundary(_trial).enters(thing)


def _function_behind(member: Any) -> Any:
    """The function that a class's member runs with the instance as its first argument."""
    if isinstance(member, FunctionType | staticmethod | classmethod):
        return member
    return (
        member.fget if isinstance(member, property) else inspect.getattr_static(member, "__wrapped__", None)
    )


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not MISSING
    except ValueError:
        return False
