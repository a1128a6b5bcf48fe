"""Moving work out of loops.

What no trip changes is done once. In a loop of known length, some work is faster for all trips at once: a
product, and an expensive function of too few numbers to fill a vector. Such work is hoisted before the loop
if it needs no carry, and sunk below it if no carry needs it.
"""

from collections.abc import Callable, Iterable, Sequence

from gradloom.compiler.costs import is_expensive
from gradloom.compiler.inlining import is_small
from gradloom.compiler.pairing import pair_sparse
from gradloom.compiler.totals import TotalTerm, add_up, as_additions, running_totals, take_terms
from gradloom.compiler.weights import with_arranged_weights
from gradloom.core.dispatch import bind
from gradloom.core.scope import inline
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import active_trace
from gradloom.ir import IRGraph, Kind, Node, Value, live_nodes
from gradloom.ir.graph import dependents
from gradloom.ir.invariants import split_invariants
from gradloom.ir.settings import Loop, Scan
from gradloom.ir.sizes import estimate, is_at_most
from gradloom.ir.types import kind_of
from gradloom.ops.arithmetic import add_p
from gradloom.ops.batching import as_batched, run_batched
from gradloom.ops.contract import multiply_adds
from gradloom.ops.convolution import Convolution
from gradloom.ops.creation import copy_p
from gradloom.ops.gather import take_p
from gradloom.ops.reduction import sum_p
from gradloom.ops.rules import zeros_of

# Each move keeps values for all trips. Past this much, the loop's small footprint is worth more.
_MOST_STACKED_BYTES = 2**29
# For a function of a few numbers: the most of those, the fewest trips, and the most bytes for all trips.
_MOST_NARROW_ELEMENTS, _LEAST_TRIPS, _MOST_NARROW_BYTES = 8, 64, 2**23
# In an inlined loop, a product this small is done in registers in less time than its operands take to store.
_MOST_TINY_MULTIPLY_ADDS = 64


def optimise_loop(node: Node, simplify: Callable[[IRGraph], IRGraph]) -> list[Value]:
    """Record the loop in the active trace, between the work that has left it. `simplify` is for its body."""
    loop = _Motion(node)
    if estimate(loop.length) > 1:
        loop.hoist()
        loop.sink_totals()
        loop.sink_lookups()
        loop.sink_addends()
        loop.sink()
    return loop.record(simplify)


def _without_copies(body: IRGraph) -> IRGraph:
    """Tracing names values anew by copying them, which would hide the additions to a carry."""
    sources: dict[Value, Value] = {}
    nodes = []
    for node in body.nodes:
        inputs = tuple(sources.get(value, value) for value in node.inputs)
        if node.primitive is copy_p:
            sources[node.output] = inputs[0]
        else:
            nodes.append(Node(node.primitive, inputs, node.settings, node.outputs))
    return IRGraph(body.inputs, nodes, [sources.get(value, value) for value in body.outputs])


def _operands(nodes: Iterable[Node]) -> dict[Value, None]:
    return {value: None for node in nodes for value in node.inputs}


