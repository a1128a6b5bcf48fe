"""The terms of a loop's running totals, which need not be worked out trip by trip."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from gradloom.core.scope import inline
from gradloom.core.tensor import Tensor
from gradloom.ir import IRGraph, Kind, Node, Value
from gradloom.ir.settings import Reduction
from gradloom.ir.types import bfloat16, kind_of
from gradloom.ops.arithmetic import add_p, negative_p, subtract_p
from gradloom.ops.contract import Contraction, Labels, contract


class TotalTerm(NamedTuple):
    """What each trip adds to a carry: the result of `source`, by way of some views."""

    carry: Value
    source: Node
    views: list[Node]

    def over_all_trips(self, *stacked: Tensor) -> Tensor:
        """The total of a sum's or a product's results, from its operands at every trip."""
        if self.source.primitive.kind is Kind.REDUCE:
            axes = (0, *(axis + 1 for axis in Reduction.of(self.source).axes))
            return stacked[0].sum(axes).reshape(self.source.output.type.shape)
        (a, b), labels = stacked, Contraction.of(self.source).labels
        return contract(a, b, Labels(labels.unused + labels.a, labels.unused + labels.b, labels.result))

    def viewed(self, total: Tensor) -> Tensor:
        last = self.views[-1] if self.views else self.source
        return inline(IRGraph([self.source.output], self.views, [last.output]), [total])[0]


def _uses(nodes: Iterable[Node], results: Iterable[Value]) -> Counter[Value]:
    return Counter([*results, *(value for node in nodes for value in node.inputs)])


def running_totals(
    nodes: Sequence[Node], carries: Mapping[Value, Value], results: Iterable[Value]
) -> dict[Value, list[Value]]:
    """The carries that are only added to, and what is added to each. `carries` gives their next values."""
    uses = _uses(nodes, [*carries.values(), *results])
    additions = {node.output: node for node in nodes if node.primitive is add_p and uses[node.output] == 1}
    totals = {}
    for carry, total in carries.items():
        waiting, addends = [total], []
        while waiting:
            if (value := waiting.pop()) in additions:
                waiting += additions[value].inputs
            else:
                addends.append(value)
        if uses[carry] == 1 and carry in addends:
            totals[carry] = [value for value in addends if value is not carry]
    return totals


def add_up(nodes: list[Node], values: Sequence[Value]) -> Value:
    """The sum, whose additions are appended to `nodes`."""
    total = values[0]
    for value in values[1:]:
        nodes.append(Node.create(add_p, [total, value], {}))
        total = nodes[-1].output
    return total


def as_additions(nodes: Iterable[Node]) -> list[Node]:
    """With a + (-b) for each a - b of floats, which gives the same bits."""
    changed = []
    for node in nodes:
        if node.primitive is subtract_p and kind_of(node.output.type.dtype) == "f":
            changed.append(Node.create(negative_p, node.inputs[1:], {}))
            node = Node(add_p, (node.inputs[0], changed[-1].output), {}, node.outputs)
        changed.append(node)
    return changed


def take_terms(
    nodes: list[Node],
    carries: dict[Value, Value],
    results: Sequence[Value],
    name: str,
    movable: Callable[[Node], bool],
) -> list[TotalTerm]:
    """Take the movable results of one primitive out of the running totals.

    `carries` maps each to its next value. It is changed, and `nodes` gains the additions that remain.
    """
    producers = {value: node for node in nodes for value in node.outputs}
    uses, taken = _uses(nodes, [*carries.values(), *results]), []
    may_share = name == "sum"  # only a sum is cheap enough to do twice

    def made_by(value: Value, *names: str) -> Node | None:
        node = producers.get(value)
        return node if node and (may_share or uses[value] == 1) and node.primitive.name in names else None

    for carry, addends in running_totals(nodes, carries, results).items():
        others, terms = [carry], []
        for value in addends:
            inner, views = value, list[Node]()
            # Bfloat16 has float32's range, so it can hold the total as well as a term.
            if (cast := made_by(inner, "cast")) and cast.inputs[0].type.dtype == bfloat16:
                inner, views = cast.inputs[0], [cast]
            while view := made_by(inner, "transpose", "reshape", "copy"):
                inner, views = view.inputs[0], [view, *views]
            if (source := made_by(inner, name)) and movable(source):
                terms.append(TotalTerm(carry, source, views))
            else:
                others.append(value)
        if terms:
            taken += terms
            carries[carry] = add_up(nodes, others)
    return taken
