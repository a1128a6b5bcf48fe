"""ONNX nodes as plain objects, which can be compared and tidied before they become a message."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from gradloom.graphs.program import Declared
from gradloom.ir import Array, DType, Type
from gradloom.ir.polynomials import Atom, Size
from gradloom.ir.sizes import is_static
from gradloom.ir.substitution import pinned, sizes_in
from gradloom.ir.types import int64, kind_of
from gradloom.onnx.tensors import NOT_TRAINED, code_of

OPSET, IR_VERSION = 18, 8


@dataclass(eq=False)
class EmittedNode:
    type: str
    inputs: Sequence[str]
    outputs: Sequence[str]
    attributes: dict[str, Any]
    label: str = ""

    @property
    def blocks(self) -> list[Block]:
        return [value for value in self.attributes.values() if isinstance(value, Block)]


@dataclass
class Block:
    """A graph, or a branch or body within one."""

    inputs: dict[str, Declared] = field(default_factory=dict)
    ops: list[EmittedNode] = field(default_factory=list)
    outputs: dict[str, Declared] = field(default_factory=dict)


class Emitter:
    """Names come from a counter, so two runs that emit the same ops also give them the same names."""

    def __init__(self, block: Block, prefix: str = "") -> None:
        self.block, self._numbers, self._prefix = block, itertools.count(), prefix
        self.symbols: list[str] = []  # the value of each, by its number

    def read_symbols(self, names: Iterable[str]) -> None:
        """Take each from the first axis of the block's inputs that has its name."""
        places = {
            size: (name, axis)
            for name, declared in reversed(self.block.inputs.items())
            for axis, size in enumerate(declared.shape or ())
        }
        for name, axis in map(places.__getitem__, names):
            self.symbols.append(self.op("Gather", self.op("Shape", name), self.number(axis)))

    def name(self, stem: str) -> str:
        return f"{stem}#{self._prefix}{next(self._numbers)}"

    def several(self, count: int, type: str, *inputs: str, label: str = "", **attributes: Any) -> list[str]:
        outputs = [self.name(type) for _ in range(count)]
        self.block.ops.append(EmittedNode(type, inputs, outputs, pinned(attributes), label))
        return outputs

    def op(self, type: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, type, *inputs, **attributes)[0]

    def number(self, value: Any, dtype: DType = int64) -> str:
        """A number or a list of them. Run-time sizes are computed from the inputs' shapes."""
        if not sizes_in(value):
            return self.op("Constant", value=np.array(value, dtype))
        if isinstance(value, Size):
            return self._size(value) if dtype == int64 else self.cast(self._size(value), dtype)
        parts = (self.op("Unsqueeze", self.number(x, dtype), self.number([0])) for x in value)
        return self.op("Concat", *parts, axis=0)

    def _size(self, size: Size) -> str:
        def combined(type: str, values: Iterable[str]) -> str:
            return functools.reduce(functools.partial(self.op, type), values)

        def term(atoms: Sequence[Atom], factor: int) -> str:
            return combined(
                "Mul", [*map(self._atom, atoms), *[self.number(factor)] * (factor != 1 or not atoms)]
            )

        return combined("Add", [term(*pair) for pair in size.terms.items()])

    def _atom(self, atom: Atom) -> str:
        if atom.is_symbol:
            return self.symbols[atom.operands[0]]
        a, b = map(self.number, atom.operands)
        if atom.operation == "//":  # Div rounds towards zero
            return self.op("Div", self.op("Sub", a, self.op("Mod", a, b)), b)
        return self.op(atom.operation.capitalize(), a, b)

    def cast(self, x: str, dtype: DType) -> str:
        return self.op("Cast", x, to=code_of(dtype))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        free = [extent for extent in shape if not is_static(extent)]
        if 0 in shape or len(free) > 1:
            return self.op("Reshape", x, self.number(shape), allowzero=1)
        # A runtime can infer more from -1.
        return self.op("Reshape", x, self.number([n if is_static(n) else -1 for n in shape]))

    def zeros(self, type: Type) -> str:
        if is_static(*type.shape):
            return self.constant(np.zeros(*type))
        return self.expand(self.number(0, type.dtype), type.shape)

    def expand(self, x: str, shape: Sequence[int]) -> str:
        return self.op("Expand", x, self.number(shape))

    def iota(self, size: int) -> str:
        return self.op("Range", *map(self.number, (0, size, 1)))

    def constant(self, array: Array) -> str:
        """A fill or a count is emitted as such, so that it can be extended to other sizes."""
        if array.size > 1 and array.tobytes() == array.flat[:1].tobytes() * array.size:
            return self.expand(self.number(array.flat[0], array.dtype), array.shape)
        if array.size > 1 and np.array_equal(array.ravel(), np.arange(array.size)):
            return self.reshape(self.cast(self.iota(array.size), array.dtype), array.shape)
        return self.op("Constant", value=array)

    def nested(
        self, inputs: Iterable[Any], outputs: Iterable[Any], body: Callable[..., Sequence[str]]
    ) -> Block:
        """A block whose values have the dtypes and ranks of the given types."""
        outer, self.block = self.block, Block({self.name("input"): _ranked(type) for type in inputs})
        results = zip(body(*self.block.inputs), outputs, strict=True)
        self.block.outputs = {self.op("Identity", result): _ranked(type) for result, type in results}
        inner, self.block = self.block, outer
        return inner


