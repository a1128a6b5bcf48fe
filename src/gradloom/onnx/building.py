"""Turning ONNX's nodes into a program."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, ValueInfoProto, defs, helper

from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import Body
from gradloom.graphs.program import (
    ABSENT,
    Dataflow,
    Declared,
    Step,
    UnsupportedError,
    check_nesting,
    check_size,
    ordered,
    unsupported,
)
from gradloom.onnx.operators import find
from gradloom.onnx.tensors import array_of, code_of, dtype_of

_NAMELESS = ("", "?", "None")  # what converters write for a size that is unknown, and unlike the others


class Context(NamedTuple):
    """What a node's meaning depends on: the opsets, and the attributes of the function that it is in."""

    opsets: Mapping[str, int]
    arguments: Mapping[str, AttributeProto]
    depth: int = 0

    def inner(self) -> Context:
        check_nesting(self.depth + 1)
        return self._replace(depth=self.depth + 1)


def opsets_of(owner: Any) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def declared(value: ValueInfoProto) -> Declared:
    if not value.type.HasField("tensor_type"):
        return Declared()
    tensor = value.type.tensor_type
    sizes = (
        (dim.dim_value if dim.dim_value >= 0 else None)
        if dim.HasField("dim_value")
        else (None if dim.dim_param in _NAMELESS else dim.dim_param)
        for dim in tensor.shape.dim
    )
    return Declared(dtype_of(tensor.elem_type), tuple(sizes) if tensor.HasField("shape") else None)


class DataflowBuilder:
    """It goes on past what it lacks, so that `check` can report all of that at once."""

    def __init__(self, functions: Iterable[FunctionProto] = ()) -> None:
        self.missing: defaultdict[str, list[str]] = defaultdict(list)
        self._functions = {(f.domain, f.name, f.overload): f for f in functions}
        self._bodies: dict[Any, Dataflow] = {}
        self._built = 0

    def check(self) -> None:
        if self.missing:
            raise unsupported(self.missing)

    def graph(self, graph: GraphProto, context: Context) -> Dataflow:
        stored = [helper.make_node("Constant", [], [x.name], value=x) for x in graph.initializer]
        inputs = [value.name for value in graph.input]
        return self.program(inputs, [*stored, *graph.node], [value.name for value in graph.output], context)

    def program(
        self, inputs: Sequence[str], nodes: Iterable[NodeProto], outputs: Sequence[str], context: Context
    ) -> Dataflow:
        if not all(isinstance(name, str) and name for name in [*inputs, *outputs]):
            raise ValueError("expected a name for each input and output of a graph")
        steps = [self._step(node, context) for node in nodes]
        return Dataflow(tuple(inputs), ordered(steps, inputs), tuple(outputs))

    def _step(self, node: NodeProto, context: Context) -> Step:
        self._built += 1
        check_size(self._built)
        if not all(
            isinstance(text, str)
            for text in [node.name, node.op_type, node.domain, *node.input, *node.output]
        ):
            raise ValueError("a node has a name that is not UTF-8")
        name = node.name or next(filter(None, node.output), node.op_type)
        step = Step(name, node.op_type, tuple(node.input), tuple(node.output), _never)
        attributes = _resolved(node.attribute, context.arguments)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return _calling(step, self.function(function, attributes, context))
        scopes = {key: self.graph(x.g, context.inner()) for key, x in attributes.items() if x.HasField("g")}
        try:
            return self._standard(replace(step, scopes=scopes), _domain(node.domain), attributes, context)
        except UnsupportedError as lack:
            label = ".".join(filter(None, [_domain(node.domain), node.op_type]))
            self.missing[f"{label} with {lack}" if str(lack) else label].append(name)
            return step

    def _standard(
        self, step: Step, domain: str, attributes: Mapping[str, AttributeProto], context: Context
    ) -> Step:
        version = context.opsets.get(domain, 0)
        if not domain and version > defs.onnx_opset_version():
            raise UnsupportedError(f"opset {version}, which needs a newer onnx package")
        if not 0 < version < 2**31 or not defs.has(step.op, version, domain):
            raise UnsupportedError
        schema = defs.get_schema(step.op, version, domain)
        _check_against(schema, step, attributes)
        settings = {key: _value(x) for key, x in attributes.items() if key not in step.scopes}
        step = replace(step, settings=settings)
        if operator := find(domain, step.op, version):
            return operator.applied(step)
        if not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
            raise UnsupportedError(
                f"opset {version}" if find(domain, step.op, defs.onnx_opset_version()) else ""
            )
        return replace(step, run=_Defined(schema, step, attributes, context))

    def function(
        self, function: FunctionProto, given: Mapping[str, AttributeProto], context: Context
    ) -> Dataflow:
        key = id(function), *((name, x.SerializeToString()) for name, x in given.items())
        if key not in self._bodies:
            arguments = {**{x.name: x for x in function.attribute_proto}, **given}
            inner = Context({**context.opsets, **opsets_of(function)}, arguments, context.inner().depth)
            body = self._bodies[key] = self.program(function.input, function.node, function.output, inner)
            if body.free:
                raise ValueError(
                    f"the function {function.name!r} reads {body.free[0]!r}, which it does not define"
                )
        return self._bodies[key]


