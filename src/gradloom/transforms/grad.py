"""`grad` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import write
from gradloom.core.module import Module, Parameter
from gradloom.core.tape import recording
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Storage, Trace
from gradloom.ir import Value
from gradloom.ops.arguments import integers
from gradloom.ops.creation import zeros
from gradloom.transforms.autodiff import cotangents


class _Variables:
    """The inputs of one `grad` call, each under a fresh value so that nested calls cannot confuse them."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.values: list[Value] = []
        self._arguments: list[tuple[Tensor, Tensor, Value]] = []
        self._parameters: dict[Storage, tuple[Value, Value]] = {}

    def enter(self, leaf: Any) -> tuple[Any, Any]:
        """What the function receives for `leaf`, and its fresh value or, for a module, a dict of them."""
        if isinstance(leaf, Module):
            return leaf, {name: self._enter_parameter(name, p) for name, p in leaf.parameters().items()}
        original = as_tensor(leaf)
        if original.dtype.kind != "f":
            raise TypeError(
                f"grad: expected floating-point arguments to differentiate, got {original.type}; "
                "convert it to float, or leave it out of argnums"
            )
        fresh = self._fresh(original)
        self._arguments.append((original, Tensor.of_value(fresh), fresh))
        return self._arguments[-1][1], fresh

    def _fresh(self, tensor: Tensor) -> Value:
        self.values.append(self.trace.differentiate(tensor._value()))
        return self.values[-1]

    def _enter_parameter(self, name: str, parameter: Parameter) -> Value:
        # A module is passed as itself, so its parameters are renamed where they are.
        storage = parameter._storage
        parameter.record_gradient_key(name)
        if storage not in self._parameters:
            self._parameters[storage] = parameter._value(), self._fresh(parameter)
            self.trace.rebind(storage, self.values[-1])
        return self._parameters[storage][1]

    def leave(self) -> None:
        """Give parameters their names back, and pass writes to arguments on to the caller's tensors."""
        for storage, (before, fresh) in self._parameters.items():
            if self.trace.read(storage) is fresh:
                self.trace.rebind(storage, before)
        for original, passed, fresh in self._arguments:
            if passed._value() is not fresh:
                write(original, passed)


def _scalar_result(result: Any, has_aux: bool) -> Tensor:
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"grad: with has_aux, expected a pair (value, aux), got {type(result).__name__}")
    value = result[0] if has_aux else result
    if not isinstance(value, Tensor | float | np.ndarray | np.floating):
        raise TypeError(
            f"grad: expected the function to return a scalar tensor, got {type(value).__name__}; "
            "to return more beside it, pass has_aux=True"
        )
    value = as_tensor(value)
    if value.shape != () or value.dtype.kind != "f":
        raise TypeError(
            f"grad: expected the function to return a floating-point scalar, got {value.type}; "
            "reduce it with sum() or mean()"
        )
    return value


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    if not all(-count <= position < count for position in integers(argnums)):
        raise TypeError(f"grad: argnums={argnums} needs more positional arguments than the {count} given")
    return [position % count for position in integers(argnums)]


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns `(value, gradient)`, or `((value, aux), gradient)`."""

    @functools.wraps(function, updated=())
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions, several = _positions(argnums, len(args)), np.ndim(argnums) > 0
        with recording() as trace:
            variables, passed, names = _Variables(trace), list(args), {}
            try:
                for position in dict.fromkeys(positions):
                    leaves, structure = tree.flatten(args[position])
                    entered = [variables.enter(leaf) for leaf in leaves]
                    passed[position] = tree.unflatten(structure, [leaf for leaf, _ in entered])
                    names[position] = tree.unflatten(structure, [name for _, name in entered])
                start = len(trace.nodes)
                result = function(*passed, **kwargs)
                value = _scalar_result(result, has_aux)
                output, seed = value._value(), Value.constant(np.ones((), value.dtype))
            finally:
                variables.leave()
            pulled = cotangents(trace, trace.nodes[start:], variables.values, output, seed)
            found = dict(zip(variables.values, pulled, strict=True))

            def gradient(name: Value) -> Tensor:
                cotangent = found[name]
                return zeros(*name.type) if cotangent is None else Tensor.of_value(cotangent)

            gradients = tuple(tree.map(gradient, names[position]) for position in positions)
        for path, leaf in tree.named_leaves([args[p] for p in positions] if several else args[positions[0]]):
            if isinstance(leaf, Parameter):
                leaf.record_gradient_key(path)
        return (value, result[1]) if has_aux else value, gradients if several else gradients[0]

    return with_gradient


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `function` for the arguments at `argnums`.

    The gradient is nested like its argument; that of a module is a dict with the keys of `parameters()`.
    With `has_aux`, `function` returns `(value, aux)` and the new function `(gradient, aux)`.
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient
