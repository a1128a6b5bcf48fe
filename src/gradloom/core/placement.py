"""Keeping what a function makes for itself on the device of its operands."""

import functools
from typing import Any, cast

from gradloom.core import tree
from gradloom.core.tensor import Function
from gradloom.core.tracing import making_on, state
from gradloom.ir.devices import CUDA, gpu_is_in_use


def gpu_of(nesting: Any) -> str | None:
    """The GPU, if a tensor in the nesting is there."""
    if not gpu_is_in_use():
        return None
    on_gpu = any(getattr(x, "device", None) == CUDA for x in tree.leaves(nesting, with_buffers=True))
    return CUDA if on_gpu else None


def beside_operands(function: Function) -> Function:
    """A trace sees to this itself."""

    @functools.wraps(function)
    def placed(*args: Any, **kwargs: Any) -> Any:
        if state.trace is not None or not gpu_of((args, kwargs)):
            return function(*args, **kwargs)
        with making_on(CUDA):
            return function(*args, **kwargs)

    return cast(Function, placed)
