"""`gl.onnx.save`."""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper, shape_inference

import gradloom.onnx.translation_of_control  # noqa: F401 (it registers rules)
from gradloom import ir
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor
from gradloom.formats.files import write_atomically
from gradloom.graphs.graph import Graph
from gradloom.graphs.program import Declared, UnsupportedError
from gradloom.graphs.tracing import Recording, TracedGraph
from gradloom.ir import Array, Type, Value
from gradloom.ir.sizes import is_static
from gradloom.ir.types import kind_of
from gradloom.onnx import loading
from gradloom.onnx.emitting import IR_VERSION, OPSET, Block, EmittedNode, message_of, prune, tidy
from gradloom.onnx.fitting import are_equal, generalised
from gradloom.onnx.free_axes import for_all_sizes
from gradloom.onnx.tensors import NOT_TRAINED, code_of, stored_dtype
from gradloom.onnx.translation import Translator
from gradloom.ops import generator
from gradloom.transforms.symbolic import StaysStatic
from gradloom.version import __version__

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str]]

_STAND_IN_SIZE = 16  # where a graph has no example of a size
_LEAST_EXTERNAL_BYTES = 1024  # shape inference must be able to read the small tensors
_PAGE = 4096  # runtimes can map external data that starts on one


def save(
    graph: Graph,
    path: str | os.PathLike[str],
    *,
    dynamic_batch: bool = False,
    dynamic_axes: DynamicAxes | None = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write the graph, with its variables as they are now.

    With `dynamic_batch`, the first axis of each input may have any size. `dynamic_axes` names such axes one
    by one, as in `{"tokens": {0: "batch", 1: "length"}}`. Code that does not hold for all sizes is refused.
    `metadata` goes in the model's properties.
    """
    if not isinstance(graph, Graph):
        raise TypeError(
            f"onnx.save: expected a gl.Graph, got {type(graph).__name__}; "
            "make one with gl.trace(model, *example_inputs)"
        )
    own = {name: graph._program.types.get(name, Declared()) for name in graph.inputs}
    wanted = _with_symbols(own, dynamic_batch, dynamic_axes or {})
    if isinstance(graph, loading.OnnxGraph) and all(_is_as_free(own[name], wanted[name]) for name in own):
        model, arrays = _from_source(graph)
    else:
        model, arrays = _translated(graph, own, wanted)
    buffers = {
        name
        for name, x in graph.variables.items()
        if not isinstance(x, Parameter) and kind_of(x.dtype) == "f"
    }
    if metadata:
        helper.set_model_props(model, {**{x.key: x.value for x in model.metadata_props}, **metadata})
    _write(model, arrays, buffers, Path(path))


def _with_symbols(inputs: Mapping[str, Declared], batch: bool, axes: DynamicAxes) -> dict[str, Declared]:
    shapes = {name: list(declared.shape or ()) for name, declared in inputs.items()}
    firsts = {name: {0: "batch"} for name, shape in shapes.items() if batch and shape}
    for name, symbols in [*firsts.items(), *axes.items()]:
        if (
            name not in inputs
            or not isinstance(symbols, Mapping)
            or any(not -len(shapes[name]) <= axis < len(shapes[name]) for axis in symbols)
        ):
            described = ", ".join(f"{own}: {declared}" for own, declared in inputs.items())
            raise ValueError(
                f"onnx.save: expected dynamic_axes as {{input: {{axis: symbol}}}} for the inputs "
                f"({described}), got {name!r}: {symbols}"
            )
        for axis, symbol in symbols.items():
            shapes[name][axis] = str(symbol)
    return {
        name: x if x.shape is None else Declared(x.dtype, tuple(shapes[name])) for name, x in inputs.items()
    }


def _is_as_free(own: Declared, wanted: Declared) -> bool:
    return all(
        a == b or not isinstance(a, int) for a, b in zip(own.shape or (), wanted.shape or (), strict=True)
    )


def _from_source(graph: loading.OnnxGraph) -> tuple[ModelProto, dict[str, Array]]:
    original, program = graph._in_mode()
    if program is not graph._program:
        program = program.part(graph.outputs)
    model, source, variables = ModelProto(), original.graph, graph.variables
    model.CopyFrom(original)
    for field in ("node", "input", "output", "initializer"):
        model.graph.ClearField(field)
    nodes = {tuple(node.output): node for node in source.node}
    model.graph.node.extend(nodes[step.outputs] for step in program.steps)
    model.graph.input.extend(x for x in source.input if x.name in variables or x.name in graph.inputs)
    arrays = {
        x.name: np.asarray(variables[x.name]).astype(stored_dtype(x.data_type), copy=False)
        for x in source.initializer
        if x.name in variables
    }
    described = {value.name: value for value in (*source.input, *source.value_info, *source.output)}
    if not described.keys() >= set(graph.outputs):
        described = {**_inferred(model, arrays), **described}
    model.graph.output.extend(
        described.get(name) or helper.make_empty_tensor_value_info(name) for name in graph.outputs
    )
    return model, arrays


def _inferred(model: ModelProto, arrays: Mapping[str, Array]) -> dict[str, ValueInfoProto]:
    light = ModelProto.FromString(model.SerializeToString())
    for name, array in arrays.items():
        if array.nbytes < _LEAST_EXTERNAL_BYTES:
            light.graph.initializer.append(numpy_helper.from_array(array, name))
        else:
            light.graph.initializer.append(
                TensorProto(name=name, data_type=code_of(array.dtype), dims=array.shape)
            )
    return {
        value.name: value for value in shape_inference.infer_shapes(light, data_prop=True).graph.value_info
    }


def _translated(
    graph: Graph, own: Mapping[str, Declared], wanted: Mapping[str, Declared]
) -> tuple[ModelProto, dict[str, Array]]:
    example, inputs = dict[str, int](), {}
    for name, declared in wanted.items():
        if declared.shape is None or declared.dtype is None:
            raise ValueError(
                f"onnx.save: the shape of the input {name!r} is unknown; save gl.trace(graph, *inputs)"
            )
        shape = [
            ("batch" if not axis else f"{name}_{axis}") if n is None else n
            for axis, n in enumerate(declared.shape)
        ]
        inputs[name] = Declared(declared.dtype, tuple(shape))
        for symbol, size in zip(shape, own[name].shape or (), strict=True):
            size = size if isinstance(size, int) else _STAND_IN_SIZE
            if isinstance(symbol, str) and example.setdefault(symbol, size) != size:
                raise ValueError(
                    f"onnx.save: expected one size for {symbol!r}, got {example[symbol]}, and {size} in "
                    f"{name!r}; name the axes that vary with dynamic_axes"
                )

    types = _types(inputs, example)
    block = _block(_recorded(graph, types), inputs, {})
    if example:
        if not are_equal(block, _block(_recorded(graph._resized(types), types), inputs, {})):
            raise ValueError("onnx.save: the function has changed since it was traced; trace it again")
        block = _with_free_axes(graph, inputs, example)
    tidy(block)
    used = prune(block)
    arrays = {name: np.asarray(x) for name, x in graph.variables.items() if name in used}
    block.inputs |= {
        name: Declared(x.dtype, x.shape) for name, x in arrays.items() if name in graph._replaceable
    }
    model = helper.make_model(
        message_of(block, "graph"),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="gradloom",
        producer_version=__version__,
    )
    if isinstance(graph, TracedGraph) and graph._call.trains:
        model.graph.doc_string = loading.TRACED_IN_TRAINING
    return model, arrays


def _with_free_axes(graph: Graph, inputs: Mapping[str, Declared], example: Mapping[str, int]) -> Block:
    names = list(example)

    def recorded(sizes: Iterable[int]) -> _Recorded:
        types = _types(inputs, dict(zip(names, sizes, strict=True)))
        return _recorded(graph._resized(types), types)

    def export(sizes: Sequence[int]) -> tuple[ir.IRGraph, Block]:
        found = recorded(sizes)
        return found.graph, _block(found, inputs, dict(zip(names, sizes, strict=True)))

    try:
        return for_all_sizes(export, lambda sizes: recorded(sizes).graph, example)
    except StaysStatic as error:
        reason = str(error)
    try:
        block = generalised(lambda sizes: _block(recorded(sizes.values()), inputs, {}), example)
    except ValueError as error:
        raise ValueError(f"{error}. Its sizes had to be fitted, as {reason}") from None
    warnings.warn(
        f"onnx.save: the sizes in the file are fitted to a few traces, and may be wrong far from them, as "
        f"{reason}. With x.shape[0] for len(x), and no int() or NumPy on a size, they are exact",
        stacklevel=4,
    )
    return block


def _types(inputs: Mapping[str, Declared], sizes: Mapping[str, int]) -> dict[str, Type]:
    return {
        name: Type(
            tuple(n if isinstance(n, int) else sizes[str(n)] for n in x.shape or ()), np.dtype(x.dtype)
        )
        for name, x in inputs.items()
    }


class _Recorded(NamedTuple):
    source: Graph
    trace: Recording
    graph: ir.IRGraph  # its inputs are those of the source, then what the trace has borrowed


def _recorded(graph: Graph, types: Mapping[str, Type]) -> _Recorded:
    trace, values = Recording(), {name: Value(type) for name, type in types.items()}
    with trace.active():
        results = [x._value() for x in graph.run({name: Tensor.of_value(x) for name, x in values.items()})]
    inputs = [*values.values(), *(borrowed.input for borrowed in trace.borrowed.values())]
    return _Recorded(graph, trace, ir.IRGraph(inputs, list(trace.nodes), results))


def _block(recorded: _Recorded, inputs: Mapping[str, Declared], symbols: Mapping[str, int]) -> Block:
    """`symbols` has the run-time size of each free axis, if it was traced with such."""
    (graph, trace, _), results = recorded, recorded.graph.outputs
    variables, block = {x._storage: name for name, x in graph.variables.items()}, Block(dict(inputs))
    translator, names = Translator(block), list(inputs)
    translator.read_symbols(symbols)
    for storage, borrowed in trace.borrowed.items():
        if borrowed.written and not generator.is_state(storage):
            raise ValueError(
                f"onnx.save: the graph writes its variable {variables[storage]!r}, and ONNX keeps no "
                "state; call eval() before tracing, or return the new value"
            )
        names.append(variables.get(storage) or translator.zeros(borrowed.input.type))
    with trace.active():
        found = translator.graph(recorded.graph, names)
    if translator.missing:
        raise UnsupportedError(f"onnx.save: ONNX has nothing for {', '.join(sorted(translator.missing))}")
    named = {size: name for name, size in reversed(list(symbols.items()))}
    for name, source, value in zip(graph.outputs, found, results, strict=True):
        if name not in (*block.outputs, *inputs, *graph.variables):
            block.ops.append(EmittedNode("Identity", [source], [name], {}))
        block.outputs[name] = Declared(
            value.type.dtype, tuple(n if is_static(n) else named.get(n) for n in value.type.shape)
        )
    prune(block)
    return block


def _write(model: ModelProto, arrays: Mapping[str, Array], buffers: set[str], path: Path) -> None:
    """Weights that one message cannot hold go in a second file beside it."""
    apart = model.ByteSize() + sum(x.nbytes + 256 for x in arrays.values()) > loading.LARGEST_MESSAGE
    data_path, chunks, offset = path.with_name(f"{path.name}.data"), list[bytes | memoryview](), 0
    for name, array in arrays.items():
        tensor = model.graph.initializer.add(name=name, data_type=code_of(array.dtype), dims=array.shape)
        if name in buffers:
            tensor.doc_string = NOT_TRAINED
        contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        if apart and array.nbytes >= _LEAST_EXTERNAL_BYTES:
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": data_path.name, "offset": offset, "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            chunks += [contents, bytes(-array.nbytes % _PAGE)]
            offset += array.nbytes + len(chunks[-1])
        else:
            tensor.raw_data = bytes(contents)
    encoded = model.SerializeToString()
    if apart:
        write_atomically(data_path, *chunks)
    write_atomically(path, encoded)
