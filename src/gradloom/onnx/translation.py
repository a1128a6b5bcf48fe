"""The IR as ONNX ops: a rule for each primitive that ONNX has, and a decomposition for the others."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.core.dispatch import bind_all
from gradloom.core.narrow import widened
from gradloom.core.scope import closure_of
from gradloom.core.tensor import Tensor
from gradloom.ir import DType, IRGraph, Node, Type, Value, live_nodes
from gradloom.ir.ranges import Range, covering, last
from gradloom.ir.sizes import is_static
from gradloom.ir.types import NARROW, bool_, float32, int64, kind_of, uint64
from gradloom.onnx import integers
from gradloom.onnx.decompositions import DECOMPOSITIONS, max_pool_by_taps, shift, update_by_scatter
from gradloom.onnx.emitting import Block, Emitter
from gradloom.ops.contract import Labels
from gradloom.ops.window import Window

# (translator, node, *the operands' names, **settings) -> the result's name, or a list of them
Rule = Callable[..., Any]

rules: dict[str, Rule] = {}

_SAME_NAMES = (
    "abs acos acosh add asin asinh atan atanh cos cosh equal erf exp floor less log pow round sigmoid sign "
    "sin sinh sqrt tan tanh where"
)
_PLAIN = {
    **{name: name.capitalize() for name in _SAME_NAMES.split()},
    "divide": "Div",
    "less_equal": "LessOrEqual",
    "log1p_exp": "Softplus",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negative": "Neg",
    "subtract": "Sub",
}


class Translator(Emitter):
    """It needs an active trace, on which it records decompositions."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self.missing: set[str] = set()
        self.unexpanded: dict[str, tuple[str, Type]] = {}  # what each broadcast value was made from
        self.flags: dict[str, str] = {}  # the same, for numbers that were bools

    def graph(self, graph: IRGraph, inputs: Sequence[str]) -> list[str]:
        names = dict(zip(graph.inputs, inputs, strict=True))

        def read(value: Value) -> str:
            return names[value] if value.array is None else self.constant(value.array)

        for node in live_nodes(graph.nodes, graph.outputs, effects=False):
            found = self._node(node, list(map(read, node.inputs)))
            names.update(zip(node.outputs, [found] if isinstance(found, str) else found, strict=True))
        return list(map(read, graph.outputs))

    def _node(self, node: Node, inputs: list[str]) -> Any:
        primitive, name = node.primitive, node.primitive.name
        if name != "cast" and not node.graphs and any(x.type.dtype in NARROW for x in node.inputs):
            # Runtimes have few kernels for half precision, but all convert it.
            return self.decomposed(
                lambda *xs, **settings: bind_all(primitive, *map(widened, xs), **settings), node, inputs
            )
        rule = DECOMPOSITIONS.get(name, primitive.definition or primitive.expand)
        if any(value.type.dtype.kind == "c" for value in node.outputs) or not (rule or name in rules):
            self.missing.add(
                "complex numbers" if rule or name in (*rules, "real", "imag", "complex") else name
            )
            return [self.name(name) for _ in node.outputs]
        if not any(value.type.size for value in node.outputs):
            return [self.zeros(value.type) for value in node.outputs]
        is_count = name == "sum" and inputs[0] in self.flags and node.output.type.dtype == int64
        if not is_count and (replacement := integers.replacement(node)):  # a count is exact as it is
            return self.decomposed(replacement, node, inputs)
        if name in rules:
            return rules[name](self, node, *inputs, **node.settings)
        assert rule is not None
        return self.decomposed(rule, node, inputs)

    def decomposed(self, function: Callable[..., Any], node: Node, inputs: Sequence[str]) -> list[str]:
        def results(*operands: Tensor) -> list[Tensor]:
            found = function(*operands, **node.settings)
            pairs = zip(found if isinstance(found, list) else [found], node.outputs, strict=True)
            return [x.astype(value.type.dtype, copy=False) for x, value in pairs]

        return self.graph(closure_of(results, [value.type for value in node.inputs]).graph, inputs)

    def lean(self, inputs: Sequence[str]) -> list[str]:
        """Operands without the broadcasts that ONNX makes by itself. One keeps the full shape."""
        full = next((place for place, name in enumerate(inputs) if name not in self.unexpanded), 0)
        return [
            self.unexpanded[x][0] if x in self.unexpanded and n != full else x for n, x in enumerate(inputs)
        ]


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        rules.update(dict.fromkeys(names, function))
        return function

    return register


rule(*integers.UNCHANGED)(lambda t, node, x, **_: x)
rule(*_PLAIN)(lambda t, node, *inputs: t.op(_PLAIN[node.primitive.name], *t.lean(inputs)))
rule("concat")(lambda t, node, *parts, axis: t.op("Concat", *parts, axis=axis))
rule("cumulative_sum")(lambda t, node, x, axis: t.op("CumSum", x, t.number(axis)))
rule("iota")(lambda t, node, size: t.iota(size))
rule("size")(lambda t, node, size: t.number(size))
rule("reshape")(lambda t, node, x, shape: t.reshape(x, shape))


