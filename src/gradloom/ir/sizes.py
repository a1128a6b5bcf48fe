"""What may be asked of a size, be it an integer or a run-time `Size`, without a guard."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping

from gradloom.ir.polynomials import Atom, Interval, Size, exact_quotient, symbols_of, terms_of

# What tuning takes a symbol to be. It ignores the example, so that code never depends on earlier calls.
TYPICAL_SIZE = 32


def example(size: int) -> int:
    return size.example if isinstance(size, Size) else size


def estimate(size: int) -> int:
    """A typical value, for choices that are right at any size."""
    if not isinstance(size, Size):
        return size
    return size.estimate if size.estimate > 1 else TYPICAL_SIZE  # as a difference may not be


def for_tuning(size: int) -> int:
    """For a choice while tracing that only changes the speed. It is worth a guard, except in an export."""
    return size.example if isinstance(size, Size) and size.symbols.exports else size


def magnitude(stride: int) -> int:
    """A key that puts strides in order: a multiple of another comes after it."""
    return abs(stride.generic if isinstance(stride, Size) else stride)


def bounds(size: int) -> Interval:
    """What holds at every size."""
    return size.bounds if isinstance(size, Size) else (size, size)


def is_at_most(a: int, b: int) -> bool:
    """Whether that is sure at every size."""
    gap = b - a
    if not isinstance(gap, Size) or gap.bounds[0] >= 0:
        return bounds(gap)[0] >= 0
    for monomial, factor in gap.terms.items():
        if len(monomial) == 1 and monomial[0].operation == "//" and is_static(monomial[0].operands[1]):
            # Take the quotient as a fraction, rounded the way that is worse.
            (numerator, divisor), rest = (
                monomial[0].operands,
                gap - gap.symbols.polynomial({monomial: factor}),
            )
            return is_at_most(0, rest * divisor + factor * (numerator - (divisor - 1) * (factor > 0)))
    return False


def is_static(*sizes: int) -> bool:
    return Size not in map(type, sizes)


def minimum(a: int, b: int) -> int:
    """The smaller, without a guard."""
    if is_at_most(a, b):
        return a
    return b if is_at_most(b, a) else symbols_of(a, b).compound("min", a, b)


def maximum(a: int, b: int) -> int:
    if is_at_most(a, b):
        return b
    return a if is_at_most(b, a) else symbols_of(a, b).compound("max", a, b)


def ceil_div(a: int, b: int) -> int:
    """For a positive divisor."""
    if isinstance(b, Size):
        return exact_quotient(a, b) or (a - 1) // b + 1
    return (a + b - 1) // b


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


OPERATIONS: dict[str, Callable[[int, int], int]] = {"//": operator.floordiv, "min": minimum, "max": maximum}


def replaced(size: int, replacements: Mapping[Atom, int]) -> int:
    if not isinstance(size, Size):
        return size

    def factor(atom: Atom) -> int:
        if atom in replacements:
            return replacements[atom]
        if atom.is_symbol:
            return size.symbols.polynomial({(atom,): 1})
        return OPERATIONS[atom.operation](*(replaced(x, replacements) for x in atom.operands))

    return sum(c * math.prod(map(factor, monomial)) for monomial, c in size.terms.items())


def atoms_in(size: int) -> Iterator[Atom]:
    """With those inside others, and as often as each occurs."""
    for monomial in terms_of(size):
        for atom in monomial:
            yield atom
            for operand in atom.operands:
                yield from atoms_in(operand)


def symbols_in(sizes: Iterable[int]) -> dict[int, int]:
    """By their numbers, in order."""
    found = {
        atom.operands[0]: size.symbols.polynomial({(atom,): 1})
        for size in sizes
        if type(size) is Size
        for atom in atoms_in(size)
        if atom.is_symbol
    }
    return dict(sorted(found.items()))
