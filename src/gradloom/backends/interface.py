"""What a back end provides, and what passes between it and the driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

from gradloom.backends.body import KernelBody
from gradloom.compiler import Kernel, Options, Program
from gradloom.ir import Array, DType, Shape
from gradloom.ir.formulas import Formula


class Code(NamedTuple):
    """A kernel, compiled."""

    binary: bytes
    steps: list[Any]  # how to run it, in the back end's own terms, as data that JSON can hold
    shared_bytes: Formula  # of memory that lasts from its first step to its last
    failures: list[tuple[type[Exception], str]]  # a failure's number is one more than its place here
    note: str  # the schedule in a few words


@dataclass(eq=False)
class Routine:
    """Code that is loaded. It stays so for as long as a program holds this."""

    key: str
    code: Code
    loaded: Any


# What a program calls by number. A kernel that has no code runs on its primitives' references.
Callee: TypeAlias = Routine | Kernel


class Executable(Protocol):
    """A program with its code. It is safe from several threads."""

    def __call__(self, arrays: tuple[Array, ...], sizes: tuple[int, ...] = ()) -> None:
        """Run it on the inputs and the fresh outputs, with these values for the symbols."""


class Backend(Protocol):
    @property
    def identity(self) -> str:
        """All about the device and the tools that programs and code depend on."""

    @property
    def options(self) -> Options: ...

    @property
    def summary(self) -> tuple[str, str, str]:
        """For `explain`: the machine, how kernels are called, and the library that references run on."""

    def generate(self, kernel: Kernel) -> KernelBody | None:
        """The kernel as LLVM IR, or None where only its references can compute it."""

    def translate(self, source: str) -> bytes:
        """LLVM IR as code for the device. Several threads call it at once."""

    def load(self, code: Code) -> Any:
        """What a routine keeps as `loaded`. It raises RuntimeError where the code is of no use."""

    def link(self, program: Program, callees: Sequence[Callee]) -> Executable: ...

    def empty(self, shape: Shape, dtype: DType) -> Array: ...
