"""The rules for arithmetic, reductions, products, windows, linear algebra and random bits."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from gradloom import fft, linalg, special
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, bind_all
from gradloom.core.tensor import Tensor
from gradloom.ir import DType
from gradloom.ir.types import is_inexact, uint32, uint64
from gradloom.jaxpr.indexing import padded
from gradloom.jaxpr.interpreter import Rule, rule, rules
from gradloom.linalg.functions import power_by_squaring
from gradloom.ops import arithmetic, cumulative, elementary, logic, reduction, sliding
from gradloom.ops.complex_parts import conj, from_parts, imag, real
from gradloom.ops.contract import Labels, contract
from gradloom.ops.creation import bitcast_p, iota, stop_gradient, zeros_like
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import broadcast_arrays, broadcast_to, concat, moveaxis, stack
from gradloom.ops.orthogonal import adjoint
from gradloom.ops.solving import lu_p, triangular_solve
from gradloom.ops.special import polygamma_p
from gradloom.ops.threefry import threefry_p
from gradloom.ops.window import Slide
from gradloom.transforms.control import scan


def _as_bits(x: Tensor, kind: str) -> Tensor:
    return x.astype(f"{kind}{x.dtype.itemsize}")


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    """With the dividend's sign."""
    size = abs(a) % abs(b)
    return where(a < 0, -size, size)


def _population_count(x: Tensor) -> Tensor:
    x = _as_bits(x, "u").astype(uint64)
    x = x - ((x >> 1) & 0x5555555555555555)
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56


_SAME = "acos acosh asin asinh atan atan2 atanh cos cosh erf erfc exp expm1 log log1p rsqrt sin sinh sqrt"
_POINTWISE: dict[str, Rule] = {
    **{name: getattr(elementary, name) for name in (*_SAME.split(), "tan", "tanh")},
    **{name: getattr(arithmetic, name) for name in ("abs", "ceil", "floor", "pow", "square")},
    **{
        name: getattr(operator, name)
        for name in ("add", "eq", "ge", "gt", "le", "lt", "mul", "ne", "neg", "sub", "xor")
    },
    "add_any": operator.add,
    "and": operator.and_,
    "bessel_i0e": special.i0e,
    "bessel_i1e": special.i1e,
    "cbrt": lambda x: arithmetic.copysign(abs(x) ** (1 / 3), x),
    "clamp": lambda low, x, high: arithmetic.minimum(arithmetic.maximum(x, low), high),
    "complex": lambda *parts: from_parts(*broadcast_arrays(*parts)),
    "conj": conj,
    "copy": lambda x: x,
    "device_put": lambda *operands: operands,
    "digamma": special.digamma,
    "div": lambda a, b: a / b if is_inexact(a.dtype) else (a - _remainder(a, b)) // b,
    "eq_to": lambda a, b: (a == b) | ((a != a) & (b != b)),
    "erf_inv": elementary.erfinv,
    "exp2": lambda x: 2.0**x,
    "igamma": special.gammainc,
    "imag": imag,
    "is_finite": logic.isfinite,
    "le_to": lambda a, b: (a <= b) | (b != b),
    "lgamma": special.gammaln,
    "logistic": elementary.sigmoid,
    "lt_to": lambda a, b: (a < b) | ((a == a) & (b != b)),
    "max": arithmetic.maximum,
    "min": arithmetic.minimum,
    "name": lambda x: x,
    "nextafter": arithmetic.nextafter,
    "not": operator.invert,
    "optimization_barrier": lambda *operands: operands,
    "or": operator.or_,
    "population_count": _population_count,
    "real": real,
    "rem": _remainder,
    "sharding_constraint": lambda x: x,
    "shift_left": operator.lshift,
    "shift_right_arithmetic": lambda x, count: _as_bits(x, "i") >> _as_bits(count, "i"),
    "shift_right_logical": lambda x, count: _as_bits(x, "u") >> _as_bits(count, "u"),
    "sign": arithmetic.sign,
    "stop_gradient": stop_gradient,
}


def _without_parameters(function: Rule) -> Rule:
    return lambda *operands, **_: function(*operands)


rules |= {name: _without_parameters(function) for name, function in _POINTWISE.items()}


@rule("convert_element_type")
def _convert(x: Tensor, *, new_dtype: DType, **_: Any) -> Tensor:
    return (x if np.dtype(new_dtype).kind in "bc" else x.real).astype(new_dtype, copy=False)


@rule("bitcast_convert_type")
def _bitcast(x: Tensor, *, new_dtype: DType) -> Tensor:
    if np.dtype(new_dtype).itemsize != x.dtype.itemsize:
        raise NotImplementedError(f"from_jax: a bitcast must keep its size, got {x.dtype} to {new_dtype}")
    return bind(bitcast_p, x, dtype=np.dtype(new_dtype))


@rule("integer_pow")
def _integer_power(x: Tensor, *, y: int) -> Tensor:
    if y == 0:
        return zeros_like(x) + 1
    result = power_by_squaring(x, abs(y), operator.mul)
    return 1 / result if y < 0 else result


