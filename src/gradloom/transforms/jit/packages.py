"""Telling the user's code from libraries', whose globals are not followed."""

import os
import sys
from types import FunctionType, ModuleType
from typing import Any

_STANDARD = os.path.dirname(os.__file__)


def _package(thing: Any) -> str:
    if isinstance(thing, FunctionType):  # its __module__ may be that of a function which it wraps
        name = thing.__globals__.get("__name__")
    else:
        name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).partition(".")[0]


class OwnCode:
    """Holds the functions, classes and modules that are not installed, or are in a package it was told of."""

    def __init__(self) -> None:
        self._packages: set[str] = set()

    def include_package_of(self, thing: Any) -> None:
        self._packages.add(_package(thing))

    def __contains__(self, thing: Any) -> bool:
        package = _package(thing)
        path = str(getattr(sys.modules.get(package), "__file__", ""))
        # A user's module may share its name with one of the standard library's, such as `code` or `trace`.
        standard = package in sys.stdlib_module_names and (
            not path.endswith(".py") or path.startswith(_STANDARD)
        )
        if standard or package in ("gradloom", "numpy"):
            return False
        return package in self._packages or not ("site-packages" in path or "dist-packages" in path)
