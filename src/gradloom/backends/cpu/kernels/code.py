"""What every schedule shares: a kernel's calling convention, and the size of its chunks."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from gradloom.backends.body import KernelBody
from gradloom.backends.cpu.target import Target
from gradloom.codegen import Builder, Expr, Index, Pointer
from gradloom.codegen.loops import (
    ORIGIN,
    Blocks,
    Point,
    Span,
    all_dims,
    indices_of,
    loops,
    vector_loops,
    volume,
)
from gradloom.compiler import Kernel
from gradloom.compiler.costs import instruction_count
from gradloom.compiler.layouts import is_pointwise
from gradloom.ir import Kind, Node, Shape
from gradloom.ir.sizes import ceil_div, is_static, maximum, minimum
from gradloom.ir.types import uint8

# Enough chunks for a thread that falls behind to be helped, and few enough for each to stream well.
CHUNKS_PER_THREAD = 4
# Element operations that take a few microseconds: below that, handing work to another core is a loss.
_LEAST_CHUNK_WORK = 2**17


def _work(node: Node) -> int:
    if is_pointwise(node):
        return instruction_count(node)
    return 8 if node.primitive.kind is Kind.INDEXED else 1


class KernelCode(KernelBody):
    """One kernel as functions `phase(arguments, chunk, scratch)`. All chunks of a phase end before the next.

    The arguments are the status, memory that the phases share, the kernel's pointers, and its symbols.
    Each of `steps` is a function's name and its number of chunks.
    """

    def __init__(self, kernel: Kernel, target: Target, threads: int, builder: Builder | None = None) -> None:
        super().__init__(kernel, builder or Builder())
        self.target, self.threads = target, threads
        self.builder.converts_float16 = target.has("f16c")
        self.masks = kernel.node_of(Kind.INDEXED) is None

    def __str__(self) -> str:
        chunks = "+".join(str(count) if is_static(count) else "n" for _, count in self.steps)
        return ", ".join([*filter(None, [self.note]), "1 chunk" if chunks == "1" else f"{chunks} chunks"])

    @functools.cached_property
    def work_per_point(self) -> int:
        """A rough count of vector instructions."""
        return len(self.streams) + sum(map(_work, self._body))

    def chunks_for(self, work: int) -> int:
        if self.threads == 1:
            return 1
        chunks = minimum(work // _LEAST_CHUNK_WORK, CHUNKS_PER_THREAD * self.threads)
        return maximum(chunks // self.threads * self.threads, minimum(maximum(chunks, 1), self.threads))

    def vector_loops(self, spans: Sequence[Span], lanes: int, point: Point = ORIGIN) -> Iterator[Point]:
        """Loops for `compute`. It masks its accesses, but `indexed` rules do not."""
        return vector_loops(self.builder, spans, lanes, point, self.masks)

    @contextmanager
    def function(self, chunks: int) -> Iterator[tuple[list[Pointer], Expr, Pointer]]:
        name = f"phase{len(self.steps)}"
        self.steps.append((name, chunks))
        with self.builder.function(name, Pointer, Expr, Pointer) as (arguments, chunk, scratch):
            self.builder.status, self.shared = arguments.follow(), (arguments + 1).follow(uint8)
            places = {
                number: place for place, number in enumerate(self.kernel.symbols, 2 + self.kernel.arity)
            }
            self.builder.read_symbol = lambda number: (arguments + places[number]).load()
            yield [(arguments + 2 + place).follow() for place in range(self.kernel.arity)], chunk, scratch

    @contextmanager
    def phase(self, chunks: int) -> Iterator[tuple[Index, Pointer]]:
        """Define the next function. The body gets the chunk's number and the thread's scratch memory."""
        in_turn = self.threads == 1 and not is_static(chunks)  # the parts of a scan differ in their sizes
        with self.function(1 if in_turn else chunks) as (pointers, chunk, scratch):
            self._take_pointers(pointers)
            for number in self.builder.range(0, chunks) if in_turn else [chunk if chunks != 1 else 0]:
                yield number, scratch

    def parallel(self, shape: Shape, work: int = 1) -> Iterator[tuple[Index, ...]]:
        if 0 in shape:
            return
        dims = all_dims(shape)
        blocks = Blocks(dims, ceil_div(volume(dims), self.chunks_for(volume(dims) * work)))
        with self.phase(blocks.count) as (chunk, _):
            for point in loops(self.builder, blocks.spans(self.builder, chunk)):
                yield indices_of(point, len(shape))
