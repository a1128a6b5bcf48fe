"""Which package a function, class or module belongs to. Where it is installed plays no part."""

import os
import sys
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


def imports_gradloom(thing: Any) -> bool:
    """Whether the module that defines it does."""
    module = sys.modules.get(_module_name(thing))
    names = thing.__globals__ if isinstance(thing, FunctionType) else getattr(module, "__dict__", {})
    defined = (x for x in list(names.values()) if issubclass(type(x), ModuleType | FunctionType | type))
    return any(package_of(x) == "gradloom" for x in defined)


def packages_in(traceback: TracebackType | None) -> list[str]:
    """Those of its frames, outermost first."""
    packages = []
    while traceback is not None:
        packages.append(str(traceback.tb_frame.f_globals.get("__name__")).partition(".")[0])
        traceback = traceback.tb_next
    return packages
