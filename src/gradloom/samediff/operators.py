"""libnd4j's ops, in Gradloom's. Each takes its node, then its inputs."""

import functools
import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom import linalg, nn
from gradloom.core.dispatch import bind, constant
from gradloom.core.tensor import Function, Tensor
from gradloom.graphs.evaluation import needed, whole_numbers
from gradloom.ir.types import float32, int32, int64
from gradloom.ops import arithmetic, creation, elementary, logic, manipulation, patterns, reduction, sliding
from gradloom.ops.elementwise import where
from gradloom.ops.gather import as_rows, checked, scatter_p, take
from gradloom.ops.window import Slide
from gradloom.samediff.numbering import LEGACY, NAMED_TYPE, name_hash
from gradloom.samediff.records import NodeRecord, dtype_of

_ALL_AXES = 2**31 - 1


class NativeOp(NamedTuple):
    name: str
    function: Callable[..., Any]
    fixed: Collection[int] = ()  # the inputs that hold axes, sizes or indices

    def takes(self, count: int) -> bool:
        try:
            inspect.signature(self.function).bind(*[None] * (count + 1))
        except TypeError:
            return False
        return True

    def run(self, node: NodeRecord, *inputs: Tensor) -> tuple[Tensor, ...]:
        found = self.function(node, *inputs)
        results = found if isinstance(found, tuple) else (found,)
        # Layout A knows only floats, even for truth values and sizes.
        return tuple(x.astype(float32) if node.layout == "A" and x.dtype.kind != "f" else x for x in results)


NAMED: dict[str, NativeOp] = {}


def named(*names: str, fixed: Collection[int] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        NAMED.update(dict.fromkeys(names, NativeOp(names[0], function, fixed)))
        return function

    return register


def find(node: NodeRecord) -> NativeOp | None:
    if node.type == NAMED_TYPE[node.layout]:
        return _by_hash().get(node.number)
    family, name = LEGACY.get((node.layout, node.type, node.number), (None, ""))
    if family == "reduce":
        return NativeOp(f"reduce_{name}", functools.partial(_reduce, _REDUCTIONS[name]), {1})
    if family == "scalar":
        return NativeOp(name, lambda node, x: _BINARY[name](x, node.scalar))
    return NAMED.get(name)


@functools.cache
def _by_hash() -> dict[int, NativeOp]:
    return {name_hash(name): operator for name, operator in NAMED.items()}


def _at(values: Sequence[Any], place: int, default: Any) -> Any:
    return values[place] if place < len(values) else default


def _listed(node: NodeRecord, given: Tensor | None) -> list[int]:
    """Integers that come as an input, or else as arguments."""
    return node.integers if given is None else whole_numbers(given)


def _namesakes(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **_namesakes(arithmetic, "abs ceil floor reciprocal sign square"),
    **_namesakes(elementary, "acos asin atan cos cosh erf exp expm1 log log1p rsqrt sigmoid"),
    **_namesakes(elementary, "sin sinh sqrt tan tanh"),
    **_namesakes(logic, "isfinite isinf isnan"),
    "boolean_not": logic.logical_not,
    "identity": lambda x: x,
    "neg": arithmetic.negative,
    "softplus": elementary.log1p_exp,
    "softsign": lambda x: x / (1 + abs(x)),
    "stop_gradient": creation.stop_gradient,
    "swish": nn.silu,
}
_BINARY: dict[str, Callable[[Tensor, Any], Tensor]] = {
    **_namesakes(arithmetic, "add maximum minimum multiply subtract"),
    **_namesakes(logic, "greater greater_equal less less_equal"),
    **{f"boolean_{name}": getattr(logic, f"logical_{name}") for name in ("and", "or", "xor")},
    "Pow": arithmetic.pow,
    "divide": arithmetic.divide_as_in_c,
    "equals": logic.equal,
    "floordiv": arithmetic.floor_divide,
    "floormod": arithmetic.remainder,
    "not_equals": logic.not_equal,
    "realdiv": arithmetic.divide_as_in_c,
    "reversedivide": lambda a, b: arithmetic.divide_as_in_c(b, a),
    "reversesubtract": lambda a, b: arithmetic.subtract(b, a),
    "squaredsubtract": lambda a, b: (a - b) ** 2,
}
# Their number is the floor or the slope: a legacy op's scalar operand, or a named op's float argument.
_RECTIFIERS: dict[str, tuple[Callable[[Tensor, Any], Tensor], float]] = {
    "relu": (lambda x, floor: where(x <= floor, floor, x), 0),
    "relu6": (lambda x, floor: nn.hardtanh(x, floor, 6), 0),
    "lrelu": (nn.leaky_relu, 0.01),
    "elu": (nn.elu, 1),
}
_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    **_namesakes(reduction, "all any max mean min prod sum"),
    "norm1": lambda x, axes, keepdims: abs(x).sum(axes, keepdims=keepdims),
    "norm2": lambda x, axes, keepdims: linalg.vector_norm(x, axis=axes, keepdims=keepdims),
}


