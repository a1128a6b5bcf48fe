"""Ways to fetch a piece of Python state again, cheaply, at each call."""

import copy
from functools import partial
from typing import Any, NamedTuple

from gradloom.transforms.jit.guards import Guard, Read
from gradloom.transforms.jit.sites import Site

MISSING = object()


class Accessor(NamedTuple):
    """A way to reach a value: its name for messages, and a function that fetches it."""

    name: str
    read: Read
    announced: bool = False
    containers: tuple[int, ...] = ()  # the ids of those passed on the way
    site: Site | None = None  # where the user's code loads it, or what holds it

    def guard(self, aspect: Any = None) -> Guard:
        """A guard on the value as it is now, or on `aspect(value)`."""
        fetch = self.read
        read = fetch if aspect is None else lambda: aspect(fetch())
        return Guard(self.name, read, read(), self.announced)


def fixed(name: str, value: Any) -> Accessor:
    return Accessor(name, lambda: value, announced=True)


def attribute(holder: Any, key: str, name: str) -> Accessor:
    return Accessor(f"{name}.{key}", partial(getattr, holder, key, MISSING))


def unchanged(read: Read) -> Read:
    """Gives a number and not a bool, which `Watcher.guards` would take for one of the user's flags."""
    snapshot = copy.copy(read())
    return lambda: int(read() == snapshot)


def item_of(read: Read, key: Any) -> Any:
    return read()[key]