@rule("cast")
def _cast(t: Translator, node: Node, x: str, *, dtype: DType) -> str:
    result = t.cast(x, dtype)
    if node.inputs[0].type.dtype == bool_:
        t.flags[result] = x
    return result


@rule("transpose")
def _transpose(t: Translator, node: Node, x: str, *, axes: Sequence[int]) -> str:
    return x if list(axes) == sorted(axes) else t.op("Transpose", x, perm=list(axes))


@rule("broadcast")
def _broadcast(t: Translator, node: Node, x: str, *, shape: Sequence[int]) -> str:
    result = t.expand(x, shape)
    t.unexpanded[result] = t.unexpanded.get(x, (x, node.inputs[0].type))
    return result


@rule("slice")
def _slice(t: Translator, node: Node, x: str, *, ranges: Sequence[Range]) -> str:
    whole = covering(node.inputs[0].type.shape)
    cut = {axis: span for axis, span in enumerate(ranges) if span != whole[axis]}
    # Counted from the end, going back can stop before the first element.
    ends = [x.stop if x.step > 0 else last(x) - 1 - whole[axis].stop for axis, x in cut.items()]
    settings = [span.start for span in cut.values()], ends, list(cut), [span.step for span in cut.values()]
    return t.op("Slice", x, *map(t.number, settings)) if cut else x


@rule("update_slice")
def _update_slice(t: Translator, node: Node, x: str, update: str, *, ranges: Sequence[Range]) -> Any:
    whole, part = (value.type for value in node.inputs)
    fill, source = t.unexpanded.get(x, (x, whole))
    if not part.size or not whole.shape:
        return update if part.size else x
    if source.shape or kind_of(whole.dtype) != "f" or any(span.step != 1 for span in ranges):
        return t.decomposed(update_by_scatter, node, [x, update])
    afters = [size - last(span) - 1 for size, span in zip(whole.shape, ranges, strict=True)]
    return t.op("Pad", update, t.number([span.start for span in ranges] + afters), fill)


@rule("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_invert")
def _bitwise(t: Translator, node: Node, *inputs: str) -> str:
    name = node.primitive.name.removeprefix("bitwise_").replace("invert", "not").capitalize()
    return t.op(name if node.output.type.dtype == bool_ else f"Bitwise{name}", *t.lean(inputs))


@rule("bitwise_left_shift", "bitwise_right_shift")
def _shift(t: Translator, node: Node, *inputs: str) -> Any:
    leftwards = "left" in node.primitive.name
    if node.output.type.dtype == uint64:
        return t.op("BitShift", *t.lean(inputs), direction="LEFT" if leftwards else "RIGHT")
    return t.decomposed(functools.partial(shift, leftwards), node, inputs)


@rule("remainder", "floor_divide")
def _divide_down(t: Translator, node: Node, a: str, b: str) -> str:
    dtype = node.output.type.dtype
    zero, wants_rest = t.number(0, dtype), node.primitive.name == "remainder"
    if kind_of(dtype) == "f":
        rest = t.op("Mod", a, b, fmod=1)
        opposed = t.op("Less", t.op("Mul", t.op("Sign", rest), t.op("Sign", b)), zero)
        if wants_rest:
            return t.op("Where", opposed, t.op("Add", rest, b), rest)
        truncated = t.op("Round", t.op("Div", t.op("Sub", a, rest), b))
        floored = t.op("Sub", truncated, t.cast(opposed, dtype))
        return t.op("Where", t.op("Equal", b, zero), t.op("Div", a, b), floored)
    # A runtime traps on dividing by 0, and the lowest number by -1. So divide by 1 there, and multiply after.
    traps = t.op("Equal", b, zero)
    if dtype.kind == "i":
        traps = t.op("Or", traps, t.op("Equal", b, t.number(-1, dtype)))
    one = t.number(1, dtype)
    change = t.op("Mul", t.op("Sub", one, b), t.cast(traps, dtype))
    divisor = t.op("Add", b, change)
    if wants_rest:
        return t.op("Mod", a, divisor)
    truncated = t.op("Div", a, divisor)
    inexact = t.op("Not", t.op("Equal", t.op("Mul", truncated, divisor), a))
    rounded_up = t.op("And", inexact, t.op("Xor", t.op("Less", a, zero), t.op("Less", divisor, zero)))
    return t.op("Mul", t.op("Sub", truncated, t.cast(rounded_up, dtype)), t.op("Sub", one, change))


@rule("threefry")
def _random_bits(t: Translator, node: Node, key: str, counter: str) -> str:
    """The runtime's own generator stands in: the numbers differ, and their distribution does not."""
    like = t.expand(t.number(0, float32), node.output.type.shape)
    quarters = [t.cast(t.op("RandomUniformLike", like, high=2.0**16), uint64) for _ in range(4)]
    shifted = [
        t.op("BitShift", x, t.number(16 * n, uint64), direction="LEFT") for n, x in enumerate(quarters)
    ]
    return functools.reduce(lambda a, b: t.op("BitwiseOr", a, b), shifted)


