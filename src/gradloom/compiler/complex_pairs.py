"""Arithmetic on complex numbers as arithmetic on their real and imaginary parts, which kernels can do.

A complex value stays *packed* only at the graph's edges, where it is merely moved, and around an op that has
no rule here. Such an op calls back into NumPy.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradloom.compiler.layouts import only_moves
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, bind_all
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace
from gradloom.ir import DType, IRGraph, Node, Value
from gradloom.ir.primitive import registry
from gradloom.ir.types import real_dtype
from gradloom.ops.arithmetic import copysign
from gradloom.ops.complex_parts import from_parts
from gradloom.ops.elementary import atan2, cos, exp, hypot, log, sin
from gradloom.ops.elementwise import where
from gradloom.ops.logic import isfinite
from gradloom.ops.rules import zeros_of


class _Pair(NamedTuple):
    real: Tensor
    imag: Tensor


def _product(name: str, a: _Pair, b: _Pair, **settings: Any) -> _Pair:
    (rr, ri), (ir, ii) = ([bind(registry[name], x, y, **settings) for y in b] for x in a)
    return _Pair(rr - ii, ri + ir)


def _scale(gate: _Pair, factor: _Pair) -> _Pair:
    is_zero = (gate.real == 0) & (gate.imag == 0)
    return _Pair(
        *(where(is_zero, *own) for own in zip(gate, _product("multiply", gate, factor), strict=True))
    )


def _divide(a: _Pair, b: _Pair) -> _Pair:
    """By Smith's method, as NumPy does, so that no square overflows."""
    is_flat, is_zero = abs(b.real) >= abs(b.imag), (b.real == 0) & (b.imag == 0)
    larger, smaller = where(is_flat, b.real, b.imag), where(is_flat, b.imag, b.real)
    ratio = smaller / larger
    factor = 1 / (larger + smaller * ratio)
    real = where(is_flat, a.real + a.imag * ratio, a.real * ratio + a.imag) * factor
    imag = where(is_flat, a.imag - a.real * ratio, a.imag * ratio - a.real) * factor
    return _Pair(where(is_zero, a.real / 0, real), where(is_zero, a.imag / 0, imag))


def _exp(z: _Pair) -> _Pair:
    root, has_angle = exp(z.real / 2), isfinite(z.imag)  # a part may be finite where the size is not
    real = where((abs(z.real) == math.inf) & ~has_angle, root, root * cos(z.imag) * root)
    imag = where((z.real == -math.inf) & ~has_angle, copysign(root, z.imag), root * sin(z.imag) * root)
    return _Pair(real, where(z.imag == 0, z.imag, imag))


def _cast(x: _Pair | Tensor, *, dtype: DType) -> _Pair | Tensor:
    if isinstance(x, Tensor):
        x = _Pair(x, zeros_of(x))
    if dtype.kind == "b":
        return (x.real != 0) | (x.imag != 0)
    return _Pair(*(as_tensor(part, real_dtype(dtype)) for part in x))


_RULES: dict[str, Callable[..., _Pair | Tensor]] = {
    "cast": _cast,
    "complex": _Pair,
    "contract": lambda a, b, **settings: _product("contract", a, b, **settings),
    "divide": _divide,
    "equal": lambda a, b: (a.real == b.real) & (a.imag == b.imag),
    "exp": _exp,
    "imag": lambda z: z.imag,
    "log": lambda z: _Pair(log(hypot(*z)), atan2(z.imag, z.real)),
    "multiply": lambda a, b: _product("multiply", a, b),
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
        self._pairs: dict[Value, _Pair] = {}

    def whole(self, value: Value) -> Tensor:
        if value in self._pairs:
            return from_parts(*self._pairs[value])
        return self._whole[value] if value in self._whole else Tensor.of_value(value)

    def _split(self, value: Value) -> Any:
        if value in self._pairs:
            return self._pairs[value]
        x = self.whole(value)
        return _Pair(x.real, x.imag) if _is_complex(value) else x

    def visit(self, node: Node) -> None:
        for value, result in zip(node.outputs, self._results(node), strict=True):
            if isinstance(result, _Pair):
                self._pairs[value] = result
            else:
                self._whole[value] = result

    def _results(self, node: Node) -> Sequence[_Pair | Tensor]:
        primitive, settings = node.primitive, node.settings
        if any(map(_is_complex, (*node.inputs, *node.outputs))):
            if primitive.name in _RULES:
                return [_RULES[primitive.name](*map(self._split, node.inputs), **settings)]
            if primitive.name in _BY_PARTS or (only_moves(node) and node.inputs[0] in self._pairs):
                operands = list(map(self._split, node.inputs))
                sides = ([x[side] if isinstance(x, _Pair) else x for x in operands] for side in (0, 1))
                return [_Pair(*(bind_all(primitive, *side, **settings)[0] for side in sides))]
        return bind_all(primitive, *map(self.whole, node.inputs), **settings)


def as_pairs(graph: IRGraph) -> IRGraph:
    splitter, trace = _Splitter(), Trace()
    with trace.active():
        for node in graph.nodes:
            splitter.visit(node)
        outputs = [splitter.whole(value)._value() for value in graph.outputs]
    return IRGraph(graph.inputs, trace.nodes, outputs)
