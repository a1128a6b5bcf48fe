"""Special functions, with SciPy's names. All are compiled, and differentiable any number of times."""

import functools
import math
from collections.abc import Sequence

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.namespaces import showing
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.types import float64
from gradloom.ops.arithmetic import clip, maximum, minimum
from gradloom.ops.creation import zeros_like
from gradloom.ops.elementary import erf, erfc, erfinv, exp, log, log1p, sqrt
from gradloom.ops.elementary import sigmoid as expit
from gradloom.ops.elementwise import apply, scale_p, where
from gradloom.ops.logic import isfinite, isnan
from gradloom.ops.manipulation import broadcast_together
from gradloom.ops.reduction import logsumexp
from gradloom.ops.special import erfcx_p, gammaln_p, ndtri_p, polygamma_p, scaled_bessel_p
from gradloom.transforms.control import while_loop

__all__ = [
    "betaln", "digamma", "erf", "erfc", "erfcx", "erfinv", "expit", "gammainc", "gammaln", "i0e", "i1e",
    "log_ndtr", "logit", "logsumexp", "ndtr", "ndtri", "xlogy",
]  # fmt: skip
__dir__ = showing(__all__)

_LEAST_STIRLING = 100  # from here on, three terms of Stirling's series are exact to rounding
# Above this, gammainc's series would take thousands of terms, and two of Temme's expansion are enough.
_LEAST_TEMME = 1e5
_TEMME = (
    (-1 / 3, 1 / 12, -2 / 135, 1 / 864, 1 / 2835, -139 / 777600, 1 / 25515),
    (-1 / 540, -1 / 288, 1 / 378),
)


def gammaln(x: TensorLike, /) -> Tensor:
    """The logarithm of the gamma function's size."""
    return apply(gammaln_p, x, floating=True)


def digamma(x: TensorLike, /) -> Tensor:
    return bind(polygamma_p, *promote(x, floating=True), order=0)


def _stirling(x: Tensor) -> Tensor:
    """gammaln(x), less (x - 1/2) log(x) - x + log(2π) / 2."""
    return (1 / 12 - (1 / 360 - 1 / (1260 * x * x)) / (x * x)) / x


def _in_float64(name: str, *operands: TensorLike) -> list[Tensor]:
    return broadcast_together(name, [as_tensor(x, float64) for x in operands])


def betaln(a: TensorLike, b: TensorLike, /) -> Tensor:
    """The logarithm of the beta function's size."""
    dtype, (a, b) = promote(a, b, floating=True)[0].dtype, _in_float64("betaln", a, b)
    small, large = where(a < b, a, b), where(a < b, b, a)
    total = small + large
    # gammaln(large) - gammaln(total), without its cancellation.
    ratio = (
        small * (1 - log(large)) - (total - 0.5) * log1p(small / large) + _stirling(large) - _stirling(total)
    )
    is_far = minimum(large, total) >= _LEAST_STIRLING
    found = gammaln(small) + where(is_far, ratio, gammaln(large) - gammaln(total))
    return as_tensor(where(small == 0, math.inf, where(large == math.inf, -math.inf, found)), dtype)


def gammainc(a: TensorLike, x: TensorLike, /) -> Tensor:
    """The regularised lower incomplete gamma function."""
    dtype, (a, x) = promote(a, x, floating=True)[0].dtype, _in_float64("gammainc", a, x)
    is_valid = (a > 0) & isfinite(a) & (x >= 0)
    is_inside, is_large = is_valid & (x > 0) & isfinite(x), a > _LEAST_TEMME
    edge = where(is_valid, (x > 0).astype(float64), math.nan) + where((a == 1) & (x == 0), x, 0)
    is_summed = is_inside & ~is_large
    found = where(
        is_large, _gammainc_of_large(a, x), _summed_gammainc(where(is_summed, a, 1), where(is_summed, x, 1))
    )
    return as_tensor(where(is_inside, found, edge), dtype)


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    return as_tensor(
        functools.reduce(lambda total, own: total * x + own, reversed(coefficients), zeros_like(x))
    )