@rule("sum", "prod", "max", "min")
def _reduce(t: Translator, node: Node, x: str, *, axes: Sequence[int]) -> str:
    return t.op(f"Reduce{node.primitive.name.capitalize()}", x, t.number(axes), keepdims=0) if axes else x


@rule("argsort")
def _argsort(t: Translator, node: Node, x: str, *, count: int, descending: bool) -> str:
    return t.several(2, "TopK", x, t.number([count]), largest=int(descending))[1]


@rule("check_range")
def _check_range(t: Translator, node: Node, x: str, *, low: int, high: int, message: str, **_: Any) -> str:
    """A lookup past a table's end is the one error that every runtime raises. The node's name says why."""
    outside = t.op("Or", t.op("Less", x, t.number(low)), t.op("GreaterOrEqual", x, t.number(high)))
    return t.op(
        "Add",
        x,
        t.op(
            "Gather",
            t.number([0]),
            t.cast(outside, int64),
            label=re.sub(r"\{=.*?\}", "?", message).format("?"),
        ),
    )


def _clamped(t: Translator, indices: str, table: Value) -> str:
    return t.op("Clip", indices, t.number(0), t.number(table.type.shape[0] - 1))


@rule("take")
def _take(t: Translator, node: Node, table: str, indices: str) -> str:
    if not node.inputs[0].type.size:
        return t.zeros(node.output.type)
    return t.op("Gather", table, _clamped(t, indices, node.inputs[0]))


_SCATTERS = {
    "scatter": "none",
    "scatter_add": "add",
    "scatter_prod": "mul",
    "scatter_max": "max",
    "scatter_min": "min",
}


@rule(*_SCATTERS)
def _scatter(t: Translator, node: Node, table: str, indices: str, rows: str) -> str:
    """By elements, since ONNX Runtime's ScatterND races on repeated indices."""
    shape, count = node.output.type.shape, node.inputs[1].type.size
    width, reduction = math.prod(shape[1:]), _SCATTERS[node.primitive.name]
    places = t.expand(t.reshape(_clamped(t, indices, node.inputs[0]), (count, 1)), (count, width))
    flat = t.reshape(table, (shape[0], width)), places, t.reshape(rows, (count, width))
    return t.reshape(t.op("ScatterElements", *flat, reduction=reduction), shape)


@rule("contract")
def _contract(t: Translator, node: Node, a: str, b: str, *, labels: Labels) -> str:
    extents = labels.extents(*(value.type.shape for value in node.inputs))

    def grouped(x: str, own: str, groups: Sequence[str]) -> str:
        x = _transpose(t, node, x, axes=[own.index(label) for label in "".join(groups)])
        merged = [math.prod(extents[label] for label in group) for group in groups]
        return x if all(len(group) == 1 for group in groups) else t.reshape(x, merged)

    rows = [*labels.rows] if labels.rows and not labels.batch else [labels.rows]
    left = grouped(a, labels.a, [*labels.batch, *rows, labels.summed])
    product = t.op("MatMul", left, grouped(b, labels.b, [*labels.batch, labels.summed, labels.columns]))
    order = labels.batch + labels.rows + labels.columns
    if any(len(group) != 1 for group in (*rows, labels.columns)):
        product = t.reshape(product, [extents[label] for label in order])
    return str(_transpose(t, node, product, axes=[order.index(label) for label in labels.result]))


def _geometry(window: Window) -> dict[str, list[int]]:
    sizes, strides, dilations, befores, afters = map(list, zip(*window, strict=True))
    return {"kernel_shape": sizes, "strides": strides, "dilations": dilations, "pads": befores + afters}


@rule("conv2d")
def _convolve(t: Translator, node: Node, x: str, weight: str, *, window: Window, groups: int) -> str:
    return t.op("Conv", x, weight, group=groups, **_geometry(window))


@rule("conv2d_input_gradient")
def _convolve_transposed(
    t: Translator, node: Node, y: str, weight: str, *, size: Sequence[int], window: Window, groups: int
) -> str:
    unreached = [
        (s.before + extent + s.after - s.reach) % s.stride for s, extent in zip(window, size, strict=True)
    ]
    if is_static(*unreached):
        return t.op("ConvTranspose", y, weight, group=groups, output_padding=unreached, **_geometry(window))
    most = [slide.stride - 1 for slide in window]
    larger = t.op("ConvTranspose", y, weight, group=groups, output_padding=most, **_geometry(window))
    return t.op("Slice", larger, *map(t.number, ([0, 0], list(size), [2, 3])))


@rule("max_pool2d")
def _max_pool(t: Translator, node: Node, x: str, *, window: Window) -> list[str]:
    best, winner = t.decomposed(max_pool_by_taps, node, [x])
    (shape, dtype), pooled = node.inputs[0].type, node.output.type.shape
    if kind_of(dtype) == "f" and all(max(slide.before, slide.after) < slide.size for slide in window):
        images = x if len(shape) == 4 else t.reshape(x, (math.prod(shape[:-2]), 1, *shape[-2:]))
        best = t.op("MaxPool", images, **_geometry(window))
        best = best if len(shape) == 4 else t.reshape(best, pooled)
    return [best, winner]
