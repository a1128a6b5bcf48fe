"""Vectorised special functions. All are computed in float64, from series and from fits to SciPy's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradloom.codegen.elementary import approximate, cos, exp, log, log1p, polynomial, sin
from gradloom.codegen.expr import Expr
from gradloom.codegen.inverses import erfinv
from gradloom.ir.types import float64

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)  # the even numbers
_ASYMPTOTIC = 10  # from here on, series in those are exact to rounding
_ERFCX_CENTRE, _BESSEL_NEAR = 3.75, 8


def _scipy() -> Any:
    from scipy import special  # slow to import

    return special


def _in_float64(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda x, **settings: function(x.astype(float64), **settings).astype(x.dtype)


def _turn(x: Expr) -> Expr:
    """π times the distance from the nearest integer."""
    return (x - x.intrinsic("rint")) * math.pi


@functools.cache
def _gammaln_series() -> list[float]:
    """That of gammaln(2 + u) / u."""
    return [1 - np.euler_gamma, *((-1) ** k * float(_scipy().zetac(k)) / k for k in range(2, 28))]


@_in_float64
def gammaln(x: Expr) -> Expr:
    size = abs(x)
    whole = (size + 0.5).intrinsic("floor")
    u, product = size - whole, x.constant(1.0)
    for step in range(2, _ASYMPTOTIC):
        product = (whole > step).select(product * (u + step), product)
    near = u * polynomial(u, _gammaln_series()) - (whole < 2.0).select(log1p(u), 0.0)
    near += (whole < 1.0).select(-1.0, x.constant(1.0)) * log((whole < 1.0).select(size, product))
    terms = [b / ((2 * k + 2) * (2 * k + 1)) for k, b in enumerate(_BERNOULLI)]
    far = (size - 0.5) * (log(size) - 1.0) + (math.log(math.tau) - 1) / 2
    value = (size < _ASYMPTOTIC).select(near, far + polynomial(1.0 / (size * size), terms) / size)
    mirrored = math.log(math.pi) - log(abs(sin(_turn(x)))) - log(size) - value
    return x.equals(-math.inf).select(x, (x < 0.0).select(mirrored, value))


def _power(x: Expr, count: int) -> Expr:
    return functools.reduce(Expr.__mul__, [x] * count, x.constant(1.0))


@_in_float64
def polygamma(x: Expr, *, order: int) -> Expr:
    """Some terms of the sum of 1 / (x + k) ** (order + 1), and the rest by Euler and Maclaurin's formula."""
    start, shift = (x < 0.0).select(1.0 - x, x), _ASYMPTOTIC + 2 * order
    total, inverse = x.builder.variable(x.constant(0.0)), 1.0 / (start + shift)
    for step in x.builder.range(0, shift):
        total.value += _power(1.0 / (start + x.builder.index(step).astype(float64)), order + 1)
    terms = [b * math.comb(2 * k + 2 + order, order) / (2 * k + 2 + order) for k, b in enumerate(_BERNOULLI)]
    tail = _power(inverse, order + 1) * inverse.multiply_add(polynomial(inverse * inverse, terms), 0.5)
    integral = _power(inverse, order) / order if order else -log(start + shift)
    value = (total.value + tail + integral) * float((-1) ** (order + 1) * math.factorial(order))
    # The reflection's term is a derivative of the cotangent, and so a polynomial in it.
    term = np.polynomial.Polynomial([0, math.pi])
    for _ in range(order):
        term = term.deriv() * np.polynomial.Polynomial([-math.pi, 0, -math.pi])
    mirrored = value * float((-1) ** order) - polynomial(
        cos(_turn(x)) / sin(_turn(x)), [*map(float, term.coef)]
    )
    at_pole = math.nan if not order else (-1) ** (order + 1) * math.inf
    value = x.equals(0.0).select(_power(-1.0 / x, order + 1), value)  # whose sign follows the zero's
    return (x < 0.0).select(_turn(x).equals(0.0).select(at_pole, mirrored), value)


@functools.cache
def _erfcx_fit() -> list[float]:
    def smooth(t: float) -> float:
        x = _ERFCX_CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * float(_scipy().erfcx(x))

    return approximate(smooth, 24)


@_in_float64
def erfcx(x: Expr) -> Expr:
    size = abs(x)
    value = polynomial(1.0 - 2 * _ERFCX_CENTRE / (size + _ERFCX_CENTRE), _erfcx_fit()) * 0.5 / (size + 0.5)
    return (x < 0.0).select(2.0 * exp(x * x) - value, value)


@_in_float64
def ndtri(p: Expr) -> Expr:
    """In the tails, by Newton's method on the logarithm of the probability."""
    tail = p.at_most(1.0 - p)
    target = log(tail)
    distance = p.builder.variable((-2.0 * target - log(-2 * math.tau * target)).intrinsic("sqrt"))
    for _ in p.builder.range(0, 4):
        z = distance.value
        scaled = erfcx(z * math.sqrt(0.5)) * 0.5
        distance.value = z + (log(scaled) - z * z * 0.5 - target) * scaled * math.sqrt(math.tau)
    far = tail.equals(0.0).select(math.inf, distance.value).intrinsic("copysign", p - 0.5)
    return (tail > 0.05).select(erfinv(2.0 * p - 1.0) * math.sqrt(2), far)


@functools.cache
def _bessel_fits(order: int) -> tuple[list[float], ...]:
    """On each half of the way to where it is smooth in 1 / x, and from there on."""
    function, quarter = (_scipy().i0e, _scipy().i1e)[order], _BESSEL_NEAR / 4

    def near(x: float) -> float:
        return float(function(x)) / x**order

    def far(t: float) -> float:
        x = 2 * _BESSEL_NEAR / (t + 1)
        return float(function(x)) * math.sqrt(x)

    halves = [approximate(lambda t, at=at: near(quarter * (t + at)), 23) for at in (1, 3)]  # type: ignore[misc]
    return *halves, approximate(far, 24)


@_in_float64
def scaled_bessel(x: Expr, *, order: int) -> Expr:
    size, (first, second, last) = abs(x), _bessel_fits(order)
    t = size * (4 / _BESSEL_NEAR)
    near = (t < 2.0).select(polynomial(t - 1.0, first), polynomial(t - 3.0, second)) * _power(size, order)
    far = polynomial(2 * _BESSEL_NEAR / size - 1.0, last) / size.intrinsic("sqrt")
    value = (size < _BESSEL_NEAR).select(near, far)
    return value.intrinsic("copysign", x) if order else value
