"""What every schedule shares: a kernel's calling convention, and the size of its chunks."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

from gradloom.backends.body import KernelBody
from gradloom.backends.cpu.target import Target
from gradloom.codegen import Builder, Expr, Index, Pointer
from gradloom.compiler import Kernel
from gradloom.compiler.layouts import is_pointwise
from gradloom.ir import DType, Kind, Node, Primitive
from gradloom.ir.types import uint8

# Enough chunks for a thread that falls behind to be helped, and few enough for each to stream well.
CHUNKS_PER_THREAD = 4
# Element operations that take a few microseconds: below that, handing work to another core is a loss.
_LEAST_CHUNK_WORK = 2**17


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


class KernelCode(KernelBody):
    """One kernel as functions `phase(arguments, chunk, scratch)`. All chunks of a phase end before the next.

    The arguments are the status, memory that the phases share, and one pointer for each of `arguments`.
    """

    def __init__(self, kernel: Kernel, target: Target, threads: int) -> None:
        super().__init__(kernel, Builder())
        self.target, self.threads = target, threads
        self.phases: dict[str, int] = {}  # each function's number of chunks

    def __str__(self) -> str:
        chunks = "+".join(map(str, self.phases.values()))
        return ", ".join([*filter(None, [self.note]), f"{chunks} chunk{'s' * (chunks != '1')}"])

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
            self._take_pointers((arguments + 2 + place).follow() for place in range(len(self.arguments)))
            yield chunk if chunks > 1 else 0, scratch
