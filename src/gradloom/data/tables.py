"""Tables as people save them, read into columns of numbers and of text. Nothing is guessed silently."""

import os
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from gradloom.data import cells
from gradloom.data.delimited import Cells, Sheet, read_sheet
from gradloom.data.totals import drop_totals
from gradloom.ir import Array
from gradloom.ir.types import float32

_STYLES = {".": "a decimal point", ",": "a decimal comma"}


class Table(Mapping[str, Array]):
    """Columns by name, in any letter case: float64 with NaN for a missing cell, or else strings.

    `notes` says what was skipped or merged, and `row_numbers` has each row's number in the file.
    `decimal` is the mark that its numbers were read with, or None if it made no difference. `zero_padded`
    names the columns of numbers that have a cell such as 007.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, Array],
        row_numbers: Array,
        notes: list[str],
        decimal: str | None = None,
        zero_padded: Collection[str] = (),
    ) -> None:
        self.decimal = decimal
        self.zero_padded = zero_padded
        self.path, self.row_numbers, self.notes = path, row_numbers, notes
        self._columns, self._names = dict(columns), {cells.key(name): name for name in columns}

    def __getitem__(self, name: str) -> Array:
        if cells.key(name) not in self._names:
            raise KeyError(f"{self.path} has no column {name!r}; it has {list(self)}")
        return self._columns[self._names[cells.key(name)]]

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def place(self, name: str, chosen: Array) -> str:
        """Where the first of a column's chosen cells is, for a message."""
        return f"row {self.row_numbers[np.argmax(chosen)]}, column {name!r}"

    def __repr__(self) -> str:
        return f"Table({len(self.row_numbers):,} rows of {list(self)})"


def read_table(
    path: str | os.PathLike[str],
    *,
    expect: Collection[str] = (),
    text: Collection[str] = (),
    numbers: Collection[str] = (),
    verbatim: Collection[str] = (),
    ignore: Collection[str] = (),
    others: bool = True,
    decimal: str | None = None,
    usual_decimal: str | None = None,
    encoding: str | None = None,
) -> Table:
    """A CSV or TSV file. A cell that could be misread raises ValueError, with its row and column.

    The columns to `expect`, and those to read as `text` or as `numbers`, must be there, and tell which row
    is the header. Columns to `ignore` are not read, and nor, without `others`, are any that were not named.
    Those to read `verbatim` are text whose spellings are not merged. `decimal` is the file's decimal mark,
    and `usual_decimal` the one to assume if its numbers leave that open.
    """
    path = Path(path).expanduser()
    for mark in (decimal, usual_decimal):
        if mark not in (None, *cells.MARKS):
            raise ValueError(f"expected the decimal mark as '.' or ',', got {mark!r}")
    expect, text, numbers, verbatim, ignore = (
        [x] if isinstance(x, str) else x for x in (expect, text, numbers, verbatim, ignore)
    )
    named = [*expect, *text, *numbers, *verbatim]
    declared = {"text": text, "numbers": numbers, "verbatim": verbatim}
    kinds = {cells.key(name): kind for kind, names in declared.items() for name in names}
    try:
        sheet = read_sheet(path, [*named, *ignore], encoding)
        drop_totals(sheet)
        reader = _Reader(sheet, _chosen(sheet, named, ignore, others), kinds, decimal, usual_decimal)
        return Table(path, reader.columns, sheet.row_numbers, sheet.notes, reader.decimal, reader.zero_padded)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _chosen(sheet: Sheet, named: Sequence[str], ignore: Collection[str], others: bool) -> list[Cells]:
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
            sheet.notes += [f"Left out column {place}, which has no name"] * any(column.texts)
        elif counts[key] > 1:
            raise ValueError(f"has {counts[key]} columns called {column.name!r}; rename or ignore them")
        else:
            chosen.append(column)
    return chosen


