"""Distributions that statisticians draw from. Continuous draws have gradients in their parameters.

They are computed in float64, and rounded to their dtype at the end.
"""

import math
from collections.abc import Sequence
from typing import Any

from gradloom.core.checks import check_option, check_positive, check_probability
from gradloom.core.convert import as_tensor
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.types import float64, float_limits, int64
from gradloom.linalg import cholesky
from gradloom.ops.arguments import ShapeLike, as_shape, common_shape
from gradloom.ops.arithmetic import clip, floor, maximum
from gradloom.ops.creation import device_for, ones_like, zeros_like
from gradloom.ops.elementary import exp, log, sigmoid, sqrt
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import broadcast_to
from gradloom.ops.reduction import logsumexp
from gradloom.random.basic import draw_shape, float_dtype, normal, unit_draws
from gradloom.special import gammainc, gammaln, ndtr, ndtri
from gradloom.transforms.control import while_loop
from gradloom.transforms.custom_tangents import custom_jvp
from gradloom.transforms.grad import jvp

_MOST_COUNT = 2**53  # up to which a float64 holds every integer


def _spread(name: str, shape: ShapeLike, *parameters: TensorLike) -> list[Tensor]:
    """The parameters in float64, with an element for each draw."""
    shape = draw_shape(name, shape, *parameters)
    return [broadcast_to(as_tensor(x, float64), shape) for x in parameters]


def _open_unit(like: Tensor) -> Tensor:
    """Uniform, and neither 0 nor 1."""
    return maximum(unit_draws(like.shape, float64, device_for(like)), 2.0**-54)


def _normal(like: Tensor) -> Tensor:
    return normal(like.shape, dtype=float64, device=device_for(like))


@custom_jvp
def _as_gamma_draw(concentration: Tensor, draw: Tensor) -> Tensor:
    return draw


