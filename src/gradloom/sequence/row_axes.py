"""Following the axis of rows through recorded ops, to tell where a function mixes rows.

A value's rows are given by strides: its element at row-major position p belongs to row p // stride % rows.
A reshape keeps them, and a table of all pairs of rows has two.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from gradloom.ir import IRGraph, Kind, Node, Shape, Value
from gradloom.ir.polynomials import exact_quotient
from gradloom.ir.ranges import covering
from gradloom.ir.settings import AlongAxis, Control, Permutation, Reduction, Slicing
from gradloom.ir.sizes import is_static, magnitude
from gradloom.ops.contract import Contraction

# For each axis of an operand, the axis of the result that has the same places, or None.
AxisMap: TypeAlias = list[int | None]

_KEEP_LEADING_AXES = ("max_pool2d", "pool_select", "unpool", "windows")
_KEEP_NUMBERS = ("add", "broadcast", "check_range", "copy", "multiply", "reshape", "where")


class RowUse(NamedTuple):
    """What a value has of the rows. `mixer` names an op through which gaps may have reached real rows."""

    strides: frozenset[int] = frozenset()
    mixer: str | None = None


def _joined(parts: Iterable[RowUse]) -> RowUse:
    strides, mixer = frozenset[int](), None
    for part in parts:
        strides, mixer = strides | part.strides, mixer or part.mixer
    return RowUse(strides, mixer)


def _in_place(ndim: int, but: Sequence[int] = ()) -> AxisMap:
    return [None if axis in but else axis for axis in range(ndim)]


def _axis_map(node: Node, place: int) -> AxisMap:
    """Where the axes of the operand at `place` go. An op that is not known here keeps none."""
    name, kind, settings = node.primitive.name, node.primitive.kind, node.settings
    ndim, result = len(node.inputs[place].type.shape), node.output.type.shape
    from_the_end: AxisMap = list(range(len(result) - ndim, len(result)))
    if isinstance(settings, Reduction):
        kept = [axis for axis in range(ndim) if axis not in settings.axes]
        return [kept.index(axis) if axis in kept else None for axis in range(ndim)]
    if isinstance(settings, Contraction):
        labels = settings.labels
        return [labels.result.index(label) if label in labels.result else None for label in labels[place]]
    if kind is Kind.SCATTER:
        indexed = 1 if place == 0 else len(node.inputs[1].type.shape)
        return [*[None] * indexed, *from_the_end[indexed:]]
    if name == "take":
        return [None, *from_the_end[1:]] if place == 0 else _in_place(ndim)
    if name in ("broadcast", "if_entered"):
        return from_the_end
    if isinstance(settings, Permutation):
        return [settings.axes.index(axis) for axis in range(ndim)]
    if isinstance(settings, Slicing):
        spans = enumerate(zip(settings.ranges, node.inputs[0].type.shape, strict=True))
        return _in_place(ndim, [axis for axis, (span, extent) in spans if span != covering([extent])[0]])
    if isinstance(settings, AlongAxis):
        return _in_place(ndim, [settings.axis])
    if name == "argsort":
        return _in_place(ndim, [ndim - 1])
    if name in _KEEP_LEADING_AXES:
        return _in_place(ndim, [ndim - 2, ndim - 1])
    if (name, place) in (("conv2d", 0), ("conv2d_input_gradient", 0)):
        return _in_place(ndim, [1, 2, 3])
    if (name, place) == ("sparse_product", 1):
        return [None, 1]
    if (name, place) == ("searchsorted", 1):
        return _in_place(ndim)
    return [None] * ndim


class RowAxes:
    """The rows of every value that the nodes given to `follow` make."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.masked: set[Value] = set()  # their gaps are neutral for the one op that reads them
        self._rows: dict[Value, RowUse] = {}
        self._numbers: dict[Value, RowUse] = {}  # indices that come from 0, 1, ..., count - 1
        self._totals: set[Value] = set()  # sums over the rows
        self._counts: set[Value] = set()  # constants that look like the number of rows
        self._computed: set[Value] = set()

    def __getitem__(self, value: Value) -> RowUse:
        return self._rows.get(value, RowUse())

    def first_axis(self, value: Value) -> RowUse:
        """Those of a value whose first axis has a place for each row."""
        if self.count == 1 or not value.type.size:  # nothing can mix
            return RowUse()
        return RowUse(frozenset([value.type.size // self.count]))

    def start(self, value: Value) -> None:
        self._rows[value] = self.first_axis(value)

    def locate(self, shape: Shape, stride: int) -> tuple[int, int] | None:
        """The axis that holds the rows, and how many places in a run along it share a row."""
        for axis, extent in enumerate(shape):
            step = math.prod(shape[axis + 1 :])
            if step and (run := exact_quotient(stride, step)) and exact_quotient(extent, run * self.count):
                return axis, run
        return None

    def follow(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if not node.outputs:
                continue
            self._follow_numbers(node)
            if any(value in self._rows for value in node.inputs):
                self._rows.update(zip(node.outputs, self._results(node), strict=True))
            self._follow_counts(node)

    def _results(self, node: Node) -> list[RowUse]:
        name, operands = node.primitive.name, [self[value] for value in node.inputs]
        if node.graphs:
            return self._through_graphs(node, operands)
        if name == "custom_vjp":
            return operands[: len(node.outputs)]
        if name.startswith("cumulative") and node.inputs[0] in self.masked:
            return operands
        if self._keeps_positions(node):
            return [_joined(operands)] * len(node.outputs)
        if name == "take" and self._indexes_own_rows(node):
            indices = node.inputs[1]
            own = self[indices].strides or {max(self._numbers[indices].strides, key=magnitude)}
            operands = [RowUse(mixer=operands[0].mixer), RowUse(frozenset(own), operands[1].mixer)]
        if node.primitive.kind is Kind.SCATTER and self._indexes_own_rows(node):
            return [RowUse(operands[0].strides, _joined(operands).mixer)]
        return [_joined(self._moved(node, *pair) for pair in enumerate(operands))] * len(node.outputs)

    @staticmethod
    def _keeps_positions(node: Node) -> bool:
        return node.primitive.kind is Kind.POINTWISE or node.primitive.name in ("reshape", "alias")

    def _moved(self, node: Node, place: int, rows: RowUse) -> RowUse:
        value, result = node.inputs[place], node.output
        if not rows.strides:
            return rows
        return self._mapped(rows, value, result, _axis_map(node, place), node.primitive.name)

    def _mapped(self, rows: RowUse, value: Value, result: Value, axes: AxisMap, name: str) -> RowUse:
        strides, mixer = set[int](), rows.mixer
        for stride in rows.strides:
            found = self.locate(value.type.shape, stride)
            if found is not None and (axis := axes[found[0]]) is not None:
                strides.add(found[1] * math.prod(result.type.shape[axis + 1 :]))
            elif found is None or value not in self.masked:
                mixer = mixer or name
        return RowUse(frozenset(strides if result.type.size else ()), mixer)

    def _through_graphs(self, node: Node, operands: list[RowUse]) -> list[RowUse]:
        """A graph's inputs are the node's first operands, and its outputs the results, or slices of them."""
        name, carried = (
            node.primitive.name,
            node.settings.carried if isinstance(node.settings, Control) else 0,
        )
        if name not in ("checkpoint", "cond", "scan", "while"):
            return [RowUse(mixer=name)] * len(node.outputs)
        by_graph = [self._through(node, graph, operands) for graph in node.graphs]
        results = [_joined(column) for column in zip(*by_graph, strict=True)]
        if name == "checkpoint":
            return results
        if name == "cond":
            return [_joined([rows, operands[-1]]) for rows in results]
        carries = [_joined(pair) for pair in zip(operands[:carried], results, strict=False)]
        if carries != operands[:carried]:  # a later trip reads what this one gave
            return self._through_graphs(node, [*carries, *operands[carried:]])
        if name == "while":  # its first carry decides the number of trips
            return [_joined([rows, carries[0]]) for rows in carries]
        return [*carries, *results[carried:]]

    def _through(self, node: Node, graph: IRGraph, operands: Sequence[RowUse]) -> list[RowUse]:
        for inner, outer, rows in zip(graph.inputs, node.inputs, operands, strict=False):
            if inner.type.shape != outer.type.shape:
                sliced: AxisMap = [None, *range(len(inner.type.shape))]
                rows = self._mapped(rows, outer, inner, sliced, node.primitive.name)
            self._rows[inner] = rows
        self.follow(graph.nodes)
        return [self[value] for value in graph.outputs]  # stacking them keeps their strides

    def _follow_numbers(self, node: Node) -> None:
        name, result = node.primitive.name, node.output
        if name == "iota" and result.type.size == self.count > 1:
            self._numbers[result] = self.first_axis(result)
        elif name in _KEEP_NUMBERS and any(value in self._numbers for value in node.inputs):
            numbers = _joined(self._numbers.get(value, RowUse()) for value in node.inputs)
            if not self._keeps_positions(node):
                numbers = self._moved(node, 0, numbers)
            if numbers.strides:
                self._numbers[result] = numbers

    def _indexes_own_rows(self, node: Node) -> bool:
        """As in `x[arange(len(x)), labels]`, which is how sorting and `take_along_axis` read each row."""
        table, indices = node.inputs[:2]
        return indices in self._numbers and self[table].strides == self.first_axis(table).strides

    def _follow_counts(self, node: Node) -> None:
        """Catch `rows.sum(0) / len(rows)`. Python's number counts the gaps, and no mask can mend that."""
        name, result = node.primitive.name, node.output
        is_size = name == "size" and node.settings["size"] in (self.count, self.count - 1)
        if is_size or (name in ("broadcast", "cast", "reshape") and self._is_count(node.inputs[0])):
            self._counts.add(result)
        elif self._is_total(node):
            self._totals.add(result)
        elif name == "divide" and node.inputs[0] in self._totals and self._is_count(node.inputs[1]):
            self._rows[result] = RowUse(self[result].strides, "a division by the number of rows")
        self._computed.update(node.outputs)

    def _is_total(self, node: Node) -> bool:
        if node.primitive.name == "sum":
            return node.inputs[0] in self.masked
        return node.primitive.name in ("broadcast", "cast", "reshape") and node.inputs[0] in self._totals

    def _is_count(self, value: Value) -> bool:
        if value in self._computed or value.array is None or value.type.shape:
            return value in self._counts
        return is_static(self.count) and value.array.item() in (self.count, self.count - 1)
