"""What `vmap` and `checkpoint` return."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

from gradloom.core.placement import beside_operands


class Transformed:
    """Calls `apply(function, args, kwargs)`. Unlike with a closure, copying it copies a module inside."""

    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], apply: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._apply = apply

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    @beside_operands
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._apply(self.__wrapped__, args, kwargs)