def _reduced(way: Callable[..., Tensor], x: Tensor, axes: Sequence[int], keeps: bool) -> Tensor:
    found = way(x, None if not axes or _ALL_AXES in axes else axes, keepdims=keeps)
    return found.astype(x.dtype, copy=False) if found.dtype.kind in "iu" else found


def _reduce(way: Callable[..., Tensor], node: NodeRecord, x: Tensor, axes: Tensor | None = None) -> Tensor:
    keeps = (
        _at(node.flags, 0, False) if node.layout == "B" else axes is not None and node.dimensions[:1] == [1]
    )
    return _reduced(way, x, node.dimensions if axes is None else whole_numbers(axes), keeps)


def _reduce_named(
    way: Callable[..., Tensor], node: NodeRecord, x: Tensor, axes: Tensor | None = None
) -> Tensor:
    return _reduced(way, x, _listed(node, axes), bool(_at(node.flags, 0, _at(node.floats, 0, 0))))


def _rectify(way: Callable[..., Tensor], usual: float, node: NodeRecord, x: Tensor) -> Tensor:
    return way(x, _at(node.floats, 0, usual))


for _name, _unary in _UNARY.items():
    named(_name)(functools.partial(lambda way, node, x: way(x), _unary))
for _name, _binary in _BINARY.items():
    named(_name)(functools.partial(lambda way, node, a, b: way(a, b), _binary))
for _name, _rectifier in _RECTIFIERS.items():
    named(_name)(functools.partial(_rectify, *_rectifier))
    _BINARY[_name] = _rectifier[0]
for _name in ("sum", "mean"):
    named(f"reduce_{_name}", fixed={1})(functools.partial(_reduce_named, _REDUCTIONS[_name]))

named("assign", fixed={0})(lambda node, x, new: manipulation.broadcast_to(new, x.shape).astype(x.dtype))
named("cast", "Cast")(lambda node, x: x if node.layout == "A" else x.astype(dtype_of(node.integers[0])))
named("identity_n")(lambda node, *inputs: inputs)
named("log_softmax")(lambda node, x: nn.log_softmax(x, _at(node.integers, 0, -1)))
named("mergeadd", "add_n", "addn")(
    lambda node, first, *others: functools.reduce(arithmetic.add, others, first)
)
named("noop")(lambda node, *inputs: ())
named("ones_as", fixed={0})(lambda node, x: creation.ones_like(x))
named("rank", fixed={0})(lambda node, x: constant(np.array(x.ndim, int32)))
named("shape_of", "shape", fixed={0})(lambda node, x: constant(np.array(x.shape, int64)))
named("size", fixed={0})(lambda node, x: constant(np.array(x.size, int64)))
named("softmax")(lambda node, x: nn.softmax(x, _at(node.integers, 0, -1)))
named("stack", "pack", "Pack")(lambda node, *parts: manipulation.stack(parts, _at(node.integers, 0, 0)))
named("zeros_as", "zeroslike", "zeros_like", fixed={0})(lambda node, x: creation.zeros_like(x))


