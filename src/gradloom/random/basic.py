"""Draws that take a fixed number of random bits."""

import functools
import math
from typing import Any, cast

import numpy as np

from gradloom.core.checks import check_option, check_probability, require
from gradloom.core.convert import as_tensor, is_scalar, promote
from gradloom.core.narrow import widened
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import DType, Shape
from gradloom.ir.polynomials import as_index
from gradloom.ir.types import (
    NARROW,
    as_dtype,
    computed_dtype,
    default_float,
    float32,
    int64,
    kind_of,
    promote_types,
)
from gradloom.ops.arguments import ShapeLike, as_shape, common_shape
from gradloom.ops.creation import device_for
from gradloom.ops.elementary import cos, log, sqrt
from gradloom.ops.elementwise import where
from gradloom.ops.gather import take
from gradloom.ops.generator import draw_bits
from gradloom.ops.sorting import argsort
from gradloom.ops.threefry import unit_interval


def numpy_generator() -> np.random.Generator:
    """For work that NumPy does outside compiled code, such as wiring. It follows `seed`."""
    return np.random.default_rng(int(randint((), 2**63 - 1)))


def unit_draws(shape: Shape, dtype: DType, device: str | None) -> Tensor:
    return cast(Tensor, unit_interval(draw_bits(shape, device), dtype))


def draw_shape(name: str, shape: ShapeLike, *parameters: TensorLike) -> Shape:
    """The shape of the result, so that elements with parameters of their own never share a draw."""
    return common_shape(
        name, as_shape(name, shape), *(() if is_scalar(x) else np.shape(x) for x in parameters)
    )


def comparable(parameter: TensorLike) -> Any:
    """A number as it is, so that checking it costs compiled code nothing."""
    return parameter if is_scalar(parameter) else as_tensor(parameter)


def float_dtype(name: str, dtype: Any, *parameters: TensorLike) -> DType:
    """The one that is asked for, or else that of the parameters."""
    if dtype is None:
        own = [as_tensor(x).dtype for x in parameters if not is_scalar(x)]
        floats = [found for found in own if kind_of(found) == "f"]
        return functools.reduce(promote_types, floats) if floats else default_float()
    found = as_dtype(dtype)
    if kind_of(found) != "f":
        raise TypeError(f"{name}: expected a floating-point dtype, got {found}; randint draws integers")
    return found


@beside_operands
def uniform(
    shape: ShapeLike = (),
    low: TensorLike = 0.0,
    high: TensorLike = 1.0,
    dtype: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Uniform between `low` and `high`."""
    dtype = float_dtype("uniform", dtype, low, high)
    for bound in map(comparable, (low, high)):
        check_option("uniform", "finite bounds", abs(bound) < math.inf, low, high)
    low, high = as_tensor(low, computed_dtype(dtype)), as_tensor(high, computed_dtype(dtype))
    unit = unit_draws(draw_shape("uniform", shape, low, high), dtype, device)
    draws = as_tensor((unit * (high / 2 - low / 2) + low / 2) * 2, dtype)  # halved, lest the span overflow
    return where(draws == high, as_tensor(low, dtype), draws) if dtype in NARROW else draws


@beside_operands
def normal(
    shape: ShapeLike = (),
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    dtype: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Normally distributed, by the Box-Muller transform."""
    dtype = float_dtype("normal", dtype, mean, std)
    spread = comparable(std)  # NaN, as from a model that diverged, goes on into the result
    check_option("normal", "a standard deviation of zero or more", (spread >= 0) | (spread != spread), std)
    wide = computed_dtype(dtype)  # a narrow float's few digits would cut off the tails
    mean, std = as_tensor(mean, wide), as_tensor(std, wide)
    shape = draw_shape("normal", shape, mean, std)
    radius = sqrt(-2 * log(1 - unit_draws(shape, wide, device)))
    return as_tensor(radius * cos(math.tau * unit_draws(shape, wide, device)) * std + mean, dtype)


@beside_operands
def bernoulli(shape: ShapeLike = (), p: TensorLike = 0.5, *, device: str | None = None) -> Tensor:
    """Bools that are true with probability `p`."""
    check_probability("bernoulli", "a probability", comparable(p))
    return unit_draws(draw_shape("bernoulli", shape, p), float32, device) < p


def randint(
    shape: ShapeLike, low: int, high: int | None = None, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    """Integers from `low` up to, but not including, `high`. Given one bound, from 0 up to it."""
    if isinstance(high, tuple | list):
        raise TypeError(f"randint: expected (shape, low, high), got {high} as high; the shape comes first")
    low, high = (0, as_index(low)) if high is None else (as_index(low), as_index(high))
    dtype = as_dtype(int64 if dtype is None else dtype)
    if dtype.kind not in "iu":
        raise TypeError(f"randint: expected an integer dtype, got {dtype}")
    if not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
        raise ValueError(f"randint: expected low < high within the range of {dtype}, got {low} and {high}")
    bits = draw_bits(as_shape("randint", shape), device)
    # The remainder favours some values by at most (high - low) / 2**64.
    return (
        (bits % (high - low) if high - low < 2**64 else bits) + (low if low >= 0 else low % 2**64)
    ).astype(dtype)


def categorical(shape: ShapeLike, logits: TensorLike) -> Tensor:
    """Classes drawn from the softmax of the last axis. The other axes of `logits` broadcast to `shape`."""
    (scores,), shape = promote(logits, floating=True), as_shape("categorical", shape)
    if not scores.ndim or common_shape("categorical", scores.shape[:-1], shape) != shape:
        raise ValueError(
            f"categorical: expected the shape of the draws first, such as {scores.shape[:-1]}, "
            f"then logits with a last axis of classes, got {shape} and {scores.shape}"
        )
    require(
        (scores > -math.inf).any(-1) & (scores == scores).all(-1),
        "categorical: expected logits with no NaN and some class above -inf in each row; check their mask",
    )
    scores = widened(scores)
    # The largest logit plus Gumbel noise. Noise of -inf would rule a class out, so the draw stays above 0.
    noise = -log(-log(unit_draws((*shape, scores.shape[-1]), scores.dtype, device_for(scores)).clip(1e-30)))
    return (scores + noise).argmax(-1)


def permutation(x: int | TensorLike, *, device: str | None = None) -> Tensor:
    """The integers below `x` in random order or, given a tensor, its rows."""
    if isinstance(x, int | np.integer):
        return argsort(draw_bits(as_shape("permutation", as_index(x)), device))
    rows = as_tensor(x) if device is None else as_tensor(x).to_device(device)
    return take(rows, permutation(rows.shape[0] if rows.ndim else len(rows), device=device_for(rows)), axis=0)
