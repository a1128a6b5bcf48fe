"""`gl.onnx.load`."""

from __future__ import annotations

import itertools
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto, helper

from gradloom.core.parameter import Buffer
from gradloom.formats.files import read_whole
from gradloom.graphs.graph import Graph, as_variables
from gradloom.graphs.program import Dataflow, Declared, UnsupportedError
from gradloom.ir import Array
from gradloom.onnx.building import Context, DataflowBuilder, declared, opsets_of
from gradloom.onnx.constants import promote_constant_weights
from gradloom.onnx.modes import for_evaluation, nested_graphs
from gradloom.onnx.tensors import NOT_TRAINED, array_of, take_in, widening

LARGEST_MESSAGE = 2**31 - 1  # bytes, in a protocol buffer
TRACED_IN_TRAINING = "traced in training mode"  # the doc string of such a graph


@dataclass(frozen=True, eq=False)
class SourceModel:
    """The model that a graph came from, without the contents of its initializers."""

    model: ModelProto
    promoted: frozenset[str]  # the initializers that were Constant nodes in the file
    # Only if it was exported in training mode: the model and its steps for evaluation.
    evaluation: tuple[ModelProto, Dataflow] | None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class OnnxGraph(Graph):
    """It is saved with its own nodes, so its symbolic sizes and its opset last."""

    def __init__(self, program: Dataflow, variables: Mapping[str, Buffer], source: SourceModel) -> None:
        super().__init__(program, variables)
        self._source = source

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        if self._source.model.graph.doc_string == TRACED_IN_TRAINING and not self.training:
            warnings.warn(
                "this graph was traced in training mode, which its eval() cannot undo; "
                "call eval() on the module, and trace and save it again",
                stacklevel=3,
            )
        return super().forward(*inputs, **named)

    def _in_mode(self) -> tuple[ModelProto, Dataflow]:
        if self._source.evaluation is None or self.training:
            return self._source.model, self._program
        return self._source.evaluation

    def _running_program(self) -> Dataflow:
        return self._in_mode()[1]

    def _optional_state(self) -> Collection[str]:
        return self._source.promoted  # earlier releases kept them out of the state dict


def load(path: str | os.PathLike[str] | ModelProto, *, widen: bool = True) -> Graph:
    """The graph in an ONNX file, or in a `ModelProto`. Its initializers and weights become its variables.

    Float16 and bfloat16 become float32, unless `widen` is false.
    """
    with widening(widen):
        return _load(path)


def _load(path: str | os.PathLike[str] | ModelProto) -> Graph:
    model = ModelProto()
    if isinstance(path, ModelProto):
        model.CopyFrom(path)
        return _graph_of(model)
    path = Path(path)
    try:
        model.ParseFromString(read_whole(path, LARGEST_MESSAGE))
        take_in(list(_tensors(model)), path)
        return _graph_of(model)
    except DecodeError:
        raise ValueError(f"{path}: is not an ONNX file, or is truncated or nested too deeply") from None
    except ValueError as error:
        kind = UnsupportedError if isinstance(error, UnsupportedError) else ValueError
        raise kind(f"{path}: {error}") from None