@rule("round")
def _round(x: Tensor, *, rounding_method: Any) -> Tensor:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return arithmetic.round(x)
    whole = arithmetic.trunc(x)
    return where(abs(x - whole) >= 0.5, whole + arithmetic.sign(x), whole)


def _reducing(function: Rule) -> Rule:
    return lambda x, axes, **_: function(x, tuple(map(int, axes)))


rules |= {f"reduce_{name}": _reducing(getattr(reduction, name)) for name in ("max", "min", "prod", "sum")}
rule("argmax")(lambda x, axes, **_: reduction.argmax(x, axes[0]))
rule("argmin")(lambda x, axes, **_: reduction.argmin(x, axes[0]))


def _of_flags(function: Rule) -> Rule:
    def reduce(x: Tensor, axes: Sequence[int], **_: Any) -> Any:
        if x.dtype.kind != "b":
            raise NotImplementedError(f"from_jax: reduce_and and reduce_or need bools, got {x.dtype}")
        return function(x, tuple(axes))

    return reduce


rules |= {"reduce_and": _of_flags(reduction.all), "reduce_or": _of_flags(reduction.any)}


def _by_doubling(combine: Rule, x: Tensor) -> Tensor:
    for power in range((len(x) - 1).bit_length()):
        x = concat([x[: 2**power], combine(x[: -(2**power)], x[2**power :])])
    return x


def _running(along_first: Callable[[Tensor], Tensor]) -> Rule:
    def run(x: Tensor, *, axis: int, reverse: bool) -> Tensor:
        rows = moveaxis(x, axis, 0)
        return moveaxis(along_first(rows[::-1])[::-1] if reverse else along_first(rows), 0, axis)

    return run


rules |= {
    "cumsum": _running(lambda x: cumulative.cumsum(x, 0)),
    "cumprod": _running(lambda x: cumulative.cumprod(x, 0)),
    "cummax": _running(functools.partial(_by_doubling, arithmetic.maximum)),
    "cummin": _running(functools.partial(_by_doubling, arithmetic.minimum)),
    "cumlogsumexp": _running(functools.partial(_by_doubling, elementary.logaddexp)),
}


@rule("dot_general")
def _dot(a: Tensor, b: Tensor, *, dimension_numbers: Any, preferred_element_type: Any, **_: Any) -> Tensor:
    (summed, their_summed), (batch, their_batch) = dimension_numbers
    left = [chr(ord("a") + axis) for axis in range(a.ndim)]
    right = [chr(ord("a") + a.ndim + axis) for axis in range(b.ndim)]
    for mine, theirs in zip((*summed, *batch), (*their_summed, *their_batch), strict=True):
        right[theirs] = left[mine]
    free = [label for label in (*left, *right) if (label in left) != (label in right)]
    labels = Labels("".join(left), "".join(right), "".join([*(left[axis] for axis in batch), *free]))
    dtype = np.dtype(preferred_element_type or a.dtype)
    return contract(as_tensor(a, dtype), as_tensor(b, dtype), labels)


@rule("conv_general_dilated")
def _convolution(x: Tensor, weight: Tensor, **own: Any) -> Tensor:
    of_input, of_weight, of_result = own["dimension_numbers"]
    if own["batch_group_count"] != 1:
        raise NotImplementedError(
            "from_jax: a convolution with batch_group_count; differentiate with gl.grad"
        )
    x, weight, pads = x.transpose(of_input), weight.transpose(of_weight), own["padding"]
    if max(own["lhs_dilation"]) > 1 or np.min(pads) < 0:
        widths = [(*pair, gap - 1) for pair, gap in zip(pads, own["lhs_dilation"], strict=True)]
        x, pads = (
            padded(x, as_tensor(0, x.dtype), padding_config=[(0, 0, 0)] * 2 + widths),
            [(0, 0)] * len(pads),
        )
    settings = zip(weight.shape[2:], own["window_strides"], own["rhs_dilation"], pads, strict=True)
    slides = [Slide(*map(int, (size, stride, gap, *pair))) for size, stride, gap, pair in settings]
    return sliding.convolve(x, weight, slides, own["feature_group_count"]).transpose(
        np.argsort(of_result).tolist()
    )


def _pooling(pool: Callable[[Tensor, Sequence[Slide]], Tensor]) -> Rule:
    def run(x: Tensor, **own: Any) -> Tensor:
        if max(own["base_dilation"], default=1) > 1:
            raise NotImplementedError("from_jax: a reduce_window with base_dilation")
        names = "window_dimensions", "window_strides", "window_dilation", "padding"
        slides = [Slide(*map(int, (*rest, *pair))) for *rest, pair in zip(*map(own.get, names), strict=True)]
        if not (moving := [axis for axis, slide in enumerate(slides) if slide != Slide(1)]):
            return x
        last = list(range(-len(moving), 0))
        x = moveaxis(x, moving, last)
        lead = x.shape[: -len(moving)]
        images = x.reshape((math.prod(lead[:-1]), math.prod(lead[-1:]), *x.shape[len(lead) :]))
        pooled = pool(images, [slides[axis] for axis in moving])
        return moveaxis(pooled.reshape((*lead, *pooled.shape[2:])), last, moving)

    return run


