"""Elementary functions of a complex number, from its two parts.

Branch cuts, signed zeros and infinities are NumPy's, which follows C99's Annex G. The inverse functions are
from Kahan, "Branch cuts for complex elementary functions", 1987.
"""

import math
from typing import NamedTuple

from gradloom.core.tensor import Tensor
from gradloom.ir.types import float_limits, int32
from gradloom.ops import elementary as real
from gradloom.ops.arithmetic import copysign, floor, maximum, minimum
from gradloom.ops.creation import full_like, ones_like, zeros_like
from gradloom.ops.elementwise import where
from gradloom.ops.logic import isfinite, isinf, isnan

_FAR = 40  # beyond this, exp(-x) is lost beside exp(x)
_MOST_MULTIPLIED = 99  # the largest whole power that NumPy multiplies out


class Pair(NamedTuple):
    real: Tensor
    imag: Tensor


def choose(condition: Tensor, a: tuple[Tensor | float, Tensor | float], b: Pair) -> Pair:
    return Pair(where(condition, a[0], b.real), where(condition, a[1], b.imag))


def is_zero(z: Pair) -> Tensor:
    return (z.real == 0) & (z.imag == 0)


def multiply(a: Pair, b: Pair) -> Pair:
    return Pair(a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real)


def divide(a: Pair, b: Pair) -> Pair:
    """By Smith's method, as NumPy does, so that no square overflows."""
    is_flat = abs(b.real) >= abs(b.imag)
    larger, smaller = where(is_flat, b.real, b.imag), where(is_flat, b.imag, b.real)
    ratio = smaller / larger
    factor = 1 / (larger + smaller * ratio)
    x = where(is_flat, a.real + a.imag * ratio, a.real * ratio + a.imag) * factor
    y = where(is_flat, a.imag - a.real * ratio, a.imag * ratio - a.real) * factor
    return choose(is_zero(b), (a.real / 0, a.imag / 0), Pair(x, y))


def _in_range(z: Pair) -> tuple[Pair, Tensor]:
    """`z` times a power of four, so that its size neither overflows nor is subnormal, and that factor."""
    limits, size = float_limits(z.real.dtype), maximum(abs(z.real), abs(z.imag))
    lift = where(size < float(limits.smallest_normal) * 4, 4.0**limits.nmant, ones_like(size))
    factor = where(size > float(limits.max) / 4, 0.25, lift)
    return Pair(z.real * factor, z.imag * factor), factor


def sqrt(z: Pair) -> Pair:
    (x, y), factor = _in_range(z)
    larger = real.sqrt((abs(x) + real.hypot(x, y)) / 2) / real.sqrt(factor)
    smaller = where(larger == 0, 0, abs(z.imag) / (2 * larger))
    larger, smaller = choose(isinf(y), (math.inf, math.inf), Pair(larger, smaller))
    is_left = z.real < 0
    return Pair(where(is_left, smaller, larger), copysign(where(is_left, larger, smaller), y))


def exp(z: Pair) -> Pair:
    root, has_angle = real.exp(z.real / 2), isfinite(z.imag)  # a part may be finite where the size is not
    x = where(isinf(z.real) & ~has_angle, root, root * real.cos(z.imag) * root)
    y = where((z.real == -math.inf) & ~has_angle, copysign(root, z.imag), root * real.sin(z.imag) * root)
    return Pair(x, where(z.imag == 0, z.imag, y))


def expm1(z: Pair) -> Pair:
    (x, y), half = z, real.sin(z.imag / 2)
    return Pair(real.expm1(x) * real.cos(y) - 2 * half * half, real.exp(x) * real.sin(y))


def _log_size(z: Pair) -> Tensor:
    scaled, factor = _in_range(z)
    larger, smaller = maximum(abs(z.real), abs(z.imag)), minimum(abs(z.real), abs(z.imag))
    # Near the unit circle, rounding the size would lose the logarithm's digits.
    near = real.log1p((larger - 1) * (larger + 1) + smaller * smaller) / 2
    return where((larger > 0.5) & (larger < 2), near, real.log(real.hypot(*scaled)) - real.log(factor))


def log(z: Pair, base: float = math.e) -> Pair:
    return Pair(_log_size(z) / math.log(base), real.atan2(z.imag, z.real) / math.log(base))


def log1p(z: Pair) -> Pair:
    x, y = z.real + 1, z.imag
    return Pair(real.log(real.hypot(x, y)), real.atan2(y, x))


def _multiply_infinities(a: Pair, b: Pair) -> Pair:
    """As C multiplies: an infinite factor gives an infinite product, where the formula gives two NaNs."""

    def direction(z: Pair) -> Pair:
        is_infinite = isinf(z.real) | isinf(z.imag)
        sizes = [where(is_infinite, isinf(x).astype(x.dtype), where(isnan(x), 0, x)) for x in z]
        return Pair(*map(copysign, sizes, z))

    plain, (x, y) = multiply(a, b), multiply(direction(a), direction(b))
    has_infinity = isinf(a.real) | isinf(a.imag) | isinf(b.real) | isinf(b.imag)
    return choose(has_infinity & isnan(plain.real) & isnan(plain.imag), (math.inf * x, math.inf * y), plain)


