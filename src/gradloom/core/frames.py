"""Letting functions on rows take packed sequences, which are defined in a layer above."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


class Framed:
    """Frames of sequences."""

    __slots__ = ()

    @abc.abstractmethod
    def map(self, function: Callable[..., Any]) -> Framed:
        """The frames that `function` makes of these, which it gets as rows."""


def per_frame(function: Function) -> Function:
    """For a function that treats each row of its first argument alone."""

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Framed):
            return args[0].map(lambda rows: function(rows, *args[1:], **kwargs))
        return function(*args, **kwargs)

    return cast(Function, either)
