"""JAX's functions on Gradloom's tensors. JAX traces one to a jaxpr, and a table of rules runs that."""

from collections.abc import Callable
from typing import Any

from gradloom.formats.extras import require

__all__ = ["from_jax"]


def from_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which is written in JAX, as a function of tensors that all of Gradloom's transforms accept.

    Tensors, arrays and floats among its arguments are traced, and all else reaches it as it is.
    """
    if not callable(function):
        raise TypeError(f"from_jax: expected a function, got {type(function).__name__}")
    require("jax", "jax", "from_jax")
    from gradloom.jaxpr.function import JaxFunction  # which imports JAX

    return JaxFunction(function)
