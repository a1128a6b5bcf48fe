"""JAX's functions on Gradloom's tensors. JAX traces one to a jaxpr, and a table of rules runs that."""

from gradloom.jaxpr import control, indexing, numerics  # noqa: F401  (they fill the table)
from gradloom.jaxpr.function import from_jax

__all__ = ["from_jax"]
