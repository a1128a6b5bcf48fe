"""Names for what a trace recorded: its inputs and outputs, the tensors that it used, and its nodes."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

from gradloom import ir
from gradloom.core import tree
from gradloom.core.dispatch import bind, bind_all, constant
from gradloom.core.module import Module, members_of, state_of
from gradloom.core.parameter import Buffer
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Storage
from gradloom.graphs.graph import Graph
from gradloom.graphs.program import Dataflow, Declared, Step
from gradloom.ir import Node, Value
from gradloom.ir.graph import Lineage, graphs_in


def argument_names(function: Callable[..., Any], count: int) -> list[str]:
    function = inspect.unwrap(function)
    if isinstance(function, Graph):
        names = list(function.inputs)
    else:
        try:
            parameters = inspect.signature(
                function.forward if isinstance(function, Module) else function
            ).parameters
            names = [name for name, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        except ValueError:
            names = []
    return [*names, *(f"input_{place}" for place in range(len(names), count))][:count]


def output_names(result: Any) -> list[str]:
    return [path if path[:1].isalpha() else f"output_{path}".rstrip("_") for path in tree.paths(result)]


def owners_of(function: Any, modules: Iterable[Module]) -> dict[Storage, tuple[str, Buffer]]:
    """A name for each tensor that the function may use: as in its module, or as the function knows it."""
    function = inspect.unwrap(function)
    named = _outside_names(function) if inspect.isfunction(function) else {}
    found: dict[Storage, tuple[str, Buffer]] = {}
    for prefix, member in [*members_of(named), *(("", module) for module in modules)]:
        for name, tensor in (state_of(member) if isinstance(member, Module) else {"": member}).items():
            found.setdefault(tensor._storage, (f"{prefix}.{name}".strip("."), tensor))
    for name, tensor in named.items():
        if isinstance(tensor, Tensor):
            found.setdefault(tensor._storage, (name, Buffer.of_storage(tensor._storage, tensor.type)))
    return found


def _outside_names(function: FunctionType) -> dict[str, Any]:
    """Its globals and cells. `inspect.getclosurevars` would raise for a cell that is not yet filled."""
    code = function.__code__
    named = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):
            named[name] = cell.cell_contents
    return named


def _apply(node: Node, *operands: Tensor, **scopes: Any) -> tuple[Tensor, ...]:
    if [x.type for x in operands] != [value.type for value in node.inputs]:
        raise TypeError(
            f"it was traced for {', '.join(str(value.type) for value in node.inputs)}, "
            f"got {', '.join(str(x.type) for x in operands)}; trace the function again"
        )
    if node.primitive.view is not None and operands:
        return (bind(node.primitive, *operands, **node.settings),)
    return tuple(bind_all(node.primitive, *operands, **node.settings))


class Namer:
    """Turns the IR's values into names, and its nodes into steps."""

    def __init__(self) -> None:
        self.names: dict[Value, str] = {}
        self.types: dict[str, Declared] = {}
        self._counts: Counter[str] = Counter()

    def claim(self, value: Value, wanted: str) -> str:
        name = wanted
        while name in self.types:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self.names[value], self.types[name] = name, Declared(value.type.dtype, value.type.shape)
        return name

    def read(self, value: Value, steps: list[Step]) -> str:
        if value.array is None:
            return self.names[value]
        name, array = self.claim(Value(value.type), "constant"), value.array
        steps.append(Step(name, "constant", (), (name,), lambda: constant(array), {"value": array}))
        return name

    def copy(self, value: Value, steps: list[Step]) -> str:
        source, name = self.read(value, steps), self.claim(Value(value.type), "copy")
        steps.append(Step(name, "copy", (source,), (name,), Tensor.copy))
        return name

    def steps(self, nodes: Iterable[Node]) -> list[Step]:
        steps: list[Step] = []
        for node in nodes:
            op, inputs = node.primitive.name, tuple(self.read(value, steps) for value in node.inputs)
            outputs = tuple(self.names.get(value) or self.claim(value, op) for value in node.outputs)
            settings, scopes = {}, {}
            for key, setting in node.settings.items():
                for place, graph in enumerate(graphs_in(setting)):
                    scopes[key if setting is graph else f"{key}[{place}]"] = self._scope(graph)
                if not graphs_in(setting) and not isinstance(setting, Lineage):
                    settings[key] = setting
            run, name = functools.partial(_apply, node), (*outputs, op)[0]
            steps.append(Step(name, op, inputs, outputs, run, settings, scopes, effect=node.has_effect))
        return steps

    def _scope(self, graph: ir.IRGraph) -> Dataflow:
        inputs = tuple(self.names.get(value) or self.claim(value, "argument") for value in graph.inputs)
        steps = self.steps(graph.nodes)
        outputs = tuple(self.read(value, steps) for value in graph.outputs)
        return Dataflow(inputs, tuple(steps), outputs, self.types)