def power(base: Pair, exponent: Pair) -> Pair:
    """Small whole powers are products, so that 1j ** 4 is exactly 1."""
    size, one = abs(exponent.real), Pair(ones_like(base.real), zeros_like(base.real))
    is_whole = (exponent.imag == 0) & (size == floor(size)) & (size <= _MOST_MULTIPLIED)
    count, square = where(is_whole, size, 0).astype(int32), base
    product = choose(count & 1 != 0, base, one)
    for bit in range(1, _MOST_MULTIPLIED.bit_length()):
        square = multiply(square, square)
        product = choose(count & (1 << bit) != 0, multiply(product, square), product)
    product = choose(exponent.real < 0, divide(one, product), product)
    result = choose(is_whole, product, exp(_multiply_infinities(exponent, log(base))))
    of_zero = where(exponent.real > 0, one.imag, math.nan)
    return choose(is_zero(exponent), one, choose(is_zero(base), (of_zero, of_zero), result))


def _hyperbolic(x: Tensor, of_sinh: Tensor, of_cosh: Tensor) -> tuple[Tensor, Tensor]:
    """sinh(x) and cosh(x), each times its factor. A product may be finite where they are not."""
    root, is_far = real.exp(abs(x) / 2), abs(x) > _FAR
    return (
        where(is_far, copysign(root, x) / 2 * of_sinh * root, real.sinh(x) * of_sinh),
        where(is_far, root / 2 * of_cosh * root, real.cosh(x) * of_cosh),
    )


def sinh(z: Pair) -> Pair:
    x, y = z
    a, b = _hyperbolic(x, real.cos(y), real.sin(y))
    return Pair(
        where(~isfinite(y) & ((x == 0) | isinf(x)), where(x == 0, x, math.inf), a), where(y == 0, y, b)
    )


def cosh(z: Pair) -> Pair:
    x, y = z
    b, a = _hyperbolic(x, real.sin(y), real.cos(y))
    b = where(y == 0, where(isnan(x), y, y * copysign(ones_like(x), x)), b)
    return Pair(where(~isfinite(y) & isinf(x), math.inf, a), where(~isfinite(y) & (x == 0), 0, b))


def tanh(z: Pair) -> Pair:
    x, y = z
    sine, cosine, rise = real.sin(y), real.cos(y), real.sinh(x)
    divisor = rise * rise + cosine * cosine
    near = Pair(rise * real.cosh(x) / divisor, sine * cosine / divisor)
    far = Pair(copysign(ones_like(x), x), 4 * sine * cosine * real.exp(-2 * abs(x)))
    a, b = choose((abs(x) > _FAR) & isfinite(y), far, near)
    a, b = choose(isinf(x) & ~isfinite(y), (far.real, copysign(zeros_like(y), y)), Pair(a, b))
    return Pair(where(x == 0, x, a), where(y == 0, y, b))


def _times_i(z: Pair) -> Pair:
    return Pair(-z.imag, z.real)


def _swapped(z: Pair) -> Pair:
    """An odd function that commutes with conjugation turns into its hyperbolic kin between two of these."""
    return Pair(z.imag, z.real)


def sin(z: Pair) -> Pair:
    return _swapped(sinh(_swapped(z)))


def cos(z: Pair) -> Pair:
    return cosh(_times_i(z))


def tan(z: Pair) -> Pair:
    return _swapped(tanh(_swapped(z)))


def _arcs(z: Pair) -> tuple[Tensor, Tensor, Tensor]:
    """The real parts of asin and acos, and the imaginary part of asin."""
    x, y = z
    left, right = sqrt(Pair(1 - x, -y)), sqrt(Pair(1 + x, y))
    # Far out, the ones are lost, and the products of those roots could overflow.
    is_far = real.hypot(x, y) > 1 / float(float_limits(x.dtype).eps)
    sine = real.atan2(x, where(is_far, abs(y), multiply(left, right).real))
    cosine = where(is_far, real.atan2(abs(y), x), 2 * real.atan2(left.real, right.real))
    near = real.asinh(left.real * right.imag - left.imag * right.real)
    height = copysign(where(is_far, _log_size(z) + math.log(2), near), y)
    return where(x == 0, x, sine), where(x == 0, math.pi / 2, cosine), height


def asin(z: Pair) -> Pair:
    angle, _, height = _arcs(z)
    return Pair(angle, height)


def acos(z: Pair) -> Pair:
    _, angle, height = _arcs(z)
    return Pair(angle, -height)


def asinh(z: Pair) -> Pair:
    return _swapped(asin(_swapped(z)))


def acosh(z: Pair) -> Pair:
    _, angle, height = _arcs(z)
    return Pair(abs(height), copysign(angle, z.imag))


def atanh(z: Pair) -> Pair:
    x, y = abs(z.real), z.imag
    gap, is_infinite = real.hypot(1 - x, y), isinf(x) | isinf(y)
    at_pole = (real.log(real.hypot(1 + x, y)) - real.log(gap)) / 2
    size = where(gap < 0.5, at_pole, real.log1p(x / gap * 4 / gap) / 4)
    angle = real.atan2(y, ((1 - x) * (1 + x) - y * y) / 2) / 2
    return Pair(
        copysign(where(is_infinite | (x == 0), 0, size), z.real),
        where(is_infinite & ~isnan(y), copysign(full_like(y, math.pi / 2), y), angle),
    )


def atan(z: Pair) -> Pair:
    return _swapped(atanh(_swapped(z)))
