"""A model that was exported in training mode, as it would have been in evaluation mode."""

from collections.abc import Collection, Iterable, Iterator, MutableSequence

from onnx import GraphProto, ModelProto, NodeProto, helper


def nested_graphs(nodes: Iterable[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield attribute.g
                yield from nested_graphs(attribute.g.node)


def for_evaluation(model: ModelProto, inputs: Collection[str]) -> ModelProto | None:
    """A copy without dropout and with running statistics, or None if it would be the same.

    A Dropout whose mode comes from one of the `inputs` stays for the caller to steer.
    """
    if not any(_trains(node) for nodes in _node_lists(model) for node in nodes):
        return None
    copy = ModelProto()
    copy.CopyFrom(model)
    steered = _depending_on(inputs, copy.graph)
    for nodes in _node_lists(copy):
        for node in [node for node in nodes if _trains(node)]:
            if node.op_type == "BatchNormalization":
                nodes.extend(_use_running_statistics(node))
            elif node.input[2] not in steered:
                del node.input[2:]
    return copy


def _node_lists(model: ModelProto) -> Iterator[MutableSequence[NodeProto]]:
    for owner in (model.graph, *model.functions):
        yield from (graph.node for graph in list(nested_graphs(owner.node)))
        yield owner.node


def _trains(node: NodeProto) -> bool:
    if node.domain not in ("", "ai.onnx"):
        return False
    if node.op_type == "Dropout":
        return any(node.input[2:])
    if node.op_type == "BatchNormalization":
        flags = [x for x in node.attribute if x.name == "training_mode"]
        return len(node.output) > 1 or any(x.i or x.ref_attr_name for x in flags)
    return False


def _depending_on(inputs: Collection[str], graph: GraphProto) -> set[str]:
    found = set(inputs)
    for scope in (graph, *nested_graphs(graph.node)):
        for node in scope.node:
            if not found.isdisjoint(node.input):
                found.update(node.output)
    return found - {""}


def _use_running_statistics(node: NodeProto) -> list[NodeProto]:
    """It gives the nodes that now make its further outputs: the mean and the variance, unchanged."""
    further = zip(node.output[1:], node.input[3:5] * 2, strict=False)
    copies = [helper.make_node("Identity", [statistic], [name]) for name, statistic in further if name]
    del node.output[1:]
    for attribute in [x for x in node.attribute if x.name == "training_mode"]:
        node.attribute.remove(attribute)
    return copies