@_as_gamma_draw.defjvp
def _keeping_its_quantile(primals: Sequence[Tensor], tangents: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    concentration, draw = primals[0], _as_gamma_draw(*primals)
    _, rise = jvp(lambda a: gammainc(a, draw), (concentration,), (ones_like(draw),))
    density = exp((concentration - 1) * log(draw) - draw - gammaln(concentration))
    return draw, -rise / density * tangents[0]


def _gamma_from_one(concentration: Tensor) -> Tensor:
    """Marsaglia and Tsang's method, for concentrations of 1 or more. It accepts over 95% of candidates."""
    d = concentration.detach() - 1 / 3

    def attempt(draws: Tensor) -> Tensor:
        z = _normal(d)
        v = (1 + z / sqrt(9 * d)) ** 3
        is_refused = (v <= 0) | (log(_open_unit(d)) >= z * z / 2 + d * (1 - v + log(v)))
        return where((draws < 0) & ~is_refused, d * v, draws)

    draws = while_loop(lambda draws: (draws < 0).any(), attempt, zeros_like(d) - 1)
    found: Tensor = _as_gamma_draw(concentration, draws)
    return found


def _log_gamma(name: str, concentration: Tensor) -> Tensor:
    """The logarithm of a draw, which itself underflows at small concentrations."""
    check_positive(name, "parameters", concentration)
    return log(_gamma_from_one(concentration + 1)) + log(_open_unit(concentration)) / concentration


@beside_operands
def exponential(shape: ShapeLike = (), rate: TensorLike = 1.0, dtype: Any = None) -> Tensor:
    dtype, (rates,) = float_dtype("exponential", dtype, rate), _spread("exponential", shape, rate)
    check_positive("exponential", "a rate", rates)
    return as_tensor(-log(_open_unit(rates)) / rates, dtype)


@beside_operands
def gamma(shape: ShapeLike, concentration: TensorLike, rate: TensorLike = 1.0, dtype: Any = None) -> Tensor:
    """Its mean is `concentration / rate`. No draw is below the smallest normal number."""
    dtype = float_dtype("gamma", dtype, concentration, rate)
    a, rates = _spread("gamma", shape, concentration, rate)
    check_positive("gamma", "parameters", rates)
    draws = exp(_log_gamma("gamma", a)) / rates
    return as_tensor(maximum(draws, float(float_limits(dtype).smallest_normal)), dtype)


@beside_operands
def beta(shape: ShapeLike, a: TensorLike, b: TensorLike, dtype: Any = None) -> Tensor:
    dtype, (a, b) = float_dtype("beta", dtype, a, b), _spread("beta", shape, a, b)
    return as_tensor(sigmoid(_log_gamma("beta", a) - _log_gamma("beta", b)), dtype)


def _vectors(name: str, shape: ShapeLike, x: TensorLike, *stacks: Sequence[int]) -> Tensor:
    """The vectors along the last axis of `x`, in float64, one for each draw."""
    x = as_tensor(x, float64)
    if not x.ndim:
        raise ValueError(f"{name}: expected the shape of the draws first, then vectors, got a number")
    shape = common_shape(name, as_shape(name, shape), x.shape[:-1], *map(tuple, stacks))
    return broadcast_to(x, (*shape, x.shape[-1]))


@beside_operands
def dirichlet(shape: ShapeLike, concentration: TensorLike, dtype: Any = None) -> Tensor:
    """Shares that add up to 1, along a last axis that follows `shape`."""
    draws = _log_gamma("dirichlet", _vectors("dirichlet", shape, concentration))
    shares = exp(draws - logsumexp(draws, -1, keepdims=True))
    return as_tensor(shares, float_dtype("dirichlet", dtype, concentration))


@beside_operands
def student_t(shape: ShapeLike, df: TensorLike, dtype: Any = None) -> Tensor:
    dtype, (df,) = float_dtype("student_t", dtype, df), _spread("student_t", shape, df)
    spread = exp((log(df / 2) - _log_gamma("student_t", df / 2)) / 2)
    return as_tensor(_normal(df) * where(df == math.inf, 1, spread), dtype)


@beside_operands
def truncated_normal(
    shape: ShapeLike,
    low: TensorLike,
    high: TensorLike,
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    dtype: Any = None,
) -> Tensor:
    """A normal distribution's part from `low` to `high`, which must come within 37 deviations of its mean."""
    name, dtype = "truncated_normal", float_dtype("truncated_normal", dtype, low, high, mean, std)
    low, high, mean, std = _spread(name, shape, low, high, mean, std)
    check_positive(name, "a standard deviation", std)
    side = where(low > mean, -ones_like(mean), 1)  # probabilities are accurate only in the lower tail

    def quantile(bound: Tensor) -> Tensor:
        is_finite = abs(bound) != math.inf
        return where(is_finite, ndtr(side * (where(is_finite, bound, 0) - mean) / std), side * bound > 0)

    first, last = quantile(low), quantile(high)
    expected = "low below high, and within 37 deviations of the mean"
    check_option(name, expected, (low < high) & (maximum(first, last) > 1e-300), "other bounds")
    draws = mean + side * std * ndtri(first + _open_unit(mean) * (last - first))
    return as_tensor(clip(draws, low, high), dtype)


@beside_operands
def multivariate_normal(
    shape: ShapeLike, mean: TensorLike, covariance: TensorLike, dtype: Any = None
) -> Tensor:
    """Vectors along a last axis that follows `shape`. The covariance must be positive definite."""
    name, factor = "multivariate_normal", cholesky(as_tensor(covariance, float64))
    means = _vectors(name, shape, mean, factor.shape[:-2])
    if means.shape[-1] != factor.shape[-1]:
        raise ValueError(f"{name}: expected means of {factor.shape[-1]} elements, got {means.shape[-1]}")
    draws = means + (factor @ _normal(means)[..., None])[..., 0]
    return as_tensor(draws, float_dtype(name, dtype, mean, covariance))


def _binomial(count: Tensor, p: Tensor) -> Tensor:
    """The median of `count` uniform draws has a beta distribution, and settles half of them at once."""

    def halve(state: Sequence[Tensor]) -> Sequence[Tensor]:
        hits, left, p = state
        rank = 1 + floor(left / 2)
        below, above = _gamma_from_one(rank), _gamma_from_one(maximum(left + 1 - rank, 1))
        median = below / (below + above)
        is_hit = (median < p) & (left > 0)
        rest = where(is_hit, (p - median) / (1 - median), p / median)
        return hits + where(is_hit, rank, 0), where(is_hit, left - rank, rank - 1), rest

    start = zeros_like(count), count.detach(), p.detach()
    hits: Tensor = while_loop(lambda state: (state[1] > 0).any(), halve, start)[0]
    return hits


@beside_operands
def binomial(shape: ShapeLike, count: TensorLike, p: TensorLike) -> Tensor:
    """How many of `count` trials succeed, each with probability `p`."""
    count, p = _spread("binomial", shape, count, p)
    is_whole = (count >= 0) & (count <= _MOST_COUNT) & (count == floor(count))
    check_option("binomial", "whole counts from 0 to 2**53", is_whole, "other counts")
    check_probability("binomial", "a probability", p)
    return _binomial(count, p).astype(int64)


@beside_operands
def poisson(shape: ShapeLike, rate: TensorLike) -> Tensor:
    """The arrivals within a time of `rate`. The n-th has a gamma distribution, so most are skipped."""
    (rate,) = _spread("poisson", shape, rate)
    check_option("poisson", "rates from 0 to 2**53", (rate >= 0) & (rate <= _MOST_COUNT), "other rates")

    def skip(state: Sequence[Tensor]) -> Sequence[Tensor]:
        arrivals, left, unsure, share = state
        step = maximum(floor(left * 7 / 8), 1)
        time = _gamma_from_one(step)
        overshoots = (time >= left) & (left > 0)  # so each of the arrivals before it is uniform in that time
        unsure, share = where(overshoots, step - 1, unsure), where(overshoots, left / time, share)
        return arrivals + where(time < left, step, 0), maximum(left - time, 0), unsure, share

    start = zeros_like(rate), rate.detach(), zeros_like(rate), zeros_like(rate)
    arrivals, _, unsure, share = while_loop(lambda state: (state[1] > 0).any(), skip, start)
    return as_tensor(arrivals + _binomial(unsure, share), int64)
