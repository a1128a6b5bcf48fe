"""Calling a function on a trace, in such a way that the call can be differentiated."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import write
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Storage, Trace, differentiating
from gradloom.ir import Value
from gradloom.ir.types import is_inexact
from gradloom.ops.creation import zeros
from gradloom.ops.row_gradients import RowGradient


class RecordedCall:
    """One call: its `result`, the `nodes` it added, and the values of its `inputs` and `outputs` as trees.

    Each differentiated input gets a fresh value, so that nested transforms cannot confuse their inputs.
    """

    def __init__(
        self,
        name: str,
        trace: Trace,
        function: Callable[..., Any],
        args: Sequence[Any],
        positions: Sequence[int],
        has_aux: bool,
    ) -> None:
        self._name, self._trace = name, trace
        self._arguments: list[tuple[Tensor, Tensor, Value]] = []
        self._parameters: dict[Storage, tuple[Value, Value]] = {}
        passed, inputs = list(args), {}
        try:
            for position in dict.fromkeys(positions):
                leaves, structure = tree.flatten(args[position], with_fixed=False)
                entered = [self._enter(leaf) for leaf in leaves]
                passed[position] = tree.unflatten(structure, [leaf for leaf, _ in entered])
                inputs[position] = tree.unflatten(structure, [value for _, value in entered])
            with differentiating():
                start, returned = len(trace.nodes), function(*passed)
            if has_aux and not (isinstance(returned, tuple | list) and len(returned) == 2):
                raise TypeError(
                    f"{name}: with has_aux, expected a pair (value, aux), got {type(returned).__name__}"
                )
            self.result = tree.map(as_tensor, returned[0] if has_aux else returned)
            self.aux = returned[1] if has_aux else None
            self.outputs = tree.map(Tensor._value, self.result)
        finally:
            self._leave()
        self.inputs = tuple(inputs[position] for position in positions)
        self.nodes = trace.nodes[start:]

    def _enter(self, leaf: Any) -> tuple[Any, Any]:
        """What the function receives for `leaf`, and its fresh value or, for a module, a dict of them."""
        if isinstance(leaf, Module):
            return leaf, {name: self._enter_parameter(name, p) for name, p in leaf.parameters().items()}
        if isinstance(leaf, Parameter):
            return leaf, self._enter_parameter(None, leaf)
        original = as_tensor(leaf)
        if not is_inexact(original.dtype):
            raise TypeError(
                f"{self._name}: expected floating-point arguments to differentiate, got {original.type}; "
                "convert it to float, or leave it out of those that are differentiated"
            )
        fresh = self._trace.differentiate(original._value())
        self._arguments.append((original, Tensor.of_value(fresh), fresh))
        return self._arguments[-1][1], fresh

    def _enter_parameter(self, name: str | None, parameter: Parameter) -> Value:
        # A module or parameter is passed as itself and renamed where it is, so every use of it counts.
        storage, before = parameter._storage, parameter._value()
        if name is not None:
            parameter.record_gradient_key(name)
        if storage not in self._parameters:
            self._parameters[storage] = before, self._trace.differentiate(before)
            self._trace.rebind(storage, self._parameters[storage][1])
        return self._parameters[storage][1]

    def _leave(self) -> None:
        """Give parameters their names back, and pass writes to arguments on to the caller's tensors."""
        for storage, (before, fresh) in self._parameters.items():
            if self._trace.read(storage) is fresh:
                self._trace.rebind(storage, before)
        for original, passed, fresh in self._arguments:
            if passed._value() is not fresh:
                write(original, passed)

    def paired(self, what: str, values: Any, given: Any) -> list[tuple[Value, Value]]:
        """Each floating-point one of a tree of `values`, with its partner in a tree like it."""
        pairs = []

        def pair(value: Value, partner: Any) -> None:
            if is_inexact(value.type.dtype):
                tensor = as_tensor(partner, value.type.dtype)
                if tensor.shape != value.type.shape:
                    raise ValueError(
                        f"{self._name}: expected a {what} of shape {value.type.shape}, got {tensor.shape}"
                    )
                pairs.append((value, tensor._value()))

        tree.map(pair, values, given)
        return pairs


def derivatives_like(values: Any, found: Mapping[Value, Value | RowGradient]) -> Any:
    """A tree like `values`, of what was found for each, or zeros."""

    def derivative(value: Value) -> Tensor | RowGradient:
        if value not in found:
            return zeros(*value.type)
        own = found[value]
        return Tensor.of_value(own) if isinstance(own, Value) else own

    return tree.map(derivative, values)