rules |= {
    "reduce_window_max": _pooling(sliding.max_pool),
    "reduce_window_min": _pooling(lambda x, slides: -sliding.max_pool(-x, slides)),
    "reduce_window_sum": _pooling(sliding.sum_pool),
}


@rule("fft")
def _fourier(x: Tensor, *, fft_type: Any, fft_lengths: Sequence[int]) -> Tensor:
    result: Tensor = getattr(fft, f"{fft_type.name.lower()}n")(x, tuple(fft_lengths))
    return result


rule("cholesky")(lambda a: linalg.cholesky(a, check=False))
rule("eigh")(lambda a, lower, **_: linalg.eigh(a if lower else adjoint(a))[::-1])


@rule("qr")
def _qr(a: Tensor, *, pivoting: bool, full_matrices: bool, **_: Any) -> Any:
    if pivoting:
        raise NotImplementedError("from_jax: qr with pivoting")
    return linalg.qr(a, mode="complete" if full_matrices else "reduced")


@rule("svd")
def _svd(a: Tensor, *, full_matrices: bool, compute_uv: bool, **_: Any) -> Any:
    u, values, vh = linalg.svd(a, full_matrices=full_matrices and compute_uv)
    return (values, u, vh) if compute_uv else [values]


@rule("triangular_solve")
def _triangular(a: Tensor, b: Tensor, *, left_side: bool, lower: bool, **own: bool) -> Tensor:
    a = conj(a) if own["conjugate_a"] else a
    if own["transpose_a"] == left_side:
        a, lower = a.mT, not lower
    x = triangular_solve(a, b if left_side else b.mT, lower, own["unit_diagonal"])
    return x if left_side else x.mT


def lu(a: Tensor) -> list[Tensor]:
    """The factors, the row that each step swaps in, and the rows' final order."""
    if a.shape[-1] != a.shape[-2]:
        raise NotImplementedError(f"from_jax: lu needs square matrices, got shape {a.shape}")
    (factors, rows, _), places = bind_all(lu_p, a), iota(a.shape[-1])

    def swap(order: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        place, wanted = step[0], step[1][..., None]
        displaced = where(places == place, order, 0).sum(-1, keepdims=True)
        swapped = where(places == place, wanted, where(order == wanted, displaced, order))
        return swapped, where(order == wanted, places, 0).sum(-1)

    pivots = scan(swap, broadcast_to(places, rows.shape), (places, moveaxis(rows, -1, 0)))[1]
    return [factors, moveaxis(pivots, 0, -1), rows]


@rule("lu_pivots_to_permutation")
def _permutation(pivots: Tensor, *, permutation_size: int) -> Tensor:
    places = iota(permutation_size)

    def swap(order: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        here, there = places == step[0], places == step[1][..., None]
        first, second = (where(own, order, 0).sum(-1, keepdims=True) for own in (here, there))
        return where(here, second, where(there, first, order)), None

    start = broadcast_to(places, (*pivots.shape[:-1], permutation_size))
    order: Tensor = scan(swap, start, (iota(pivots.shape[-1]), moveaxis(pivots, -1, 0)))[0]
    return order


def polygamma(order: Any, x: Tensor) -> Tensor:
    if not isinstance(order, np.ndarray) or order.min() != order.max():
        raise NotImplementedError("from_jax: polygamma needs one constant order")
    return bind(polygamma_p, x, order=int(order.min()))


def words_of(key: Tensor) -> Tensor:
    return stack([key >> 32, key], axis=-1).astype(uint32)


def _hashed(key: Tensor, counter: Tensor) -> Tensor:
    return bind(threefry_p, *broadcast_arrays(key, counter.astype(uint64)))


@rule("random_split")
def _split(key: Tensor, *, shape: Sequence[int]) -> Tensor:
    if not jax.config.jax_threefry_partitionable:
        raise NotImplementedError(
            "from_jax: random keys need jax_threefry_partitionable, which is the default"
        )
    return _hashed(key.reshape((*key.shape, *[1] * len(shape))), iota(math.prod(shape)).reshape(shape))


@rule("random_bits")
def _bits(key: Tensor, *, bit_width: int, shape: Sequence[int]) -> Any:
    bits = _split(key, shape=shape)
    return bits if bit_width == 64 else (bits >> 32) ^ bits


rule("random_seed")(lambda seed, **_: _as_bits(seed, "u"))
rule("random_fold_in")(_hashed)
rule("random_clone")(lambda key: key)
rule("random_unwrap")(words_of)
rule("random_wrap")(lambda words, **_: words[..., 0].astype(uint64) << 32 | words[..., 1].astype(uint64))
