"""Vectorised elementary functions, for float32 and float64.

LLVM's own versions call the C library once for each lane, as `from_c` does for the rare ones. These reduce
the argument, then sum a Taylor series that is cut off below half an ulp. Only the tail of erf is a fit, made
when code is generated.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradloom.codegen.expr import Expr
from gradloom.ir.types import float64

# ln 2 in two parts. The first is short enough that its product with any exponent is exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_EXP_TERMS = {4: 7, 8: 13}
_LOG_TERMS = {4: 4, 8: 10}
_WIDE_LOG_TERMS = {4: 6, 8: 16}
_SINE_TERMS = {4: 5, 8: 8}
# π/2 in parts. The first two are short enough for exact products with any count of turns below the limit.
_QUARTER_TURN = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_MOST_REDUCED = 1e5
_ERF = {4: (6, 7, 4.0), 8: (11, 27, 6.0)}  # the degrees below and above 1, and where it rounds to 1


def from_c(name: str) -> Callable[..., Expr]:
    """The C library's function, called for each lane."""

    def call(*operands: Expr) -> Expr:
        builder, dtype = operands[0].builder, operands[0].dtype
        if name == "erfc" and dtype != float64:  # Windows' erfcf errs by more than 4 ulp
            return call(operands[0].astype(float64)).astype(dtype)
        function, lanes = name if dtype == float64 else f"{name}f", max(x.lanes for x in operands)
        columns = ([x.spread(lanes).lane(lane) for x in operands] for lane in range(lanes))
        return builder.vector([Expr(builder, builder.call(c[0].type, function, *c), dtype) for c in columns])

    return call


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _estrin(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The same polynomial as a tree. It multiplies a little more, but a recurrence waits half as long."""
    terms = [x.constant(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [x.multiply_add(odd, even) for even, odd in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = [*pairs, *terms[2 * len(pairs) :]], x * x
    return terms[0]


def _rounder(x: Expr) -> Expr:
    """Adding this rounds a small float to a whole number, and leaves that number in the low bits."""
    return x.constant(1.5 * 2.0 ** np.finfo(x.dtype).nmant)


def _split_exponential(x: Expr) -> tuple[Expr, Expr]:
    """The integer n and the float p for which exp(x) = 2**n * (1 + p)."""
    high, low = _LN2[x.dtype.itemsize]
    shifted = x.multiply_add(1 / math.log(2), _rounder(x))
    n = shifted - _rounder(x)
    r = n.multiply_add(-low, n.multiply_add(-high, x))
    series = polynomial(r, [1 / math.factorial(k) for k in range(2, _EXP_TERMS[x.dtype.itemsize] + 1)])
    return shifted.bits() - _rounder(x).bits(), (r * r).multiply_add(series, r)


def _power_of_two(n: Expr, like: Expr) -> Expr:
    info = np.finfo(like.dtype)
    return ((n + (info.maxexp - 1)) << info.nmant).reinterpret(like.dtype)


def exp(x: Expr) -> Expr:
    info = np.finfo(x.dtype)
    n, p = _split_exponential(
        x.at_least(math.log(info.smallest_subnormal) - 1).at_most(math.log(info.max) + 1)
    )
    # In two factors, 2**n stays representable where the result overflows or is subnormal.
    half = n >> 1
    return (p + 1.0) * _power_of_two(half, x) * _power_of_two(n - half, x)


def normal_exp(x: Expr) -> Expr:
    """For x that cannot overflow. Results near the subnormals become 0, since those slow products down."""
    n, p = _split_exponential(x)
    scale = _power_of_two(n, x)
    return (x < 0.75 * math.log(np.finfo(x.dtype).smallest_normal)).select(0.0, scale.multiply_add(p, scale))


def _decay(x: Expr) -> Expr:
    """exp(-|x|). It cannot overflow, so a fixed factor can lift 2**n clear of the subnormals."""
    n, p = _split_exponential(-abs(x).at_most(1 - math.log(np.finfo(x.dtype).smallest_subnormal)))
    scale = _power_of_two(n + 64, x)
    return scale.multiply_add(p, scale) * 2.0**-64


def _exp_minus_one(x: Expr) -> Expr:
    """For x within ±50, without cancellation near 0."""
    n, p = _split_exponential(x)
    scale = _power_of_two(n, x)
    return scale.multiply_add(p, scale - 1.0)


def expm1(x: Expr) -> Expr:
    return (x > 50.0).select(exp(x), _exp_minus_one(x.at_least(-50.0).at_most(50.0))).intrinsic("copysign", x)


def tanh(x: Expr) -> Expr:
    grown = _exp_minus_one(abs(x).at_most(20.0) * 2.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def sigmoid(x: Expr) -> Expr:
    small = _decay(x)
    return (x < 0.0).select(small, 1.0) / (small + 1.0)


def _grown(x: Expr, sign: float) -> Expr:
    """(exp(|x|) + sign * exp(-|x|)) / 2."""
    size = abs(x)
    rise, root = _exp_minus_one(size.at_most(50.0)), exp(size * 0.5)
    fall = rise / (rise + 1.0)
    near = (rise + fall) * 0.5 if sign < 0 else (rise * fall).multiply_add(0.5, 1.0)
    return (size > 50.0).select(root * 0.5 * root, near)


def sinh(x: Expr) -> Expr:
    return _grown(x, -1).intrinsic("copysign", x)


def cosh(x: Expr) -> Expr:
    return _grown(x, 1)


def _logarithm(x: Expr, combine: Callable[[Expr, Expr, Expr, Expr], Expr]) -> Expr:
    """`combine(n, f, s, t)`, where x = 2**n * (1 + f) and log(1 + f) = f + s * t."""
    info = np.finfo(x.dtype)
    subnormal = x < float(info.smallest_normal)
    bits = subnormal.select(x * 2.0**info.nmant, x).bits()
    # 1 + f is between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.constant(math.sqrt(0.5)).bits()) >> info.nmant
    f = (bits - (exponent << info.nmant)).reinterpret(x.dtype) - 1.0
    n = (exponent + _rounder(x).bits()).reinterpret(x.dtype) - _rounder(x)
    n = subnormal.select(n - float(info.nmant), n)
    # log(1 + f) = 2 atanh(s) = 2s + s * tail, and 2s = f - s * f keeps the leading term exact.
    s = f / (f + 2.0)
    tail = s * s * polynomial(s * s, [2 / (2 * k + 3) for k in range(_LOG_TERMS[x.dtype.itemsize])])
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(combine(n, f, s, tail - f), special)


def log(x: Expr) -> Expr:
    high, low = _LN2[x.dtype.itemsize]
    return _logarithm(x, lambda n, f, s, t: n.multiply_add(high, f + s.multiply_add(t, n * low)))


def log2(x: Expr) -> Expr:
    return _logarithm(x, lambda n, f, s, t: s.multiply_add(t, f).multiply_add(1 / math.log(2), n))


def power(base: Expr, exponent: Expr) -> Expr:
    """Float32 goes by way of float64. That has no wider type to make 10**2 exactly 100, so it calls C."""
    if base.dtype == float64:
        return base.intrinsic("pow", exponent)
    size = exp(log(abs(base).astype(float64)) * exponent.astype(float64)).astype(base.dtype)
    size = (exponent.equals(0.0) | base.equals(1.0)).select(1.0, size)
    size = (base.equals(-1.0) & ~exponent.is_nan()).select(1.0, size)
    is_whole = exponent.intrinsic("floor").equals(exponent)
    is_odd = is_whole & (exponent * 0.5).intrinsic("floor").differs(exponent * 0.5)
    has_no_root = (base < 0.0) & (base > -math.inf) & ~is_whole
    return has_no_root.select(math.nan, is_odd.select(size.intrinsic("copysign", base), size))


def log1p(x: Expr) -> Expr:
    rounded = x + 1.0
    lost = ((rounded > 0.0) & (rounded < math.inf)).select((x - (rounded - 1.0)) / rounded, 0.0)
    return (log(rounded) + lost).intrinsic("copysign", x)


def log1p_exp(x: Expr) -> Expr:
    """log(1 + exp(x)). With t = exp(-|x|) at most 1, log(1 + t) = 2 atanh(t / (2 + t)) needs no reduction."""
    small = _decay(x)
    s = small / (small + 2.0)
    series = polynomial(s * s, [1 / (2 * k + 3) for k in range(_WIDE_LOG_TERMS[x.dtype.itemsize])])
    return x.at_least(0.0) + (s * s * series).multiply_add(2.0 * s, small - s * small)


def logaddexp(a: Expr, b: Expr) -> Expr:
    return a.at_least(b) + log1p(exp(a.equals(b).select(0.0, -abs(a - b))))


def _log_of_sum(x: Expr, excess: Expr) -> Expr:
    """log(x + sqrt(x² ± 1)), given how far that sum exceeds 1. Where x² could overflow, it is log(2x)."""
    huge = x > 1e10
    return log1p(huge.select(x - 1.0, excess)) + huge.select(x.constant(math.log(2)), 0.0)


def asinh(x: Expr) -> Expr:
    size, square = abs(x), x * x
    return _log_of_sum(size, size + square / ((square + 1.0).intrinsic("sqrt") + 1.0)).intrinsic(
        "copysign", x
    )


def acosh(x: Expr) -> Expr:
    rise = x - 1.0
    return (x < 1.0).select(math.nan, _log_of_sum(x, rise + (rise * (x + 1.0)).intrinsic("sqrt")))


def atanh(x: Expr) -> Expr:
    return (log1p(abs(x) * 2.0 / (1.0 - abs(x))) * 0.5).intrinsic("copysign", x)


def hypot(a: Expr, b: Expr) -> Expr:
    a, b = abs(a), abs(b)
    larger, half = a.at_least(b), np.finfo(a.dtype).maxexp // 2
    # Powers of two scale exactly, and keep the squares in range.
    limit, scale = 2.0 ** (half - 14), 2.0 ** (half + half // 2)
    factor = (larger > limit).select(1 / scale, (larger < 1 / limit).select(scale, a.constant(1.0)))
    x, y = a * factor, b * factor
    length = x.multiply_add(x, y * y).intrinsic("sqrt") / factor
    return (a.equals(math.inf) | b.equals(math.inf)).select(math.inf, length)


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The sine and cosine of x less some quarter turns, and their count. Float32 is reduced in float64."""
    wide, size = x.astype(float64), x.dtype.itemsize
    shifted = wide.multiply_add(2 / math.pi, _rounder(wide))
    n = shifted - _rounder(wide)
    for part in _QUARTER_TURN[: 2 if size == 4 else None]:
        wide = n.multiply_add(-part, wide)
    r = wide.astype(x.dtype)
    square, terms = r * r, range(1, _SINE_TERMS[size] + 1)
    odd = (r * square).multiply_add(
        _estrin(square, [(-1) ** k / math.factorial(2 * k + 1) for k in terms]), r
    )
    even = square.multiply_add(_estrin(square, [(-1) ** k / math.factorial(2 * k) for k in terms]), 1.0)
    return odd, even, shifted.bits().astype(x.bits().dtype)


def _unless_far(x: Expr, value: Expr, name: str) -> Expr:
    """Arguments too large to reduce go to the C library."""
    result, far = x.builder.variable(value), abs(x) > _MOST_REDUCED
    with x.builder.when(far.any().unlikely()):
        result.value = far.select(x.intrinsic(name), value)
    return result.value


def _sine(x: Expr, quarter_turns: int) -> Expr:
    """sin(x + quarter_turns * π/2)."""
    odd, even, quadrant = _reduced(x)
    quadrant += quarter_turns
    value = (quadrant & 1).equals(0).select(odd, even)
    return (quadrant & 2).equals(0).select(value, -value)


def sin(x: Expr) -> Expr:
    return x.equals(0.0).select(x, _unless_far(x, _sine(x, 0), "sin"))


def cos(x: Expr) -> Expr:
    return _unless_far(x, _sine(x, 1), "cos")


def tan(x: Expr) -> Expr:
    odd, even, quadrant = _reduced(x)
    is_even = (quadrant & 1).equals(0)
    value = is_even.select(odd, -even) / is_even.select(even, odd)
    return x.equals(0.0).select(x, _unless_far(x, value, "tan"))


def _erf_over_root(t: float) -> float:
    x = math.sqrt((t + 1) / 2)
    return math.erf(x) / x


def approximate(function: Callable[[float], float], degree: int, points: int = 256) -> list[float]:
    """The coefficients of the function's Chebyshev series on [-1, 1], as a polynomial.

    Many points and exact sums average out the rounding in each sample, which NumPy's own fit does not.
    """
    odd = range(1, 2 * points, 2)
    cosines = [math.cos(math.pi * n / (2 * points)) for n in range(2 * points + 1)]
    cosines += cosines[-2:0:-1]
    samples = {n: function(cosines[n]) for n in odd}
    mean = math.fsum(samples.values()) / points
    series = [
        math.fsum((samples[n] - mean) * cosines[k * n % len(cosines)] for n in odd) * 2 / points
        for k in range(1, degree + 1)
    ]
    return list(map(float, np.polynomial.chebyshev.cheb2poly([mean, *series])))


def erf(x: Expr) -> Expr:
    """x P(x²) below 1. From there to where it rounds to 1, it is 1 - exp(Q(|x|))."""
    near_degree, far_degree, last = _ERF[x.dtype.itemsize]
    square, far = x * x, abs(x).at_most(last)
    near = polynomial(square.multiply_add(2.0, -1.0), approximate(_erf_over_root, near_degree))
    middle, half = (last + 1) / 2, (last - 1) / 2
    logarithm = approximate(lambda t: math.log(math.erfc(middle + half * t)), far_degree)
    n, p = _split_exponential(polynomial(far.multiply_add(1 / half, -middle / half), logarithm))
    scale = _power_of_two(n, x)
    return (far >= 1.0).select((1.0 - scale.multiply_add(p, scale)).intrinsic("copysign", x), x * near)
