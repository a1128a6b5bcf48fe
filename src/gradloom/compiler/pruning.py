"""Dropping the loops, and the results of branches and loops, that nothing needs."""

import itertools
from collections.abc import Sequence

from gradloom.ir import IRGraph, Kind, Node, Value, live_nodes
from gradloom.ir.settings import Cond, Control, Loop, While


def merge_repeated_loops(graph: IRGraph) -> IRGraph:
    """A gradient runs its loop again, to save more. That run can take the place of the first."""
    nodes, places = list[Node](), dict[object, int]()
    renamed: dict[Value, Value] = {}
    for node in graph.nodes:
        node = Node(
            node.primitive, tuple(renamed.get(v, v) for v in node.inputs), node.settings, node.outputs
        )
        lineage = node.settings.lineage if isinstance(node.settings, Loop) else None
        place = places.pop((lineage.parent, node.inputs), len(nodes)) if lineage else len(nodes)
        if place < len(nodes):
            first = nodes[place].outputs
            renamed.update(zip(node.outputs, first, strict=False))
            node.outputs = (*first, *node.outputs[len(first) :])
        nodes[place : place + 1] = [node]
        if lineage and not node.prints:
            places[lineage, node.inputs] = place
    return IRGraph(graph.inputs, nodes, [renamed.get(value, value) for value in graph.outputs])


def prune(graph: IRGraph) -> IRGraph:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(node.outputs) or node.has_effect:
            if node.primitive.kind is Kind.CONTROL:
                node = _restricted(node, [value in needed for value in node.outputs])
            needed.update(node.inputs)
            nodes.append(node)
    return IRGraph(graph.inputs, nodes[::-1], graph.outputs)


def _inputs_read(graphs: Sequence[IRGraph], kept: Sequence[bool]) -> list[bool]:
    read: set[Value] = set()
    for graph in graphs:
        outputs = list(itertools.compress(graph.outputs, kept))
        read.update(outputs, *(node.inputs for node in live_nodes(graph.nodes, outputs)))
    return [not read.isdisjoint(values) for values in zip(*(graph.inputs for graph in graphs), strict=True)]


def _restricted(node: Node, kept: list[bool]) -> Node:
    """The node with only the `kept` results, the carries that they need, and the operands that those need."""
    settings = Control.of(node)
    carried = settings.carried
    if isinstance(settings, While):
        kept[0] = True
    read = _inputs_read(node.graphs, kept)
    while isinstance(settings, Loop) and any(
        needs and not has for needs, has in zip(read[:carried], kept, strict=False)
    ):
        kept[:carried] = [needs or has for needs, has in zip(read[:carried], kept, strict=False)]
        read = _inputs_read(node.graphs, kept)
    places = [place for place in range(carried) if kept[place]]
    node = node.with_settings(carried=len(places))
    places += [
        place for place, is_read in enumerate(read) if is_read and (place >= carried or not kept[place])
    ]
    if isinstance(settings, Loop):
        node = node.with_settings(sliced=sum(read[carried : carried + settings.sliced]))

    def restrict(graph: IRGraph) -> IRGraph:
        outputs = list(itertools.compress(graph.outputs, kept))
        return IRGraph([graph.inputs[place] for place in places], live_nodes(graph.nodes, outputs), outputs)

    inputs = (*(node.inputs[place] for place in places), *node.inputs[len(read) :])
    outputs = tuple(itertools.compress(node.outputs, kept))
    return Node(node.primitive, inputs, node.settings, outputs).with_graphs(restrict)


def without_copies(node: Node) -> tuple[Node, list[Value]]:
    """The `cond` with each result once, and carrying any that a branch passes on; and the former results."""
    graphs, (*operands, index) = node.graphs, node.inputs
    columns = list(zip(*(graph.outputs for graph in graphs), strict=True))
    sources = dict(enumerate(range(Cond.of(node).carried)))  # for each carried result, its operand
    for place, column in enumerate(columns):
        passed = [g.inputs.index(value) for g, value in zip(graphs, column, strict=True) if value in g.inputs]
        if (
            passed
            and place not in sources
            and columns.index(column) == place
            and passed[0] not in sources.values()
        ):
            sources[place] = passed[0]
    results = [
        *sources,
        *(p for p, column in enumerate(columns) if p not in sources and columns.index(column) == p),
    ]
    inputs = [*sources.values(), *(place for place in range(len(operands)) if place not in sources.values())]
    branches = tuple(
        IRGraph([g.inputs[p] for p in inputs], g.nodes, [g.outputs[p] for p in results]) for g in graphs
    )
    new = Node.create(
        node.primitive,
        [*(operands[p] for p in inputs), index],
        Cond(branches=branches, carried=len(sources)),
    )
    found = dict(zip(results, new.outputs, strict=True))
    return new, [found.get(place) or found[columns.index(column)] for place, column in enumerate(columns)]
