"""Grouping nodes that one loop nest can compute, so that the values between them stay in registers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradloom.compiler.layouts import LEAST_TRANSPOSED_BYTES, PlacedGraph, elementwise_results, is_pointwise
from gradloom.ir import Kind, Node, Shape, Value
from gradloom.ir.settings import Reduction
from gradloom.ir.sizes import estimate
from gradloom.ops.views import arrange_p

# Beyond these, registers spill and LLVM slows down more than a pass over memory costs.
_MOST_NODES, _MOST_REDUCTIONS = 96, 8


@dataclass(eq=False)
class FusionGroup:
    """Its nodes run over `domain`, but for those that follow a reduction, which run over its result."""

    domain: Shape
    nodes: list[Node]
    # While nothing outside reads a group, it can move to a later reader and merge with it.
    movable: bool = True
    has_effect: bool = False
    anchors: list[Node] = field(
        default_factory=list
    )  # the nodes that are not pointwise, and so shape its loops
    merged_into: FusionGroup | None = None

    def absorb(self, source: FusionGroup) -> None:
        self.nodes[:0], self.anchors[:0] = source.nodes, source.anchors
        self.has_effect |= source.has_effect
        if any(node.primitive.kind is Kind.REDUCE for node in source.anchors):
            self.domain = source.domain
        source.merged_into = self


def domain(node: Node) -> Shape:
    """The shape that the node's loops run over."""
    if node.primitive.kind in (Kind.REDUCE, Kind.UPDATE, Kind.SCATTER):
        return node.inputs[-1].type.shape
    return node.output.type.shape if node.outputs and node.primitive.kind is not Kind.CONTROL else ()


def _yields_elements(node: Node) -> bool:
    """Whether each result element is ready, in a register, at some point of the loops."""
    return is_pointwise(node) or node.primitive.kind in (
        Kind.INDEXED,
        Kind.CONTRACT,
        Kind.SPARSE,
        Kind.REDUCE,
    )


def _can_merge(source: FusionGroup, group: FusionGroup) -> bool:
    if (
        len(source.nodes) + len(group.nodes) > _MOST_NODES
        and group.nodes[-1].primitive.kind is not Kind.REDUCE
    ):
        return False
    return len(source.anchors) + len(group.anchors) < 2 or _can_share_loops(source.anchors + group.anchors)


def _can_share_loops(nodes: Sequence[Node]) -> bool:
    kinds = Counter(node.primitive.kind for node in nodes)
    products = kinds[Kind.CONTRACT] + kinds[Kind.SPARSE]
    # Reductions of one kind share their loops, as the gradients of several parameters of one layer do.
    reductions = {
        (n.primitive, domain(n), Reduction.of(n).axes, n.output.type)
        for n in nodes
        if n.primitive.kind is Kind.REDUCE
    }
    if products + len(reductions) > 1 or kinds[Kind.REDUCE] > _MOST_REDUCTIONS:
        return False
    terms = next((domain(node) for node in nodes if node.primitive.kind is Kind.REDUCE), None)
    after_reduction = [node for node in nodes if terms not in (None, domain(node))]
    if any(node.primitive.kind is Kind.INDEXED for node in after_reduction):
        return False
    return not (products and any(node.primitive.scalar_axes for node in nodes))


def _needs_transpose(graph: PlacedGraph, source: FusionGroup, node: Node, uses: Counter[Value]) -> bool:
    """Whether the node pairs a product's result with a large operand that is contiguous along another axis.

    The product would reach that operand an element at a time. Apart, a loop transposes it in strips.
    Likewise for a transposed copy of what must be stored as well, or has just been arranged to suit its
    kernel, which would scatter the stores of one.
    """
    if not is_pointwise(node) or estimate(node.output.type.nbytes) < LEAST_TRANSPOSED_BYTES:
        return False
    is_placed = uses[node.inputs[0]] > 1 or source.nodes[-1].primitive is arrange_p
    if node.primitive is arrange_p and is_placed:
        values = [*node.inputs, node.output]
    elif any(member.primitive.kind is Kind.CONTRACT for member in source.anchors):
        values = [*node.inputs]
    else:
        return False
    layouts = [graph.places[value].layout for value in values]
    return len({layout.order[-1] for layout in layouts if not layout.repeats}) > 1


def fuse(graph: PlacedGraph) -> list[FusionGroup]:
    """The groups, in an order that can run."""
    groups: dict[FusionGroup, None] = {}
    owners: dict[Value, FusionGroup] = {}
    in_register: set[Value] = set()
    last_effect: FusionGroup | None = None
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    for node in graph.nodes:
        sources: dict[FusionGroup, bool] = {}  # and whether all that it reads of each is in registers
        for value, place, elementwise in graph.operands(node):
            if place.base in owners:
                source = owners[place.base]
                while source.merged_into is not None:
                    source = owners[place.base] = source.merged_into
                sources[source] = sources.get(source, True) and elementwise and value in in_register
        group = FusionGroup(domain(node), [node], has_effect=node.has_effect)
        if node.primitive.kind is not Kind.POINTWISE:
            group.anchors.append(node)
        if group.has_effect and last_effect is not None:
            last_effect.movable = False  # effects keep their order
        for source, direct in sources.items():
            if (
                direct
                and source.movable
                and _can_merge(source, group)
                and not _needs_transpose(graph, source, node, uses)
            ):
                del groups[source]
                group.absorb(source)
            else:
                source.movable = False
        groups[group] = None
        for value in node.outputs:
            owners[value] = group
        if _yields_elements(node):
            in_register.update(elementwise_results(node))
        if group.has_effect:
            last_effect = group
    return list(groups)
