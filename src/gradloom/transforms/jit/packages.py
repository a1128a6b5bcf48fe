"""Telling the user's code from libraries'. Where a package is installed plays no part."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FunctionType, ModuleType, TracebackType
from typing import Any

_STANDARD = os.path.dirname(os.__file__)


def _module_name(thing: Any) -> str:
    if isinstance(thing, FunctionType):  # its __module__ may be that of a function which it wraps
        return str(thing.__globals__.get("__name__"))
    return str(thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None))


def package_of(thing: Any) -> str:
    return _module_name(thing).partition(".")[0]


def holds_no_settings(package: str) -> bool:
    """Whether it is Python's own, NumPy or Gradloom, whose globals no model's results depend on."""
    if package not in sys.stdlib_module_names:
        return package in ("gradloom", "numpy")
    # A user's module may share its name with one of the standard library's, such as `code` or `trace`.
    path = str(getattr(sys.modules.get(package), "__file__", ""))
    return not path.endswith(".py") or path.startswith(_STANDARD)


def _imports_gradloom(thing: Any) -> bool:
    """Whether the module that defines it does."""
    module = sys.modules.get(_module_name(thing))
    names = thing.__globals__ if isinstance(thing, FunctionType) else getattr(module, "__dict__", {})
    defined = (x for x in list(names.values()) if issubclass(type(x), ModuleType | FunctionType | type))
    return any(package_of(x) == "gradloom" for x in defined)


class Boundary:
    """Where a walk for guards may go: into all code of a package that imports Gradloom, and into other code
    from which a `trial` walk soon ends. If that does not, the package is a library.

    A trial gives its own boundary, or None. That boundary has no `trial`, and lets the walk go anywhere.
    """

    def __init__(self, trial: Callable[[Any], Boundary | None] | None) -> None:
        self.libraries: set[str] = set()
        self._trial = trial
        self._own: set[str] = set()
        self._small: dict[int, Any] = {}  # by id, what trials that ended have entered

    def is_own(self, thing: Any) -> bool:
        package = package_of(thing)
        if package not in self._own and self._trial is not None and _imports_gradloom(thing):
            self._own.add(package)
        return package in self._own

    def is_small(self, thing: Any) -> bool:
        if id(thing) not in self._small and self._trial is not None:
            if (tried := self._trial(thing)) is None:
                return False
            self._small |= tried._small
        self._small[id(thing)] = thing
        return True

    def enters(self, thing: Any) -> bool:
        """Whether the walk goes into a function, a class or a module."""
        package = package_of(thing)
        if holds_no_settings(package):
            return False
        if self.is_own(thing) or (package not in self.libraries and self.is_small(thing)):
            self.libraries.discard(package)
            return True
        self.libraries.add(package)
        return False


def packages_in(traceback: TracebackType | None) -> list[str]:
    """Those of its frames, outermost first."""
    packages = []
    while traceback is not None:
        packages.append(str(traceback.tb_frame.f_globals.get("__name__")).partition(".")[0])
        traceback = traceback.tb_next
    return packages