class _Motion:
    """A loop taken apart. Each dict maps an input of the body to the tensor outside that it comes from."""

    def __init__(self, node: Node) -> None:
        settings = Loop.of(node)
        body, carried, sliced = _without_copies(settings.body), settings.carried, settings.sliced
        self._node, self._nodes = node, list(body.nodes)
        self.length = settings.length if isinstance(settings, Scan) else 0
        pairs = list(zip(body.inputs, map(Tensor.of_value, node.inputs), strict=True))
        self._initial, self._slices = dict(pairs[:carried]), dict(pairs[carried : carried + sliced])
        self._next: dict[Value, Value] = dict(zip(self._initial, body.outputs, strict=False))
        self._results: list[Value] = body.outputs[carried:]
        self._constants, first = dict[Value, Tensor](), dict[Value, Value]()
        for inner, outer in pairs[carried + sliced :]:
            value = outer._value()
            same = value if value.array is not None else first.setdefault(value, inner)
            if same is inner:
                self._constants[inner] = outer
            else:  # the body may as well know that it is a literal, or that it has it twice
                self._nodes.insert(0, Node(copy_p, (same,), {}, (inner,)))
        self._terms: list[TotalTerm] = []
        self._lookups: dict[
            Value, tuple[TotalTerm, Tensor]
        ] = {}  # with their indices, by their tables' total
        self._addends: list[Value] = []
        self._sunk: set[Node] = set()
        self._is_small = is_small(body.nodes)

    def _is_narrow(self, node: Node) -> bool:
        """Whether it is expensive, and would fill its vectors only with several trips' elements."""
        if not self._is_small or is_at_most(self.length, _LEAST_TRIPS - 1) or not is_expensive(node):
            return False
        type = node.output.type
        return (
            type.size <= _MOST_NARROW_ELEMENTS and estimate(self.length) * type.nbytes <= _MOST_NARROW_BYTES
        )

    def _gains_from_batching(self, node: Node) -> bool:
        if node.primitive.kind is Kind.CONTRACT:
            return not self._is_small or multiply_adds(node) > _MOST_TINY_MULTIPLY_ADDS
        return isinstance(node.settings, Convolution) or self._is_narrow(node)

    def _fits(self, values: Iterable[Value]) -> bool:
        return estimate(self.length * sum(value.type.nbytes for value in values)) <= _MOST_STACKED_BYTES

    def _varying(self) -> set[Value]:
        return dependents(self._nodes, [*self._initial, *self._slices])

    def _for_all_trips(self, values: Sequence[Value], known: dict[Value, Tensor]) -> list[Tensor]:
        """`values`, stacked, from the slices, the constants and what else is `known` for all trips."""
        known = self._slices | self._constants | known
        nodes = live_nodes(
            [n for n in self._nodes if known.keys().isdisjoint(n.outputs)], values, effects=False
        )
        found = run_batched(IRGraph(list(known), nodes, list(values)), list(known.values()))
        return [as_batched(x, value, self.length) for x, value in zip(found, values, strict=True)]

    def hoist(self) -> None:
        held = [*self._initial, *(value for node in self._nodes if node.graphs for value in node.outputs)]
        varying = self._varying()
        free = varying - dependents(self._nodes, held)
        for node in [n for n in self._nodes if self._gains_from_batching(n) and n.output in free]:
            needed = live_nodes(self._nodes, node.outputs, effects=False)
            if self._fits(
                v for n in needed if n.primitive.kind is not Kind.VIEW for v in n.outputs if v in varying
            ):
                (self._slices[node.output],) = self._for_all_trips(node.outputs, {})
                self._nodes.remove(node)

    def _take_terms(self, name: str, movable: Callable[[Node], bool]) -> list[TotalTerm]:
        kept = [*self._results, *self._factors]
        self._nodes = live_nodes(self._nodes, [*self._next.values(), *kept])
        return take_terms(self._nodes, self._next, kept, name, movable)

    @property
    def _factors(self) -> list[Value]:
        return [value for term in self._terms for value in term.source.inputs]

    def sink_totals(self) -> None:
        """Of a carry that is only added to, the terms that are products become one product over all trips.

        So do the sums of what is stacked anyway, such as a bias's gradient.
        """
        varying = self._varying()

        def can_stack(product: Node) -> bool:
            stacks = varying.issuperset(product.inputs) and self._fits(product.inputs)
            return stacks and self._gains_from_batching(product)

        self._terms += self._take_terms("contract", can_stack)
        stacked = {value for value in (*self._results, *self._factors) if kind_of(value.type.dtype) == "f"}
        self._terms += self._take_terms("sum", lambda node: node.inputs[0] in stacked)

    def sink_lookups(self) -> None:
        """A term that looks up the same rows at every trip becomes one lookup, in the total of its tables."""
        self._nodes = pair_sparse(self._nodes)  # which makes such terms
        held = [value for node in self._nodes if node.graphs or node.has_effect for value in node.outputs]
        changing = self._varying() | dependents(self._nodes, held)

        def is_steady(lookup: Node) -> bool:
            table, rows = lookup.inputs[0].type.size, lookup.output.type.size
            return lookup.inputs[1] not in changing and estimate(table) <= estimate(rows)

        for term in self._take_terms("take", is_steady):
            table, indices = term.source.inputs
            total = Value(table.type)
            self._lookups[total] = term, self._for_all_trips([indices], {})[0][0]
            self._nodes.append(Node.create(add_p, [total, table], {}))
            self._initial[total], self._next[total] = zeros_of(table.type), self._nodes[-1].output

    def sink_addends(self) -> None:
        """What is added to a running total need not be worked out in the loop, if nothing else needs it."""
        if not any(map(self._is_narrow, self._nodes)):
            return
        kept = [*self._results, *self._factors]
        nodes, varying = as_additions(live_nodes(self._nodes, [*self._next.values(), *kept])), self._varying()
        totals = running_totals(nodes, self._next, kept)
        inside = set(live_nodes(nodes, (after for carry, after in self._next.items() if carry not in totals)))
        narrow = [n.output for n in nodes if self._is_narrow(n) and n not in inside and n.output in varying]
        later = dependents(nodes, narrow)
        for carry, addends in totals.items():
            leaving = [value for value in addends if value in later]
            if leaving and kind_of(carry.type.dtype) == "f" and self._fits(leaving):
                self._nodes = nodes
                self._next[carry] = add_up(nodes, [carry, *(x for x in addends if x not in later)])
                self._terms += [TotalTerm(carry, Node.create(sum_p, [x], {"axes": ()}), []) for x in leaving]
                self._addends += leaving

    def sink(self) -> None:
        inside, varying = set(live_nodes(self._nodes, self._next.values())), self._varying()
        results = [*self._results, *self._addends]
        wanted = [n for n in live_nodes(self._nodes, results, effects=False) if n not in inside]
        first = [n.output for n in wanted if self._gains_from_batching(n) and n.output in varying]
        later = dependents(wanted, first)
        moved = [node for node in wanted if not later.isdisjoint(node.outputs)]
        if not any(node.graphs for node in moved) and self._fits(varying & {*later, *_operands(moved)}):
            self._sunk = set(moved)

    def _to_stack(self, wanted: Sequence[Value]) -> list[Value]:
        """What the loop must stack for `wanted` to be worked out after it. Views need no stack."""
        varying, needed = self._varying(), dict.fromkeys(wanted)
        for node in reversed(self._nodes):
            outside = node in self._sunk or (
                node.primitive.kind is Kind.VIEW and node.primitive.name != "slice"
            )
            if outside and not needed.keys().isdisjoint(node.outputs):
                needed = {v: None for v in needed if v not in node.outputs} | dict.fromkeys(node.inputs)
        held = dependents(self._nodes, (v for node in self._nodes if node.graphs for v in node.outputs))
        return [
            value for value in needed if (value in varying or value in held) and value not in self._slices
        ]

    def record(self, simplify: Callable[[IRGraph], IRGraph]) -> list[Value]:
        factors = self._factors
        stacked = self._to_stack([*self._results, *factors]) if self.length else self._results
        outputs = [*self._next.values(), *stacked]
        inputs = [*self._initial, *self._slices, *self._constants]
        body = self._hoisted(
            with_arranged_weights(simplify(IRGraph(inputs, self._nodes, outputs)), self._constants)
        )
        outer = self._initial | self._slices | self._constants
        sliced = sum(value in self._slices for value in body.inputs)
        settings = self._node.settings | {"body": body, "carried": len(self._initial), "sliced": sliced}
        node = Node.create(self._node.primitive, [outer[value]._value() for value in body.inputs], settings)
        active_trace().record(node)
        found = [Tensor.of_value(value) for value in node.outputs]
        final, results = dict(zip(self._initial, found, strict=False)), found[len(self._initial) :]
        if self.length:
            results = self._for_all_trips(
                [*self._results, *factors], dict(zip(stacked, results, strict=True))
            )
        for term in reversed(self._terms):
            operands = [results.pop() for _ in term.source.inputs][::-1]
            final[term.carry] = final[term.carry] + term.viewed(term.over_all_trips(*operands))
        for total, (term, indices) in self._lookups.items():
            final[term.carry] = final[term.carry] + term.viewed(bind(take_p, final.pop(total), indices))
        return [x._value() for x in (*final.values(), *results)]

    def _hoisted(self, body: IRGraph) -> IRGraph:
        """The body without the work that is the same on every trip, whose results become constants."""
        before, body = split_invariants(body, len(self._initial) + len(self._slices))
        self._constants |= zip(before.outputs, inline(before, list(self._constants.values())), strict=True)
        read = {*_operands(body.nodes), *body.outputs}
        others = [value for value in (*self._slices, *self._constants) if value in read]
        return IRGraph([*self._initial, *others], body.nodes, body.outputs)
