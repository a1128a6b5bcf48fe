"""Tables as people save them, read into columns of numbers and of text. Nothing is guessed silently."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import numpy as np

from gradloom.data import cells
from gradloom.ir import Array


class Table(Mapping[str, Array]):
    """Columns by name, in any letter case: float64 with NaN for a missing cell, or else strings.

    `notes` says what was skipped or merged, and `row_numbers` has each row's number in the file.
    `decimal` is the mark that its numbers were read with, or None if it made no difference. `zero_padded`
    names the columns of numbers that have a cell such as 007. `text` and `verbatim` name those that were
    asked for as such. `width` is the number of columns in a file that has no header, and else None.
    """

    def __init__(
        self,
        path: Path,
        columns: Mapping[str, Array],
        row_numbers: Array,
        notes: list[str],
        decimal: str | None = None,
        zero_padded: Collection[str] = (),
        *,
        text: Collection[str] = (),
        verbatim: Collection[str] = (),
        width: int | None = None,
    ) -> None:
        self.decimal = decimal
        self.zero_padded = zero_padded
        self.path, self.row_numbers, self.notes = path, row_numbers, notes
        self._columns, self._names = dict(columns), {cells.key(name): name for name in columns}
        self.text = [self.spelling(name) for name in text if name in self]
        self.verbatim = [self.spelling(name) for name in verbatim if name in self]
        self.width = width

    def spelling(self, name: str) -> str:
        """A column's name as the file has it."""
        if cells.key(name) not in self._names:
            raise KeyError(f"{self.path} has no column {name!r}; it has {list(self)}")
        return self._names[cells.key(name)]

    def __getitem__(self, name: str) -> Array:
        return self._columns[self.spelling(name)]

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
    header: bool | None = None,
) -> Table:
    """A CSV or TSV file. A cell that could be misread raises ValueError, with its row and column.

    The columns to `expect`, and those to read as `text` or as `numbers`, must be there, and tell which row
    is the header. Columns to `ignore` are not read, and nor, without `others`, are any that were not named.
    Those to read `verbatim` are text whose spellings are not merged. `decimal` is the file's decimal mark,
    and `usual_decimal` the one to assume if its numbers leave that open.

    With `header=False`, every row is data, and the columns are called "1", "2" and so on. With True, a
    header is trusted even if it looks like data.
    """
    # These load Arrow, which a program that reads no table should not wait for.
    from gradloom.data.delimited import read_sheet
    from gradloom.data.kinds import ColumnReader, chosen_columns, without_empty_end
    from gradloom.data.totals import drop_totals

    if not isinstance(header, bool | None):
        raise TypeError(
            f"read_table: expected header as True or False, got {header!r}; the row is found for you"
        )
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
        sheet = read_sheet(path, [*named, *ignore], header, encoding)
        drop_totals(sheet)
        columns = chosen_columns(sheet, named, ignore, others)
        if header is False:
            columns = without_empty_end(columns, named)
        found = ColumnReader(sheet, columns, kinds, decimal, usual_decimal)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return Table(
        path,
        found.columns,
        sheet.row_numbers,
        sheet.notes,
        found.decimal,
        found.zero_padded,
        text=text,
        verbatim=verbatim,
        width=len(sheet.columns) if header is False else None,
    )
