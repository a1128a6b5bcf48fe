"""The primitives, each declared in one place with all its rules, and the functions composed from them."""

from gradloom.core.dispatch import bind
from gradloom.ir import Kind, Primitive, Type
from gradloom.ir.primitive import get, registry
from gradloom.ops import (
    contract,
    convolution,
    creation,
    elementwise,
    indexing,
    manipulation,
    pooling,
    reduction,
    threefry,
    views,
)
from gradloom.ops.elementwise import pointwise

__all__ = [
    "Kind",
    "Primitive",
    "Type",
    "bind",
    "contract",
    "convolution",
    "creation",
    "elementwise",
    "get",
    "indexing",
    "manipulation",
    "pointwise",
    "pooling",
    "reduction",
    "registry",
    "threefry",
    "views",
]
