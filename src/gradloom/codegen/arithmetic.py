"""Arithmetic with NumPy's results where the machine's instruction differs, traps or is undefined."""

from gradloom.codegen import elementary
from gradloom.codegen.expr import Expr


def floor_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient rounded down, and the remainder with the divisor's sign."""
    return _float_divmod(a, b) if a.is_float else _integer_divmod(a, b)


def _integer_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    by_zero = b.equals(0)
    if a.dtype.kind != "i":
        safe = by_zero.select(1, b)
        return by_zero.select(0, a // safe), a % safe
    by_minus_one = b.equals(-1)  # traps on the most negative dividend
    safe = (by_zero | by_minus_one).select(1, b)
    quotient, remainder = a // safe, a % safe
    overshot = remainder.differs(0) & ((remainder ^ b) < 0)
    quotient = by_zero.select(0, by_minus_one.select(-a, overshot.select(quotient - 1, quotient)))
    return quotient, overshot.select(remainder + b, remainder)


def _float_divmod(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    remainder = elementary.from_c("fmod")(a, b)
    quotient = (a - remainder) / b
    overshot = remainder.differs(0.0) & ((b < 0.0) ^ (remainder < 0.0))
    quotient = overshot.select(quotient - 1.0, quotient)
    whole = quotient.intrinsic("floor")
    whole = (quotient - whole > 0.5).select(whole + 1.0, whole)
    whole = quotient.equals(0.0).select(a.constant(0.0).intrinsic("copysign", a / b), whole)
    remainder = overshot.select(remainder + b, remainder)
    return b.equals(0.0).select(a / b, whole), remainder.intrinsic("copysign", b)


def power(base: Expr, exponent: Expr) -> Expr:
    if base.is_float:
        return elementary.power(base, exponent)
    builder = base.builder
    result, square = builder.variable(base.constant(1)), builder.variable(base)
    # Only 1 and -1 have negative powers that do not round to zero, and for them parity decides.
    left = builder.variable((exponent < 0).select(exponent & 1, exponent))
    with builder.loop() as loop:
        loop.leave_if(~left.value.differs(0).any())
        result.value = (left.value & 1).equals(1).select(result.value * square.value, result.value)
        square.value = square.value * square.value
        left.value = left.value >> 1
    return ((exponent < 0) & abs(base).differs(1)).select(0, result.value)


def shift_left(a: Expr, count: Expr) -> Expr:
    return _in_range(count).select(a << _wrapped(count), 0)


def shift_right(a: Expr, count: Expr) -> Expr:
    beyond = a >> (8 * a.dtype.itemsize - 1) if a.dtype.kind == "i" else a.constant(0)
    return _in_range(count).select(a >> _wrapped(count), beyond)


def _wrapped(count: Expr) -> Expr:
    """Without this, LLVM leaves the check to PTX's shifts, which see only the count's lower 32 bits."""
    return count & (8 * count.dtype.itemsize - 1)


def _in_range(count: Expr) -> Expr:
    return (count >= 0) & (count < 8 * count.dtype.itemsize)


def maximum(a: Expr, b: Expr) -> Expr:
    """The larger, or NaN if either is."""
    return b.is_nan().select(b, a.at_least(b))


def minimum(a: Expr, b: Expr) -> Expr:
    return b.is_nan().select(b, a.at_most(b))