def _graph_of(model: ModelProto) -> OnnxGraph:
    graph, builder = model.graph, DataflowBuilder(model.functions)
    if not graph.output or not model.opset_import:
        raise ValueError("expected an ONNX model with outputs and an opset; it may be truncated")
    _hoist_initializers(graph)
    if model.producer_name == "pytorch":
        _untie_equal_weights(graph)
    initializers = {tensor.name for tensor in graph.initializer}
    promote_constant_weights([graph, *nested_graphs(graph.node)], model.producer_name)
    _hoist_initializers(graph)
    promoted = frozenset(tensor.name for tensor in graph.initializer) - initializers
    if promoted:
        model.ir_version = max(model.ir_version, 4)  # before it, each initializer had to be an input
    arrays: dict[str, Array] = {}
    stored = [tensor.name for tensor in graph.initializer]
    defaults = frozenset(stored)  # an input that has one is a variable, which a feed may replace
    inputs = [value for value in graph.input if value.name not in defaults]
    types: dict[str, Declared] = {}
    for item in (*graph.initializer, *inputs):
        try:
            if isinstance(item, TensorProto):
                array = arrays[item.name] = array_of(item)
                types[item.name] = Declared(array.dtype)
            else:
                types[item.name] = declared(item)
        except UnsupportedError as lack:
            builder.missing[str(lack)].append(item.name)
    for sparse in graph.sparse_initializer:
        builder.missing["sparse initializers"].append(sparse.values.name)
    names, outputs = [value.name for value in inputs], [value.name for value in graph.output]
    program = builder.program([*names, *stored], graph.node, outputs, Context(opsets_of(model), {}))
    builder.check()
    program = replace(program, inputs=tuple(names), types=types)
    buffers = {tensor.name for tensor in graph.initializer if tensor.doc_string == NOT_TRAINED}
    buffers.update(_pytorchs_constants(graph) if model.producer_name == "pytorch" else ())
    shells = [TensorProto(name=tensor.name, data_type=tensor.data_type) for tensor in graph.initializer]
    del graph.initializer[:]
    graph.initializer.extend(shells)
    # Parsed afresh, because a message frees its memory only as a whole.
    model, evaluation = ModelProto.FromString(model.SerializeToString()), None
    if (other := for_evaluation(model, names)) is not None:
        context = Context(opsets_of(other), {})
        steps = (
            DataflowBuilder(other.functions)
            .program([*names, *stored], other.graph.node, outputs, context)
            .steps
        )
        evaluation = other, replace(program, steps=steps)
    return OnnxGraph(
        program, as_variables(program, arrays, buffers), SourceModel(model, promoted, evaluation)
    )


def _tensors(model: ModelProto) -> Iterator[TensorProto]:
    own = [node for function in model.functions for node in function.node]
    graphs = [model.graph, *nested_graphs([*model.graph.node, *own])]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    for node in itertools.chain(own, *(graph.node for graph in graphs)):
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def _hoist_initializers(graph: GraphProto) -> None:
    """The weights of branches and loops become the whole graph's, so that they can be trained."""
    scopes = list(nested_graphs(graph.node))
    definitions = Counter(
        name
        for scope in (graph, *scopes)
        for name in itertools.chain(
            (x.name for x in (*scope.input, *scope.initializer)), *(n.output for n in scope.node)
        )
    )
    for scope in scopes:
        inputs, outputs = ({value.name for value in values} for values in (scope.input, scope.output))
        for tensor in scope.initializer:
            if (own := tensor.name) in inputs:
                continue
            if definitions[own] > 1 or own in outputs:
                tensor.name = next(name for n in itertools.count(1) if not definitions[name := f"{own}_{n}"])
                definitions[tensor.name] += 1
                scope.node.insert(0, helper.make_node("Identity", [tensor.name], [own]))
            graph.initializer.append(tensor)
        del scope.initializer[:]


def _pytorchs_constants(graph: GraphProto) -> Iterator[str]:
    """Its newer exporter marks the buffers, and stores numbers of its own as `val_1` and so on."""
    yield from (
        x.name for x in graph.initializer if re.fullmatch(r"val_\d+", x.name) and math.prod(x.dims) == 1
    )
    for value in graph.value_info:
        if any(x.key.endswith("InputSpec.kind") and x.value != "PARAMETER" for x in value.metadata_props):
            yield value.name


def _untie_equal_weights(graph: GraphProto) -> None:
    """Its older exporter stores equal weights once, with an Identity for each of the others."""
    stored, outputs = {tensor.name: tensor for tensor in graph.initializer}, {x.name for x in graph.output}
    for place, node in reversed(list(enumerate(graph.node))):
        is_copy = node.op_type == "Identity" and len(node.input) == len(node.output) == 1
        if is_copy and node.input[0] in stored and node.output[0] not in outputs:
            graph.initializer.append(stored[node.input[0]])
            graph.initializer[-1].name = node.output[0]
            del graph.node[place]
