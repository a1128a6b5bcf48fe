"""Sizes that are known only at run time: polynomials in symbols, quotients, minima and maxima.

A `Size` stands wherever an `int` does, and annotations call both `int`. What cannot be proved of one is
answered from an example, and its `Symbols` record that as a guard.

Gradloom's own `==` and `hash` ask whether two sizes are the same expression. Otherwise every shortcut for
equal shapes would guard against a coincidence, such as a length that equals a width.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from gradloom.ir.symbols import Symbols

    _Integer = int
else:
    _Integer = object

Monomial: TypeAlias = tuple["Atom", ...]
Terms: TypeAlias = dict[Monomial, int]
Interval: TypeAlias = tuple[float, float]

_AT_RUN_TIME = operator.add, operator.sub, operator.mul, operator.truediv, operator.pow


@dataclass(eq=False, slots=True)
class Atom:
    """A factor: a symbol, whose operand is its number, or one of `OPERATIONS` on two sizes."""

    operation: str
    operands: tuple[int, ...]
    text: str
    example: int
    estimate: int
    generic: int  # at large sizes that are unrelated to each other
    bounds: Interval

    @property
    def is_symbol(self) -> bool:
        return self.operation == "symbol"


def _called_by_user() -> bool:
    """Whether the caller's caller lies outside Gradloom."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("gradloom.")