class _Reader:
    def __init__(
        self,
        sheet: Sheet,
        columns: Sequence[Cells],
        kinds: Mapping[str, str],
        decimal: str | None,
        usual_decimal: str | None,
    ) -> None:
        self._sheet, marks = sheet, [decimal] if decimal else cells.MARKS
        readings: dict[str, dict[str, Array]] = {}
        for column in columns:
            if (kind := kinds.get(cells.key(column.name))) not in ("text", "verbatim"):
                found = self._readings(column, marks, is_declared=bool(kind))
                readings |= {column.name: found} if found else {}
        numeric = [column for column in columns if column.name in readings]
        firsts = [column.texts[0] for column in numeric if cells.key(column.name) not in kinds]
        has_no_number = len(firsts) > 1 and "-" in firsts and all(map(cells.is_missing, firsts))
        if has_no_number and len(sheet.row_numbers) > 1:
            raise ValueError(f"row {sheet.row_numbers[0]} has no number; if it is a row of units, remove it")
        # A column that can be read in one way only shows how the others were written.
        self._shown = {mark for found in readings.values() if len(found) == 1 for mark in found}
        self._usual_decimal = usual_decimal
        self.decimal = next(iter(self._shown)) if len(self._shown) == 1 else decimal
        self.zero_padded = [column.name for column in numeric if any(map(cells.is_zero_padded, column.texts))]
        self.columns = {
            column.name: self._numbers(column, readings[column.name])
            if column.name in readings
            else self._texts(column, is_verbatim=kinds.get(cells.key(column.name)) == "verbatim")
            for column in columns
        }

    def _cell(self, column: Cells, code: int) -> str:
        row = self._sheet.row_numbers[np.argmax(column.codes == code)]
        return f"row {row}, column {column.name!r}: {column.texts[code][:60]!r}"

    def _fault(self, column: Cells, code: int, text: str) -> ValueError:
        return ValueError(f"{self._cell(column, code)} {text}")

    def _readings(self, column: Cells, marks: Sequence[str], is_declared: bool) -> dict[str, Array]:
        """The distinct cells' values under each decimal mark that fits them all. Text has none."""
        values = {mark: [cells.number(cell, mark) for cell in column.texts] for mark in marks}
        if fitting := {mark: np.array(own) for mark, own in values.items() if None not in own}:
            return fitting
        counts = np.bincount(column.codes) * [not cells.is_missing(cell) for cell in column.texts]
        shares = {
            mark: counts[[x is not None for x in own]].sum() / counts.sum() for mark, own in values.items()
        }
        dressed = counts[[cells.resembles_number(cell) for cell in column.texts]].sum() / counts.sum()
        mark = max(shares, key=shares.__getitem__)
        if not is_declared and max(shares[mark], dressed) < 0.5:
            return {}
        code = values[mark].index(None)
        if any(cells.number(column.texts[code], other) is not None for other in cells.MARKS):
            raise self._fault(column, code, f"is not written with {_STYLES[mark]}, as the column is; mend it")
        remedy = "" if is_declared else ", or have the column ignored or read as text (--ignore, --text)"
        raise self._fault(column, code, f"is not a plain number; mend it{remedy}")

    def _numbers(self, column: Cells, readings: Mapping[str, Array]) -> Array:
        values, *others = readings.values()
        if others and (unsure := (values != others[0]) & ~np.isnan(values)).any():
            values = readings[self._settled(column, readings, int(unsure.argmax()))]
        if (huge := abs(values) > np.finfo(float32).max).any():
            raise self._fault(column, int(huge.argmax()), "is too large to compute with")
        return values[column.codes]

    def _settled(self, column: Cells, readings: Mapping[str, Array], code: int) -> str:
        """The decimal mark of a column whose cell `code` reads well with either."""
        if len(self._shown) == 1:
            return next(iter(self._shown))
        is_plain = "," not in column.texts[code] and self._sheet.separator != ";"
        mark = self._usual_decimal or ("." if is_plain else None)
        meanings = f"could be {readings['.'][code]:g} or {readings[','][code]:g}"
        if self._shown or mark is None:
            raise self._fault(column, code, f"{meanings}; say which mark is the decimal one (--decimal)")
        if self.decimal is None:
            self._sheet.notes.append(
                f"In {self._cell(column, code)} {meanings}; assumed {_STYLES[mark]} (--decimal settles it)"
            )
        self.decimal = mark
        return mark

    def _texts(self, column: Cells, is_verbatim: bool) -> Array:
        """Spellings that differ in case, spacing or a full stop become the commonest of them."""
        spellings = [" ".join(unicodedata.normalize("NFC", cell).split()) for cell in column.texts]
        if is_verbatim:
            return np.array(spellings, object)[column.codes]
        counts: Counter[str] = Counter()
        for spelling, count in zip(spellings, np.bincount(column.codes).tolist(), strict=True):
            counts[spelling] += count
        usual = {cells.key(spelling): spelling for spelling in sorted(counts, key=lambda s: (counts[s], s))}
        merged = [usual[cells.key(spelling)] for spelling in spellings]
        if changed := {old: new for old, new in zip(spellings, merged, strict=True) if old != new}:
            old, new = next(iter(changed.items()))
            more = f", and {len(changed) - 1} more" * (len(changed) > 1)
            self._sheet.notes.append(
                f"In column {column.name!r}, read {old!r} as {new!r}{more} (--verbatim keeps them apart)"
            )
        return np.array(merged, object)[column.codes]
