"""`gl.trace`: recording a function or a module as a graph."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gradloom import ir, random
from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import write
from gradloom.core.errors import TracingError, user_line
from gradloom.core.module import Module
from gradloom.core.parameter import Buffer
from gradloom.core.tensor import Number, Tensor
from gradloom.core.tracing import Storage, Trace, differentiating, state
from gradloom.graphs.graph import Graph
from gradloom.graphs.naming import Namer, argument_names, output_names, owners_of
from gradloom.graphs.program import Dataflow, Step
from gradloom.ir import Array, Type, Value
from gradloom.ir.types import as_dtype, default_float, float64
from gradloom.ops.generator import is_state
from gradloom.transforms.jit.guards import same

_ORDERS_KEPT = 2  # `custom_vjp` and `checkpoint` leave their rules only in code that is to be differentiated


class Recording(Trace):
    """A trace that keeps the modules it meets, so that their tensors can be named."""

    _unknown = "which gl.trace does not know until the graph runs"

    def __init__(self) -> None:
        super().__init__()
        self.modules: dict[int, Module] = {}
        self.reads_training = False

    def notice(self, holder: Any, name: str, assigned: bool) -> None:
        if issubclass(type(holder), Module):
            self.modules.setdefault(id(holder), holder)
            self.reads_training |= name == "training" and object.__getattribute__(holder, name)

    def adopt(self, array: Array) -> Storage:
        return self.hold(Value.constant(np.array(array, as_dtype(array.dtype), order="C")))


@dataclass(eq=False)
class TracedCall:
    """A function, and its arguments' leaves by path. A Type stands for each input."""

    function: Callable[..., Any]
    structure: tree.Structure
    leaves: Mapping[str, Any]
    numbers: frozenset[str]  # the inputs that were Python floats
    # Of its first trace: the memory of the variables, and whether it draws or writes as only training does.
    storages: Sequence[Storage] = ()
    trains: bool = False

    @property
    def inputs(self) -> dict[str, Type]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, Type)}

    def feeds(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """From arguments as the function takes them, or else from just the inputs, in order."""
        given, inputs = _by_path(self.function, args, kwargs), self.inputs
        if (
            not given.keys() <= inputs.keys()
            and len(args) == len(inputs)
            and not kwargs
            and all(map(_is_input, args))
        ):
            return dict(zip(inputs, args, strict=True))
        for path, leaf in given.items():
            if path not in self.leaves:
                raise TypeError(f"Graph: expected the inputs {list(inputs)}, got {path!r}")
            fixed = self.leaves[path]
            if path not in inputs and not same(leaf, fixed):
                raise TypeError(
                    f"Graph: {path!r} was fixed at {fixed!r} by the trace, got {leaf!r}; trace it again"
                )
        return {path: leaf for path, leaf in given.items() if path in inputs}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class TracedGraph(Graph):
    """It takes and gives the nestings that its function did."""

    def __init__(
        self, program: Dataflow, variables: Mapping[str, Buffer], call: TracedCall, results: tree.Structure
    ) -> None:
        super().__init__(program, variables)
        self._call, self._results, self._is_whole = call, results, True

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if not self._is_whole:
            return super().forward(*inputs, **named)
        if self._call.trains and not self.training:
            warnings.warn(
                "this graph was traced in training mode, which its eval() cannot undo; "
                "call eval() on the module, and trace it again",
                stacklevel=3,
            )
        results = self.run(self._call.feeds(inputs, named))
        return tree.unflatten(self._results, results)

    def extract(self, outputs: Iterable[Any]) -> Self:
        found = super().extract(outputs)
        found._is_whole = False
        return found

    def _resized(self, inputs: Mapping[str, Type]) -> Graph:
        again = traced(self._call, inputs)
        again = again if self._is_whole else again.extract(self.outputs)
        if {x._storage for x in again._tensors} - set(self._call.storages) or again._names != self._names:
            raise ValueError(
                "the function has changed since it was traced, or uses other tensors for other sizes"
            )
        again._tensors = self._tensors  # which are others in a copy
        return again

    def _reading(self, variable: Buffer) -> Tensor:
        return variable  # its shapes are all settled


def trace(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Graph:
    """The graph of `function(*args, **kwargs)`, for arguments of these shapes and dtypes.

    Tensors, arrays and floats become its inputs. The parameters and buffers that the function uses become
    its variables, and stay shared with their modules; NumPy arrays are copied, as constants. Nothing is
    computed, and nothing is written.
    """
    if not callable(function):
        raise TypeError(f"trace: expected a function or a module, got {type(function).__name__}")
    if state.trace is not None:
        raise TracingError(f"gl.trace cannot run under jit or grad; make the graph first.{user_line()}")
    leaves = _by_path(function, args, kwargs)
    numbers = frozenset(path for path, x in leaves.items() if isinstance(x, float | np.floating))
    types = {path: as_tensor(x).type for path, x in leaves.items() if _is_input(x) and path not in numbers}
    precise = any(type.dtype == float64 for type in types.values())
    types |= dict.fromkeys(numbers, Type((), float64 if precise else default_float()))
    return traced(TracedCall(function, tree.flatten((args, kwargs))[1], leaves | types, numbers))


def _is_input(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | float | np.floating)


def _by_path(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    named = dict(zip(argument_names(function, len(args)), args, strict=True))
    given = tree.flatten((args, dict(kwargs)))[0]
    leaves = dict(zip(tree.paths(named | dict(kwargs)), given, strict=False))
    if not named.keys().isdisjoint(kwargs) or len(leaves) < len(given):
        raise TypeError(f"expected each argument once, under a name of its own, got {[*named, *kwargs]}")
    return leaves


def traced(call: TracedCall, types: Mapping[str, Type] | None = None) -> TracedGraph:
    """The call's graph, with other `types` for some of its inputs."""
    recording = Recording()
    inputs = {name: Value(type) for name, type in {**call.inputs, **(types or {})}.items()}
    with recording.active(), differentiating(_ORDERS_KEPT):
        passed = {name: Tensor.of_value(value) for name, value in inputs.items()}
        stand_ins = (
            Number.of_value(x.astype(float64)._value()) if name in call.numbers else x
            for name, x in passed.items()
        )
        args, kwargs = tree.unflatten(
            call.structure,
            [next(stand_ins) if isinstance(leaf, Type) else leaf for leaf in call.leaves.values()],
        )
        result = call.function(*args, **kwargs)
        leaves, structure = tree.flatten(result)
        outputs = [as_tensor(leaf)._value() for leaf in leaves]
        writes = [(inputs[name], x._value()) for name, x in passed.items() if x._value() is not inputs[name]]

    namer, variables, owners = Namer(), {}, owners_of(call.function, recording.modules.values())
    for name, value in inputs.items():
        namer.claim(value, name)
    writes += [
        (borrowed.input, borrowed.current) for borrowed in recording.borrowed.values() if borrowed.written
    ]
    nodes = ir.live_nodes(recording.nodes, [*outputs, *(value for pair in writes for value in pair)])
    used = {
        *outputs,
        *(value for node in nodes for value in node.inputs),
        *(value for pair in writes for value in pair),
    }
    first, generator = [], None
    for storage, borrowed in recording.borrowed.items():
        if is_state(storage):
            generator, name = borrowed.input, namer.claim(borrowed.input, "random_state")
            first.append(Step(name, "get_random_state", (), (name,), random.get_state))
        elif borrowed.input in used:
            name, tensor = owners.get(storage) or (
                "constant",
                Buffer.of_storage(storage, borrowed.input.type),
            )
            variables[namer.claim(borrowed.input, name)] = tensor
    made, last = {value for node in nodes for value in node.outputs}, []
    for value, name in zip(outputs, output_names(result), strict=True):
        own = value in made and value not in namer.names
        last.append((value, namer.claim(value if own else Value(value.type), name)))
    steps = [*first, *namer.steps(nodes)]
    for value, name in last:
        source = namer.read(value, steps)
        if source != name:
            steps.append(Step(name, "copy", (source,), (name,), Tensor.copy))
    # Each new value is copied before any is written, since one may be another variable.
    for target, source in [(old, namer.copy(new, steps)) for old, new in writes]:
        if target is generator:
            steps.append(Step(source, "set_random_state", (source,), (), random.set_state, effect=True))
        else:
            steps.append(Step(source, "write", (namer.names[target], source), (), write, effect=True))
    program = Dataflow(tuple(inputs), tuple(steps), tuple(name for _, name in last), namer.types)
    if types is None:
        call.storages = [x._storage for x in variables.values()]
        call.trains = recording.reads_training and any(b.written for b in recording.borrowed.values())
    return TracedGraph(program, variables, call, structure)
