"""What every schedule shares: a kernel's calling convention, and its work at one point of the domain."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from gradloom.backends.cpu.kernels import indexed
from gradloom.backends.cpu.kernels.loops import Point, Strides
from gradloom.backends.cpu.target import Target
from gradloom.codegen import Builder, Expr, Index, Pointer
from gradloom.compiler import Access, Kernel
from gradloom.compiler.fusion import domain
from gradloom.compiler.layouts import is_pointwise, reads_in_step
from gradloom.ir import DType, Kind, Node, Primitive, Value
from gradloom.ir.types import uint8

# Enough chunks for a thread that falls behind to be helped, and few enough for each to stream well.
CHUNKS_PER_THREAD = 4
# Element operations that take a few microseconds: below that, handing work to another core is a loss.
_LEAST_CHUNK_WORK = 2**17


def strides_of(access: Access) -> Strides:
    return dict(enumerate(access.layout.strides))


def _work(node: Node) -> int:
    if not is_pointwise(node) or node.settings:
        return 8 if node.primitive.kind is Kind.INDEXED else 1
    return _instructions(node.primitive, tuple(value.type.dtype for value in node.inputs))


@functools.cache
def _instructions(primitive: Primitive, dtypes: tuple[DType, ...]) -> int:
    assert primitive.scalar is not None
    builder = Builder()
    with builder.function("trial"):
        primitive.scalar(*(builder.constant(1, dtype) for dtype in dtypes))
    return max(1, builder.instructions)


class KernelCode:
    """One kernel as functions `phase(arguments, chunk, scratch)`. All chunks of a phase end before the next.

    The arguments are the status, memory that the phases share, and one pointer for each of `arguments`.
    Offsets are part of those pointers, so kernels that differ only in where they work share their code.
    """

    def __init__(self, kernel: Kernel, target: Target, threads: int) -> None:
        self.kernel, self.target, self.threads = kernel, target, threads
        self.builder = Builder()
        self.phases: dict[str, int] = {}  # each function's number of chunks
        self.shared: Pointer  # inside a phase, the memory that all chunks and phases share
        self.shared_bytes = 0
        self.note = ""  # the schedule in a few words, for `explain`
        self._accesses = {**kernel.reads, **kernel.writes}
        self._in_memory = [value for value, access in self._accesses.items() if access.buffer is not None]
        self._pointers: dict[Value, Pointer] = {}
        reduces = kernel.node_of(Kind.REDUCE) is not None
        # The nodes that work on a reduction's results, and those that run at each point of the domain.
        self.epilogue = [node for node in kernel.nodes if reduces and domain(node) != kernel.domain]
        self._body = [node for node in kernel.nodes if node not in self.epilogue]
        in_step = {v: None for n in self._body for i, v in enumerate(n.inputs) if reads_in_step(n, i)}
        stored = [v for n in self._body for v in n.outputs if n.primitive.kind is not Kind.REDUCE]
        # The accesses that follow the domain, stores first.
        self.streams = [kernel.writes[value] for value in stored if value in kernel.writes]
        self.streams += [
            kernel.reads[v] for v in in_step if v in kernel.reads and kernel.reads[v].number is None
        ]

    @property
    def source(self) -> str:
        return self.builder.source()

    @property
    def arguments(self) -> list[Access]:
        return [self._accesses[value] for value in self._in_memory]

    @functools.cached_property
    def work_per_point(self) -> int:
        """A rough count of vector instructions."""
        return len(self.streams) + sum(map(_work, self._body))

    def chunks_for(self, work: int) -> int:
        if self.threads == 1:
            return 1
        chunks = max(1, min(work // _LEAST_CHUNK_WORK, CHUNKS_PER_THREAD * self.threads))
        return chunks if chunks < self.threads else chunks - chunks % self.threads

    @contextmanager
    def phase(self, chunks: int) -> Iterator[tuple[Index, Pointer]]:
        """Define the next function. The body gets the chunk's number and the thread's scratch memory."""
        name = f"phase{len(self.phases)}"
        self.phases[name] = chunks
        with self.builder.function(name, Pointer, Expr, Pointer) as (arguments, chunk, scratch):
            self.builder.status, self.shared = arguments.follow(), (arguments + 1).follow(uint8)
            for position, value in enumerate(self._in_memory, 2):
                self._pointers[value] = (arguments + position).follow(value.type.dtype)
            yield chunk if chunks > 1 else 0, scratch

    def memory(self, value: Value) -> tuple[Pointer, Strides]:
        return self._pointers[value], strides_of(self._accesses[value])

    def load(self, value: Value, point: Point) -> Expr:
        access, builder = self.kernel.reads[value], self.builder
        if access.number is not None:
            return builder.constant(access.number, access.dtype, point.lanes)
        offset, step = point.offset(strides_of(access)), point.step(strides_of(access))
        if access.buffer is None:
            return (
                builder.vector_constant(access.layout.offset + i * step for i in range(point.lanes)) + offset
            )
        return (self._pointers[value] + offset).load(point.lanes, step)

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
            elif primitive.kind is Kind.INDEXED:
                results = indexed.EMITTERS[primitive.name](node, point, *map(self.memory, node.inputs))
                values.update(zip(node.outputs, results, strict=True))
            elif primitive.kind not in (Kind.CONTRACT, Kind.SPARSE):
                values[node.output] = operand(node.inputs[-1])
            if primitive.kind not in (Kind.REDUCE, Kind.CONTRACT, Kind.SPARSE):
                stored += [value for value in node.outputs if value in self.kernel.writes]
        # Stores come last, because a result may overwrite an operand in place.
        for value in stored:
            pointer, strides = self.memory(value)
            (pointer + point.offset(strides)).store(values[value].spread(point.lanes), point.step(strides))
        return values
