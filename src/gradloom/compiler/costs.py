"""What a node costs, as far as that is the same on every device."""

import functools

from gradloom.codegen import Builder
from gradloom.compiler.layouts import has_elements, is_pointwise
from gradloom.ir import DType, Node
from gradloom.ir.primitive import Rule
from gradloom.ir.types import computed_dtype

_SLOW_INSTRUCTIONS, _LEAST_EXPENSIVE = ("divide", "sqrt"), 12


def is_expensive(node: Node) -> bool:
    """Whether it is a pointwise op that takes longer than to store its result and load that again."""
    if not is_pointwise(node) or node.primitive.effect or not has_elements(node):
        return False
    return node.primitive.name in _SLOW_INSTRUCTIONS or instruction_count(node) >= _LEAST_EXPENSIVE


def instruction_count(pointwise: Node) -> int:
    """Of its `scalar` rule, for one element or one vector."""
    if pointwise.primitive.scalar is None or any(type(x) is not int for x in pointwise.settings.values()):
        return 1  # a copy, a cast or a check
    dtypes = tuple(computed_dtype(x.type.dtype) for x in pointwise.inputs)
    return _instructions(pointwise.primitive.scalar, dtypes, **pointwise.settings)


@functools.cache
def _instructions(rule: Rule, dtypes: tuple[DType, ...], **settings: int) -> int:
    builder = Builder()
    with builder.function("trial"):
        rule(*(builder.constant(1, dtype) for dtype in dtypes), **settings)
    return max(1, builder.instructions)