def _gammainc_of_large(a: Tensor, x: Tensor) -> Tensor:
    """A normal distribution's, with a correction. Where the excess is clipped, it is 0 or 1 to rounding."""
    excess = clip((x - a) / a, -0.15, 0.15)
    eta = excess * sqrt(_polynomial(-excess, [2 / (k + 2) for k in range(20)]))
    correction = _polynomial(eta, _TEMME[0]) + _polynomial(eta, _TEMME[1]) / a
    return ndtr(eta * sqrt(a)) - exp(-a * eta * eta / 2) / sqrt(math.tau * a) * correction


def _summed_gammainc(a: Tensor, x: Tensor) -> Tensor:
    is_low = x < a + 1
    low, high = where(is_low, x, 0), where(is_low, 1e20, x)

    def step(state: Sequence[Tensor]) -> Sequence[Tensor]:
        """One term of the series, and one level of the continued fraction by Lentz's method."""
        n, term, series, c, earlier, fraction, change = state
        term, numerator, base = term * low / (a + n), n * (a - n), high + 2 * n + 1 - a
        c, d = base + numerator / c, 1 / (base + numerator * earlier)
        # At a whole `a` the fraction ends, but its slope in `a` does not, so the test looks past that.
        change = change * n * maximum(abs(a - n), 1) * abs(d * earlier)
        return n + 1, term, series + term, c, d, fraction * c * d, change.detach()

    def goes_on(state: Sequence[Tensor]) -> Tensor:
        return where(is_low, state[1] > 1e-17 * state[2], state[6] > 1e-17 * state[5]).any()

    first = 1 / (high + 1 - a)
    start = as_tensor(1, float64), 1 / a, 1 / a, zeros_like(a) + 1e300, first, first, first.detach()
    _, _, series, _, _, fraction, _ = while_loop(goes_on, step, start)
    excess = (x - a) / a
    far = (
        a * (where(excess > -0.5, log1p(excess), log(x / a)) - excess) + log(a / math.tau) / 2 - _stirling(a)
    )
    weight = exp(where(a < _LEAST_STIRLING, a * log(x) - x - gammaln(a), far))
    return where(is_low, weight * series, 1 - weight * fraction)


def erfcx(x: TensorLike, /) -> Tensor:
    """exp(x²) erfc(x)."""
    return apply(erfcx_p, x, floating=True)


def _scaled_tail(x: Tensor) -> Tensor:
    """The probability beyond `x`, on its own side, over exp(-x² / 2)."""
    return erfcx(where(x < 0, -x, x) * math.sqrt(0.5)) / 2


@rounds_once
def ndtr(x: TensorLike, /) -> Tensor:
    """The probability that a standard normal draw is below `x`."""
    (x,) = promote(x, floating=True)
    tail = _scaled_tail(x) * exp(-x * x / 2)
    return where(x < 0, tail, 1 - tail)


@rounds_once
def log_ndtr(x: TensorLike, /) -> Tensor:
    (x,) = promote(x, floating=True)
    scaled = _scaled_tail(x)
    near = where(x < 0, log(scaled) - x * (x / 2), log1p(-scaled * exp(-x * x / 2)))
    # Far out, the slopes of erfcx cancel. Those of the asymptotic series do not.
    t = 1 / (x * x)
    far = log1p(t * (-1 + t * (3 + t * (-15 + t * 105)))) - log(-x) - math.log(math.tau) / 2 - x * (x / 2)
    return where(x < -30, far, near)


def ndtri(p: TensorLike, /) -> Tensor:
    """The inverse of `ndtr`."""
    return apply(ndtri_p, p, floating=True)


def xlogy(x: TensorLike, y: TensorLike, /) -> Tensor:
    """x log(y), but 0 where `x` is 0."""
    x, y = promote(x, y, floating=True)
    return where(isnan(y), y, apply(scale_p, x, log(y)))


def i0e(x: TensorLike, /) -> Tensor:
    """The modified Bessel function of order 0, times exp(-|x|)."""
    return bind(scaled_bessel_p, *promote(x, floating=True), order=0)


def i1e(x: TensorLike, /) -> Tensor:
    """That of order 1."""
    return bind(scaled_bessel_p, *promote(x, floating=True), order=1)


@rounds_once
def logit(p: TensorLike, /) -> Tensor:
    """The inverse of `expit`."""
    (p,) = promote(p, floating=True)
    return where(p < 0.25, log(p / (1 - p)), log1p((2 * p - 1) / (1 - p)))
