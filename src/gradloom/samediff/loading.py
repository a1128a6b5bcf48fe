"""`gl.samediff.load`."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.core.errors import TracingError
from gradloom.core.parameter import Buffer, Parameter
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace, active_trace
from gradloom.formats.files import read_whole
from gradloom.graphs.graph import Graph, as_variables
from gradloom.graphs.program import Dataflow, Step, UnsupportedError, check_size, unsupported
from gradloom.ir import Array, Type, Value
from gradloom.samediff import operators, records
from gradloom.samediff.passing import array_ports, without_strings
from gradloom.samediff.records import NodeRecord, Port, VariableRecord
from gradloom.samediff.structuring import Structure, role
from gradloom.transforms.control.nesting import runs_in_python

_LARGEST_FILE = 2**31 - 1  # bytes, in a FlatBuffer


class SameDiffGraph(Graph):
    """Its values answer to their ids too: a number, or a pair of a number and an output."""

    def __init__(
        self, program: Dataflow, variables: Mapping[str, Buffer], aliases: Mapping[Hashable, str], layout: str
    ) -> None:
        super().__init__(program, variables)
        self._alias_of = functools.partial(dict.get, dict(aliases))
        if layout == "A":  # where inputs are variables like any other
            self._replaceable = frozenset(name for name in variables if name in program.differentiable)

    def _name_of(self, key: Hashable) -> Hashable:
        return self._alias_of(key) or key

    def _reading(self, variable: Buffer) -> Tensor | Array:
        """Stored partitions and indices set shapes however many they are."""
        if not runs_in_python() and not isinstance(variable, Parameter):
            active_trace().specialise(variable._storage)
        return super()._reading(variable)


def load(path: str | os.PathLike[str]) -> Graph:
    """The graph in a SameDiff or libnd4j `.fb` file, with its branches and loops rebuilt."""
    path = Path(path)
    try:
        return _graph_of(*_records(read_whole(path, _LARGEST_FILE)))
    except (ValueError, IndexError, MemoryError) as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
        raise kind(f"{path}: {error}") from None


def _records(contents: bytes) -> tuple[list[VariableRecord], list[NodeRecord], list[Port]]:
    try:
        return records.read(contents)
    except UnsupportedError:
        raise
    except ValueError as error:
        raise ValueError(
            f"is not a SameDiff graph in the layout of May 2018 or that of 2019 onward: {error}. "
            "It is truncated, damaged, or in an older layout; export it again with a current SameDiff"
        ) from None


def _graph_of(
    variables: Sequence[VariableRecord], listed: Sequence[NodeRecord], declared: Sequence[Port]
) -> Graph:
    variables, nodes = [x for x in variables if not x.is_result], {node.id: node for node in listed}
    ids = Counter([*(node.id for node in listed), *(variable.port.id for variable in variables)])
    if repeated := [id for id, count in ids.items() if count > 1]:
        raise ValueError(f"the id {repeated[0]} is used twice")
    found = _operators(listed)
    counts = {id: _output_count(node, found.get(id)) for id, node in nodes.items()}
    check_size(sum(counts.values()))
    names = _names(variables, {node: counts[id] for id, node in nodes.items()})
    for user, port in [
        *((f"node {n.name!r}", p) for n in listed for p in n.inputs),
        *(("the graph", p) for p in declared),
    ]:
        if port not in names:
            raise ValueError(f"{user} reads output {port.output} of id {port.id}, which does not exist")
    nodes, texts = without_strings(nodes, found, variables, names)
    if not texts.isdisjoint(declared):
        raise UnsupportedError("Gradloom does not support strings as a graph's output")
    variables = [variable for variable in variables if variable.port not in texts]
    names = {port: name for port, name in names.items() if port not in texts}

    def step_of(node: NodeRecord) -> Step:
        operator, lists = found[node.id], ("integers", "floats", "flags", "dimensions", "scalar", "message")
        outputs = tuple(names[Port(node.id, place)] for place in range(counts[node.id]))
        settings = {key: getattr(node, key) for key in lists if getattr(node, key)}
        run, fixed = functools.partial(operator.run, node), operator.fixed_inputs(node)
        return Step(node.name, operator.name, (), outputs, run, settings, fixed=fixed, effect=operator.effect)

    structure = Structure(nodes, names, step_of)
    read = {port for node in listed for port in node.inputs}
    hidden = {*read, *array_ports(nodes, found)}
    hidden.update(Port(id, place) for id, own in found.items() if Port(id) in read for place in own.spare)
    ends = [
        port for port in names if port.id in nodes and port not in hidden and structure.is_outermost(port)
    ]
    if not (declared or ends) or not all(map(structure.is_outermost, declared)):
        raise ValueError("the graph has no output outside its branches and loops")
    program = Dataflow(
        tuple(names[variable.port] for variable in variables if variable.value is None),
        structure.steps,
        tuple(map(structure.name, declared or ends)),
        {names[variable.port]: variable.declared for variable in variables},
    )
    arrays = {names[variable.port]: variable.value for variable in variables if variable.value is not None}
    aliases, labels = dict[Hashable, str](), set(names.values())
    for port, own in names.items():
        keys = [port, own, *([] if port.output else [port.id, str(port.id)])]
        meant = structure.name(port) if structure.is_outermost(port) else own
        aliases |= {key: meant for key in keys if key == own or key not in labels}
    graph = SameDiffGraph(program, as_variables(program, arrays), aliases, listed[0].layout)
    _check_shapes(graph, program)
    return graph


def _operators(nodes: Sequence[NodeRecord]) -> dict[int, operators.NativeOp]:
    """By id, for all but the nodes of control flow."""
    found, missing = {}, defaultdict[str, list[str]](list)
    for node in (node for node in nodes if not role(node)):
        if operator := operators.find(node):
            found[node.id] = operator
        else:
            missing[f"{node.op_name or 'the op'} of type {node.type} and number {node.number}"].append(
                node.name
            )
    if missing:
        raise unsupported(missing)
    for node in nodes:
        if (operator := found.get(node.id)) and not operator.takes(len(node.inputs)):
            raise ValueError(f"node {node.name!r}: {operator.name} cannot take {len(node.inputs)} inputs")
    return found


def _output_count(node: NodeRecord, operator: operators.NativeOp | None) -> int:
    if operator:
        return operator.output_count(node)
    return 2 if role(node) == "switch" else 1


def _names(variables: Sequence[VariableRecord], counts: Mapping[NodeRecord, int]) -> dict[Port, str]:
    """A file's names are only labels, so one that is missing or taken gets the id added."""
    labels = {variable.port: variable.name for variable in variables}
    for node, count in counts.items():
        for place in range(count):
            labels[Port(node.id, place)] = f"{node.name}:{place}" if place else node.name
    taken = {""}
    for port, label in labels.items():
        while label in taken:
            label += f"#{port.id}.{port.output}".removesuffix(".0")
        labels[port] = label
        taken.add(label)
    return labels


def _check_shapes(graph: Graph, program: Dataflow) -> None:
    """Trace it without computing, where the file gives every size."""
    shapes: dict[str, Any] = {name: program.types[name].shape for name in program.inputs}
    if all(shape is not None and None not in shape for shape in shapes.values()):
        with Trace().active(), contextlib.suppress(TracingError):
            types = {name: Type(shape, np.dtype(program.types[name].dtype)) for name, shape in shapes.items()}
            graph.run({name: Tensor.of_value(Value(type)) for name, type in types.items()})
