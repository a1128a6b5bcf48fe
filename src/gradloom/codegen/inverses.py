"""Vectorised inverses of the trigonometric functions and of erf, for float32 and float64."""

import functools
import math

from gradloom.codegen.elementary import approximate, log, polynomial
from gradloom.codegen.expr import Expr

_ARCTANGENT_TERMS = {4: 9, 8: 20}
_EIGHTH_TURN_EXCESS = 3.061616997868383e-17  # of π/4 over the nearest float64
# erfinv(x) / x is smooth in w = -log(1 - x²), and further out in its root. Each piece's ends and degree:
_ERFINV = {4: ((0, 6.25, 11), (2.5, 4.1, 9)), 8: ((0, 6.25, 24), (2.5, 4, 20), (4, 6.1, 18))}


def atan2(y: Expr, x: Expr) -> Expr:
    """Symmetries bring the angle within π/8 of zero, where a Taylor series serves."""
    is_steep = abs(y) > abs(x)
    low, high = is_steep.select(abs(x), abs(y)), is_steep.select(abs(y), abs(x))
    ratio = low.equals(high).select(low.equals(0.0).select(low, 1.0), low / high)
    is_turned = ratio > math.tan(math.pi / 8)
    t = is_turned.select((ratio - 1.0) / (ratio + 1.0), ratio)
    terms = [(-1) ** k / (2 * k + 1) for k in range(1, _ARCTANGENT_TERMS[x.dtype.itemsize] + 1)]
    excess = math.pi / 4 - float(x.dtype.type(math.pi / 4)) + _EIGHTH_TURN_EXCESS
    tail = (t * t * t).multiply_add(polynomial(t * t, terms), is_turned.select(t.constant(excess), 0.0))
    angle = is_turned.select(t + math.pi / 4, t) + tail
    left = is_steep.select(math.pi / 2 + angle, math.pi - (angle - 4 * excess))
    right = is_steep.select(math.pi / 2 - angle, angle)
    return (x.bits() < 0).select(left, right).intrinsic("copysign", y)


def atan(x: Expr) -> Expr:
    return atan2(x, x.constant(1.0))


def _one_less_square(x: Expr) -> Expr:
    return (abs(x) < 0.5).select(1.0 - x * x, (1.0 - x) * (1.0 + x))


def asin(x: Expr) -> Expr:
    return atan2(x, _one_less_square(x).intrinsic("sqrt"))


def acos(x: Expr) -> Expr:
    return atan2(_one_less_square(x).intrinsic("sqrt"), x)


@functools.cache
def _erfinv_piece(start: float, stop: float, degree: int) -> list[float]:
    from scipy import special  # slow to import

    def ratio(t: float) -> float:
        place = (start + stop + t * (stop - start)) / 2
        w = place * place if start else place
        x = math.sqrt(-math.expm1(-w))
        return float(special.erfinv(x) if x < 0.5 else special.erfcinv(math.exp(-w) / (1 + x))) / x

    return approximate(ratio, degree)


def erfinv(x: Expr) -> Expr:
    w = -log(_one_less_square(x))
    root, ratio = w.intrinsic("sqrt"), x.constant(math.nan)
    for start, stop, degree in _ERFINV[x.dtype.itemsize]:
        place = root if start else w
        t = (place - (start + stop) / 2) * (2 / (stop - start))
        ratio = (place >= start).select(polynomial(t, _erfinv_piece(start, stop, degree)), ratio)
    return w.equals(math.inf).select(w, ratio) * x