def _arithmetic(exact: Callable[[Any, Any], Any] | None, plain: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """An operator and its reflection. With integers it is `exact`, and with floats a run-time number."""

    def apply(size: Size, other: Any, order: int) -> Any:
        if not isinstance(other, Size | int | float | complex | np.number):
            return NotImplemented
        if not size.symbols.is_open:
            return plain(*(size.example, other)[::order])
        if exact is not None and isinstance(other, Size | int | np.integer):
            found = exact(*(size, as_index(other))[::order])
            if found is not NotImplemented:
                return found
        if size.symbols.is_tracing and isinstance(other, int | float) and plain in _AT_RUN_TIME:
            # Python's own raise on a zero, and go complex below it.
            is_safe = plain is not operator.pow or (size, other)[::order][0] > 0
            if is_safe and (plain is not operator.truediv or (size, other)[::order][1]):
                return plain(*(size.symbols.as_number(size), other)[::order])
        return plain(*(int(size), other)[::order])

    return lambda size, other: apply(size, other, 1), lambda size, other: apply(size, other, -1)


def _ordering(compare: Callable[[Any, Any], bool], sign: int, margin: int) -> Any:
    def apply(size: Size, other: Any) -> Any:
        if isinstance(other, float | np.floating):
            if not math.isfinite(other):
                return compare(0, other)
            other = math.floor(other) if (sign > 0) == (margin > 0) else math.ceil(other)
        if not isinstance(other, Size | int | np.integer):
            return NotImplemented
        return size.symbols.is_not_negative((size - other) * sign - margin)

    return apply


def _pinning(name: str) -> Any:
    return lambda size, *others: getattr(int(size), name)(*map(operator.index, others))


def terms_of(size: int) -> Terms:
    return size.terms if isinstance(size, Size) else {(): size}


def symbols_of(a: int, b: int) -> Symbols:
    size = a if isinstance(a, Size) else b
    assert isinstance(size, Size)
    return size.symbols


def _sum(a: int, b: int) -> int:
    terms = dict(terms_of(a))
    for monomial, coefficient in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return symbols_of(a, b).polynomial(terms)


def _product(a: int, b: int) -> int:
    terms: Terms = {}
    for first, x in terms_of(a).items():
        for second, y in terms_of(b).items():
            monomial = tuple(sorted(first + second, key=_text_of)) if first and second else first or second
            terms[monomial] = terms.get(monomial, 0) + x * y
    return symbols_of(a, b).polynomial(terms)


_text_of = operator.attrgetter("text")


def _leading_term(size: int) -> tuple[Monomial, int]:
    return max(terms_of(size).items(), key=lambda term: (len(term[0]), [a.text for a in reversed(term[0])]))


def exact_quotient(a: int, b: int) -> int | None:
    """`a // b` if that leaves no remainder at any size, by long division."""
    if not isinstance(a, Size) and not isinstance(b, Size):
        return None if a % b else a // b
    symbols, (divisor, factor), quotient = symbols_of(a, b), _leading_term(b), 0
    while isinstance(a, Size) or a:
        monomial, coefficient = _leading_term(a)
        left = list(monomial)
        for atom in divisor:
            if atom not in left:
                return None
            left.remove(atom)
        if coefficient % factor:
            return None
        term = symbols.polynomial({tuple(left): coefficient // factor})
        quotient, a = quotient + term, a - term * b
    return quotient


def content(size: int) -> int:
    """The largest integer that divides it at every size, as far as its coefficients show."""
    return math.gcd(*terms_of(size).values())


def _quotient(a: int, b: int) -> int:
    symbols = symbols_of(a, b)
    if (symbols.is_tracing or not isinstance(b, Size)) and not b:
        raise ZeroDivisionError("integer division or modulo by zero")
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Size):
        return symbols.compound("//", a, b)
    if b < 0:
        return -a // -b
    terms = terms_of(a)
    whole = symbols.polynomial({m: c // b for m, c in terms.items() if c % b == 0 or not m})
    rest = a - whole * b
    if not isinstance(rest, Size):
        return whole
    common = math.gcd(b, *(c for monomial, c in rest.terms.items() if monomial))
    rest, b = symbols.polynomial({m: c // common for m, c in rest.terms.items()}), b // common
    (monomial, coefficient), constant = _leading_term(rest), terms_of(rest).get((), 0)
    if len(monomial) == coefficient == 1 and len(terms_of(rest - constant)) == 1:
        inner = monomial[0]
        if inner.operation == "//" and not isinstance(inner.operands[1], Size):  # as after two strides
            return whole + (inner.operands[0] + constant * inner.operands[1]) // (inner.operands[1] * b)
    return whole + symbols.compound("//", rest, b)


def _power(a: int, b: int) -> Any:
    if isinstance(b, Size) or b > 8:
        return int(a) ** int(b)
    return math.prod([a] * b) if b >= 0 else NotImplemented


class Size(_Integer):
    """A sum of products of atoms. Its `Symbols` make each expression once."""

    __slots__ = ("bounds", "estimate", "example", "generic", "symbols", "terms", "text")

    def __init__(self, symbols: Symbols, terms: Terms) -> None:
        self.symbols = symbols
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [a.text for a in term[0]])))
        self.text = self.written(_text_of)
        self.example: int = sum(c * math.prod(a.example for a in m) for m, c in terms.items())
        self.estimate: int = sum(c * math.prod(a.estimate for a in m) for m, c in terms.items())
        self.generic: int = sum(c * math.prod(a.generic for a in m) for m, c in terms.items())
        lows, highs = zip(*(_term_bounds(*term) for term in terms.items()), strict=True)
        self.bounds: Interval = sum(lows), sum(highs)

    def written(self, name: Callable[[Atom], str]) -> str:
        """As Python, given a name for each atom."""
        parts = []
        for monomial, coefficient in self.terms.items():
            factors = [str(abs(coefficient))] if abs(coefficient) != 1 or not monomial else []
            parts.append(("-" if coefficient < 0 else "+") + "*".join([*factors, *map(name, monomial)]))
        return "".join(parts).removeprefix("+")

    __add__, __radd__ = _arithmetic(_sum, operator.add)
    __sub__, __rsub__ = _arithmetic(lambda a, b: a + -b, operator.sub)
    __mul__, __rmul__ = _arithmetic(_product, operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_quotient, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(lambda a, b: a - a // b * b, operator.mod)
    __divmod__, __rdivmod__ = _arithmetic(lambda a, b: (a // b, a % b), lambda a, b: (a // b, a % b))
    __pow__, __rpow__ = _arithmetic(_power, operator.pow)
    __truediv__, __rtruediv__ = _arithmetic(None, operator.truediv)

    __ge__, __gt__ = _ordering(operator.ge, 1, 0), _ordering(operator.gt, 1, 1)
    __le__, __lt__ = _ordering(operator.le, -1, 0), _ordering(operator.lt, -1, 1)

    __and__, __rand__, __or__, __ror__ = map(_pinning, ("__and__", "__rand__", "__or__", "__ror__"))
    __xor__, __rxor__, __invert__ = map(_pinning, ("__xor__", "__rxor__", "__invert__"))
    __lshift__, __rlshift__ = map(_pinning, ("__lshift__", "__rlshift__"))
    __rshift__, __rrshift__, __float__ = map(_pinning, ("__rshift__", "__rrshift__", "__float__"))

    def __neg__(self) -> int:
        return _product(self, -1) if self.symbols.is_open else -self.example

    def __pos__(self) -> int:
        return self

    __ceil__ = __floor__ = __trunc__ = __pos__

    def __round__(self, digits: Any = None) -> int:
        return self if digits is None else round(int(self), digits)

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def __bool__(self) -> bool:
        return not self.symbols.is_zero(self)

    def __eq__(self, other: object) -> Any:
        return other is self or self._equals(other, _called_by_user())

    def __ne__(self, other: object) -> Any:
        equal = other is self or self._equals(other, _called_by_user())
        return equal if equal is NotImplemented else not equal

    def _equals(self, other: object, by_user: bool) -> Any:
        if isinstance(other, float | np.floating):
            return float(other).is_integer() and self.symbols.is_zero(self - int(other))
        if not isinstance(other, Size | int | np.integer):
            return NotImplemented
        if by_user or not self.symbols.is_open:
            return self.symbols.is_zero(self - other)
        if self.symbols.is_tracing:
            # These two decide what broadcasts and what is empty.
            if not isinstance(other, Size) and other in (0, 1):
                return self.symbols.is_zero(self - other)
            if self.example == getattr(other, "example", other):
                self.symbols.coincidence = self - other
        return False

    def __hash__(self) -> int:
        return hash(int(self)) if _called_by_user() else object.__hash__(self)

    def __index__(self) -> int:
        self.symbols.pin(self)
        return self.example

    __int__ = __index__

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return np.array(int(self), dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Size:
        return self

    def __repr__(self) -> str:
        return format(self)

    def __format__(self, spec: str) -> str:
        self.symbols.notice_shown(self)
        return format(self.example, spec)

    if not TYPE_CHECKING:

        @property
        def __class__(self):
            """To all but the compiler, `isinstance(size, int)` must hold."""
            return Size if self.symbols.is_open and not self.symbols.is_tracing else int

        def __getattr__(self, name):
            if not hasattr(int, name):
                raise AttributeError(f"'int' object has no attribute {name!r}")
            return getattr(int(self), name)


numbers.Integral.register(Size)


def _term_bounds(monomial: Monomial, coefficient: int) -> Interval:
    low = high = float(coefficient)
    for atom in monomial:
        corners = [x * y if x and y else 0 for x in (low, high) for y in atom.bounds]
        low, high = min(corners), max(corners)
    return low, high


def as_index(value: Any) -> int:
    """Like `operator.index`, but a run-time size stays one, unless it has outlived its trace."""
    return value if type(value) is Size and value.symbols.is_open else operator.index(value)
