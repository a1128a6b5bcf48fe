"""What an operation declares, and the registry of all of them."""

from __future__ import annotations

import contextvars
import enum
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.ir.devices import CUDA, gpu, gpu_is_in_use, on_gpu
from gradloom.ir.settings import Reduction, Settings
from gradloom.ir.sizes import maximum
from gradloom.ir.types import NARROW, Array, Shape, Type, computed_dtype

Rule: TypeAlias = Callable[..., Any]

registry: dict[str, Primitive] = {}


class Kind(enum.Enum):
    """How an operation reads its operands, which is all that layout choice and fusion need to know."""

    VIEW = enum.auto()  # the operand's own elements under other strides
    POINTWISE = enum.auto()  # each element from the same place in operands of one shape
    INDEXED = enum.auto()  # each element from places that the operation computes
    REDUCE = enum.auto()  # combines elements along axes
    CONTRACT = enum.auto()  # sums products of two operands
    SPARSE = enum.auto()  # the same, where a sparse pattern says which products
    UPDATE = enum.auto()  # the first operand with a slice replaced by the second
    SCATTER = enum.auto()  # the first operand with rows changed at run-time indices
    CONTROL = enum.auto()  # runs graphs of its own: a branch or a loop
    OPAQUE = (
        enum.auto()
    )  # none of these: it is expanded, has a `kernel` or a schedule, or calls the reference

    __hash__ = object.__hash__  # Enum's own is a Python function, and passes hash kinds all the time


@dataclass(eq=False, repr=False)
class Primitive:
    """One operation with all its rules. Creating it registers it.

    Every rule takes the operands by position and the operation's settings by keyword.
    """

    name: str
    kind: Kind
    # (*types) -> a type or a list of types. It raises the errors, so both modes raise the same ones.
    shape: Rule
    # (*arrays) -> an array or a list of arrays. Eager mode runs it, and it is every back end's oracle.
    reference: Rule
    # (tangents, result, *operands) -> the result's tangent, in other ops. None stands for zero.
    derivative: Rule | None = None
    # (cotangent, *operands) -> one cotangent for each operand. A linear operand arrives as its Type.
    transpose: Rule | None = None
    # POINTWISE: (*elements) -> element, in the kernel language. Ops that accumulate: combines two.
    scalar: Rule | None = None
    # REDUCE: (dtype) -> the element that changes nothing.
    neutral: Rule | None = None
    # (*operands) -> the same result from other ops, applied before compiling; None keeps the op.
    expand: Rule | None = None
    # VIEW: (layout) -> the view's layout, or None where it needs a copy.
    view: Rule | None = None
    # VIEW: (operand, changed view) -> the changed operand. Without it the view is read-only.
    restore: Rule | None = None
    # INDEXED: result axes whose places are worked out one at a time, so no vector may run along them.
    scalar_axes: tuple[int, ...] = ()
    # (batched, *operands) -> the results for a whole batch, along their first axis. `batched` tells which
    # operands have that axis. Pointwise ops and reductions need none, and others without one are looped over,
    # as they are where it gives None.
    batch: Rule | None = None
    # (node, cotangents, wanted) -> a cotangent or None for each operand. Where an op holds a function of its
    # own, reverse mode calls this, in place of transposing `derivative`.
    pullback: Rule | None = None
    # Prints or raises, so it runs even when nothing uses its result.
    effect: bool = False
    # The record that declares its settings. Without one they are a plain dict, which no pass looks into.
    settings: type[Settings] | None = None
    # INDEXED: (node, point, *each operand's pointer and strides) -> its results at that point.
    indexed: Rule | None = None
    # OPAQUE: (grid, *operands, *results) -> None. Loops of its own, for any device: see `codegen/refs.py`.
    kernel: Rule | None = None
    # It only moves or converts elements, holds a graph or is a product, so its rules take narrow floats.
    # Any other op gets them widened, and its results are rounded.
    takes_narrow: bool = False
    # (*operands) -> its results from other ops. That gives its derivative, if it has none, and its export.
    definition: Rule | None = None
    # (*operands' layouts) -> for each result, the order of its axes in memory, or None for row-major.
    orders: Rule | None = None

    def __post_init__(self) -> None:
        if self.name in registry:
            raise ValueError(f"an op named {self.name!r} is already registered; choose another name")
        if self.kind is Kind.REDUCE and self.settings is None:
            self.settings = Reduction
        if self.kind in (Kind.VIEW, Kind.UPDATE, Kind.CONTROL):
            self.takes_narrow = True
        registry[self.name] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return get, (self.name,)  # rules and passes know it by its identity

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def typed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """The settings as the record that it declares."""
        if self.settings is None or type(settings) is self.settings:
            return settings
        return self.settings.checked(self.name, settings)

    def infer(self, operands: tuple[Type, ...], settings: dict[str, Any]) -> Inferred:
        """What its shape rule says of one use. Most uses repeat an earlier one, so that is remembered."""
        if self in built_in and self.kind not in _SELDOM_REPEATED:
            try:
                return _remembered(self, self.shape, operands, *settings.items())
            except TypeError:  # a setting has no hash, or the rule raises again below
                pass
        return _infer(self, self.shape, operands, settings)

    def evaluate(
        self, operands: Sequence[Array], settings: dict[str, Any], device: str | None = None
    ) -> list[Array]:
        """Compute it now: on the GPU if that is the `device`, or if an operand is there."""
        for operand in operands:
            if operand.dtype in NARROW and not self.takes_narrow:
                return self._evaluate_widened(operands, settings, device)
        if device == CUDA or (gpu_is_in_use() and any(map(on_gpu, operands))):
            return gpu().evaluate(self, operands, settings)
        if self.kind in _SELDOM_REPEATED:  # which may print, under the caller's options
            with np.errstate(all="ignore"):
                found = self.reference(*operands, **settings)
        else:
            found = without_warnings.copy().run(self.reference, *operands, **settings)
        return list(map(np.asarray, found)) if isinstance(found, list) else [np.asarray(found)]

    def _evaluate_widened(
        self, operands: Sequence[Array], settings: dict[str, Any], device: str | None
    ) -> list[Array]:
        types = self.infer(tuple(Type(x.shape, x.dtype) for x in operands), settings).types
        with np.errstate(all="ignore"):
            wide = [x.astype(computed_dtype(x.dtype)) if x.dtype in NARROW else x for x in operands]
            results = self.evaluate(wide, settings, device)
            return [x.astype(type.dtype) for x, type in zip(results, types, strict=True)]


