"""A kernel's work at one point of its domain. Each back end puts its own loops or threads around that."""

import abc
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from gradloom.codegen import Builder, Expr, Index, Pointer, Ref, Variable
from gradloom.codegen.loops import Dim, Point, Strides, coalesce
from gradloom.codegen.pointer import first_lanes
from gradloom.compiler import Access, Kernel
from gradloom.compiler.fusion import domain
from gradloom.compiler.layouts import elementwise_results, kept_axes, reads_elementwise
from gradloom.ir import DType, Kind, Layout, Node, Shape, Value
from gradloom.ir.sizes import is_at_most, magnitude
from gradloom.ir.types import float32, float64, int64, uint64
from gradloom.ops.contract import Contraction

# A float32 sum of this many terms errs by under 4e-6 of their magnitudes. Longer ones use float64.
MOST_FLOAT32_TERMS = 64


def strides_of(access: Access) -> Strides:
    return dict(enumerate(access.layout.strides))


def product_axes(kernel: Kernel, node: Node) -> tuple[dict[str, Dim], list[Strides]]:
    """A loop for each label of a product, the result's first, and each operand's strides along those."""
    labels = Contraction.of(node).labels
    extents = labels.extents(*(value.type.shape for value in node.inputs))
    dims = {label: Dim(axis, extents[label]) for axis, label in enumerate(labels.result + labels.summed)}
    return dims, [
        {
            dims[label].axis: stride
            for label, stride in zip(own, kernel.reads[value].layout.strides, strict=True)
        }
        for value, own in zip(node.inputs, (labels.a, labels.b), strict=True)
    ]


class KernelBody(abc.ABC):
    """Its code takes a pointer for each of the kernel's `arguments`. It is the `Grid` of `kernel` rules.

    Offsets are part of those pointers, so kernels that differ only in where they work share their code.
    """

    def __init__(self, kernel: Kernel, builder: Builder) -> None:
        self.kernel, self.builder = kernel, builder
        self.shared: Pointer  # inside a phase, the memory that all of the kernel's phases share
        self.shared_bytes = 0
        self.steps: list[Any] = []  # see `interface.Code`
        self.note = ""  # the schedule in a few words, for `explain`
        self._accesses = {**kernel.reads, **kernel.writes}
        self._in_memory = [value for value, access in self._accesses.items() if access.buffer is not None]
        self._pointers: dict[Value, Pointer] = {}
        reduces = kernel.node_of(Kind.REDUCE) is not None
        # The nodes that work on a reduction's results, and those that run at each point of the domain.
        self.epilogue = [node for node in kernel.nodes if reduces and domain(node) != kernel.domain]
        self._body = [node for node in kernel.nodes if node not in self.epilogue]
        elementwise = {v: None for n in self._body for i, v in enumerate(n.inputs) if reads_elementwise(n, i)}
        stored = [
            v for n in self._body if n.primitive.kind is not Kind.REDUCE for v in elementwise_results(n)
        ]
        # The accesses that follow the domain, stores first.
        self.streams = [kernel.writes[value] for value in stored if value in kernel.writes]
        self.streams += [
            kernel.reads[v] for v in elementwise if v in kernel.reads and kernel.reads[v].number is None
        ]

    @property
    def source(self) -> str:
        return self.builder.source()

    @property
    def failures(self) -> list[tuple[type[Exception], str]]:
        return self.builder.failures

    @abc.abstractmethod
    def parallel(self, shape: Shape, work: int = 1) -> Iterator[tuple[Index, ...]]: ...

    def run_kernel_rule(self, node: Node) -> None:
        def ref(value: Value) -> Ref:
            layout = self._accesses[value].layout
            return Ref(partial(self._pointer, value), layout.shape, layout.strides, value.type.dtype)

        assert node.primitive.kernel is not None
        node.primitive.kernel(self, *map(ref, (*node.inputs, *node.outputs)), **node.settings)

    def _pointer(self, value: Value) -> Pointer:
        if value not in self._pointers:
            raise RuntimeError("a kernel rule can reach its operands only inside a loop of grid.parallel")
        return self._pointers[value]

    def _take_pointers(self, pointers: Iterable[Pointer]) -> None:
        for value, pointer in zip(self._in_memory, pointers, strict=True):
            self._pointers[value] = pointer.of(value.type.dtype)

    def dims(self, also: Sequence[Strides] = ()) -> list[Dim]:
        """The domain's loops, with the smallest steps through memory last. `also` limits their merging."""
        streams = [strides_of(access) for access in sorted(self.streams, key=lambda a: a.layout.repeats)]
        dims = [Dim(axis, extent) for axis, extent in enumerate(self.kernel.domain) if extent != 1]
        dims.sort(key=lambda dim: [-magnitude(strides[dim.axis]) for strides in streams])
        return dims if self.kernel.node_of(Kind.INDEXED) else coalesce(dims, [*streams, *also])

    def index(self, vector: Value, place: Index, limit: int) -> Expr:
        """An element of a sparse pattern. It was checked, but is run-time data, so it is clamped."""
        pointer, strides = self.memory(vector)
        return (pointer + place * strides[0]).load().astype(uint64).at_most(limit).astype(int64)

    def row(self, matrix: Value, vector: Value, entry: Index) -> Pointer:
        """The row of `matrix` that `vector` names for an entry."""
        pointer, strides = self.memory(matrix)
        return pointer + self.index(vector, entry, matrix.type.shape[0] - 1) * strides[0]

    def memory(self, value: Value) -> tuple[Pointer, Strides]:
        return self._pointers[value], strides_of(self._accesses[value])

    def load(self, value: Value, point: Point) -> Expr:
        access, builder = self.kernel.reads[value], self.builder
        if access.number is not None:
            return builder.constant(access.number, access.dtype, point.lanes)
        strides = strides_of(access)
        if access.buffer is not None:
            return point.load(self._pointers[value], strides)
        lanes = builder.vector_constant(range(point.lanes))
        if point.count is not None:
            lanes = first_lanes(point.count, point.lanes).select(lanes, 0)
        return lanes * point.step(strides) + point.offset(strides) + access.layout.offset

    def compute(
        self, point: Point, known: Mapping[Value, Expr] | None = None, nodes: Sequence[Node] | None = None
    ) -> dict[Value, Expr]:
        """Emit the body, or else `nodes`, at `point`, and the stores. A reduction gives its operand."""
        values = dict(known or {})

        def operand(value: Value) -> Expr:
            if value not in values:
                values[value] = self.load(value, point)
            return values[value]

        stored = [value for value in values if value in self.kernel.writes]
        for node in self._body if nodes is None else nodes:
            primitive = node.primitive
            if primitive.kind is Kind.POINTWISE and primitive.scalar is not None:
                values[node.output] = primitive.scalar(*map(operand, node.inputs), **node.settings)
            elif primitive.indexed is not None:
                assert point.lanes == 1 or point.vector_axis - len(domain(node)) not in primitive.scalar_axes
                results = primitive.indexed(node, point, *map(self.memory, node.inputs))
                values.update(zip(node.outputs, results, strict=True))
            elif primitive.kind not in (Kind.CONTRACT, Kind.SPARSE):
                values[node.output] = operand(node.inputs[-1])
            if primitive.kind not in (Kind.REDUCE, Kind.CONTRACT, Kind.SPARSE):
                stored += [value for value in node.outputs if value in self.kernel.writes]
        # Stores come last, because a result may overwrite an operand in place.
        for value in stored:
            point.store(*self.memory(value), values[value])
        return values


class Reductions:
    """The reductions of a kernel. They are all of one kind, and share its loops."""

    def __init__(self, body: KernelBody, node: Node) -> None:
        self.body, self.node, self.builder = body, node, body.builder
        self.outputs = [n.output for n in body.kernel.nodes if n.primitive.kind is Kind.REDUCE]
        self.result_axes = kept_axes(node)
        terms = math.prod(body.kernel.domain) // node.output.type.size
        long_sum = node.primitive.name == "sum" and not is_at_most(terms, MOST_FLOAT32_TERMS)
        self.dtype = float64 if long_sum and node.output.type.dtype == float32 else node.output.type.dtype
        assert node.primitive.scalar is not None and node.primitive.neutral is not None
        self.combine, self.neutral = node.primitive.scalar, node.primitive.neutral(self.dtype)

    def result_strides(self) -> list[Strides]:
        """Those of all that lies along the results, by axis of the domain. They limit merging loops."""
        kernel, epilogue = self.body.kernel, self.body.epilogue
        accesses = {**kernel.reads, **kernel.writes}
        touched = [
            v for member in epilogue for i, v in enumerate(member.inputs) if reads_elementwise(member, i)
        ]
        touched += [*self.outputs, *(member.output for member in epilogue)]
        layouts = [accesses[v].layout for v in touched if v in accesses]
        if not kernel.writes.keys() & touched:  # loops over terms and over results must still not merge
            layouts.append(Layout.dense(self.node.output.type.shape))
        return [{axis: layout.strides[i] for axis, i in self.result_axes.items()} for layout in layouts]

    def terms(self, point: Point) -> list[Expr]:
        values = self.body.compute(point)
        return [values[output] for output in self.outputs]

    def store(self, point: Point, totals: Sequence[Expr]) -> None:
        places = self.result_axes
        coordinates = {places[axis]: index for axis, index in point.coordinates.items() if axis in places}
        results = {value: x.astype(value.type.dtype) for value, x in zip(self.outputs, totals, strict=True)}
        self.body.compute(
            Point(coordinates, places.get(point.vector_axis, -1), point.lanes, point.count),
            results,
            self.body.epilogue,
        )

    def accumulators(self, lanes: int, dtype: DType | None = None) -> list[Variable]:
        """One for each reduction. By default they are for a few terms, and as precise as those."""
        neutral = self.builder.constant(self.neutral, dtype or self.node.output.type.dtype, lanes)
        return [self.builder.variable(neutral) for _ in self.outputs]

    def add(self, accumulators: Sequence[Variable], terms: Sequence[Expr]) -> None:
        for total, term in zip(accumulators, terms, strict=True):
            total.value = self.combine(total.value, term.astype(total.dtype))
