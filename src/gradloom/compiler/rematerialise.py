"""Computing a cheap value again in each group that reads it, where that moves less memory than storing it."""

from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.costs import instruction_count
from gradloom.compiler.fusion import FusionGroup
from gradloom.compiler.layouts import PlacedGraph, has_elements, is_pointwise
from gradloom.ir import Kind, Node, Value
from gradloom.ir.sizes import estimate
from gradloom.ops.views import arrange_p

# For a value of at least so many bytes, the instructions that take about as long as to store and load it.
_BUDGETS = ((2**20, 40), (2**14, 8))
_LIGHT_BUDGET = 8  # what a reduction computes may pass to later stages through the first-level cache


def rematerialise(graph: PlacedGraph, groups: Sequence[FusionGroup]) -> list[FusionGroup]:
    """A node may then belong to several groups. None of them stores its result."""
    readers: dict[Value | None, dict[FusionGroup, None]] = defaultdict(dict)
    needs_memory: set[Value | None] = set(graph.outputs)
    for group in groups:
        for value, place, elementwise in graph.operands_from_outside(group.nodes):
            readers[place.base][group] = None
            if not elementwise or value is not place.base:
                needs_memory.add(place.base)
    borrowed: dict[FusionGroup, dict[Node, None]] = defaultdict(dict)
    kept = []
    for group in groups:
        group.nodes[:0] = borrowed[group]
        producers = {value: node for node in group.nodes for value in node.outputs}
        stored = set[Value]()
        for value in producers:
            if value not in needs_memory and not readers[value]:
                continue
            recipe = None if value in needs_memory else _recipe(graph, value, group, producers, stored)
            if recipe is None or not _saves_traffic(graph, value, recipe, readers):
                stored.add(value)
                continue
            for reader in readers.pop(value):
                borrowed[reader].update(dict.fromkeys(recipe))
                for base in graph.bases_read(recipe):
                    readers[base][reader] = None
        group.nodes = _needed(group.nodes, stored)
        if group.nodes:
            kept.append(group)
    return kept


def _recipe(
    graph: PlacedGraph, value: Value, group: FusionGroup, producers: dict[Value, Node], stored: set[Value]
) -> list[Node] | None:
    """The nodes that compute it from what is in memory, if they are cheap."""
    budget = next((most for least, most in _BUDGETS if estimate(value.type.nbytes) >= least), 0)
    if any(node.primitive.kind is Kind.REDUCE for node in group.anchors):
        budget = min(budget, _LIGHT_BUDGET)
    nodes: dict[Node, None] = {}

    def visit(result: Value) -> bool:
        nonlocal budget
        node = producers.get(result)
        if node is None or result in stored or node in nodes:
            return True
        if not is_pointwise(node) or node.primitive is arrange_p or node.has_effect or not has_elements(node):
            return False
        budget -= instruction_count(node)
        if budget < 0 or not all(map(visit, node.inputs)):
            return False
        nodes[node] = None
        return True

    return list(nodes) if visit(value) else None


def _saves_traffic(
    graph: PlacedGraph,
    value: Value,
    recipe: Sequence[Node],
    readers: dict[Value | None, dict[FusionGroup, None]],
) -> bool:
    strides, added = graph.places[value].layout.strides, 0
    for base, layout in {place for _, place, _ in graph.operands_from_outside(recipe)}:
        if base is not None and not layout.repeats:
            if layout.strides != strides:
                return False
            newcomers = readers[value].keys() - readers[base].keys()
            added += len(newcomers) * base.type.dtype.itemsize
    return added < (1 + len(readers[value])) * value.type.dtype.itemsize


def _needed(nodes: Sequence[Node], stored: set[Value]) -> list[Node]:
    needed, found = set(stored), []
    for node in reversed(nodes):
        if node.has_effect or not is_pointwise(node) or node.output in needed:
            needed.update(node.inputs)
            found.append(node)
    return found[::-1]
