"""Finding a table's separator and header, which may stand under a title."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from gradloom.data import cells
from gradloom.data.wording import counted, quoted

_SEPARATORS = "\t;|,"  # a comma is the likeliest to be something else, so it loses a tie
_ROWS_SAMPLED = 200
_NO_HEADER = "If the table has no header, read it with header=False (--no-header), which numbers the columns"


class Row(NamedTuple):
    number: int  # as a spreadsheet counts
    lines: int  # of the file, up to its end
    cells: list[str]


class TableLayout(NamedTuple):
    """How a file holds its table."""

    separator: str
    has_header: bool
    names: list[str]
    rows_above: int  # the header and all before it
    bytes_above: int
    usual_length: int  # of a row, which may end in empty cells
    notes: list[str]


def rows_of(data: bytes, separator: str, strict: bool = False) -> Iterator[Row]:
    reader = csv.reader(_lines(data), delimiter=separator, skipinitialspace=True, strict=strict)
    for number, row in enumerate(reader, 1):
        yield Row(number, reader.line_num, row)


def cells_of(row: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([row], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"the row that starts with {row[:40]!r}: {error}; shorten or remove it") from None


def _lines(data: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8", newline="")


def width_of(row: Sequence[str]) -> int:
    """Without the empty cells at its end."""
    return max((place for place, cell in enumerate(row, 1) if cell.strip()), default=0)


def layout_of(data: bytes, expected: Collection[str], header: bool | None) -> TableLayout:
    """The header is the row that has most of the `expected` names."""
    samples = {separator: sample for separator in _SEPARATORS if (sample := _sample(data, separator))}
    if not samples:
        raise ValueError("is empty")
    if header is False:
        return _without_header(data, samples)
    wanted = set(map(cells.key, expected))
    options = {separator: _header(sample, wanted) for separator, sample in samples.items()}
    separator = max(options, key=lambda separator: options[separator][0])
    (found, *_), place = options[separator]
    sample = samples[separator]
    if wanted and not found:
        raise _lacking(next(iter(expected)), sample)
    row, below = sample[place], [own.cells for own in sample[place + 1 :]]
    names, notes = _names(row), []
    if not wanted and place and any(_is_numeric(name) for name in names if name):
        raise ValueError(
            f"row {row.number} could be the header or data: {quoted(names)}; name a column with expect=, or "
            "remove the rows above the header"
        )
    if not below:
        raise ValueError("has a header, but no rows below it")
    if place:
        notes.append(f"Skipped {counted(place, 'row')} above the header, which is row {row.number}")
    if header is None:
        notes += _doubts(row.number, names, below, is_expected=bool(wanted))
    length = max(_usual_length(below), len(names))
    return TableLayout(separator, True, names, row.number, _bytes_up_to(data, row), length, notes)


def _sample(data: bytes, separator: str) -> list[Row]:
    sample = []
    with suppress(csv.Error):  # with a wrong separator, a cell may never end
        for row in rows_of(data, separator):
            if width_of(row.cells):
                sample.append(row)
            if len(sample) == _ROWS_SAMPLED:
                break
    return sample


def _names(row: Row) -> list[str]:
    return [" ".join(cell.split()) for cell in row.cells[: width_of(row.cells)]]


def _bytes_up_to(data: bytes, row: Row) -> int:
    return sum(len(line.encode()) for line in itertools.islice(_lines(data), row.lines))


def _usual_length(rows: Sequence[Sequence[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]


def _below_titles(rows: Sequence[Sequence[str]]) -> int:
    """The first row that is too wide for a title. The widest will not do: it may be a faulty row of data."""
    wide = [row for row in rows if width_of(row) > 1]
    if not wide:
        return 0
    usual = min(_usual_length(wide), max(map(width_of, rows)))
    return next(place for place, row in enumerate(rows) if width_of(row) > usual / 2)


def _header(sample: Sequence[Row], wanted: set[str]) -> tuple[tuple[float, ...], int]:
    """How well the sample reads as a table, and the place of its header."""
    rows = [row.cells for row in sample]
    merits = [(len(wanted.intersection(cells.keys(row))), width_of(row)) for row in rows]
    place = merits.index(max(merits)) if wanted else _below_titles(rows)
    found, width = merits[place]
    fitting = [width_of(row) <= width <= len(row) for row in rows[place + 1 :]]
    return (found, width > 1, sum(fitting) / max(len(fitting), 1), -place), place


def _without_header(data: bytes, samples: dict[str, list[Row]]) -> TableLayout:
    """Little counts as a title here, so that no row of data is lost."""

    def merit(separator: str) -> tuple[bool, float]:
        rows = [row.cells for row in samples[separator]]
        length = _usual_length(rows)
        return length > 1, sum(len(row) == length for row in rows) / len(rows)

    separator = max(samples, key=merit)
    sample = samples[separator]
    length = _usual_length([row.cells for row in sample])
    names = [str(place) for place in range(1, length + 1)]
    titles = list(itertools.takewhile(lambda row: length > 1 and _is_title(row.cells), sample))
    if not titles:
        return TableLayout(separator, False, names, 0, 0, length, [])
    note = f"Skipped {counted(len(titles), 'row')} above the table, up to row {titles[-1].number}"
    return TableLayout(
        separator, False, names, titles[-1].number, _bytes_up_to(data, titles[-1]), length, [note]
    )


def _is_title(row: Sequence[str]) -> bool:
    """A line without a separator, or the one by which Excel is told of it."""
    return len(row) == 1 or list(row) == ["sep=", ""]


def _is_numeric(cell: str) -> bool:
    return cells.is_number(cell) or cells.is_missing(cell)


def _lacking(name: str, sample: Sequence[Row]) -> ValueError:
    names = _names(sample[_below_titles([row.cells for row in sample])])
    message = f"has no column {name!r}; its header seems to be {quoted(names)}"
    if any(map(cells.is_number, names)):
        message += f". {_NO_HEADER}"
    return ValueError(message)


def _doubts(
    number: int, names: Sequence[str], below: Sequence[Sequence[str]], is_expected: bool
) -> list[str]:
    """A header that is like the rows below it gets a note, and is refused where it is surely one of them.

    Numbers alone are no proof, since years and wavelengths name columns too.
    """
    over_numbers, recurs = [], []
    for name, column in zip(names, itertools.zip_longest(*below, fillvalue=""), strict=False):
        filled = [cell for cell in map(str.strip, column) if not cells.is_missing(cell)]
        if cells.is_missing(name) or not filled:
            continue
        if sum(map(cells.is_number, filled)) < len(filled) / 2:
            recurs.append(cells.key(name) in cells.keys(filled))
        elif cells.is_number(name):
            over_numbers.append(name)
        else:
            return []
    is_all_numbers = all(map(_is_numeric, names))
    remedy = f"{_NO_HEADER}; if that row is the header, say so with header=True (--header)"
    if (over_numbers and any(recurs)) or (is_all_numbers and not is_expected):
        raise ValueError(
            f"row {number} has data where the columns' names should be: {quoted(names)}. {remedy}"
        )
    if over_numbers or any(recurs):
        return [f"Took row {number} for the header, though it is like the data: {quoted(names, 4)}. {remedy}"]
    return []