def _never(*_: Any) -> None:
    raise AssertionError("a step that was reported as unsupported cannot run")


def _resolved(
    attributes: Iterable[AttributeProto], arguments: Mapping[str, AttributeProto]
) -> dict[str, AttributeProto]:
    found = {x.name: arguments.get(x.ref_attr_name) if x.ref_attr_name else x for x in attributes}
    return {name: x for name, x in found.items() if x is not None and not str(name).startswith("__")}


def _value(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [text.decode(errors="replace") for text in value]
    if attribute.type == AttributeProto.TENSOR:
        return array_of(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _check_against(schema: Any, step: Step, attributes: Mapping[str, AttributeProto]) -> None:
    faults = [
        *(f"has no attribute {key!r}" for key in attributes if key not in schema.attributes),
        *(
            f"needs the attribute {key!r} as {wanted.type.name.lower()}"
            for key, wanted in schema.attributes.items()
            if (attributes[key].type != int(wanted.type) if key in attributes else wanted.required)
        ),
        *(
            f"needs its input {wanted.name!r}"
            for place, wanted in enumerate(schema.inputs)
            if wanted.option.name == "Single" and not any(step.inputs[place : place + 1])
        ),
    ]
    if not schema.min_input <= len(step.inputs) <= schema.max_input and step.op != "Loop":
        faults.append(f"cannot take {len(step.inputs)} inputs")
    if not 1 <= len(step.outputs) <= schema.max_output:
        faults.append(f"cannot give {len(step.outputs)} outputs")
    if faults:
        raise ValueError(f"node {step.name!r}: {step.op} {', and '.join(faults)}")


def _call(*inputs: Any, function: Body) -> tuple[Any, ...]:
    return tuple(function(*inputs, *[None] * (len(function.program.inputs) - len(inputs))))


def _calling(step: Step, body: Dataflow) -> Step:
    fixed = {place for place, name in enumerate(body.inputs) if name not in body.differentiable}
    return replace(step, run=_call, scopes={"function": body}, fixed=fixed)


class _Defined:
    """An op that ONNX defines by a function body, which may depend on the types of the inputs."""

    def __init__(
        self, schema: Any, step: Step, attributes: Mapping[str, AttributeProto], context: Context
    ) -> None:
        defaults = {key: x.default_value for key, x in schema.attributes.items() if x.default_value.type}
        self._node = helper.make_node(step.op, step.inputs, step.outputs, domain=schema.domain)
        for name, attribute in {**defaults, **attributes}.items():
            self._node.attribute.append(attribute)  # a copy, which keeps no model's weights alive
            self._node.attribute[-1].name = name
        self._opsets, self._bodies = context.opsets, dict[Any, Dataflow]()

    def __call__(self, *inputs: Any, **scopes: Body) -> tuple[Any, ...]:
        types = tuple(x.type if isinstance(x, Tensor) else None for x in inputs)
        around = next(iter(scopes.values())).around if scopes else {}
        body = self._bodies.get(types) or self._build(types)
        self._bodies = {types: body}  # the latest, since sizes may be new at every call
        return _call(*inputs, function=Body(body, around))

    def _build(self, types: Sequence[Any]) -> Dataflow:
        opset = self._opsets[self._node.domain]
        schema: Any = defs.get_schema(self._node.op_type, opset, self._node.domain)
        versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
        version = max((v for v in versions if v <= opset), default=min(versions))
        if schema.has_function:
            encoded = schema.get_function_with_opset_version(version)
        else:
            protos = [
                helper.make_tensor_type_proto(code_of(t.dtype), t.shape) if t else TypeProto() for t in types
            ]
            encoded = schema.get_context_dependent_function_with_opset_version(
                version, self._node.SerializeToString(), [proto.SerializeToString() for proto in protos]
            )
        function = FunctionProto.FromString(encoded)
        if not function.node:
            raise ValueError("ONNX defines it for no such inputs and attributes")
        builder, arguments = DataflowBuilder(), {x.name: x for x in self._node.attribute}
        context = Context({**self._opsets, **opsets_of(function)}, arguments)
        body = builder.program(function.input, function.node, function.output, context)
        builder.check()
        # A body need not compute the optional outputs that its node leaves out.
        wanted = [
            own if name != ABSENT else body.outputs[0]
            for own, name in zip(body.outputs, self._node.output, strict=False)
        ]
        return replace(body.part(wanted), inputs=body.inputs)
