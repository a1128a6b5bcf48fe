"""A module's `training` flag, which one thread can override without the others seeing it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class _Overrides(threading.local):
    def __init__(self) -> None:
        self.modes: dict[int, bool] = {}  # by the id of a module


_overrides = _Overrides()


class TrainingFlag:
    """The descriptor behind `Module.training`."""

    def __init__(self, default: bool) -> None:
        self._default = default

    def __get__(self, module: Any, owner: type | None = None) -> bool:
        if module is None:
            return self._default
        if is_overridden(module):
            return _overrides.modes[id(module)]
        mode: bool = _attributes(module).get("training", self._default)
        return mode

    def __set__(self, module: Any, mode: bool) -> None:
        if is_overridden(module):
            _overrides.modes[id(module)] = mode
        else:
            _attributes(module)["training"] = mode


def _attributes(module: Any) -> Any:
    return object.__getattribute__(module, "__dict__")  # `vars` would make `jit` guard every member


def is_overridden(module: Any) -> bool:
    return id(module) in _overrides.modes


@contextmanager
def overriding(modes: dict[int, bool]) -> Iterator[None]:
    """In this thread, the modules with these ids read and write their `training` in `modes`.

    The guards of `jit` see only the modules' own flags. So a compiled function must be called either
    always under the same overrides, or never.
    """
    outer, _overrides.modes = _overrides.modes, modes
    try:
        yield
    finally:
        _overrides.modes = outer
