"""Expanding composite ops, removing repeated and dead work, and rewriting the rest into cheaper forms."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradloom.compiler.complex_pairs import as_pairs, has_complex
from gradloom.compiler.motion import optimise_loop
from gradloom.compiler.pairing import pair_sparse
from gradloom.compiler.pruning import merge_repeated_loops, prune, without_copies
from gradloom.core.narrow import needs_widening
from gradloom.core.scope import inline
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace
from gradloom.ir import DType, IRGraph, Kind, Node, Primitive, Type, Value, live_nodes
from gradloom.ir.ranges import Range, are_apart, covering
from gradloom.ir.settings import Cond, Control, Loop, Permutation, Scan, Shaping, Slicing
from gradloom.ir.sizes import is_static
from gradloom.ir.types import computed_dtype, kind_of
from gradloom.ops.arguments import common_shape
from gradloom.ops.contract import Contraction
from gradloom.ops.views import broadcast_p

Rewrite: TypeAlias = Callable[["_Simplifier", Node], Value | None]

_MOST_UPDATES_SEARCHED = 16  # so that a long chain of writes does not take quadratic time


def simplify(graph: IRGraph) -> IRGraph:
    graph = _rewrite(graph, enters_graphs=False)
    if any(node.primitive.kind is Kind.CONTROL for node in graph.nodes):
        graph = _rewrite(prune(merge_repeated_loops(graph)), enters_graphs=True)
    if has_complex(graph):
        graph = _rewrite(as_pairs(graph), enters_graphs=False)
    return IRGraph(graph.inputs, pair_sparse(graph.nodes), graph.outputs)


def _rewrite(graph: IRGraph, enters_graphs: bool) -> IRGraph:
    nodes = live_nodes(graph.nodes, graph.outputs)
    uses = Counter([*graph.outputs, *(value for node in nodes for value in node.inputs)])
    shared = {value for value, count in uses.items() if count > 1}
    simplifier, renamed = _Simplifier(enters_graphs), dict[Value, Value]()
    with simplifier.active():
        for node in nodes:
            inputs = [renamed.get(value, value) for value in node.inputs]
            simplifier.last_use = shared.isdisjoint(node.inputs)
            results = simplifier.apply(node.primitive, inputs, node.settings)
            renamed.update(zip(node.outputs, results, strict=True))
    outputs = [renamed.get(value, value) for value in graph.outputs]
    return IRGraph(graph.inputs, live_nodes(simplifier.nodes, outputs), outputs)


class _Simplifier(Trace):
    """A trace that rewrites each node before it records it. What a rewrite emits is rewritten in turn."""

    def __init__(self, enters_graphs: bool) -> None:
        super().__init__()
        self._enters_graphs = enters_graphs
        self.last_use = False  # whether nothing else reads the operands of the node in hand
        self._producers: dict[Value, Node] = {}
        self._seen: dict[Hashable, tuple[Value, ...]] = {}
        self._scalars: dict[Hashable, Value] = {}

    def apply(
        self, primitive: Primitive, inputs: Sequence[Value], settings: dict[str, Any]
    ) -> tuple[Value, ...]:
        inputs = tuple([value if value.array is None else self._interned(value) for value in inputs])
        key = (primitive, inputs, *[(name, type(setting), setting) for name, setting in settings.items()])
        try:
            results = self._seen.get(key)
        except TypeError:  # a setting has no hash
            return self._rewritten(Node.create(primitive, inputs, settings))
        if results is None:
            results = self._rewritten(Node.create(primitive, inputs, settings))
            if results:  # what only has an effect must happen each time
                self._seen[key] = results
        return results

    def _interned(self, value: Value) -> Value:
        if value.array is None or value.array.size != 1:
            return value
        return self._scalars.setdefault((value.type, value.array.tobytes()), value)

    def _rewritten(self, node: Node) -> tuple[Value, ...]:
        primitive = node.primitive
        if node.outputs and 0 in node.output.type.shape and _is_empty(node):
            return tuple(self._nothing(value.type) for value in node.outputs)
        if primitive.kind is Kind.CONTROL:
            self.last_use = False
            if (results := self._decided(node)) is not None:
                return tuple(results)
            if self._enters_graphs and isinstance(node.settings, Loop):
                return tuple(optimise_loop(node, simplify))
            if self._enters_graphs:
                node, results = without_copies(node.with_graphs(simplify))
                self.record(node)
                return tuple(results)
        if needs_widening(node):
            return self._widened(node)
        for rewrite in (*_BY_KIND.get(primitive.kind, ()), *_BY_NAME.get(primitive.name, ())):
            if (replacement := rewrite(self, node)) is not None:
                return (replacement,)
        if primitive.expand is not None:
            found = primitive.expand(*map(Tensor.of_value, node.inputs), **node.settings)
            if found is not None:
                return tuple(x._value() for x in (found if isinstance(found, list) else [found]))
        self.nodes.append(node)
        for value in node.outputs:
            self._producers[value] = node
        return node.outputs

    def _nothing(self, type: Type) -> Value:
        """A value with no elements."""
        if is_static(*type.shape):
            return Value.constant(np.empty(*type))
        self.nodes.append(
            Node.create(broadcast_p, [Value.constant(np.zeros((), type.dtype))], Shaping(shape=type.shape))
        )
        return self.nodes[-1].output

    def _widened(self, node: Node) -> tuple[Value, ...]:
        """Arithmetic on narrow floats as casts around a wider op, so that no schedule meets it."""
        self.last_use = False
        operands = [self._cast(value, computed_dtype(value.type.dtype)) for value in node.inputs]
        results = self.apply(node.primitive, operands, node.settings)
        return tuple(self._cast(x, own.type.dtype) for x, own in zip(results, node.outputs, strict=True))

    def _cast(self, value: Value, dtype: DType) -> Value:
        return self.emit("cast", value, dtype=dtype)

    def _decided(self, node: Node) -> Sequence[Value] | None:
        """The results of a branch whose choice is known, or of a loop that takes no trip."""
        settings = Control.of(node)
        carried = settings.carried
        if isinstance(settings, Scan) and settings.length == 0:
            return [
                *node.inputs[:carried],
                *(self._nothing(value.type) for value in node.outputs[carried:]),
            ]
        if isinstance(settings, Cond) and (index := self.uniform(node.inputs[-1])) is not None:
            return [x._value() for x in inline(node.graphs[index], [*map(Tensor.of_value, node.inputs[:-1])])]
        return None

    def producer(self, value: Value) -> Node | None:
        return self._producers.get(value)

    def made_by(self, name: str, value: Value) -> Node | None:
        node = self._producers.get(value)
        return node if node is not None and node.primitive.name == name else None

    def unbroadcast(self, value: Value) -> Value:
        broadcast = self.made_by("broadcast", value)
        return value if broadcast is None else broadcast.inputs[0]

    def uniform(self, value: Value) -> Any:
        """The number that fills `value`, if that is known."""
        array = self.unbroadcast(value).array
        return array.item() if array is not None and array.size == 1 else None

    def filled(self, type: Type, number: float) -> Value:
        return self.emit("broadcast", Value.constant(np.array(number, type.dtype)), shape=type.shape)


def _is_empty(node: Node) -> bool:
    return not node.graphs and all(value.type.size == 0 for value in node.outputs)


def _of_nothing(simplifier: _Simplifier, node: Node) -> Value | None:
    """Kernels need not handle empty operands."""
    if all(0 not in value.type.shape for value in node.inputs):
        return None
    if node.primitive.kind in (Kind.UPDATE, Kind.SCATTER):
        return node.inputs[0]
    neutral = node.primitive.neutral
    return simplifier.filled(node.output.type, neutral(node.output.type.dtype) if neutral else 0)


def _reduce_single_elements(simplifier: _Simplifier, node: Node) -> Value | None:
    if node.inputs[0].type.size != node.output.type.size:
        return None
    return simplifier.emit("reshape", node.inputs[0], shape=node.output.type.shape)


def _fold_constants(simplifier: _Simplifier, node: Node) -> Value | None:
    if node.output.type.size != 1:
        return None
    arrays = [value.array for value in node.inputs if value.array is not None]
    if len(arrays) < len(node.inputs) or node.primitive.effect or not is_static(*node.settings.values()):
        return None
    return Value.constant(node.primitive.evaluate(arrays, node.settings)[0])


def _compute_before_broadcasting(simplifier: _Simplifier, node: Node) -> Value | None:
    sources = []
    for value in node.inputs:
        if (broadcast := simplifier.made_by("broadcast", value)) is None:
            return None
        sources.append(broadcast.inputs[0])
    shape = common_shape(node.primitive.name, *(source.type.shape for source in sources))
    if shape == node.output.type.shape or node.primitive.name == "arrange":
        return None
    operands = [simplifier.emit("broadcast", source, shape=shape) for source in sources]
    (small,) = simplifier.apply(node.primitive, operands, node.settings)
    return simplifier.emit("broadcast", small, shape=node.output.type.shape)


def _same_type_is_identity(simplifier: _Simplifier, node: Node) -> Value | None:
    return node.inputs[0] if node.inputs[0].type == node.output.type else None


def _view_of_one_element(simplifier: _Simplifier, node: Node) -> Value | None:
    source = simplifier.unbroadcast(node.inputs[0]) if node.inputs else None
    if source is None or source is node.inputs[0] or source.type.size != 1:
        return None
    scalar = simplifier.emit("reshape", source, shape=())
    return simplifier.emit("broadcast", scalar, shape=node.output.type.shape)


def _skip_inner(simplifier: _Simplifier, node: Node) -> Value | None:
    """Of two reshapes, or two broadcasts, only the second matters."""
    inner = simplifier.made_by(node.primitive.name, node.inputs[0])
    return None if inner is None else simplifier.apply(node.primitive, inner.inputs, node.settings)[0]


def _reshape_reduction(simplifier: _Simplifier, node: Node) -> Value | None:
    """A reduction takes over axes of size 1, so that what follows can be fused onto it."""
    source, shape = simplifier.producer(node.inputs[0]), node.output.type.shape
    if source is None or source.primitive.kind is not Kind.REDUCE or not simplifier.last_use:
        return None
    if [n for n in shape if n != 1] != [n for n in source.output.type.shape if n != 1]:
        return None
    return simplifier.apply(source.primitive, source.inputs, {**source.settings, "shape": shape})[0]


def _fold_transpose(simplifier: _Simplifier, node: Node) -> Value | None:
    (source,), axes = node.inputs, Permutation.of(node).axes
    if axes == tuple(range(len(axes))):
        return source
    if inner := simplifier.made_by("transpose", source):
        return simplifier.emit(
            "transpose", *inner.inputs, axes=tuple(Permutation.of(inner).axes[a] for a in axes)
        )
    if simplifier.last_use and (product := simplifier.made_by("contract", source)):
        labels = Contraction.of(product).labels
        relabelled = labels._replace(result="".join(labels.result[axis] for axis in axes))
        return simplifier.emit("contract", *product.inputs, labels=relabelled)
    outer = simplifier.made_by("multiply", source)
    if simplifier.last_use and outer and all(simplifier.made_by("broadcast", x) for x in outer.inputs):
        return simplifier.emit(
            "multiply", *(simplifier.emit("transpose", x, axes=axes) for x in outer.inputs)
        )
    return None


def _covers(node: Node) -> bool:
    return Slicing.of(node).ranges == covering(node.inputs[0].type.shape)


def _fold_slice(simplifier: _Simplifier, node: Node) -> Value | None:
    if _covers(node):
        return node.inputs[0]
    update = simplifier.made_by("update_slice", node.inputs[0])
    return update.inputs[1] if update and update.settings == node.settings else None


def _holds_zeros(simplifier: _Simplifier, value: Value, ranges: Sequence[Range]) -> bool:
    for _ in range(_MOST_UPDATES_SEARCHED):
        if not (update := simplifier.made_by("update_slice", value)):
            break
        if not are_apart(Slicing.of(update).ranges, ranges):
            return False
        value = update.inputs[0]
    return bool(simplifier.uniform(value) == 0)


def _add_in_place(simplifier: _Simplifier, node: Node) -> Value | None:
    """The gradient of a slice or a lookup is mostly zeros, which need be neither made nor added."""
    for total, part in (node.inputs, node.inputs[::-1]):
        made = simplifier.producer(part)
        if (
            made is None
            or not simplifier.last_use
            or not made.inputs
            or simplifier.uniform(made.inputs[0]) != 0
        ):
            continue
        if made.primitive.name == "scatter_add":
            return simplifier.emit("scatter_add", total, *made.inputs[1:])
        if made.primitive.name == "update_slice":
            new = made.inputs[1]
            if not _holds_zeros(simplifier, total, Slicing.of(made).ranges):
                new = simplifier.emit("add", simplifier.emit("slice", total, **made.settings), new)
            return simplifier.emit("update_slice", total, new, **made.settings)
    return None


def _fold_update(simplifier: _Simplifier, node: Node) -> Value | None:
    if _covers(node):
        return node.inputs[1]
    earlier = simplifier.made_by("update_slice", node.inputs[0])
    if earlier and earlier.settings == node.settings:
        return simplifier.emit("update_slice", earlier.inputs[0], node.inputs[1], **node.settings)
    return None


def _scale_is_product(simplifier: _Simplifier, node: Node) -> Value | None:
    gate, factor = map(simplifier.uniform, node.inputs)
    harmless = bool(gate) or (factor is not None and np.isfinite(factor))
    return simplifier.emit("multiply", *node.inputs) if harmless else None


def _times_one(simplifier: _Simplifier, node: Node) -> Value | None:
    a, b = node.inputs
    return a if simplifier.uniform(b) == 1 else b if simplifier.uniform(a) == 1 else None


def _divided_by_one(simplifier: _Simplifier, node: Node) -> Value | None:
    a, b = node.inputs
    return a if kind_of(a.type.dtype) == "f" and simplifier.uniform(b) == 1 else None


def _where_is_decided(simplifier: _Simplifier, node: Node) -> Value | None:
    condition, a, b = node.inputs
    if (holds := simplifier.uniform(condition)) is not None:
        return a if holds else b
    return a if a is b else None


_BY_KIND: dict[Kind, Sequence[Rewrite]] = {
    Kind.VIEW: [_fold_constants],
    Kind.POINTWISE: [_fold_constants, _compute_before_broadcasting],
    Kind.INDEXED: [_of_nothing],
    Kind.REDUCE: [_of_nothing, _reduce_single_elements],
    Kind.CONTRACT: [_of_nothing],
    Kind.SPARSE: [_of_nothing],
    Kind.UPDATE: [_of_nothing],
    Kind.SCATTER: [_of_nothing],
}
_BY_NAME: dict[str, Sequence[Rewrite]] = {
    "add": [_add_in_place],
    "broadcast": [_same_type_is_identity, _skip_inner],
    "cast": [_same_type_is_identity],
    "divide": [_divided_by_one],
    "multiply": [_times_one],
    "reshape": [_same_type_is_identity, _skip_inner, _view_of_one_element, _reshape_reduction],
    "scale": [_scale_is_product],
    "slice": [_fold_slice, _view_of_one_element],
    "transpose": [_fold_transpose, _view_of_one_element],
    "update_slice": [_fold_update],
    "where": [_where_is_decided],
}
