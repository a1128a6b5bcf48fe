"""Choosing strides for every value. Views become strides over their base, and so leave the graph."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from gradloom.ir import IRGraph, Kind, Layout, Node, Value
from gradloom.ir.ranges import Range, are_apart
from gradloom.ir.settings import Arrangement, Control, Reduction, Slicing
from gradloom.ir.sizes import estimate
from gradloom.ops.creation import Iota, size_p
from gradloom.ops.pause import pause_p
from gradloom.ops.views import Unset, arrange_p, unset_p

LEAST_TRANSPOSED_BYTES = 2**19  # what is smaller stays in the cache, however it is read
_LEAST_VECTOR_EXTENT = 8
_MOST_PARTS = 64  # checking that parts are apart takes quadratic time
_MOVES = frozenset({"arrange", "copy", "scatter", "stop_gradient", "take"})


class Place(NamedTuple):
    """Where a value's elements are: in the memory of `base` or, without one, they are their own offsets."""

    base: Value | None
    layout: Layout


@dataclass
class PlacedGraph:
    """A graph without views. Each output fills a computed base of its own, in the layout it must have."""

    inputs: list[Value]
    overwrites: Mapping[int, int]
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)
    places: dict[Value, Place] = field(default_factory=dict)

    def operands(self, node: Node) -> Iterator[tuple[Value, Place, bool]]:
        """Each operand, its place, and whether the node reads it only at the element in hand."""
        for position, value in enumerate(node.inputs):
            yield value, self.places[value], reads_elementwise(node, position)

    def operands_from_outside(self, nodes: Sequence[Node]) -> Iterator[tuple[Value, Place, bool]]:
        made = {value for node in nodes for value in node.outputs}
        return (operand for node in nodes for operand in self.operands(node) if operand[0] not in made)

    def bases_read(self, nodes: Sequence[Node]) -> set[Value | None]:
        """From memory, so not those that the nodes pass to each other."""
        made = {value for node in nodes for value in node.outputs}
        return {self.places[value].base for node in nodes for value in node.inputs if value not in made}

    def replaced_inputs(self) -> dict[Value, Value]:
        """For each base that holds an input's final contents, that input."""
        return {self.outputs[output]: self.inputs[input] for output, input in self.overwrites.items()}


def is_pointwise(node: Node) -> bool:
    return node.primitive.kind is Kind.POINTWISE and node.primitive.scalar is not None


def only_moves(node: Node) -> bool:
    """Whether it takes elements as they are, so that their bits are all that it needs."""
    return node.primitive.kind in (Kind.VIEW, Kind.UPDATE) or node.primitive.name in _MOVES


def has_elements(node: Node) -> bool:
    """Whether the kernel language can say what the node computes. An opaque one needs loops too."""
    if any(value.type.dtype.kind == "c" for value in (*node.inputs, *node.outputs)):
        return only_moves(node) or node.primitive.name in ("complex", "real", "imag")
    if node.primitive.kind is Kind.POINTWISE:
        return node.primitive.scalar is not None
    return node.primitive.kind is not Kind.INDEXED or node.primitive.indexed is not None


def reads_elementwise(node: Node, position: int) -> bool:
    kind = node.primitive.kind
    return is_pointwise(node) or kind is Kind.REDUCE or (kind is Kind.UPDATE and position == 1)


def elementwise_results(node: Node) -> Sequence[Value]:
    """The results that follow a kernel's loops. A sparse product's samples are stored as they arise."""
    return node.outputs[:1] if node.primitive.kind is Kind.SPARSE else node.outputs


def replacements(node: Node) -> list[tuple[Value, Value]]:
    """Each operand whose changed contents are a result, with that result. They are the first of both."""
    if isinstance(node.settings, Control):
        return list(zip(node.inputs[: node.settings.carried], node.outputs, strict=False))
    if node.primitive.kind in (Kind.UPDATE, Kind.SCATTER):
        return [(node.inputs[0], node.output)]
    return []


def kept_axes(reduction: Node) -> dict[int, int]:
    """For each axis of the operand that stays, its place in the result. Those of size 1 are left out."""
    axes, before, after = (
        Reduction.of(reduction).axes,
        reduction.inputs[0].type.shape,
        reduction.output.type.shape,
    )
    kept = (axis for axis, extent in enumerate(before) if extent != 1 and axis not in axes)
    return dict(zip(kept, (axis for axis, extent in enumerate(after) if extent != 1), strict=True))


def choose_layouts(
    graph: IRGraph, input_layouts: Sequence[Layout], overwrites: Mapping[int, int]
) -> PlacedGraph:
    required = [
        input_layouts[overwrites[position]] if position in overwrites else Layout.dense(value.type.shape)
        for position, value in enumerate(graph.outputs)
    ]
    # Asking producers for the final layout saves a copy. Updates pass the wish on to what they update.
    wanted = dict(zip(reversed(graph.outputs), reversed(required), strict=True))
    inputs = set(graph.inputs)
    for node in reversed(graph.nodes):
        for old, new in replacements(node):
            if new in wanted and old not in inputs:
                wanted.setdefault(old, wanted[new])

    chooser = _Chooser(PlacedGraph(graph.inputs, overwrites), wanted, _starts_of_whole_fills(graph))
    for value, layout in zip(graph.inputs, input_layouts, strict=True):
        chooser.places[value] = Place(value, layout)
    for node in graph.nodes:
        chooser.visit(node)
    for value, layout in list(zip(graph.outputs, required, strict=True))[len(chooser.graph.outputs) :]:
        chooser.deliver(value, layout)
    return chooser.graph


def _starts_of_whole_fills(graph: IRGraph) -> set[Value]:
    """The first results of those chains of updates which replace every element, as a concatenation does."""
    uses = Counter([*graph.outputs, *(value for node in graph.nodes for value in node.inputs)])
    # For the end of each chain: its start, and the elements and slices that it has replaced so far.
    chains: dict[Value, tuple[Value, int, list[Sequence[Range]]]] = {}
    starts = set()
    for node in graph.nodes:
        if node.primitive.kind is Kind.UPDATE:
            old, ranges = node.inputs[0], Slicing.of(node).ranges
            start, count, earlier = (
                chains.pop(old) if old in chains and uses[old] == 1 else (node.output, 0, [])
            )
            if len(earlier) < _MOST_PARTS and all(are_apart(ranges, other) for other in earlier):
                chains[node.output] = start, count + node.inputs[1].type.size, [*earlier, ranges]
                if chains[node.output][1] == old.type.size:
                    starts.add(start)
    return starts


@functools.lru_cache(maxsize=4096)
def _is_permuted(layout: Layout) -> bool:
    return not layout.repeats and Layout.dense(layout.shape, layout.order) != Layout.dense(layout.shape)


