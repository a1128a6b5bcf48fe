"""A recording of PyTorch code: ATen's ops on slots, with symbolic sizes, views and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from gradloom.aten.registry import OpRule
from gradloom.core import tree
from gradloom.ir import Array, DType


@dataclass(eq=False)
class Slot:
    """A tensor, as PyTorch would lay it out. Its sizes are integers or expressions."""

    shape: tuple[Any, ...]
    dtype: DType
    strides: tuple[Any, ...]
    offset: Any
    order: tuple[int, ...]  # of its axes in memory
    base: Slot | None = None  # what it is a view of, if anything
    detached: Slot | None = None  # the latest view on the way from there that no gradient passes through
    constant: Array | None = None

    @property
    def root(self) -> Slot:
        return self.base or self

    @property
    def origin(self) -> Slot:
        """The slots of one origin have one history in autograd. Memory may have several."""
        return self.detached or self.root


class OpStep(NamedTuple):
    op: Any
    rule: OpRule | None  # without one, only PyTorch can run it
    arguments: dict[str, Any]
    results: list[Slot]
    has_gradient: bool  # false under no_grad


class StepBlock(NamedTuple):
    """Steps that may read any earlier slot. Of their own, only `results` are seen outside."""

    steps: list[Step]
    results: list[Any]


class CheckpointStep(NamedTuple):
    block: StepBlock


class GradientStep(NamedTuple):
    """The end of a `torch.autograd.Function`. `results` are the `values`, with the gradient of `backward`."""

    operands: list[Slot]
    values: list[Slot]
    results: list[Slot]
    cotangents: list[Slot]
    backward: StepBlock  # which gives a slot or None for each operand


Step: TypeAlias = OpStep | CheckpointStep | GradientStep


def op_steps(steps: Sequence[Step]) -> Iterator[OpStep]:
    for step in steps:
        if isinstance(step, OpStep):
            yield step
        else:
            yield from op_steps((step.block if isinstance(step, CheckpointStep) else step.backward).steps)


def slots_in(argument: Any) -> Iterator[Slot]:
    if isinstance(argument, Slot):
        yield argument
    elif isinstance(argument, list | dict):
        for item in argument.values() if isinstance(argument, dict) else argument:
            yield from slots_in(item)


@dataclass
class AtenGraph:
    inputs: list[Any] = field(default_factory=list)  # slots, and expressions for numbers
    steps: list[Step] = field(default_factory=list)
    outputs: list[Any] = field(default_factory=list)
    written: set[Slot] = field(default_factory=set)  # the roots

    @property
    def missing(self) -> list[str]:
        """The ops that have no rule."""
        return sorted({str(step.op.overloadpacket) for step in op_steps(self.steps) if step.rule is None})

    @property
    def shared_outputs(self) -> set[Slot]:
        """Those that are views of an input, or of the same memory as another output."""
        outputs = set(slots_in(self.outputs))
        users = Counter([*(x.root for x in outputs), *slots_in(self.inputs)])
        return {x for x in outputs if x.base is not None and users[x.root] > 1 and x.dtype == x.root.dtype}

    @property
    def symbols(self) -> set[Any]:
        """Those that its steps need."""
        sizes = [(step.arguments, [x.shape for x in step.results]) for step in op_steps(self.steps)]
        return {symbol for x in tree.leaves(sizes) for symbol in getattr(x, "free_symbols", ())}
