"""Declaring an operator: a function whose parameters are the node's inputs, then its attributes.

What was an attribute in one opset and is an input in another needs only one parameter. The annotations below
mark the inputs that are no weights, and give those that set a shape as plain numbers. A parameter called
`outputs` gets the number of outputs that the node names.
"""

import functools
import inspect
import typing
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Any, TypeAlias

from gradloom.core.tensor import Function, Tensor
from gradloom.graphs.evaluation import needed, one_number, whole_numbers
from gradloom.graphs.program import Step, UnsupportedError
from gradloom.ir import Array, DType
from gradloom.onnx.tensors import dtype_of

Ints: TypeAlias = Annotated[list[int], whole_numbers]
Int: TypeAlias = Annotated[int, lambda x: int(n) if isinstance(n := one_number(x), float) else n]
Numbers: TypeAlias = Annotated[Array, needed]
Untrained: TypeAlias = Annotated[Tensor, lambda x: x]
# An attribute that is the code of an element type.
ElementType: TypeAlias = Annotated[DType, dtype_of]


def _readers(annotation: Any) -> Iterator[Callable[[Any], Any]]:
    for option in (annotation, *typing.get_args(annotation)):
        yield from getattr(option, "__metadata__", ())


@dataclass
class Operator:
    function: Callable[..., Any]
    since: int

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def _readers(self) -> dict[str, Callable[[Any], Any]]:
        parameters = self._signature.parameters
        return {name: reader for name, own in parameters.items() for reader in _readers(own.annotation)}

    def applied(self, step: Step) -> Step:
        parameters, readers = self._signature.parameters, self._readers
        passes_on = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if unknown := [key for key in step.settings if key not in parameters and not passes_on]:
            raise UnsupportedError(f"the attribute {unknown[0]}")
        settings = {key: readers[key](x) if key in readers else x for key, x in step.settings.items()}
        if "outputs" in parameters:
            settings["outputs"] = len(step.outputs)
        inputs = [
            name
            for name, parameter in parameters.items()
            if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        ]
        fixed = {place: readers[name] for place, name in enumerate(inputs) if name in readers}

        def run(*inputs: Any, **scopes: Any) -> Any:
            operands = [fixed[n](x) if n in fixed and x is not None else x for n, x in enumerate(inputs)]
            return self.function(*operands, **settings, **scopes)

        return replace(step, run=run, fixed=frozenset(fixed))


registry: defaultdict[str, list[Operator]] = defaultdict(list)


def operator(*names: str, since: int = 1) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        for name in names:
            registry[name].append(Operator(function, since))
        return function

    return register


def find(domain: str, name: str, opset: int) -> Operator | None:
    versions = [version for version in registry.get(name, ()) if version.since <= opset and not domain]
    return max(versions, key=lambda version: version.since, default=None)


def chosen(what: str, name: str, options: dict[str, Any]) -> Any:
    if name not in options:
        raise ValueError(f"expected {what} among {list(options)}, got {name!r}")
    return options[name]