@named("matmul", "mmul", "mMul", "gemm")
def matmul(node: NodeRecord, a: Tensor, b: Tensor) -> Tensor:
    def transposed(x: Tensor, place: int) -> Tensor:
        # 111 is BLAS's "no".
        return x.mT if x.ndim > 1 and _at(node.integers, place, 0) not in (0, 111) else x

    product, alpha = transposed(transposed(a, 0) @ transposed(b, 1), 2), _at(node.floats, 0, 1)
    return product if alpha == 1 else product * alpha


@named("biasadd", "bias_add")
def add_bias(node: NodeRecord, x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.reshape(-1, *[1] * (x.ndim - 2 if _at(node.flags, 0, False) else 0))


@named("permute", "transpose", fixed={1})
def permute(node: NodeRecord, x: Tensor, axes: Tensor | None = None) -> Tensor:
    if node.layout == "A" and node.integers:
        return x.transpose(node.integers)
    return x.transpose(_listed(node, axes) or None)


@named("reshape", fixed={1})
def reshape(node: NodeRecord, x: Tensor, shape: Tensor | None = None) -> Tensor:
    """The first integer may be a letter that gives the order, negated in layout B."""
    letter = _at(node.integers, 0, 0) * (1 if node.layout == "A" else -1)
    listed = node.integers[1:] if letter in (ord("c"), ord("f")) else node.integers
    sizes = listed if shape is None else whole_numbers(shape)
    return x.T.reshape(sizes[::-1]).T if letter == ord("f") else x.reshape(sizes)


@named("expand_dims", fixed={1})
def expand_dims(node: NodeRecord, x: Tensor, axis: Tensor | None = None) -> Tensor:
    return manipulation.expand_dims(x, (node.integers or _listed(node, axis))[0])


@named("squeeze", fixed={1})
def squeeze(node: NodeRecord, x: Tensor, axes: Tensor | None = None) -> Tensor:
    return x.squeeze(
        [axis for axis in node.integers or _listed(node, axes) or range(x.ndim) if x.shape[axis] == 1]
    )


@named("tile", fixed={1})
def tile(node: NodeRecord, x: Tensor, repeats: Tensor | None = None) -> Tensor:
    return patterns.tile(x, node.integers if len(node.integers) >= x.ndim else _listed(node, repeats))


@named("concat", "concat_v2", "concatv2")
def concat(node: NodeRecord, *inputs: Tensor) -> Tensor:
    parts, axes = (
        (inputs[:-1], whole_numbers(inputs[-1])) if _at(node.flags, 0, False) else (inputs, node.integers)
    )
    vectors = [x if x.ndim else x[None] for x in parts]
    return manipulation.concat([x for x in vectors if x.size] or vectors, axes[0])


@named("range", fixed={0, 1, 2})
def evenly_spaced(node: NodeRecord, *inputs: Tensor) -> Tensor:
    arguments = node.integers or node.floats
    if arguments and (node.layout == "A" or not inputs):
        return creation.arange(*arguments)
    return creation.arange(*(needed(x).item() for x in inputs)).astype(inputs[0].dtype)


@named("gather", fixed={1, 2})
def gather(node: NodeRecord, x: Tensor, indices: Tensor | None = None, axis: Tensor | None = None) -> Tensor:
    return take(
        x, node.integers[1:] if indices is None else indices.astype(int64), _at(_listed(node, axis), 0, 0)
    )


@named("slice", fixed={1, 2})
def slice_by_sizes(
    node: NodeRecord, x: Tensor, starts: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    numbers = node.integers if sizes is None else whole_numbers(starts) + whole_numbers(sizes)
    pairs = zip(numbers[: x.ndim], numbers[x.ndim :], strict=True)
    return x[tuple(slice(start, None if size == -1 else start + size) for start, size in pairs)]


@named("strided_slice", "stridedslice", fixed={1, 2, 3})
def strided_slice(node: NodeRecord, x: Tensor, *bounds: Tensor) -> Tensor:
    (no_start, ellipsis, no_end, new_axis, shrink), listed = node.integers[:5], node.integers[5:]
    columns = np.reshape(listed, (3, -1)).tolist() if listed else [whole_numbers(bound) for bound in bounds]

    def item(bit: int, start: int, end: int, step: int = 1) -> Any:
        if ellipsis & bit:
            return ...
        if new_axis & bit:
            return None
        if shrink & bit:
            return start
        return slice(None if no_start & bit else start, None if no_end & bit else end, step)

    return x[tuple(item(1 << axis, *span) for axis, span in enumerate(zip(*columns, strict=True)))]


@named("pad", fixed={1})
def pad(node: NodeRecord, x: Tensor, widths: Tensor, fill: Tensor | None = None) -> Tensor:
    mode = {0: "constant", 1: "reflect", 2: "symmetric"}[_at(node.integers, 0, 0)]
    value = _at(node.floats, 0, 0) if fill is None else fill.reshape(())
    return patterns.pad(x, np.reshape(whole_numbers(widths), (x.ndim, 2)), mode, constant_values=value)


@named("scatter_nd_update", fixed={1})
def update_at(node: NodeRecord, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    columns = manipulation.unstack(indices.astype(int64), axis=-1)
    places = [
        checked("scatter_nd_update", column, axis, x.shape[axis]) for axis, column in enumerate(columns)
    ]
    return bind(scatter_p, *as_rows("scatter_nd_update", x, places), updates.astype(x.dtype)).reshape(x.shape)


@named("select", fixed={0})
def select(node: NodeRecord, condition: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return where(
        condition.reshape(*condition.shape, *[1] * (if_true.ndim - condition.ndim)), if_true, if_false
    )


def _over_images(
    node: NodeRecord,
    x: Tensor,
    format_place: int,
    sizes: Sequence[int],
    way: Callable[[Tensor, list[Slide]], Tensor],
) -> Tensor:
    """The integers are the kernel's sizes, strides, pads and dilations, and whether to pad as needed."""
    numbers, channels_last = node.integers, _at(node.integers, format_place, 0)
    x = x.transpose(0, 3, 1, 2) if channels_last else x
    slides = list(map(Slide, sizes, numbers[2:4], numbers[6:8], numbers[4:6], numbers[4:6]))
    y = way(x, list(map(sliding.padded_to_cover, slides, x.shape[2:])) if numbers[8] else slides)
    return y.transpose(0, 2, 3, 1) if channels_last else y


@named("conv2d")
def convolve(node: NodeRecord, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    stored = _at(node.integers, 10, 0) if node.layout == "B" else int(not _at(node.integers, 9, 0))
    filters = weight.transpose({0: (3, 2, 0, 1), 1: (0, 1, 2, 3), 2: (0, 3, 1, 2)}[stored])

    def filtered(x: Tensor, slides: list[Slide]) -> Tensor:
        y = sliding.convolve(x, filters, slides)
        return y if bias is None else y + bias.reshape(len(filters), 1, 1)

    sizes = [
        size if size > 0 else own for size, own in zip(node.integers[:2], filters.shape[2:], strict=True)
    ]
    return _over_images(node, x, 9, sizes, filtered)


@named("maxpool2d", "maxpool", "MaxPool", "MaxPool2D")
def max_pool(node: NodeRecord, x: Tensor) -> Tensor:
    return _over_images(node, x, 10, node.integers[:2], sliding.max_pool)


@named("avgpool2d", "avgpool", "AvgPool", "AvgPool2D")
def average_pool(node: NodeRecord, x: Tensor) -> Tensor:
    def averaged(x: Tensor, slides: list[Slide]) -> Tensor:
        return sliding.average_pool(x, slides, slides if _at(node.integers, 9, 0) else ())

    return _over_images(node, x, 10, node.integers[:2], averaged)
