"""Telling the branches and loops that are small enough to be compiled as one function.

Between the kernels of a table, values pass through memory, and each call takes several nanoseconds. That is
most of the time of a trip that works on a few numbers.
"""

import math
from collections.abc import Callable, Iterable, Iterator

from gradloom.compiler.fusion import domain
from gradloom.ir import Kind, Node
from gradloom.ir.sizes import is_at_most
from gradloom.ops.contract import multiply_adds
from gradloom.ops.views import unset_p

# Beyond these, the calls are a small share of the time, and one function is slower to compile than many.
_MOST_NODES, _MOST_ELEMENTS, _MOST_MULTIPLY_ADDS = 600, 1024, 4096


def is_small(nodes: Iterable[Node], can_inline: Callable[[Node], bool] = lambda node: True) -> bool:
    """Whether a body of these nodes can be inlined. It may look up and update parts of large arrays."""
    for count, node in enumerate(_working(nodes)):
        if count >= _MOST_NODES or not (can_inline(node) and _is_small(node)):
            return False
    return True


def _working(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        if node.graphs:
            yield from (inner for graph in node.graphs for inner in _working(graph.nodes))
        elif node.primitive.kind is not Kind.VIEW and node.primitive is not unset_p:
            yield node


def _is_small(node: Node) -> bool:
    kind = node.primitive.kind
    if kind is Kind.SPARSE:
        return False
    if kind is Kind.CONTRACT:
        return is_at_most(multiply_adds(node), _MOST_MULTIPLY_ADDS)
    if kind is Kind.OPAQUE and node.primitive.kernel is None:
        return all(is_at_most(value.type.size, _MOST_ELEMENTS) for value in node.inputs)
    return is_at_most(math.prod(domain(node)), _MOST_ELEMENTS)
