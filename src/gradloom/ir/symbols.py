"""The symbols of one trace, and what has been assumed of them."""

from __future__ import annotations

import enum
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gradloom.ir.formulas import condition, formula
from gradloom.ir.polynomials import Atom, Interval, Size, Terms, content, exact_quotient
from gradloom.ir.sizes import OPERATIONS, TYPICAL_SIZE, atoms_in, bounds, example, replaced

LEAST_SIZE = 2  # sizes 0 and 1 are constants, since they decide what is empty and what broadcasts
_MOST_SIZE = 2**48
PART = -1  # the number of the symbol for the rows in one part of a split scan, which no call gives


class Stage(enum.Enum):
    TRACING = enum.auto()
    PLANNING = enum.auto()  # guards may still be added, but nothing is traced again
    GENERATING = enum.auto()  # kernels are shared by their structure, so they can have no guards
    CLOSED = enum.auto()  # a size that Python has kept acts as its example


class NeedsConstant(Exception):
    """A kernel's code depends on what a run-time size is."""


class Symbols:
    """`guards` are conditions in Python, each with the user's line that led to it.

    An equality that tracing meets is also solved for one atom, so that the next trace has one expression for
    both sides. `sizes` has each symbol as that next trace must see it.
    """

    def __init__(
        self,
        examples: Sequence[int],
        as_number: Callable[[Size], Any],
        line: Callable[[], str],
        exports: bool = False,
    ) -> None:
        """Symbol n is `examples[n]` in the example.

        One that `exports` avoids the guards that it can, at the price of longer expressions.
        """
        self.examples = examples
        self.as_number, self._line, self.exports = as_number, line, exports
        self.stage, self.is_tracing, self.is_open = Stage.CLOSED, False, False
        self.sizes: dict[int, int] = {}
        self.guards: dict[str, str] = {}
        self.planned: dict[str, None] = {}  # those of the guards that the passes rely on
        self.users_guards: set[str] = set()  # in an export, those that no op of Gradloom's asked for
        self.pinned_sizes: dict[Size, str] = {}  # what Python made numbers of, which may leave symbols free
        self.pins: dict[int, str] = {}  # the symbols that have become constants, and the lines at fault
        # The latest two sizes that Gradloom took to differ, though they are equal in the example.
        self.coincidence: int | None = None
        self._atoms: dict[str, Atom] = {}
        self._polynomials: dict[frozenset[Any], Size] = {}
        self._replacements: dict[Atom, int] = {}
        self._zeros: dict[Size, str] = {}
        self._shown: dict[Size, str] = {}
        self._solved: set[Size] = set()

    def enter(self, stage: Stage) -> None:
        self.stage, self.is_tracing, self.is_open = stage, stage is Stage.TRACING, stage is not Stage.CLOSED

    def symbol(self, number: int, example: int, typical: int = TYPICAL_SIZE, least: int = LEAST_SIZE) -> int:
        text = f"s[{number}]"
        generic = (number + 2) * 1_000_003
        atom = Atom("symbol", (number,), text, example, typical, generic, (least, _MOST_SIZE))
        return self.polynomial({(self._atoms.setdefault(text, atom),): 1})

    def declare(self, number: int) -> None:
        """A symbol that each call gives a value."""
        least = 1 if self.exports else LEAST_SIZE  # a file has no variant for 1, so it must be asked about
        self.sizes[number] = self.symbol(number, self.examples[number], least=least)
        self.guards[f"s[{number}]>={least}"] = ""

    def share(self, number: int, earlier: int) -> None:
        self.sizes[number] = self.sizes[earlier]
        self.guards[f"s[{number}]==s[{earlier}]"] = ""

    def fix(self, number: int) -> None:
        self.sizes[number] = self.examples[number]
        self.guards[f"s[{number}]=={self.examples[number]}"] = ""

    def polynomial(self, terms: Terms) -> int:
        terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
        if not any(terms):
            return terms.get((), 0)
        key = frozenset(terms.items())
        if (size := self._polynomials.get(key)) is None:
            size = self._polynomials.setdefault(key, Size(self, terms))
        return size

    def compound(self, operation: str, a: int, b: int) -> int:
        if self.is_tracing and not (self.fits_a_word(a) and self.fits_a_word(b)):
            return OPERATIONS[operation](int(a), int(b))
        if operation != "//":
            a, b = sorted((a, b), key=_text)
        first, second = _text(a), _text(b)
        text = f"(({first})//({second}))" if operation == "//" else f"{operation}({first},{second})"
        if (atom := self._atoms.get(text)) is None:
            at_example, typical, generic = (
                _computed(operation, *(getattr(x, name) if isinstance(x, Size) else x for x in (a, b)))
                for name in ("example", "estimate", "generic")
            )
            limits = _compound_bounds(operation, bounds(a), bounds(b))
            atom = self._atoms.setdefault(
                text, Atom(operation, (a, b), text, at_example, typical, generic, limits)
            )
        if atom.bounds[0] == atom.bounds[1]:
            return int(atom.bounds[0])
        if atom in self._replacements and self.stage is not Stage.GENERATING:
            return self._replacements[atom]
        return self.polynomial({(atom,): 1})

    @property
    def equalities(self) -> str:
        """What has been learnt of quotients, minima and maxima. A graph's types depend on it."""
        return ";".join(sorted(f"{atom.text}={_text(size)}" for atom, size in self._replacements.items()))

    def fits_a_word(self, size: int) -> bool:
        """Compiled code computes in 64 bits."""
        return self.is_not_negative(size + 2**63) and self.is_not_negative(2**63 - 1 - size)

    def is_not_negative(self, size: int) -> bool:
        (low, high), holds = bounds(size), example(size) >= 0
        if low >= 0 or high < 0:
            return low >= 0
        if self.is_open:
            self._guard(size, ">=0" if holds else "<0")
        return holds

    def is_zero(self, size: int) -> bool:
        low, high = bounds(size)
        if not isinstance(size, Size) or not self.is_open:
            return example(size) == 0
        if low > 0 or high < 0:
            return False
        self._guard(size, "!=0" if size.example else "==0")
        if self.is_tracing and not size.example and size not in self._zeros:
            self._zeros[size] = self._line()
        return not size.example

    def _guard(self, size: int, relation: str) -> None:
        guard = f"{formula(size)}{relation}"
        if self.stage is Stage.GENERATING or f"s[{PART}]" in guard:
            raise NeedsConstant(self._line())
        if not self.is_tracing:
            self.planned[guard] = None
        if guard not in self.guards:
            self.guards[guard] = self._line() if self.is_tracing else ""
        if self.exports and _asked_by_user():
            self.users_guards.add(guard)

    def pin(self, size: Size) -> None:
        if self.is_zero(size - size.example) and self.is_tracing:
            self.pinned_sizes.setdefault(size, self._line())

    def adopt(self, guards: Sequence[str]) -> bool:
        """Take over the guards of a stored program, if the example meets them."""
        if not condition(guards)(self.examples):
            return False
        self.guards |= {guard: "" for guard in guards if guard not in self.guards}
        return True

    def notice_shown(self, size: Size) -> None:
        """Text pins a size too, unless it turns out to be that of an error."""
        if self.is_tracing:
            self._shown.setdefault(size, self._line())
        elif self.is_open:
            int(size)

    def learn(self, failure: str | None) -> bool:
        """After a trace, which may have failed at a line. It gives whether another would see other sizes."""
        zeros: list[tuple[int, str]] = list(self._zeros.items())
        if failure is None:
            zeros += [(size - size.example, line) for size, line in self._shown.items()]
        elif not zeros and isinstance(self.coincidence, Size):
            zeros = [(self.coincidence, failure)]
        before = self._knowledge()
        while zeros:
            zero, line = zeros.pop(0)
            if isinstance(zero, Size):
                solution = self._solution(zero)
                for atom, size in solution.items():
                    self.guards.setdefault(f"{formula(self.polynomial({(atom,): 1}) - size)}==0", line)
                self._replace(solution, line)
                zeros = [(replaced(other, solution), own) for other, own in zeros]
        self._zeros, self._shown, self.coincidence = {}, {}, None
        return self._knowledge() != before

    def _knowledge(self) -> tuple[Any, ...]:
        return list(map(_text, self.sizes.values())), len(self._replacements), len(self._solved)

    def _solution(self, zero: Size) -> dict[Atom, int]:
        """One atom in terms of the others or, failing that, each symbol as its example."""
        reduced = zero // content(zero)
        for atom in next(iter(zero.terms)):
            quotient = exact_quotient(reduced, self.polynomial({(atom,): 1}))
            if atom.example and quotient is not None:
                reduced = quotient
        assert isinstance(reduced, Size)
        factors = [atom for monomial in reduced.terms for atom in monomial]
        linear = [a for a in factors if factors.count(a) == 1 and abs(reduced.terms.get((a,), 0)) == 1]
        linear = [atom for atom in linear if _can_be_solved_for(atom, reduced)]
        if not linear or zero in self._solved:
            return {atom: atom.example for atom in atoms_in(reduced) if atom.is_symbol}
        self._solved.add(zero)
        atom = max(linear, key=_eagerness)
        return {atom: self.polynomial({(atom,): 1}) - reduced * reduced.terms[atom,]}

    def _replace(self, solution: dict[Atom, int], line: str) -> None:
        self._replacements = {atom: replaced(size, solution) for atom, size in self._replacements.items()}
        self._replacements |= {atom: size for atom, size in solution.items() if not atom.is_symbol}
        for number, size in self.sizes.items():
            self.sizes[number] = replaced(size, solution)
            if isinstance(size, Size) and not isinstance(self.sizes[number], Size):
                self.pins[number] = line