def _ranked(type: Any) -> Declared:
    return Declared(type.dtype, (None,) * len(type.shape))


def prune(block: Block) -> set[str]:
    """Drop the ops that no output needs, and give the names that are read."""
    needed, live = set(block.outputs), []
    for op in reversed(block.ops):
        if not needed.isdisjoint(op.outputs):
            needed.update(op.inputs, *map(prune, op.blocks))
            live.append(op)
    block.ops = live[::-1]
    return needed


def comparable(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list):
        return tuple(value)
    key: Hashable = id(value) if isinstance(value, Block) else value
    return key


def tidy(block: Block) -> None:
    """Merge repeated ops, and keep an Identity only where an output needs an op of its own."""
    _rename(block, {}, merges=True)
    made, final = {name for op in block.ops if op.type != "Identity" for name in op.outputs}, dict[str, str]()
    for op in [op for op in block.ops if op.type == "Identity"]:
        if op.inputs[0] in made and op.inputs[0] not in final:
            final[op.inputs[0]] = op.outputs[0]
            block.ops.remove(op)
    _rename(block, final, merges=False)
    for inner in (inner for op in block.ops for inner in op.blocks):
        tidy(inner)


def _rename(block: Block, names: dict[str, str], merges: bool) -> None:
    kept, seen = [], dict[Hashable, EmittedNode]()
    for op in block.ops:
        op.inputs, op.outputs = ([names.get(name, name) for name in own] for own in (op.inputs, op.outputs))
        for inner in op.blocks:
            _rename(inner, names, merges=False)
        if not merges or op.outputs[0] in block.outputs or op.type.startswith("Random"):
            kept.append(op)
            continue
        key = op.type, *op.inputs, *((name, comparable(x)) for name, x in op.attributes.items())
        if op.type != "Identity" and seen.setdefault(key, op) is op:
            kept.append(op)
        else:
            names.update(
                zip(op.outputs, op.inputs if op.type == "Identity" else seen[key].outputs, strict=True)
            )
    block.ops = kept


def message_of(block: Block, name: str) -> GraphProto:
    inputs, outputs = (
        [
            helper.make_tensor_value_info(key, code_of(x.dtype), x.shape)
            for key, x in values.items()
            if x.dtype
        ]
        for values in (block.inputs, block.outputs)
    )
    return helper.make_graph(list(map(_node_of, block.ops)), name, inputs, outputs)


def _node_of(op: EmittedNode) -> NodeProto:
    attributes = {key: _attribute_of(x, f"{key} of {op.outputs[0]}") for key, x in op.attributes.items()}
    node = helper.make_node(
        op.type, op.inputs, op.outputs, f"{op.label} {op.outputs[0]}".strip(), **attributes
    )
    if op.type == "Constant" and (value := op.attributes["value"]).ndim and kind_of(value.dtype) == "f":
        node.doc_string = NOT_TRAINED  # else loading could take it for a weight
    return node


def _attribute_of(value: Any, name: str) -> Any:
    if isinstance(value, Block):
        return message_of(value, name)
    return numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
