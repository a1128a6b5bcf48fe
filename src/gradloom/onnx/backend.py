"""ONNX's backend API. Models are compiled, unless `prepare` is given `compiled=False`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper
from onnx.backend.base import BackendRep, namedtupledict

from gradloom.core import tree
from gradloom.core.errors import TracingError
from gradloom.graphs.program import UnsupportedError
from gradloom.onnx.loading import load
from gradloom.onnx.tensors import code_of, stored_dtype
from gradloom.transforms.jit import jit

__all__ = ["Prepared", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Prepared(BackendRep):
    """`compiled` turns false if the model's shapes prove to depend on its data."""

    def __init__(self, model: ModelProto, compiled: bool) -> None:
        self.graph, self.compiled = load(model), compiled
        self.function = jit(self.graph.run)
        self._codes = [value.type.tensor_type.elem_type for value in model.graph.output]

    def run(self, inputs: Any, **kwargs: Any) -> Any:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self.graph.inputs):
                raise ValueError(f"expected the inputs {list(self.graph.inputs)}, got {len(given)} values")
            inputs = dict(zip(self.graph.inputs, given, strict=True))
        results = self._results(tree.map(_widened, dict(inputs)))
        arrays = [_narrowed(x, code) for x, code in zip(results, self._codes, strict=True)]
        return namedtupledict("Outputs", self.graph.outputs)(*arrays)

    def _results(self, feeds: dict[str, Any]) -> Any:
        if self.compiled:
            try:
                return self.function(feeds)
            except TracingError:
                self.compiled = False
        return self.graph.run(feeds)


def _widened(value: Any) -> Any:
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array


def _narrowed(result: Any, code: int) -> Any:
    with np.errstate(over="ignore"):
        return tree.map(
            lambda x: np.asarray(x).astype(stored_dtype(code) if code in _HALVES else x.dtype), result
        )


def supports_device(device: str) -> bool:
    return device.partition(":")[0] == "CPU"


def is_compatible(model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
    try:
        load(model)
    except UnsupportedError:
        return False
    return supports_device(device)


def prepare(model: ModelProto, device: str = "CPU", *, compiled: bool = True, **kwargs: Any) -> Prepared:
    if not supports_device(device):
        raise ValueError(f"expected the device 'CPU', got {device!r}")
    return Prepared(model, compiled)


def run_model(model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> Any:
    return prepare(model, device, **kwargs).run(inputs)


def run_node(
    node: NodeProto,
    inputs: Sequence[Any],
    device: str = "CPU",
    outputs_info: Any = None,
    opset_version: int | None = None,
    **kwargs: Any,
) -> Any:
    feeds = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    graph = helper.make_graph(
        [node],
        node.op_type,
        [helper.make_tensor_value_info(name, code_of(x.dtype), x.shape) for name, x in feeds.items()],
        [helper.make_empty_tensor_value_info(name) for name in node.output if name],
    )
    opset = helper.make_opsetid(node.domain, opset_version or defs.onnx_opset_version())
    return run_model(helper.make_model(graph, opset_imports=[opset]), feeds, device, **kwargs)
