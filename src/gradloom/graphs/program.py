"""Steps that read and make named values. Unlike the IR, they hold for inputs of any shape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from gradloom.ir import DType

Key = TypeVar("Key", bound=Hashable)

DEEPEST_NESTING = 24  # of branches, loops and functions
MOST_STEPS = 1_000_000  # with a function counted at each of its calls

ABSENT = ""  # the name of an optional input or output that is left out


@dataclass(frozen=True)
class Declared:
    """What a value is said to be. A size is a number, a symbol or None; so may the rest be unknown."""

    dtype: DType | None = None
    shape: tuple[int | str | None, ...] | None = None

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{'any' if self.dtype is None else self.dtype}[{', '.join(sizes)}]"


@dataclass(frozen=True, eq=False)
class Step:
    """`run` takes the inputs by position and a function for each scope by keyword.

    It gives its one result, or a tuple of them.
    """

    name: str
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    run: Callable[..., Any]
    settings: Mapping[str, Any] = field(default_factory=dict)  # for the listing
    scopes: Mapping[str, Dataflow] = field(default_factory=dict)
    fixed: Collection[int] = ()  # the inputs that are no weights: sizes, axes, running statistics
    effect: bool = False  # it prints, checks or writes

    @functools.cached_property
    def reads(self) -> tuple[str, ...]:
        """Its inputs, and what its scopes use from around them."""
        names = [*self.inputs, *(name for scope in self.scopes.values() for name in scope.free)]
        return tuple(name for name in dict.fromkeys(names) if name != ABSENT)


@dataclass(frozen=True, eq=False)
class Dataflow:
    """Steps in an order that can run. A name that neither they nor the inputs give comes from around it."""

    inputs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: tuple[str, ...]
    types: Mapping[str, Declared] = field(default_factory=dict)

    def __post_init__(self) -> None:
        check_nesting(self.depth)
        check_size(self.size)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def scopes(self) -> Iterator[Dataflow]:
        return (scope for step in self.steps for scope in step.scopes.values())

    @functools.cached_property
    def depth(self) -> int:
        return max((scope.depth + 1 for scope in self.scopes), default=0)

    @functools.cached_property
    def size(self) -> int:
        return len(self.steps) + sum(scope.size for scope in self.scopes)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        """The values that it defines, outside its scopes."""
        return frozenset([*self.inputs, *(name for step in self.steps for name in step.outputs)]) - {ABSENT}

    @functools.cached_property
    def used(self) -> tuple[str, ...]:
        """The values that it reads, in the order of their first use."""
        return tuple(dict.fromkeys([*(name for step in self.steps for name in step.reads), *self.outputs]))

    @functools.cached_property
    def free(self) -> tuple[str, ...]:
        return tuple(name for name in self.used if name not in self.names)

    @functools.cached_property
    def differentiable(self) -> frozenset[str]:
        """The values whose numbers flow on to the outputs, and do more than set a size or a statistic."""
        found = set(self.outputs)
        for step in reversed(self.steps):
            if not found.isdisjoint(step.outputs):
                found.update(name for place, name in enumerate(step.inputs) if place not in step.fixed)
                found.update(*(scope.differentiable - scope.names for scope in step.scopes.values()))
                found.discard(ABSENT)
        return frozenset(found)

    def part(self, outputs: Sequence[str], given: Collection[str] = ()) -> Dataflow:
        """What computes `outputs` if `given` are at hand, and the effects that need no more inputs."""
        steps = self._needed(outputs, given, ())
        used = {*outputs, *given, *(name for step in steps for name in step.reads)}
        if any(step.effect for step in self.steps):
            lacking = set() if outputs == self.outputs else set(self.inputs) - used
            for step in self.steps:
                if not lacking.isdisjoint(step.reads):
                    lacking.update(name for name in step.outputs if name not in given)
            effects = {step for step in self.steps if step.effect and lacking.isdisjoint(step.reads)}
            steps = self._needed(outputs, given, effects)
            used.update(name for step in steps for name in step.reads)
        inputs = tuple(name for name in self.inputs if name in used)
        return replace(self, inputs=inputs, steps=steps, outputs=tuple(outputs))

    def _needed(
        self, outputs: Iterable[str], given: Collection[str], effects: Collection[Step]
    ) -> tuple[Step, ...]:
        needed, steps = {name for name in outputs if name not in given}, []
        for step in reversed(self.steps):
            if step in effects or not needed.isdisjoint(step.outputs):
                needed.update(name for name in step.reads if name not in given)
                steps.append(step)
        return tuple(reversed(steps))


Program = Dataflow  # the name that it was released under


def check_nesting(depth: int) -> None:
    if depth > DEEPEST_NESTING:
        raise ValueError(f"expected branches, loops and functions nested at most {DEEPEST_NESTING} deep")


def check_size(steps: int) -> None:
    if steps > MOST_STEPS:
        raise ValueError(f"expected at most {MOST_STEPS:,} nodes, counting each call of a function")


def in_order(
    keys: Iterable[Key], before: Callable[[Key], Iterable[Key]], label: Callable[[Key], str]
) -> list[Key]:
    """The keys and all that come `before` them, moved no more than they must be to follow those."""
    done: dict[Key, None] = {}
    path, waiting = dict[Key, None](), [iter(keys)]
    while waiting:
        for key in waiting[-1]:
            if key in path:
                raise ValueError(f"the graph has a cycle through node {label(key)!r}")
            if key not in done:
                path[key] = None
                waiting.append(iter(before(key)))
                break
        else:
            waiting.pop()
            if path:
                done[path.popitem()[0]] = None
    return list(done)


def ordered(steps: Sequence[Step], defined: Iterable[str]) -> tuple[Step, ...]:
    """The steps in an order that can run, after checking that each name has one source."""
    makers: dict[str, Step | None] = {}
    sources = [*((name, None) for name in defined), *((name, s) for s in steps for name in s.outputs)]
    for name, step in sources:
        if name in makers and name != ABSENT:
            raise ValueError(f"the value {name!r} is defined twice")
        makers[name] = step
    return tuple(in_order(steps, lambda step: filter(None, map(makers.get, step.reads)), lambda s: s.name))


def unsupported(missing: Mapping[str, Sequence[str]]) -> UnsupportedError:
    """One error for all the ops that an importer lacks, given the names of the nodes that use each."""
    lines = []
    for op, (first, *others) in missing.items():
        more = f" and {len(others)} more" if others else ""
        lines.append(f"{op} (node {first!r}{more})")
    return UnsupportedError(
        f"Gradloom does not support {'; '.join(lines)}. docs/operators.md lists the ops that it does"
    )


class UnsupportedError(NotImplementedError, ValueError):
    """A graph that may well be valid uses something that Gradloom lacks."""
