"""The terms of a loop's running totals, which need not be worked out trip by trip."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gradloom.core.scope import inline
from gradloom.core.tensor import Tensor
from gradloom.ir import Graph, Kind, Node, Value
from gradloom.ops.arithmetic import add_p
from gradloom.ops.contract import Labels, contract


class Term(NamedTuple):
    """What each trip adds to a carry: the result of `source`, by way of some views."""

    carry: Value
    source: Node
    views: list[Node]

    def over_all_trips(self, *stacked: Tensor) -> Tensor:
        """The total of a sum's or a product's results, from its operands at every trip."""
        if self.source.primitive.kind is Kind.REDUCE:
            axes = (0, *(axis + 1 for axis in self.source.settings["axes"]))
            return stacked[0].sum(axes).reshape(self.source.output.type.shape)
        (a, b), labels = stacked, self.source.settings["labels"]
        return contract(a, b, Labels(labels.unused + labels.a, labels.unused + labels.b, labels.result))

    def viewed(self, total: Tensor) -> Tensor:
        last = self.views[-1] if self.views else self.source
        return inline(Graph([self.source.output], self.views, [last.output]), [total])[0]


def take_terms(
    nodes: list[Node],
    carries: dict[Value, Value],
    results: Iterable[Value],
    name: str,
    movable: Callable[[Node], bool],
) -> list[Term]:
    """Take the movable results of one primitive out of the carries that are only added to.

    `carries` maps each to its next value. It is changed, and `nodes` gains the additions that remain.
    """
    producers = {value: node for node in nodes for value in node.outputs}
    uses = Counter([*carries.values(), *results, *(value for node in nodes for value in node.inputs)])
    shared, taken = name == "sum", []  # only a sum is cheap enough to do twice

    def made_by(value: Value, *names: str, shared: bool = False) -> Node | None:
        node = producers.get(value)
        return node if node and (shared or uses[value] == 1) and node.primitive.name in names else None

    for carry, total in carries.items():
        waiting, others, terms = [total], [], []
        while waiting:
            if addition := made_by(value := waiting.pop(), "add"):
                waiting += addition.inputs
                continue
            inner, views = value, list[Node]()
            while view := made_by(inner, "transpose", "reshape", "copy", shared=shared):
                inner, views = view.inputs[0], [view, *views]
            if (source := made_by(inner, name, shared=shared)) and movable(source):
                terms.append(Term(carry, source, views))
            else:
                others.append(value)
        if terms and uses[carry] == 1 and carry in others:
            taken += terms
            carries[carry] = others.pop()
            for other in others:
                nodes.append(Node.create(add_p, [carries[carry], other], {}))
                carries[carry] = nodes[-1].output
    return taken
