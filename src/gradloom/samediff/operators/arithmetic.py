"""Elementwise ops, reductions and products."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from gradloom import linalg, nn
from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import whole_numbers
from gradloom.ops import arithmetic, creation, elementary, logic, reduction
from gradloom.ops.elementwise import where
from gradloom.samediff.operators.registry import NativeOp, argument, integers_of, named
from gradloom.samediff.records import NodeRecord, dtype_of

_ALL_AXES = 2**31 - 1


def _namesakes(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    **_namesakes(arithmetic, "abs ceil floor reciprocal round sign square"),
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
        argument(node.flags, 0, False)
        if node.layout == "B"
        else axes is not None and node.dimensions[:1] == [1]
    )
    return _reduced(way, x, node.dimensions if axes is None else whole_numbers(axes), keeps)


def _reduce_named(
    way: Callable[..., Tensor], node: NodeRecord, x: Tensor, axes: Tensor | None = None
) -> Tensor:
    return _reduced(
        way, x, integers_of(node, axes), bool(argument(node.flags, 0, argument(node.floats, 0, 0)))
    )


def reducing(name: str) -> NativeOp:
    return NativeOp(f"reduce_{name}", functools.partial(_reduce, _REDUCTIONS[name]), {1})


def with_scalar(name: str) -> NativeOp:
    return NativeOp(name, lambda node, x: _BINARY[name](x, node.scalar))


def _rectify(way: Callable[..., Tensor], usual: float, node: NodeRecord, x: Tensor) -> Tensor:
    return way(x, argument(node.floats, 0, usual))


for _name, _unary in _UNARY.items():
    named(_name)(functools.partial(lambda way, node, x: way(x), _unary))
for _name, _binary in _BINARY.items():
    named(_name)(functools.partial(lambda way, node, a, b: way(a, b), _binary))
for _name, _rectifier in _RECTIFIERS.items():
    named(_name)(functools.partial(_rectify, *_rectifier))
    _BINARY[_name] = _rectifier[0]
for _name in ("sum", "mean"):
    named(f"reduce_{_name}", fixed={1})(functools.partial(_reduce_named, _REDUCTIONS[_name]))

named("cast", "Cast")(lambda node, x: x if node.layout == "A" else x.astype(dtype_of(node.integers[0])))
named("identity_n", outputs=lambda node: len(node.inputs))(lambda node, *inputs: inputs)
named("log_softmax")(lambda node, x: nn.log_softmax(x, argument(node.integers, 0, -1)))
named("mergeadd", "add_n", "addn")(
    lambda node, first, *others: functools.reduce(arithmetic.add, others, first)
)
named("noop", outputs=0)(lambda node, *inputs: ())
named("softmax")(lambda node, x: nn.softmax(x, argument(node.integers, 0, -1)))


@named("matmul", "mmul", "mMul", "gemm")
def matmul(node: NodeRecord, a: Tensor, b: Tensor) -> Tensor:
    def transposed(x: Tensor, place: int) -> Tensor:
        # 111 is BLAS's "no".
        return x.mT if x.ndim > 1 and argument(node.integers, place, 0) not in (0, 111) else x

    product, alpha = transposed(transposed(a, 0) @ transposed(b, 1), 2), argument(node.floats, 0, 1)
    return product if alpha == 1 else product * alpha


@named("biasadd", "bias_add")
def add_bias(node: NodeRecord, x: Tensor, bias: Tensor) -> Tensor:
    return x + bias.reshape(-1, *[1] * (x.ndim - 2 if argument(node.flags, 0, False) else 0))