@contextmanager
def at_stage(symbols: Symbols | None, stage: Stage) -> Iterator[None]:
    if symbols is None:
        yield
        return
    outer = symbols.stage
    symbols.enter(stage)
    try:
        yield
    finally:
        symbols.enter(outer)


def _asked_by_user() -> bool:
    frame = sys._getframe()
    while frame.f_globals.get("__name__") in (__name__, Size.__module__) and frame.f_back:
        frame = frame.f_back
    return not frame.f_globals.get("__name__", "").startswith("gradloom.")


def _text(size: int) -> str:
    return size.text if isinstance(size, Size) else str(size)


def _computed(operation: str, a: int, b: int) -> int:
    return 0 if operation == "//" and not b else OPERATIONS[operation](a, b)


def _can_be_solved_for(atom: Atom, zero: Size) -> bool:
    """It must not be in the solution, but for n = c * (n // c) + k, which says what n leaves over."""
    others = [other for monomial in zero.terms for other in monomial if other is not atom]
    inside = [other for other in others if any(atom in atoms_in(x) for x in other.operands)]
    if not inside:
        return True
    quotient = others[0]
    return (
        len(others) == 1
        and quotient.operation == "//"
        and quotient.operands[1] == -zero.terms.get((quotient,), 0) * zero.terms[atom,]
    )


def _eagerness(atom: Atom) -> tuple[int, int]:
    """Which atom to solve for: a minimum or a maximum, else the last symbol, else a quotient."""
    if atom.is_symbol:
        return 1, atom.operands[0]
    return (0, 0) if atom.operation == "//" else (2, 0)


def _compound_bounds(operation: str, a: Interval, b: Interval) -> Interval:
    if operation != "//":
        choose = min if operation == "min" else max
        return choose(a[0], b[0]), choose(a[1], b[1])
    if b[0] < 1:
        return -math.inf, math.inf
    corners = [x if math.isinf(x) else x // y for x in a for y in b]
    return min(corners), max(corners)
