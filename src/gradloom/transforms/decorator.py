"""What `custom_jvp` and `custom_vjp` share: a decorated function that can be given a rule."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

from gradloom.core.tracing import state
from gradloom.ops.arguments import integers


class RuleDecorator(ABC):
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], nondiff_argnums: int | Sequence[int] = ()) -> None:
        functools.update_wrapper(self, function, updated=())
        self._name = getattr(function, "__name__", type(function).__name__)
        self._fixed = sorted(integers(nondiff_argnums))

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not state.order:
            return self.__wrapped__(*args, **kwargs)
        bound = inspect.signature(self.__wrapped__).bind(*args, **kwargs)
        bound.apply_defaults()
        if bound.kwargs:
            raise TypeError(
                f"{type(self).__name__}: expected arguments that have a position, got {list(bound.kwargs)}"
            )
        return self._with_rule(bound.args)

    @abstractmethod
    def _with_rule(self, args: Sequence[Any]) -> Any:
        """The call, under a transform that differentiates it."""
