"""What the compiler hands to a back end."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gradloom.ir import Array, DType, Kind, Layout, Node, Shape, Value


@dataclass(eq=False)
class Buffer:
    """Memory in the array that a call passes at `slot` or, without one, at `offset` bytes in its arena."""

    nbytes: int
    slot: int | None = None
    offset: int = 0


class Access(NamedTuple):
    """How a kernel reaches a value. Without a buffer, each element is its own offset."""

    buffer: Buffer | None
    layout: Layout
    dtype: DType
    # The one number in a constant buffer, which code may embed.
    number: float | None = None


@dataclass(eq=False)
class Kernel:
    """Nodes computed together at each point of `domain`. An update's write is to its slice alone."""

    domain: Shape
    nodes: list[Node]
    reads: dict[Value, Access]
    writes: dict[Value, Access]
    # For a branch or a loop: a plan for each of its graphs, and the memory that is their arena.
    plans: list["Plan"] = field(default_factory=list)
    workspace: Buffer | None = None
    # A scan may be several over fewer rows, each with an equal share of the workspace. From one to the next,
    # its carries, other operands and results lie so many bytes on.
    parts: int = 1
    part_strides: list[int] = field(default_factory=list)

    @property
    def buffers(self) -> list[Buffer]:
        used = [self.workspace, *(access.buffer for access in (*self.reads.values(), *self.writes.values()))]
        return [buffer for buffer in dict.fromkeys(used) if buffer is not None]

    def node_of(self, kind: Kind) -> Node | None:
        return next((node for node in self.nodes if node.primitive.kind is kind), None)

    @functools.cached_property
    def control_accesses(self) -> tuple[list[Access], list[Access], list[Access]]:
        """For a branch or a loop: its carries, its other operands, and its other results."""
        (node,) = self.nodes
        carried, results = node.settings["carried"], [self.writes[value] for value in node.outputs]
        return results[:carried], [self.reads[value] for value in node.inputs[carried:]], results[carried:]

    @property
    def scan_strides(self) -> list[int]:
        """The bytes from one step to the next, in what a scan slices and then in what it stacks."""
        _, others, results = self.control_accesses
        walked = [*others[: self.nodes[0].settings["sliced"]], *results]
        return [access.layout.strides[0] * access.dtype.itemsize for access in walked]

    def evaluate(self, reads: Mapping[Value, Array], writes: Mapping[Value, Array]) -> None:
        """Run it on the primitives' references, given an array over the memory of each access."""
        # Copies, because a reference may keep its operands.
        values = {value: array.copy() for value, array in reads.items()}
        for node in self.nodes:
            operands = [values[value] for value in node.inputs]
            if node.primitive.kind is Kind.SCATTER:
                operands[0] = writes[node.output]
            updates = node.primitive.kind is Kind.UPDATE
            results = operands[1:] if updates else node.primitive.evaluate(operands, node.settings)
            values.update(zip(node.outputs, results, strict=True))
        for value, array in writes.items():
            array[...] = values[value]


@dataclass
class Plan:
    """Kernels to run in order. The slots are the inputs, then the fresh outputs, then `constants`."""

    kernels: list[Kernel]
    constants: list[Array]
    arena_bytes: int

    def with_nested(self) -> Iterator["Plan"]:
        yield self
        yield from (nested for k in self.kernels for plan in k.plans for nested in plan.with_nested())
