"""Which of a sheet's columns hold numbers and which hold text, and what their cells mean."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from gradloom.backends.cpu import get_num_threads
from gradloom.data import cells
from gradloom.data.sheets import Column, Sheet, is_blank
from gradloom.data.wording import quoted
from gradloom.ir import Array
from gradloom.ir.types import float32

Result = TypeVar("Result")

_STYLES = {".": "a decimal point", ",": "a decimal comma"}
_FEW_TEXTS = 20
_LARGEST = np.finfo(float32).max


def chosen_columns(sheet: Sheet, named: Sequence[str], ignore: Collection[str], others: bool) -> list[Column]:
    counts = Counter(cells.key(column.name) for column in sheet.columns)
    if absent := [name for name in (*named, *ignore) if cells.key(name) not in counts]:
        raise ValueError(
            f"has no column {absent[0]!r}; it has {[column.name for column in sheet.columns][:30]}"
        )
    wanted, unwanted, chosen = set(map(cells.key, named)), set(map(cells.key, ignore)), []
    for place, column in enumerate(sheet.columns, 1):
        key = cells.key(column.name)
        if key in unwanted or not (others or key in wanted):
            continue
        if not key:
            if not is_blank(column.strings).all():
                sheet.notes.append(f"Left out column {place}, which has no name")
        elif counts[key] > 1:
            raise ValueError(f"has {counts[key]} columns called {column.name!r}; rename or ignore them")
        else:
            chosen.append(column)
    return chosen


def without_empty_end(columns: list[Column], named: Sequence[str]) -> list[Column]:
    """A separator at the end of each row makes no column."""
    wanted = set(map(cells.key, named))
    while columns and columns[-1].name not in wanted and is_blank(columns[-1].strings).all():
        columns = columns[:-1]
    return columns


def _in_parallel(function: Callable[[Column], Result], columns: Sequence[Column]) -> list[Result]:
    with ThreadPoolExecutor(get_num_threads()) as pool:
        return list(pool.map(function, columns))


def _patterns(column: Column) -> list[str]:
    return [pattern.strip() for pattern in column.patterns().texts]


def _fits(cell: str, mark: str) -> bool:
    return cells.is_number(cell, mark) or cells.is_missing(cell)


class ColumnReader:
    """Gives the `columns` as arrays. `kinds` has those that are declared: text, verbatim or numbers."""

    def __init__(
        self,
        sheet: Sheet,
        columns: Sequence[Column],
        kinds: Mapping[str, str],
        decimal: str | None,
        usual_decimal: str | None,
    ) -> None:
        self._sheet, self._usual_decimal = sheet, usual_decimal
        allowed = [decimal] if decimal else cells.MARKS
        candidates = [own for own in columns if kinds.get(cells.key(own.name)) in (None, "numbers")]
        _in_parallel(Column.patterns, candidates)
        marks: dict[str, list[str]] = {}
        for column in candidates:
            if fitting := self._marks(column, allowed, is_declared=cells.key(column.name) in kinds):
                marks[column.name] = fitting
        numeric = [column for column in columns if column.name in marks]
        self._refuse_units([column for column in numeric if cells.key(column.name) not in kinds])
        # A column that can be read in one way only shows how the others were written.
        self._shown = {own[0] for own in marks.values() if len(own) == 1}
        self.decimal = next(iter(self._shown)) if len(self._shown) == 1 else decimal
        self.zero_padded = [own.name for own in numeric if any(map(cells.is_zero_padded, _patterns(own)))]
        chosen = {column.name: self._mark(column, marks[column.name]) for column in numeric}
        values = _in_parallel(lambda column: self._numbers(column, chosen[column.name]), numeric)
        numbers = dict(zip(chosen, values, strict=True))
        self.columns: dict[str, Array] = {}
        for column in columns:
            if column.name in marks:
                self.columns[column.name] = numbers[column.name]
            else:
                is_verbatim = kinds.get(cells.key(column.name)) == "verbatim"
                self.columns[column.name] = self._texts(column, is_verbatim)

    def _cell(self, column: Column, row: int) -> str:
        return f"row {self._sheet.row_numbers[row]}, column {column.name!r}: {column.cell(row)[:60]!r}"

    def _fault(self, column: Column, row: int, text: str) -> ValueError:
        return ValueError(f"{self._cell(column, row)} {text}")

    def _refuse_units(self, numeric: Sequence[Column]) -> None:
        firsts, numbers = [column.cell(0) for column in numeric], self._sheet.row_numbers
        if len(firsts) > 1 and len(numbers) > 1 and "-" in firsts and all(map(cells.is_missing, firsts)):
            raise ValueError(f"row {numbers[0]} has no number; if it is a row of units, remove it")

    def _marks(self, column: Column, allowed: Sequence[str], is_declared: bool) -> list[str]:
        """The decimal marks that fit all its cells. Text has none."""
        patterns = _patterns(column)
        if fitting := [mark for mark in allowed if all(_fits(pattern, mark) for pattern in patterns)]:
            return fitting
        counts = np.bincount(column.patterns().codes) * [not cells.is_missing(own) for own in patterns]
        plain = {mark: counts[[cells.is_number(own, mark) for own in patterns]].sum() for mark in allowed}
        mark = max(plain, key=plain.__getitem__)
        if not is_declared:
            amounts = counts[[cells.resembles_number(pattern) for pattern in patterns]].sum()
            if max(plain[mark], amounts) < counts.sum() / 2 or self._holds_categories(column):
                return []
        code = next(code for code, pattern in enumerate(patterns) if not _fits(pattern, mark))
        row = column.patterns().first_row(code)
        if cells.is_number(patterns[code]):
            raise self._fault(column, row, f"is not written with {_STYLES[mark]}, as the column is; mend it")
        remedy = "" if is_declared else ", or have the column ignored or read as text (--ignore, --text)"
        raise self._fault(column, row, f"is not a plain number; mend it{remedy}")

    def _holds_categories(self, column: Column) -> bool:
        """Such as <=50K and >50K: few different cells, and no plain number among them."""
        if any(map(cells.is_number, _patterns(column))):
            return False
        texts = column.distinct().texts
        keys = dict(zip(cells.keys(texts), map(str.strip, texts), strict=True))
        filled = [text for text in keys.values() if not cells.is_missing(text)]
        if len(filled) > _FEW_TEXTS:
            return False
        if sum(map(cells.resembles_number, filled)) > len(filled) / 2:
            self._sheet.notes.append(
                f"Read column {column.name!r} as text, though {quoted(filled, 3)} may be amounts or dates; "
                "if their size matters, write them as plain numbers (--text settles it)"
            )
        return True

    def _mark(self, column: Column, marks: Sequence[str]) -> str:
        unsure = [code for code, pattern in enumerate(_patterns(column)) if "." in pattern or "," in pattern]
        if len(marks) > 1 and unsure:
            return self._settled(column, column.patterns().first_row(unsure[0]))
        return marks[0]

    def _numbers(self, column: Column, mark: str) -> Array:
        values = column.numbers(mark)
        if (huge := (values > _LARGEST) | (values < -_LARGEST)).any():
            raise self._fault(column, int(huge.argmax()), "is too large to compute with")
        return values

    def _settled(self, column: Column, row: int) -> str:
        """The decimal mark of a column whose cell in `row` reads well with either."""
        if len(self._shown) == 1:
            return next(iter(self._shown))
        is_plain = "," not in column.cell(row) and self._sheet.separator != ";"
        mark = self._usual_decimal or ("." if is_plain else None)
        alone = Column(column.name, column.strings[row : row + 1])
        meanings = f"could be {alone.numbers('.')[0]:g} or {alone.numbers(',')[0]:g}"
        if self._shown or mark is None:
            raise self._fault(column, row, f"{meanings}; say which mark is the decimal one (--decimal)")
        if self.decimal is None:
            self._sheet.notes.append(
                f"In {self._cell(column, row)} {meanings}; assumed {_STYLES[mark]} (--decimal settles it)"
            )
        self.decimal = mark
        return mark

    def _texts(self, column: Column, is_verbatim: bool) -> Array:
        texts, codes = column.distinct()
        spellings = cells.spellings(texts)
        if not is_verbatim:
            spellings = self._merged(column.name, spellings, codes)
        return np.array(spellings, object)[codes]

    def _merged(self, name: str, spellings: list[str], codes: Array) -> list[str]:
        """Spellings that differ in case, spacing or a full stop become the commonest of them."""
        keys = cells.keys(spellings)
        if keys == spellings or len(set(keys)) == len(keys):
            return spellings
        counts: Counter[tuple[str, str]] = Counter()
        for spelling, key, count in zip(spellings, keys, np.bincount(codes).tolist(), strict=True):
            counts[spelling, key] += count
        usual = {key: spelling for spelling, key in sorted(counts, key=lambda pair: (counts[pair], pair))}
        merged = [usual[key] for key in keys]
        if changed := {old: new for old, new in zip(spellings, merged, strict=True) if old != new}:
            old, new = next(iter(changed.items()))
            more = f", and {len(changed) - 1} more" if len(changed) > 1 else ""
            self._sheet.notes.append(
                f"In column {name!r}, read {old!r} as {new!r}{more} (--verbatim keeps them apart)"
            )
        return merged
