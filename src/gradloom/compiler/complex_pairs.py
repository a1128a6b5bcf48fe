"""Arithmetic on complex numbers as arithmetic on their real and imaginary parts, which kernels can do.

A complex value stays *packed* only at the graph's edges, where it is merely moved, and around an op that has
no rule here. Such an op calls back into NumPy.
"""

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.compiler import complex_functions as functions
from gradloom.compiler.complex_functions import Pair
from gradloom.compiler.layouts import only_moves
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, bind_all
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace
from gradloom.ir import DType, IRGraph, Node, Value
from gradloom.ir.types import real_dtype
from gradloom.ops.complex_parts import from_parts
from gradloom.ops.contract import contract_p
from gradloom.ops.rules import zeros_of


def _contract(a: Pair, b: Pair, **settings: Any) -> Pair:
    (rr, ri), (ir, ii) = ([bind(contract_p, x, y, **settings) for y in b] for x in a)
    return Pair(rr - ii, ri + ir)


def _scale(gate: Pair, factor: Pair) -> Pair:
    return functions.choose(functions.is_zero(gate), gate, functions.multiply(gate, factor))


def _cast(x: Pair | Tensor, *, dtype: DType) -> Pair | Tensor:
    if isinstance(x, Tensor):
        x = Pair(x, zeros_of(x))
    if dtype.kind == "b":
        return (x.real != 0) | (x.imag != 0)
    return Pair(*(as_tensor(part, real_dtype(dtype)) for part in x))


_UNARY = "acos acosh asin asinh atan atanh cos cosh exp expm1 log log1p sin sinh sqrt tan tanh"
_RULES: dict[str, Callable[..., Pair | Tensor]] = {
    **{name: getattr(functions, name) for name in _UNARY.split()},
    "cast": _cast,
    "complex": Pair,
    "contract": _contract,
    "divide": functions.divide,
    "equal": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "imag": lambda z: z.imag,
    "log10": lambda z: functions.log(z, 10),
    "log2": lambda z: functions.log(z, 2),
    "multiply": functions.multiply,
    "pow": functions.power,
    "real": lambda z: z.real,
    "scale": _scale,
}
# These treat both parts alike, and never mix them.
_BY_PARTS = frozenset({"add", "cumulative_sum", "negative", "scatter_add", "subtract", "sum", "where"})


def _is_complex(value: Value) -> bool:
    return value.type.dtype.kind == "c"


def has_complex(graph: IRGraph) -> bool:
    return any(_is_complex(value) for node in graph.nodes for value in (*node.inputs, *node.outputs))


class _Splitter:
    def __init__(self) -> None:
        self._whole: dict[Value, Tensor] = {}
        self._pairs: dict[Value, Pair] = {}

    def whole(self, value: Value) -> Tensor:
        if value in self._pairs:
            return from_parts(*self._pairs[value])
        return self._whole[value] if value in self._whole else Tensor.of_value(value)

    def _split(self, value: Value) -> Any:
        if value in self._pairs:
            return self._pairs[value]
        x = self.whole(value)
        return Pair(x.real, x.imag) if _is_complex(value) else x

    def visit(self, node: Node) -> None:
        for value, result in zip(node.outputs, self._results(node), strict=True):
            if isinstance(result, Pair):
                self._pairs[value] = result
            else:
                self._whole[value] = result

    def _results(self, node: Node) -> Sequence[Pair | Tensor]:
        primitive, settings = node.primitive, node.settings
        if any(map(_is_complex, (*node.inputs, *node.outputs))):
            if primitive.name in _RULES:
                return [_RULES[primitive.name](*map(self._split, node.inputs), **settings)]
            if primitive.name in _BY_PARTS or (only_moves(node) and node.inputs[0] in self._pairs):
                operands = list(map(self._split, node.inputs))
                sides = ([x[side] if isinstance(x, Pair) else x for x in operands] for side in (0, 1))
                return [Pair(*(bind_all(primitive, *side, **settings)[0] for side in sides))]
        return bind_all(primitive, *map(self.whole, node.inputs), **settings)


def as_pairs(graph: IRGraph) -> IRGraph:
    splitter, trace = _Splitter(), Trace()
    with trace.active():
        for node in graph.nodes:
            splitter.visit(node)
        outputs = [splitter.whole(value)._value() for value in graph.outputs]
    return IRGraph(graph.inputs, trace.nodes, outputs)
