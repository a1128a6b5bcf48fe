"""Cutting a loop into loops over fewer rows, which run side by side.

A recurrent layer's trips are too short to share among threads, which would meet after every kernel and pass
each other half of its results. But its streams never mix, so each thread can take some through all trips.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gradloom.compiler.layouts import has_elements, is_pointwise, kept_axes
from gradloom.compiler.plan import Division, Ends
from gradloom.ir import IRGraph, Kind, Layout, Node, Shape, Type, Value
from gradloom.ir.polynomials import Size, content
from gradloom.ir.ranges import span
from gradloom.ir.settings import Permutation, Reduction, Scan, Shaping, Slicing
from gradloom.ir.sizes import TYPICAL_SIZE, estimate
from gradloom.ir.symbols import PART
from gradloom.ops.contract import Contraction, multiply_adds

# Each part reads all the weights at every trip. That is cheap only from its own cache, and for several rows.
_MOST_SHARED_BYTES, _LEAST_ROWS = 2**20, 4
# In multiply-adds. A shorter loop is not worth waking a thread, and longer trips are shared well as they are.
_LEAST_LOOP_WORK, _MOST_TRIP_WORK = 2**22, 2**23
_ELEMENT_WORK = 4


class Split(NamedTuple):
    """One part's body and input layouts."""

    body: IRGraph
    layouts: list[Layout]
    parts: int
    rows: Division


def split_scan(scan: Scan, layouts: Sequence[Layout], threads: int) -> Split | None:
    """`layouts` are those of the body's inputs. What it writes must stay dense, so is cut outermost."""
    body, carried = scan.body, scan.carried
    stacked = [(value, Layout.dense(value.type.shape)) for value in body.outputs[carried:]]
    carries = zip(body.inputs[:carried], body.outputs, layouts, strict=False)
    written = [
        *stacked,
        *((value, layout) for *ends, layout in carries if ends[0] is not ends[1] for value in ends),
    ]
    if body.has_effect or not written or any(value.type.size in (0, 1) for value, _ in written):
        return None
    axes = _axes(body, [(value, next(a for a in own.order if own.shape[a] != 1)) for value, own in written])
    if axes is None:
        return None
    rows, parts, in_part = _division([v.type.shape[a] for v, a in axes.items() if a is not None], threads)
    work = estimate(sum(map(_work, body.nodes)))
    shared = estimate(sum(value.type.nbytes for value in body.inputs if axes.get(value, 0) is None))
    if parts == 1 or shared > _MOST_SHARED_BYTES:
        return None
    if not _LEAST_LOOP_WORK / estimate(scan.length) <= work <= _MOST_TRIP_WORK * parts:
        return None

    def cut(shape: Shape, axis: int | None) -> Shape:
        return tuple(extent // rows * in_part if own == axis else extent for own, extent in enumerate(shape))

    pieces, strides = [], []
    for value, whole in (*zip(body.inputs, layouts, strict=True), *stacked):
        axis = axes.get(value)
        pieces.append(whole._replace(shape=cut(whole.shape, axis)).tidy())
        strides.append(
            0 if axis is None else whole.shape[axis] // rows * whole.strides[axis] * value.type.dtype.itemsize
        )
    ends = Ends(strides[:carried], strides[carried : len(layouts)], strides[len(layouts) :])
    return Split(_part(body, axes, cut), pieces[: len(layouts)], parts, Division(rows, in_part, ends))


def _division(extents: Sequence[int], threads: int) -> tuple[int, int, int]:
    """The rows, of which each extent is a multiple; how many parts they make; and the rows in a part."""
    rows = math.gcd(*map(content, extents))
    first = extents[0] // content(extents[0])
    if isinstance(first, Size) and all(extent == content(extent) * first for extent in extents):
        parts = max(1, min(threads, estimate(rows * first) // _LEAST_ROWS))
        return rows * first, parts, first.symbols.symbol(PART, 1, TYPICAL_SIZE // 2, least=1)
    parts = max(n for n in range(1, max(1, min(threads, rows // _LEAST_ROWS)) + 1) if rows % n == 0)
    return rows, parts, rows // parts


def _work(node: Node) -> int:
    if node.primitive.kind is Kind.CONTRACT:
        return multiply_adds(node)
    return 0 if node.primitive.kind is Kind.VIEW else _ELEMENT_WORK * node.output.type.size


def _axes(body: IRGraph, given: Sequence[tuple[Value, int]]) -> dict[Value, int | None] | None:
    """The axis along which each value must be cut, or None where it is needed whole. One cannot be both."""
    axes: dict[Value, int | None] = {}

    def agree(value: Value, axis: int | None) -> bool:
        compiled = value.type.dtype.kind != "c"
        return compiled and axes.setdefault(value, axis) == axis and (axis is None or value.array is None)

    if not all(agree(*pair) for pair in given):
        return None
    for node in reversed(body.nodes):
        if node.graphs or len(node.outputs) != 1 or node.primitive.kind is Kind.OPAQUE:
            return None
        if not has_elements(node):  # only the calling thread can call back into Python
            return None
        axis = axes.get(node.output)
        wanted = [None] * len(node.inputs) if axis is None else _operand_axes(node, axis)
        if wanted is None or not all(map(agree, node.inputs, wanted)):
            return None
    return axes


def _operand_axes(node: Node, axis: int) -> Sequence[int | None] | None:
    """How the operands must be cut to give a piece of the result along `axis`, if they can be."""
    settings, result, name = node.settings, node.output.type.shape, node.primitive.name
    source = node.inputs[0].type.shape if node.inputs else ()
    if is_pointwise(node):
        return [axis] * len(node.inputs)
    if node.primitive.kind is Kind.REDUCE:
        return [own for own, kept in kept_axes(node).items() if kept == axis]
    if isinstance(settings, Contraction):
        label = settings.labels.result[axis]
        return [own.index(label) if label in own else None for own in settings.labels[:2]]
    if isinstance(settings, Slicing) and settings.ranges[axis] == span(0, source[axis]):
        return [axis] * len(node.inputs)
    if isinstance(settings, Permutation):
        return [settings.axes[axis]]
    if name == "broadcast":
        own = axis - len(result) + len(source)
        return [own if own >= 0 and source[own] != 1 else None]
    if name == "reshape":
        before = math.prod(result[:axis])
        return [own for own, n in enumerate(source) if n != 1 and math.prod(source[:own]) == before] or None
    if name == "take" and axis < len(node.inputs[1].type.shape):
        return [None, axis]
    return None


def _part(body: IRGraph, axes: dict[Value, int | None], cut: Callable[[Shape, int], Shape]) -> IRGraph:
    smaller = {
        value: Value(Type(cut(value.type.shape, axis), value.type.dtype))
        for value, axis in axes.items()
        if axis is not None
    }

    def renamed(values: Sequence[Value]) -> list[Value]:
        return [smaller.get(value, value) for value in values]

    nodes = []
    for node in body.nodes:
        settings, (output,), axis = node.settings, renamed(node.outputs), axes.get(node.output)
        part = Node(node.primitive, tuple(renamed(node.inputs)), settings, (output,))
        if axis is not None and isinstance(settings, Shaping | Reduction) and settings.shape is not None:
            part = part.with_settings(shape=output.type.shape)
        if axis is not None and isinstance(settings, Slicing):
            ranges, whole = settings.ranges, span(0, output.type.shape[axis])
            part = part.with_settings(ranges=(*ranges[:axis], whole, *ranges[axis + 1 :]))
        nodes.append(part)
    return IRGraph(renamed(body.inputs), nodes, renamed(body.outputs))
