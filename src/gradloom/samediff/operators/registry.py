"""The table of ops by name, and reading their arguments."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from gradloom.core.tensor import Function, Tensor
from gradloom.graphs.evaluation import whole_numbers
from gradloom.graphs.tensor_arrays import TensorArray
from gradloom.ir.types import float32
from gradloom.samediff.records import NodeRecord

_MOST_OUTPUTS = 10_000  # of one node


class NativeOp(NamedTuple):
    """`fixed` and `outputs` may be functions of the node."""

    name: str
    function: Callable[..., Any]
    fixed: Collection[int] | Callable[[NodeRecord], Collection[int]] = ()  # inputs of axes, sizes or indices
    outputs: int | Callable[[NodeRecord], int] = 1
    spare: Collection[int] = ()  # outputs that only describe the first
    effect: bool = False
    takes_array: bool = False  # its last input is a tensor array
    gives_array: bool = False

    def takes(self, count: int) -> bool:
        try:
            inspect.signature(self.function).bind(*[None] * (count + 1))
        except TypeError:
            return False
        return True

    def fixed_inputs(self, node: NodeRecord) -> Collection[int]:
        return self.fixed(node) if callable(self.fixed) else self.fixed

    def output_count(self, node: NodeRecord) -> int:
        count = self.outputs(node) if callable(self.outputs) else self.outputs
        if callable(self.outputs) and not 0 < count <= _MOST_OUTPUTS:
            raise ValueError(
                f"node {node.name!r}: expected {self.name} to have 1 to {_MOST_OUTPUTS:,} outputs, "
                f"got {count:,}"
            )
        return count

    def run(self, node: NodeRecord, *inputs: Any) -> tuple[Any, ...]:
        if self.name != "identity":
            self._check_kinds(inputs)
        found = self.function(node, *inputs)
        results = found if isinstance(found, tuple) else (found,)
        return tuple(map(_as_float, results)) if node.layout == "A" else results

    def _check_kinds(self, inputs: Sequence[Any]) -> None:
        for place, x in enumerate(inputs):
            wants_array = self.takes_array and place == len(inputs) - 1
            if wants_array and not isinstance(x, TensorArray):
                raise ValueError(f"expected the flow of a tensor array as input {place}")
            if not wants_array and not isinstance(x, Tensor):
                raise ValueError(f"expected a tensor as input {place}, got a tensor array")


def _as_float(x: Any) -> Any:
    """Layout A knows only floats, even for truth values and sizes."""
    return x.astype(float32) if isinstance(x, Tensor) and x.dtype.kind != "f" else x


NAMED: dict[str, NativeOp] = {}


def named(*names: str, **traits: Any) -> Callable[[Function], Function]:
    """`traits` are fields of `NativeOp`."""

    def register(function: Function) -> Function:
        NAMED.update(dict.fromkeys(names, NativeOp(names[0], function, **traits)))
        return function

    return register


def argument(values: Sequence[Any], place: int, default: Any) -> Any:
    return values[place] if place < len(values) else default


def integers_of(node: NodeRecord, given: Tensor | None) -> list[int]:
    """Integers that come as an input, or else as arguments."""
    return node.integers if given is None else whole_numbers(given)


def one_integer(what: str, given: Tensor) -> int:
    if given.size != 1:
        raise ValueError(f"expected one number as {what}, got shape {given.shape}")
    return whole_numbers(given)[0]
