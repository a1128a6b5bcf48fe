"""Letting the two gradients of a sparse product share one pass over its entries.

Each waits for a dense row that it reads at random for every entry. Taken by the transposed pattern, the
values' gradient reads the same rows as the input's does.
"""

from collections.abc import Sequence

from gradloom.ir import Node, Value
from gradloom.ir.sizes import estimate
from gradloom.ir.types import int64
from gradloom.ops.creation import cast_p
from gradloom.ops.gather import take_p
from gradloom.ops.sparse import product_and_sample_p, sparse_product_p, sparse_sample_p

_LEAST_COLUMNS = 32  # with shorter rows, putting the entries back in order costs as much as is saved


def pair_sparse(given: Sequence[Node]) -> list[Node]:
    nodes: dict[Node, None] = {}
    unread: dict[Sequence[Value], Node] = {}  # products that can still wait, by dense operand and pattern
    keys: dict[Value, Sequence[Value]] = {}  # by their results
    for node in given:
        for value in node.inputs:
            if value in keys:
                unread.pop(keys.pop(value), None)
        if node.primitive is sparse_product_p and estimate(node.output.type.shape[1]) >= _LEAST_COLUMNS:
            unread[node.inputs[1:]], keys[node.output] = node, node.inputs[1:]
        elif node.primitive is sparse_sample_p and all(value.type.size for value in node.inputs):
            a, b, *pattern = node.inputs
            if product := unread.pop((a, *pattern[4:], *pattern[:4]), None):
                del nodes[product]
                both = Node.create(product_and_sample_p, [*product.inputs, b], {})
                both.outputs = product.output, both.outputs[1]
                order = Node.create(cast_p, [pattern[-1]], {"dtype": int64})
                sample = Node(take_p, (both.outputs[1], order.output), {}, node.outputs)
                nodes |= dict.fromkeys([both, order, sample])
                continue
        nodes[node] = None
    return list(nodes)