class _Chooser:
    def __init__(self, graph: PlacedGraph, wanted: Mapping[Value, Layout], fills: set[Value]) -> None:
        self.graph = graph
        self.places = graph.places
        self._wanted, self._fills = wanted, fills
        self._same_as: dict[Value, Value] = {}
        self._undelivered: set[Value] = set()
        self._products: set[Value] = set()

    def _resolve(self, value: Value) -> Value:
        if value.array is not None:
            self.places[value] = Place(value, Layout.dense(value.type.shape))
        return self._same_as.get(value, value)

    def _add(self, node: Node, layouts: Sequence[Layout]) -> None:
        self.graph.nodes.append(node)
        for value, layout in zip(node.outputs, layouts, strict=True):
            self.places[value] = Place(value, layout)
        self._undelivered.update(node.outputs)
        if node.primitive.kind is Kind.CONTRACT:
            self._products.add(node.output)

    def _copy(self, value: Value, order: Sequence[int] | None = None, contents: bool = True) -> Value:
        layout = Layout.dense(value.type.shape, order)
        if contents:
            node = Node.create(arrange_p, [value], Arrangement(order=layout.order))
        else:
            node = Node.create(unset_p, [], Unset(type=value.type))
        self._add(node, [layout])
        return node.output

    def _own_copy(self, value: Value) -> Value:
        """A row-major one. Where it can, it copies the base, since that fuses with what computes it."""
        base, layout = self.places[value]
        if base is not None and self._fills_base(value) and layout == Layout.dense(value.type.shape):
            return self._copy(base, self.places[base].layout.order)
        return self._copy(value)

    def _fills_base(self, value: Value) -> bool:
        base, layout = self.places[value]
        return base is not None and layout.is_dense and base.type.size == value.type.size

    def visit(self, node: Node) -> None:
        inputs = [self._resolve(value) for value in node.inputs]
        if node.primitive.kind is Kind.VIEW:
            self.places[node.output] = self._view(node, inputs)
            return
        if node.primitive is not arrange_p and is_pointwise(node):  # as most are
            node = Node(node.primitive, tuple(inputs), node.settings, node.outputs)
            self._add(node, [self._layout_of(value, node) for value in node.outputs])
            return
        if node.primitive is arrange_p and self._is_arranged(inputs[0], Arrangement.of(node).order):
            self._same_as[node.output] = inputs[0]
            return
        if node.primitive is pause_p:
            inputs = list(map(self._own_copy, inputs))
            self.graph.outputs += inputs
        replaced = [new for _, new in replacements(node)]
        for position, new in enumerate(replaced):
            if not self._fills_base(inputs[position]):
                own, last = self.places[inputs[position]].layout, self.places[inputs[-1]].layout
                model = last if own.repeats and node.primitive.kind is Kind.UPDATE else own
                fallback = None if own.repeats and node.primitive.kind is Kind.CONTROL else model.order
                order = self._wanted[new].order if new in self._wanted else fallback
                inputs[position] = self._copy(inputs[position], order, contents=new not in self._fills)
        for position, value in enumerate(inputs):
            strides = self.places[value].layout.strides
            if node.primitive.kind is Kind.SPARSE and strides[1:] not in ((), (0,), (1,)):
                value = inputs[position] = self._copy(value)  # each row is read many times, as vectors
            if self.places[value].base is None and not reads_elementwise(node, position):
                inputs[position] = self._copy(value)
        node = Node(node.primitive, tuple(inputs), node.settings, node.outputs)
        layouts = [self.places[value].layout for value in inputs[: len(replaced)]]
        for value in node.outputs[len(replaced) :]:
            layouts.append(self._layout_of(value, node))
        self._add(node, layouts)

    def _layout_of(self, result: Value, node: Node) -> Layout:
        if result in self._wanted and node.primitive.kind is not Kind.CONTROL and not self._scatters(node):
            return self._wanted[result]
        if node.primitive.orders is not None:
            orders = node.primitive.orders(*(self.places[value].layout for value in node.inputs))
            return Layout.dense(result.type.shape, orders[node.outputs.index(result)])
        return Layout.dense(result.type.shape, self._natural_order(node))

    def _scatters(self, node: Node) -> bool:
        """Whether it arranges a large product that is wanted along an axis too short for vectors.

        So a convolution's weight gradient is stored as it is computed, and then transposed.
        """
        if node.primitive is not arrange_p or node.inputs[0] not in self._products:
            return False
        shape, nbytes = node.output.type.shape, node.output.type.nbytes
        extents = [estimate(shape[axis]) for axis in self._wanted[node.output].order if shape[axis] != 1]
        return estimate(nbytes) >= LEAST_TRANSPOSED_BYTES and extents[-1] < _LEAST_VECTOR_EXTENT

    def _is_arranged(self, value: Value, order: Sequence[int]) -> bool:
        return self.places[value].layout.strides == Layout.dense(value.type.shape, order).strides

    def _view(self, node: Node, inputs: Sequence[Value]) -> Place:
        if node.primitive is size_p:
            return Place(None, Layout((), (), Iota.of(node).size))
        if node.primitive.view is None:
            return Place(None, Layout.dense(node.output.type.shape))
        base, layout = self.places[inputs[0]]
        if (viewed := node.primitive.view(layout, **node.settings)) is None:
            base, layout = self.places[self._copy(inputs[0])]
            viewed = node.primitive.view(layout, **node.settings)
        return Place(base, viewed)

    def _natural_order(self, node: Node) -> Sequence[int] | None:
        """The order of axes in which the node reads and writes with the smallest steps."""
        layouts = [self.places[value].layout for value in node.inputs]
        if node.primitive is arrange_p:
            return Arrangement.of(node).order
        if node.primitive.kind is Kind.REDUCE:
            kept = kept_axes(node)
            return [kept[axis] for axis in layouts[0].order if axis in kept]
        if node.primitive.scalar_axes:
            axes = range(len(node.output.type.shape))
            scalar = [axes[axis] for axis in node.primitive.scalar_axes]
            others = [axis for axis in axes if axis not in scalar]
            return [*others[:-1], *scalar, *others[-1:]]
        if is_pointwise(node):
            for layout in layouts:
                if _is_permuted(layout):  # row-major is only the default; any other order has a reason
                    return layout.order
        return None

    def deliver(self, value: Value, layout: Layout) -> None:
        value = self._resolve(value)
        base, own = self.places[value]
        if base not in self._undelivered or own != layout or not self._fills_base(value):
            base = self._copy(value, layout.order)
        assert base is not None
        self._undelivered.remove(base)
        self.graph.outputs.append(base)
