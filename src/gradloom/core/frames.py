"""Letting functions on rows take packed sequences, which are defined in a layer above."""

from __future__ import annotations

import abc
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

from gradloom.core.tensor import Function


class Framed:
    """Frames of sequences."""

    __slots__ = ()

    @abc.abstractmethod
    def map_frames(self, function: Callable[..., Any]) -> Framed:
        """The frames that `function` makes of these, which it gets as rows and keeps apart."""


def per_frame(function: Function) -> Function:
    """For a function that treats each row of its first argument alone."""

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> Any:
        if args and isinstance(args[0], Framed):
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            if any(given.get(key) == 0 for key in ("dim", "axis", "start_dim")):
                raise ValueError(
                    f"{function.__name__}: axis 0 of packed frames runs over all sequences; "
                    "use the last axis or, along time, the functions of gl.sequence"
                )
            return args[0].map_frames(lambda rows: function(rows, *args[1:], **kwargs))
        return function(*args, **kwargs)

    return cast(Function, either)
