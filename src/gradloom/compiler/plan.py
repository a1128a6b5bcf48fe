"""What the passes make of a graph: fused kernels over buffers, in order."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from gradloom.codegen.loops import Dim
from gradloom.compiler.program import Program
from gradloom.ir import Array, DType, Kind, Layout, Node, Shape, Value
from gradloom.ir.formulas import SymbolValues
from gradloom.ir.primitive import built_in
from gradloom.ir.settings import Control
from gradloom.ir.sizes import atoms_in, ceil_div, maximum, replaced, symbols_in
from gradloom.ir.substitution import at_sizes, sizes_in

Item = TypeVar("Item")
Other = TypeVar("Other")


@dataclass(eq=False)
class Allocation:
    """A buffer: the array that a call passes at `slot` or, without one, memory at `offset` in its arena."""

    nbytes: int
    slot: int | None = None
    offset: int = 0


class Access(NamedTuple):
    """How a kernel reaches a value. Without a buffer, each element is its own offset."""

    buffer: Allocation | None
    layout: Layout
    dtype: DType
    # The one number in a constant buffer, which code may embed.
    number: float | None = None

    def layout_at(self, sizes: SymbolValues) -> Layout:
        """In one call, and counted from the pointer that the kernel gets."""
        return at_sizes(self.layout._replace(offset=0) if self.buffer else self.layout, sizes)


class Ends(NamedTuple, Generic[Item]):
    """Something for each of a branch's or a loop's carries, its other operands, and its other results."""

    carries: list[Item]
    operands: list[Item]
    results: list[Item]

    def map(self, function: Callable[[Item], Other]) -> Ends[Other]:
        return Ends(*([function(item) for item in items] for items in self))


class Division(NamedTuple):
    """What the parts of a split scan divide."""

    total: int
    in_part: int  # where the total is a run-time size, a symbol that each part gives its own value
    strides: Ends[int]  # in bytes, from one row to the next

    def as_part_of(self, count: int, size: int) -> int:
        """The size in a part that has `count` rows."""
        return replaced(size, dict.fromkeys(atoms_in(self.in_part), count))


class RowStage(NamedTuple):
    """A kernel inside another, with its domain as rows and columns. A row's number unravels over `rows`."""

    kernel: Kernel
    rows: tuple[Dim, ...]
    columns: tuple[Dim, ...]
    sums_rows: bool  # whether it reduces across the rows, and so has its results only after the last


@dataclass(eq=False)
class Kernel:
    """Nodes computed together at each point of `domain`. An update's write is to its slice alone."""

    domain: Shape
    nodes: list[Node]
    reads: dict[Value, Access]
    writes: dict[Value, Access]
    serial: bool = False  # whether it must stay on the thread that calls it
    # For a branch or a loop: a plan for each of its graphs, and the memory that is their arena.
    plans: list[Plan] = field(default_factory=list)
    workspace: Allocation | None = None
    # A small one is compiled as one function, from this program of its own.
    inlined: Lowered | None = None
    # A scan may be several over fewer rows, each with an equal share of the workspace.
    parts: int = 1
    rows: Division | None = None
    # Several kernels may be one, which takes a row at a time through them all. Each of its `private` buffers
    # holds one row of what only passes between those.
    stages: list[RowStage] = field(default_factory=list)
    private: list[Allocation] = field(default_factory=list)

    @functools.cached_property
    def arguments(self) -> list[Access]:
        """What its code takes a pointer for."""
        return [a for a in (*self.reads.values(), *self.writes.values()) if a.buffer is not None]

    @property
    def arity(self) -> int:
        """How many pointers its code takes. An inlined program's are its first registers but for ZERO."""
        if self.inlined is None:
            return len(self.arguments)
        return 2 + sum(map(len, self.ends)) + len(self.inlined.program.constants)

    @functools.cached_property
    def symbols(self) -> dict[int, int]:
        """By number, those whose values its code takes after the pointers."""
        if self.inlined is not None:
            sizes = list(self.inlined.program.words)
        elif self.stages:
            sizes = [symbol for stage in self.stages for symbol in stage.kernel.symbols.values()]
        else:
            sizes = [*self.domain, *sizes_in([node.settings for node in self.nodes if node.settings])]
            for buffer, (shape, strides, offset), *_ in (*self.reads.values(), *self.writes.values()):
                sizes += *shape, *strides, 0 if buffer else offset
        return symbols_in(sizes)

    @property
    def part_bytes(self) -> int:
        """Of the workspace, for each part."""
        nbytes = functools.reduce(maximum, (plan.arena_bytes for plan in self.plans))
        return (
            nbytes
            if self.rows is None
            else self.rows.as_part_of(ceil_div(self.rows.total, self.parts), nbytes)
        )

    @property
    def buffers(self) -> list[Allocation]:
        used = [self.workspace, *(access.buffer for access in self.arguments)]
        return [buffer for buffer in dict.fromkeys(used) if buffer is not None]

    def node_of(self, kind: Kind) -> Node | None:
        for node in self.nodes:
            if node.primitive.kind is kind:
                return node
        return None

    @functools.cached_property
    def ends(self) -> Ends[Access]:
        (node,) = self.nodes
        carried, results = Control.of(node).carried, [self.writes[value] for value in node.outputs]
        return Ends(results[:carried], [self.reads[v] for v in node.inputs[carried:]], results[carried:])

    def evaluate(
        self,
        arguments: Sequence[int],
        array_at: Callable[[int, Layout, DType], Array],
        upload: Callable[[Array], Array] = np.asarray,
    ) -> None:
        """Run it on the primitives' references, given its pointers and its symbols' values."""
        addresses, sizes = iter(arguments), dict(zip(self.symbols, arguments[self.arity :], strict=True))

        def array(access: Access) -> Array:
            layout = access.layout_at(sizes)
            return (
                upload(layout.offsets())
                if access.buffer is None
                else array_at(next(addresses), layout, access.dtype)
            )

        values = {value: array(access) for value, access in self.reads.items()}
        # A user's reference may keep its operands, and a fused one's result may overwrite them.
        if not all(node.primitive.kind is Kind.OPAQUE and node.primitive in built_in for node in self.nodes):
            values = {value: x.copy() for value, x in values.items()}
        writes = {value: array(access) for value, access in self.writes.items()}
        for node in self.nodes:
            operands = [values[value] for value in node.inputs]
            if node.primitive.kind is Kind.SCATTER:
                operands[0] = writes[node.output]
            updates = node.primitive.kind is Kind.UPDATE
            settings = at_sizes(node.settings, sizes)
            results = operands[1:] if updates else node.primitive.evaluate(operands, settings)
            values.update(zip(node.outputs, results, strict=True))
        for value, written in writes.items():
            written[...] = values[value]


@dataclass(eq=False)
class Plan:
    """Kernels to run in order. The slots are the inputs, then the fresh outputs, then `constants`."""

    kernels: list[Kernel]
    constants: list[Array]
    arena_bytes: int

    def with_nested(self) -> Iterator[Plan]:
        yield self
        yield from (nested for k in self.kernels for plan in k.plans for nested in plan.with_nested())


class Lowered(NamedTuple):
    """A program, with what a back end needs to make its code."""

    program: Program
    kernels: list[Kernel]  # one for each number that the program calls
    structures: list[Hashable]  # of those
    calls: dict[int, Kernel]  # the plan's own kernel at the position of each CALL
    # Where it is inlined: the registers that point at small buffers, and their bytes. The function keeps
    # these to itself, so they can live in machine registers. Those of carries are copied in and out.
    locals: dict[int, int]
