"""The primitives, each declared in one place with all its rules, and the functions composed from them."""

from gradloom.core.dispatch import bind, bind_all
from gradloom.core.namespaces import showing
from gradloom.ir import Kind, Primitive, Type
from gradloom.ir.primitive import get, registry
from gradloom.ops import rules
from gradloom.ops.elementwise import apply, pointwise

__all__ = ["Kind", "Primitive", "Type", "apply", "bind", "bind_all", "get", "pointwise", "registry", "rules"]
__dir__ = showing(__all__)
