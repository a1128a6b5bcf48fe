"""Run-time sizes as Python text, which outlives a trace, fits in JSON and is quick to evaluate.

`s[3]` is the value of symbol 3.
"""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gradloom.ir.polynomials import Atom, Size
from gradloom.ir.sizes import atoms_in

Formula: TypeAlias = int | str
SymbolValues: TypeAlias = Sequence[int] | Mapping[int, int]

_FUNCTIONS = {"__builtins__": {}, "min": min, "max": max}


def formula(size: Formula) -> Formula:
    """What occurs twice is computed once."""
    if not isinstance(size, Size):
        return size
    uses, names = Counter(atoms_in(size)), dict[Atom, str]()

    def written(atom: Atom) -> str:
        if atom.is_symbol or atom in names:
            return names.get(atom, atom.text)
        a, b = (x.written(written) if isinstance(x, Size) else str(x) for x in atom.operands)
        text = f"(({a})//({b}))" if atom.operation == "//" else f"{atom.operation}({a},{b})"
        if uses[atom] == 1:
            return text
        names[atom] = f"t{len(names)}"
        return f"({names[atom]}:={text})"

    return size.written(written)


@functools.lru_cache(maxsize=1024)
def _function(expression: str) -> Callable[[SymbolValues], Any]:
    function: Callable[[SymbolValues], Any] = eval(f"lambda s: {expression}", _FUNCTIONS)
    return function


def evaluator(sizes: Iterable[Formula]) -> Callable[[SymbolValues], list[int]]:
    return _function(f"[{','.join(str(formula(size)) for size in sizes)}]")


def evaluate(size: Formula, values: SymbolValues) -> int:
    return size if type(size) is int else _function(str(formula(size)))(values)


class Template:
    """A table of integers, some of which are formulas."""

    def __init__(self, words: Iterable[Formula]) -> None:
        words = list(words)
        formulas = {place: word for place, word in enumerate(words) if isinstance(word, str)}
        distinct = {text: number for number, text in enumerate(dict.fromkeys(formulas.values()))}
        self._fixed = np.array([0 if isinstance(word, str) else word for word in words], np.int64)
        self._places = np.array(list(formulas), np.intp)
        self._choices = np.array([distinct[text] for text in formulas.values()], np.intp)
        self._evaluate = evaluator(distinct)

    def filled(self, values: SymbolValues) -> Any:
        words = self._fixed.copy()
        words[self._places] = np.array(self._evaluate(values), np.int64)[self._choices]
        return words


def condition(guards: Iterable[str]) -> Callable[[SymbolValues], bool]:
    """They are tried in order, since one may divide by what an earlier one keeps from zero."""
    return _function(" and ".join(guards) or "True")


def with_names(text: str, names: Sequence[str] = ()) -> str:
    """For people. A symbol with no name is called s0, s1 and so on, and a scan's part has `rows`."""
    text = re.sub(r"s\[(\d+)\]", lambda found: names[int(found[1])] if names else f"s{found[1]}", text)
    return re.sub(r"\((\w+)\)(?=//)|(?<=//)\((\w+)\)", r"\1\2", text.replace("s[-1]", "rows"))


def shown(size: int) -> str:
    return with_names(size.text) if isinstance(size, Size) else str(size)


def field(size: int) -> str:
    """The size as part of a message that `fill_fields` completes."""
    return f"{{={formula(size)}}}" if isinstance(size, Size) else str(size)


def fill_fields(message: str, values: SymbolValues) -> str:
    if "{=" not in message:
        return message
    return re.sub(r"(?<!\{)\{=(.*?)\}", lambda found: str(evaluate(found[1], values)), message)
