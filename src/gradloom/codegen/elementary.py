"""Vectorised exp, log and tanh, for float32 and float64.

LLVM's own versions call the C library once for each lane. These reduce the argument, then sum a Taylor
series that is cut off below half an ulp, so no coefficient is a fitted one.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradloom.codegen.expr import Expr

# ln 2 in two parts. The first is short enough that its product with any exponent is exact.
_LN2 = {4: (0.693359375, -2.1219444005469057e-4), 8: (0.6931471803691238, 1.9082149292705877e-10)}
_EXP_TERMS = {4: 7, 8: 13}
_LOG_TERMS = {4: 4, 8: 10}


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.multiply_add(x, coefficient)
    return total


def _rounder(x: Expr) -> Expr:
    """Adding this rounds a small float to a whole number, and leaves that number in the low bits."""
    return x.constant(1.5 * 2.0 ** np.finfo(x.dtype).nmant)


def _split_exponential(x: Expr) -> tuple[Expr, Expr]:
    """The integer n and the float p for which exp(x) = 2**n * (1 + p)."""
    high, low = _LN2[x.dtype.itemsize]
    shifted = x.multiply_add(1 / math.log(2), _rounder(x))
    n = shifted - _rounder(x)
    r = n.multiply_add(-low, n.multiply_add(-high, x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, _EXP_TERMS[x.dtype.itemsize] + 1)])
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


def tanh(x: Expr) -> Expr:
    n, p = _split_exponential(abs(x).at_most(20.0) * 2.0)
    scale = _power_of_two(n, x)
    grown = scale.multiply_add(p, scale - 1.0)  # exp(2|x|) - 1, without cancellation near 0
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def log(x: Expr) -> Expr:
    info = np.finfo(x.dtype)
    high, low = _LN2[x.dtype.itemsize]
    subnormal = x < float(info.smallest_normal)
    bits = subnormal.select(x * 2.0**info.nmant, x).bits()
    # x = 2**exponent * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    exponent = (bits - x.constant(math.sqrt(0.5)).bits()) >> info.nmant
    f = (bits - (exponent << info.nmant)).reinterpret(x.dtype) - 1.0
    n = (exponent + _rounder(x).bits()).reinterpret(x.dtype) - _rounder(x)
    n = subnormal.select(n - float(info.nmant), n)
    # log(1 + f) = 2 atanh(s) = 2s + s * tail, and 2s = f - s * f keeps the leading term exact.
    s = f / (f + 2.0)
    tail = s * s * _polynomial(s * s, [2 / (2 * k + 3) for k in range(_LOG_TERMS[x.dtype.itemsize])])
    result = n.multiply_add(high, f + s.multiply_add(tail - f, n * low))
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(result, special)
