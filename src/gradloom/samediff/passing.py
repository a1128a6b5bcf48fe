"""Following what is no tensor, strings and tensor arrays, through the nodes that only pass a value on."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gradloom.samediff.operators import NativeOp, assertions
from gradloom.samediff.records import NodeRecord, Port, VariableRecord
from gradloom.samediff.structuring import role


def _origins(
    starts: Iterable[Port], nodes: Mapping[int, NodeRecord], found: Mapping[int, NativeOp], joins: bool
) -> dict[Port, Port]:
    """The ports that `starts` are passed on to, each with its start. They pass a Merge only with `joins`."""
    onward = defaultdict[Port, list[Port]](list)
    for id, node in nodes.items():
        kind = role(node) or found[id].name
        if kind == "merge" and joins:
            for port in node.inputs:
                onward[port].append(Port(id))
        elif kind in ("identity", "enter", "exit", "next_iteration", "switch") and node.inputs:
            onward[node.inputs[0]] += [Port(id), Port(id, 1)] if kind == "switch" else [Port(id)]
    origins = {port: port for port in starts}
    waiting = list(origins)
    while waiting:
        source = waiting.pop()
        for port in onward[source]:
            if port not in origins:
                origins[port] = origins[source]
                waiting.append(port)
    return origins


def array_ports(nodes: Mapping[int, NodeRecord], found: Mapping[int, NativeOp]) -> set[Port]:
    """The handles and flows of tensor arrays."""
    makers = {id: operator for id, operator in found.items() if operator.gives_array}
    starts = (Port(id, place) for id, own in makers.items() for place in range(own.output_count(nodes[id])))
    return set(_origins(starts, nodes, found, joins=True))


def without_strings(
    nodes: Mapping[int, NodeRecord],
    found: Mapping[int, NativeOp],
    variables: Sequence[VariableRecord],
    names: Mapping[Port, str],
) -> tuple[dict[int, NodeRecord], set[Port]]:
    """The nodes once strings have become their assertions' messages, and the ports that held strings."""
    stored = {variable.port: variable.text for variable in variables if variable.text is not None}
    origins = _origins((variable.port for variable in variables), nodes, found, joins=False)
    texts = {port: stored[origin] for port, origin in origins.items() if origin in stored}
    shown = {port: names[origins.get(port, port)] for port in names}
    kept = {}
    for id, node in nodes.items():
        if id in found and found[id].name == "Assert":
            kept[id] = assertions.with_message(node, texts, shown)
        elif Port(id) not in texts:
            assertions.refuse_strings(node, node.inputs, texts)
            kept[id] = node
    return kept, set(texts)
