"""Functions, variables and control flow of the kernel language.

Python runs each `for` and `with` body once; the builder writes the loop or branch around what it emits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradloom.codegen.expr import Expr, literal, llvm_type
from gradloom.codegen.pointer import Pointer as Pointer
from gradloom.ir import DType
from gradloom.ir.polynomials import Atom, Size
from gradloom.ir.sizes import is_static, minimum
from gradloom.ir.types import bool_, int64, uint8

# Index arithmetic stays in Python for as long as it can.
Index: TypeAlias = Expr | int


def _floor_quotient(a: Expr, b: Expr) -> Expr:
    return a // b - ((a % b).differs(0) & ((a ^ b) < 0)).astype(int64)


_OPERATIONS = {"//": _floor_quotient, "min": Expr.at_most, "max": Expr.at_least}


class Builder:
    """One LLVM module, written a function at a time."""

    converts_float16 = False  # whether the target has an instruction for that
    _convention = ""
    _attributes = 'nounwind "min-legal-vector-width"="512" "no-builtins"'

    def __init__(self) -> None:
        self._declarations: dict[str, str] = {}
        self._functions: list[str] = []
        self._stack_slots: list[str] = []
        self._lines: list[str] = []
        self._prologue: list[str] = []  # it works out the run-time sizes, once for the whole function
        self._sizes: dict[Size | Atom, Expr] = {}
        self.read_symbol: Callable[[int], Expr] | None = None  # by its number
        self._numbers = itertools.count()
        self._unrolls = False
        # Two words for a failure: one more than its place in `failures`, then the value at fault.
        self.status: Pointer | None = None
        self.failures: list[tuple[type[Exception], str]] = []

    def source(self) -> str:
        return "\n".join([*self._declarations.values(), *self._functions])

    @property
    def instructions(self) -> int:
        """How many the latest function has."""
        return len(self._lines)

    def emit(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.emit(f"{name} = {instruction}")
        return name

    @contextmanager
    def function(self, name: str, *parameters: type[Expr | Pointer]) -> Iterator[list[Any]]:
        """Define a function without a result. Its parameters are int64s and pointers to int64."""
        self._stack_slots, self._prologue, self._lines, self._sizes = [], [], [], {}
        arguments = [kind(self, f"%a{position}", int64) for position, kind in enumerate(parameters)]
        yield arguments
        signature = f"@{name}({', '.join(map(str, arguments))})"
        head = f"define {self._convention}void {signature} {self._attributes} {{"
        self._functions.append(
            "\n".join([head, *self._stack_slots, *self._prologue, *self._lines, "  ret void", "}"])
        )

    def call(self, result: str, function: str | Pointer, *arguments: Any) -> str:
        """Call an external function by name, or any function through a pointer."""
        if isinstance(function, str):
            types = ", ".join(argument.type for argument in arguments)
            self._declarations[function] = f"declare {result} @{function}({types})"
        callee = f"@{function}" if isinstance(function, str) else function.name
        instruction = f"call {result} {callee}({', '.join(map(str, arguments))})"
        if result != "void":
            return self.assign(instruction)
        self.emit(instruction)
        return ""

    def constant(self, value: float, dtype: DType = int64, lanes: int = 1) -> Expr:
        if isinstance(value, Size):
            return self._size(value).astype(dtype).spread(lanes)
        text = literal(value, dtype)
        return Expr(self, text if lanes == 1 else f"splat ({llvm_type(dtype)} {text})", dtype, lanes)

    def _size(self, size: Size) -> Expr:
        if size not in self._sizes:
            lines, self._lines = self._lines, self._prologue
            terms = (math.prod(map(self._atom, atoms), start=factor) for atoms, factor in size.terms.items())
            self._sizes[size] = self.index(sum(terms))
            self._lines = lines
        return self._sizes[size]

    def _atom(self, atom: Atom) -> Expr:
        if atom not in self._sizes:
            assert self.read_symbol is not None
            if atom.is_symbol:
                self._sizes[atom] = self.read_symbol(atom.operands[0])
            else:
                self._sizes[atom] = _OPERATIONS[atom.operation](*map(self.index, atom.operands))
        return self._sizes[atom]

    def vector_constant(self, values: Iterable[int], dtype: DType = int64) -> Expr:
        elements = [self.constant(value, dtype) for value in values]
        if len(elements) == 1:
            return elements[0]
        return Expr(self, f"<{', '.join(map(str, elements))}>", dtype, len(elements))

    def vector(self, elements: Sequence[Expr]) -> Expr:
        if len(elements) == 1:
            return elements[0]
        vector = Expr(self, "poison", elements[0].dtype, len(elements))
        for position, element in enumerate(elements):
            vector = vector._result(f"insertelement {vector}, {element}, i32 {position}")
        return vector

    def index(self, value: Index) -> Expr:
        return value if isinstance(value, Expr) else self.constant(value)

    def minimum(self, first: Index, second: Index) -> Index:
        if isinstance(first, Expr) or isinstance(second, Expr):
            return self.index(first).at_most(second)
        return minimum(first, second)

    def variable(self, initial: Index) -> Variable:
        if isinstance(initial, float):
            raise TypeError(f"variable: {initial} has no dtype; pass builder.constant({initial}, dtype)")
        initial = self.index(initial)
        slot = f"%v{next(self._numbers)}"
        self._stack_slots.append(f"  {slot} = alloca {initial.type}")
        variable = Variable(self, slot, initial.dtype, initial.lanes)
        variable.value = initial
        return variable

    def local(self, nbytes: int) -> Pointer:
        """Memory of the function's own. If all offsets into it are constant, LLVM keeps it in registers."""
        slot = f"%v{next(self._numbers)}"
        self._stack_slots.append(f"  {slot} = alloca [{nbytes} x i8], align 16")
        return Pointer(self, slot, uint8)

    def symbol(self, name: str) -> Pointer:
        """The address of a function of this module."""
        return Pointer(self, f"@{name}", int64)

    def pointer_to(self, address: Expr) -> Pointer:
        return Pointer(self, self.assign(f"inttoptr {address} to ptr"), uint8)

    def report(self, error: type[Exception], message: str, value: Expr) -> None:
        """Record a failure, unless one is already recorded."""
        assert self.status is not None
        self.failures.append((error, message))
        with self.when(self.status.compare_and_swap(0, len(self.failures))):
            (self.status + 1).store(value)

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    def _enter(self, label: str) -> None:
        self._lines.append(f"{label}:")

    def place(self, label: str) -> None:
        """Let jumps to `label` lead here."""
        self.emit(f"br label %{label}")
        self._enter(label)

    def jump_if(self, condition: Expr, label: str) -> None:
        onward = self.label()
        self.emit(f"br {condition}, label %{label}, label %{onward}")
        self._enter(onward)

    @contextmanager
    def when(self, condition: Expr | bool) -> Iterator[None]:
        if condition is True:
            yield
            return
        if isinstance(condition, bool):
            condition = self.constant(condition, bool_)
        inside, after = self.label(), self.label()
        self.emit(f"br {condition}, label %{inside}, label %{after}")
        self._enter(inside)
        yield
        self.place(after)

    @contextmanager
    def loop(self) -> Iterator[LoopExit]:
        """Repeat the body until `leave_if` ends it."""
        head, loop = self.label(), LoopExit(self, self.label())
        self.place(head)
        yield loop
        self.emit(f"br label %{head}")
        self._enter(loop.after)

    @contextmanager
    def unrolling(self) -> Iterator[None]:
        """Write out every trip of each `range` whose bounds are known."""
        outer, self._unrolls = self._unrolls, True
        yield
        self._unrolls = outer

    def range(self, start: Index, stop: Index, step: int = 1) -> Iterator[Index]:
        if not isinstance(step, Size) and step < 1:
            raise ValueError(
                f"range: expected a step above zero, got {step}; count up, and index from the end"
            )
        if (
            type(start) is int
            and type(stop) is int
            and is_static(step)
            and (self._unrolls or stop - start <= step)
        ):
            yield from range(start, stop, step)
            return
        counter = self.variable(start)
        with self.loop() as loop:
            index = counter.value
            loop.leave_if(index >= stop)
            yield index
            counter.value = index + step


@dataclass
class LoopExit:
    builder: Builder
    after: str

    def leave_if(self, condition: Expr) -> None:
        self.builder.jump_if(condition, self.after)


@dataclass
class Variable:
    """A local that loops and branches can assign. LLVM keeps it in a register."""

    builder: Builder
    slot: str
    dtype: DType
    lanes: int

    @property
    def value(self) -> Expr:
        name = self.builder.assign(f"load {llvm_type(self.dtype, self.lanes)}, ptr {self.slot}")
        return Expr(self.builder, name, self.dtype, self.lanes)

    @value.setter
    def value(self, value: Expr) -> None:
        if value.dtype != self.dtype:
            raise TypeError(f"a variable of {self.dtype} was given {value.dtype}; convert it with astype()")
        self.builder.emit(f"store {value.spread(self.lanes)}, ptr {self.slot}")
