"""Laying out a loop's weights once, in the way that its products read them best."""

from collections.abc import Iterable

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace
from gradloom.ir import IRGraph, Kind, Node, Value
from gradloom.ir.graph import dependents
from gradloom.ir.sizes import is_at_most
from gradloom.ops.contract import Contraction
from gradloom.ops.views import arrange_p, zero_pad

_LINE_BYTES, _CROWDED_BYTES, _MOST_CACHED_BYTES = 64, 512, 2**20


def _arranged(weight: Tensor, transposed: bool) -> Tensor:
    """With the summed axis first. Rows a large power of two apart would crowd a few sets of the cache."""
    matrix, size = weight.mT if transposed else weight, weight.dtype.itemsize
    columns = matrix.shape[1]
    if columns * size % _CROWDED_BYTES == 0 and is_at_most(weight.type.nbytes, _MOST_CACHED_BYTES):
        matrix = zero_pad(matrix, [(0, _LINE_BYTES // size)])
    matrix = bind(arrange_p, matrix, order=(0, 1))[:, :columns]
    return matrix.mT if transposed else matrix


def with_arranged_weights(body: IRGraph, constants: Iterable[Value]) -> IRGraph:
    """The body with a copy of each constant matrix of a product. The copy is then hoisted."""
    varying, trace = dependents(body.nodes, set(body.inputs).difference(constants)), Trace()
    with trace.active():
        for node in body.nodes:
            if node.primitive.kind is Kind.CONTRACT:
                labels, inputs = Contraction.of(node).labels, list(node.inputs)
                for place, (own, other) in enumerate([(labels.a, labels.b), (labels.b, labels.a)]):
                    if inputs[place] not in varying and len(own) == 2:
                        transposed = own[0] not in other and own[1] in other
                        inputs[place] = _arranged(Tensor.of_value(inputs[place]), transposed)._value()
                node = Node(node.primitive, tuple(inputs), node.settings, node.outputs)
            trace.nodes.append(node)
    return IRGraph(body.inputs, trace.nodes, body.outputs)
