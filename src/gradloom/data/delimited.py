"""Finding the table in a CSV or TSV file: its encoding, its separator and its header."""

import codecs
import csv
import itertools
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from gradloom.data import cells
from gradloom.ir import Array

Row: TypeAlias = tuple[int, list[str]]  # its number, as a spreadsheet counts, and its cells

_SEPARATORS = "\t;|,"  # a comma is the likeliest to be something else, so it loses a tie
_ROWS_SAMPLED, _ROWS_AT_ONCE = 200, 1024


class Cells(NamedTuple):
    """A column: its distinct texts in the order of their first rows, and which of them each row has."""

    name: str
    texts: list[str]
    codes: Array


@dataclass
class Sheet:
    columns: list[Cells]
    row_numbers: Array
    separator: str
    notes: list[str]


def read_sheet(path: Path, names: Collection[str], encoding: str | None) -> Sheet:
    """The header is the row that has most of the `names`."""
    with open(path, "rb") as file:
        start = file.read(4096)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("is a workbook or an archive; save or unpack the table as CSV")
    for option in [encoding] if encoding else _encodings(start):
        try:
            return _parsed(path, {cells.key(name): name for name in names}, option)
        except UnicodeError:
            continue
        except LookupError:
            raise ValueError(f"expected the name of a text encoding, got {option!r}") from None
    raise ValueError(f"is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}; save it as UTF-8")


def _encodings(start: bytes) -> list[str]:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["utf-16"]
    if start.count(0) > len(start) / 4:
        return ["utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"]
    return ["utf-8-sig", "cp1252"]


def _rows(path: Path, encoding: str, separator: str, strict: bool = True) -> Iterator[Row]:
    """Those that are not empty."""
    with open(path, encoding=encoding, newline="") as file:
        lines = (line.replace("\0", "") for line in file)
        number = 0
        try:
            reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
            for number, row in enumerate(reader, 1):
                if any(map(str.strip, row)):
                    yield number, row
        except csv.Error as error:
            if strict:
                raise ValueError(
                    f"row {number + 1}: {error}; look for a quote that is never closed"
                ) from None


def _width(row: Sequence[str]) -> int:
    return max(place for place, cell in enumerate(row, 1) if cell.strip())


def _below_titles(rows: Sequence[Sequence[str]]) -> int:
    """The first row that is too wide for a title. The widest will not do: it may be a faulty row of data."""
    lengths = Counter(len(row) for row in rows if _width(row) > 1)
    if not lengths:
        return 0
    usual = min(lengths.most_common(1)[0][0], max(map(_width, rows)))
    return next(place for place, row in enumerate(rows) if _width(row) > usual / 2)


def _header(sample: Sequence[Row], wanted: Collection[str]) -> tuple[tuple[float, ...], int]:
    """How well the sample reads as a table, and the place of its header."""

    def merit(row: Sequence[str]) -> tuple[int, int]:
        return len(set(map(cells.key, row)).intersection(wanted)), _width(row)

    merits = [merit(row) for _, row in sample]
    place = merits.index(max(merits)) if wanted else _below_titles([row for _, row in sample])
    found, width = merits[place]
    fitting = [_width(row) <= width <= len(row) for _, row in sample[place + 1 :]]
    return (found, width > 1, sum(fitting) / max(len(fitting), 1), -place), place


def _parsed(path: Path, wanted: dict[str, str], encoding: str) -> Sheet:
    samples = {s: list(itertools.islice(_rows(path, encoding, s, False), _ROWS_SAMPLED)) for s in _SEPARATORS}
    options = {separator: _header(sample, wanted) for separator, sample in samples.items() if sample}
    if not options:
        raise ValueError("is empty")
    separator = max(options, key=lambda separator: options[separator][0])
    (found, *_), place = options[separator]
    number, header = samples[separator][place]
    names = [" ".join(cell.split()) for cell in header[: _width(header)]]
    if wanted and not found:
        raise ValueError(
            f"has no column {next(iter(wanted.values()))!r}; its header seems to be {_listed(names)}"
        )
    if not wanted and all(cells.number(name, ".") is not None for name in names):
        raise ValueError(f"row {number} has numbers where the columns' names should be; add a header")
    if not wanted and place and any(cells.number(name, ".") is not None for name in names if name):
        raise ValueError(
            f"row {number} could be the header or data: {_listed(names)}; name a column with expect=, or "
            "remove the rows above the header"
        )
    notes = [f"Skipped {place} row{'s' * (place > 1)} above the header, which is row {number}"] * bool(place)
    columns, numbers = _collected(itertools.islice(_rows(path, encoding, separator), place + 1, None), names)
    return Sheet(columns, numbers, separator, notes)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + ", ..." * (len(names) > 12)


def _ragged(number: int, row: Sequence[str], names: Sequence[str], is_first: bool) -> ValueError:
    remedy = "mend or remove it, and put quotes around a cell that holds the separator"
    if is_first and len(row) == len(names) + 1:
        remedy += ". If the first cells are R's row names, write the table with row.names=FALSE"
    return ValueError(
        f"row {number} has {len(row)} cell{'s' * (len(row) > 1)}, but the header has {len(names)}: "
        f"{_listed(row)}; {remedy}"
    )


def _collected(rows: Iterator[Row], names: Sequence[str]) -> tuple[list[Cells], Array]:
    """Each distinct text is kept once, so a table takes little more memory than its numbers will."""
    known = [defaultdict[str, int](itertools.count().__next__) for _ in names]
    codes, numbers = [array("i") for _ in names], array("q")
    while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        for number, row in chunk:
            if len(row) < len(names) or any(map(str.strip, row[len(names) :])):
                raise _ragged(number, row, names, is_first=not numbers)
            numbers.append(number)
        for own, table, column in zip(
            codes, known, zip(*(row for _, row in chunk), strict=False), strict=False
        ):
            own.extend(map(table.__getitem__, column))
    if not numbers:
        raise ValueError("has a header, but no rows below it")
    columns = [
        Cells(name, [text.strip() for text in table], np.asarray(own))
        for name, table, own in zip(names, known, codes, strict=True)
    ]
    return columns, np.asarray(numbers)
