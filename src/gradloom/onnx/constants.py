"""Weights that a file holds in `Constant` nodes, as Paddle's exporter writes them."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, TensorProto, numpy_helper

from gradloom.onnx.tensors import FLOAT_TYPES, NOT_TRAINED

# The places of the inputs that are a layer's weight or bias.
_WEIGHTS = {
    **dict.fromkeys(("Conv", "ConvTranspose", "RMSNormalization"), (1, 2)),
    **dict.fromkeys((f"{kind}Normalization" for kind in ("Batch", "Group", "Instance", "Layer")), (1, 2)),
    **dict.fromkeys(("RNN", "GRU", "LSTM"), (1, 2, 3, 7)),
    "Gemm": (0, 1, 2),
    "MatMul": (0, 1),
    "PRelu": (1,),
}
# These only rearrange their first input, on its way to a layer.
_REARRANGING = ("Cast", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
# Exporters that store every weight as an initializer, so that a Constant beside those is meant as one.
_USING_INITIALIZERS = ("gradloom", "pytorch")


def promote_constant_weights(graphs: Sequence[GraphProto], producer: str) -> None:
    """Make an initializer of each Constant that a layer uses as its weight or bias."""
    stored = [tensor for graph in graphs for tensor in graph.initializer]
    if producer in _USING_INITIALIZERS and any(x.data_type in FLOAT_TYPES and x.dims for x in stored):
        return
    weights = _Uses([node for graph in graphs for node in graph.node], stored).weights()
    for graph in graphs:
        promoted = []
        for place, node in enumerate(graph.node):
            if node.output[:1] and node.output[0] in weights and (tensor := _floats_in(node)) is not None:
                graph.initializer.append(tensor)
                graph.initializer[-1].name = node.output[0]
                promoted.append(place)
        for place in reversed(promoted):
            del graph.node[place]


def _floats_in(node: NodeProto) -> TensorProto | None:
    """A Constant's value, if that is an array of floats which may be trained."""
    is_constant = node.op_type == "Constant" and len(node.attribute) == len(node.output) == 1
    if not is_constant or node.input or node.doc_string == NOT_TRAINED:
        return None
    attribute: AttributeProto = node.attribute[0]
    if attribute.name == "value_floats":
        return numpy_helper.from_array(np.array(attribute.floats, np.float32))
    if attribute.name == "value" and attribute.t.data_type in FLOAT_TYPES and attribute.t.dims:
        return attribute.t
    return None


class _Uses:
    def __init__(self, nodes: Iterable[NodeProto], stored: Iterable[TensorProto]) -> None:
        self._nodes = [node for node in nodes if node.domain in ("", "ai.onnx")]
        self._makers = {name: node for node in self._nodes for name in node.output}
        self._shapes = {tensor.name: list(tensor.dims) for tensor in stored}
        for node in self._nodes:
            if (tensor := _floats_in(node)) is not None:
                self._shapes[node.output[0]] = list(tensor.dims)

    def weights(self) -> set[str]:
        return {name for node in self._nodes for name in self._weights_of(node)}

    def _stored_behind(self, name: str) -> list[str]:
        """The stored arrays that a value only rearranges, or none if anything else goes into it."""
        found, waiting, seen = [], [name], {name}
        while waiting:
            maker = self._makers.get(name := waiting.pop())
            if name in self._shapes:
                found.append(name)
            elif maker is not None and maker.op_type in (*_REARRANGING, "Concat"):
                sources = set(maker.input if maker.op_type == "Concat" else maker.input[:1]) - seen
                waiting += sources
                seen |= sources
            else:
                return []
        return found

    def _weights_of(self, node: NodeProto) -> Iterator[str]:
        if node.op_type == "Add":
            yield from self._vector_beside(node, self._takes_bias)
        elif node.op_type == "Mul":
            yield from self._vector_beside(node, self._is_standardised)
        elif node.op_type == "Gather" and node.input:  # an embedding
            yield from (name for name in self._stored_behind(node.input[0]) if len(self._shapes[name]) == 2)
        else:
            for place, name in enumerate(node.input):
                if place in _WEIGHTS.get(node.op_type, ()):
                    yield from self._stored_behind(name)

    def _vector_beside(self, node: NodeProto, is_layer: Callable[[NodeProto], bool]) -> Iterator[str]:
        """One operand, if it is a stored vector and the other is a layer's result."""
        for own, other in zip(node.input, reversed(node.input), strict=True):
            if other in self._makers and is_layer(self._makers[other]):
                for name in self._stored_behind(own):
                    if sum(size != 1 for size in self._shapes[name]) <= 1:
                        yield name

    def _takes_bias(self, node: NodeProto) -> bool:
        """A product of two activations takes none: what is added to attention's scores is a mask."""
        if node.op_type not in ("Conv", "ConvTranspose", "Gemm", "MatMul", "Mul"):
            return False
        return any(self._weights_of(node))

    def _is_standardised(self, node: NodeProto) -> bool:
        """Before opset 17, layer normalisation is written out, and divides by a square root."""
        if node.op_type != "Div" or len(node.input) != 2:
            return False
        dividend, divisor = (self._makers.get(name, NodeProto()) for name in node.input)
        return dividend.op_type == "Sub" and divisor.op_type == "Sqrt"
