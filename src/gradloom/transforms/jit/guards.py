"""The cheap checks that tell whether compiled code still does what its Python function would."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import BuiltinMethodType, MethodType
from typing import Any, TypeAlias

import numpy as np

from gradloom.core.watched import clock

Read: TypeAlias = Callable[[], Any]

# What is compared by value. All else is compared by identity.
PLAIN = (int, float, complex, str, bytes, range, np.generic, np.dtype, MethodType, BuiltinMethodType)


def same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, float | np.floating):  # NaN is itself, and the zeros differ
        return float(a).hex() == float(b).hex()
    return isinstance(a, PLAIN) and bool(a == b)


@dataclass(slots=True)
class Guard:
    name: str
    read: Read
    expected: Any
    # Only an assignment to a watched object can change it.
    announced: bool = False

    def holds(self) -> bool:
        try:
            return same(self.read(), self.expected)
        except (AttributeError, LookupError, TypeError, ValueError):  # it is gone, or is something else now
            return False


class Guards:
    def __init__(self, guards: Iterable[Guard]) -> None:
        self._all = list(guards)
        self._unannounced = [guard for guard in self._all if not guard.announced]
        self._checked_at: object = None

    def broken(self) -> Guard | None:
        now = clock.now
        for guard in self._unannounced if now is self._checked_at else self._all:
            if not guard.holds():
                return guard
        self._checked_at = now
        return None