class Inferred(NamedTuple):
    settings: dict[str, Any]  # typed
    types: tuple[Type, ...]  # of the results
    nbytes: int  # that the largest of those needs of its own


def refuse_negative(name: str, shape: Shape) -> None:
    """This also guards a run-time size against zero, which no kernel is made for."""
    for extent in shape:
        if extent and extent < 0:
            raise ValueError(f"{name}: expected sizes of zero or more, got the shape {shape}")


def _infer(
    primitive: Primitive, rule: Rule, operands: tuple[Type, ...], settings: dict[str, Any]
) -> Inferred:
    settings = primitive.typed(settings)
    found = rule(*operands, **settings)
    types = tuple(found) if isinstance(found, list) else (found,)
    for type in types:
        refuse_negative(primitive.name, type.shape)
    return Inferred(
        settings, types, 0 if primitive.view else functools.reduce(maximum, (x.nbytes for x in types), 0)
    )


@functools.lru_cache(maxsize=4096)
def _remembered(primitive: Primitive, rule: Rule, operands: tuple[Type, ...], *settings: Any) -> Inferred:
    return _infer(primitive, rule, operands, dict(settings))


_SELDOM_REPEATED = Kind.CONTROL, Kind.OPAQUE

# Compiled code cannot warn about overflow or NaN, so references must not either. NumPy keeps that choice in a
# context variable, and running in a copy of this context costs a tenth of what `np.errstate` does.
without_warnings = contextvars.Context()
without_warnings.run(np.seterr, all="ignore")

# Gradloom's own primitives, with the rules that they came with. Its source says all about them.
built_in: dict[Primitive, dict[str, Any]] = {}


def mark_built_ins() -> None:
    built_in.update((primitive, dict(vars(primitive))) for primitive in registry.values())


def built_ins_are_intact() -> bool:
    """Whether the program has assigned to none of their rules."""
    return all(vars(primitive) == rules for primitive, rules in built_in.items())


def get(name: str) -> Primitive:
    """The primitive called `name`, with its rules."""
    if name not in registry:
        raise KeyError(f"no primitive is named {name!r}; there are: {', '.join(sorted(registry))}")
    return registry[name]
