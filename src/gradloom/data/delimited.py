"""A CSV or TSV file as a sheet of cells. chardet finds its encoding, and Arrow splits it."""

import codecs
import csv
import math
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gradloom.backends.cpu import get_num_threads
from gradloom.data.headers import TableLayout, cells_of, layout_of, rows_of, width_of
from gradloom.data.sheets import Column, Sheet, filtered, is_blank, is_utf8, matches
from gradloom.data.wording import counted, quoted

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_QUOTED = '"[^"]*(?:""[^"]*)*"'
_BLOCK_BYTES, _COLUMNS_PER_BLOCK = 2**21, 128  # a wider table gets larger blocks, so that they hold many rows


def read_sheet(path: Path, expected: Collection[str], header: bool | None, encoding: str | None) -> Sheet:
    """The header is the row that has most of the `expected` names."""
    data = _as_utf8(path.read_bytes(), encoding)
    layout = layout_of(data, expected, header)
    body = memoryview(data)[layout.bytes_above :]
    if has_quotes := b'"' in data:
        _check_quotes(data, layout.separator)
        body = _without_spaces_before_quotes(body, layout.separator)
    sheet, odd_rows = _split(body, layout, has_quotes)
    odd_rows |= _first_overfull_row(sheet, len(layout.names))
    sheet.columns = [
        Column(name, column.strings) for name, column in zip(layout.names, sheet.columns, strict=False)
    ]
    _insert(sheet, odd_rows, layout)
    _drop_empty_rows(sheet)
    return sheet


def _as_utf8(data: bytes, encoding: str | None) -> bytes:
    if data.startswith(_ARCHIVES):
        raise ValueError("is a workbook or an archive; save or unpack the table as CSV")
    if encoding is None and b"\0" not in data and is_utf8(data):  # it is already what Arrow reads
        return data.removeprefix(codecs.BOM_UTF8)
    import chardet

    found = encoding or chardet.detect(data, max_bytes=len(data), include_encodings=_ENCODINGS)["encoding"]
    try:
        return data.decode(found or "utf-8").removeprefix("\ufeff").encode().replace(b"\0", b"")
    except UnicodeError:
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        raise ValueError(f"is not text in {tried}; save it as UTF-8") from None
    except LookupError:
        raise ValueError(f"expected the name of a text encoding, got {encoding!r}") from None


def _check_quotes(data: bytes, separator: str) -> None:
    """Arrow would take all the rows up to the next quote for one cell, and say nothing."""
    ends = f"{separator}\r\n"
    cell = f' *(?:{_QUOTED}|[^ "{ends}][^{ends}]*)?'
    if matches(data, f"^{cell}(?:[{ends}]{cell})*$"):
        return
    number = 0
    try:
        for row in rows_of(data, separator, strict=True):
            number = row.number
    except csv.Error as error:
        raise ValueError(f"row {number + 1}: {error}; look for a quote that is never closed") from None


def _without_spaces_before_quotes(body: memoryview, separator: str) -> memoryview:
    """People type `1, "a, b"`, but for Arrow only a cell's first character can open a quote."""
    ends = f"{separator}\r\n"
    if not matches(body, f'(?:^|[{ends}]) +"'):
        return body
    return memoryview(re.sub(f"(?<![^{ends}]) *({_QUOTED})".encode(), rb"\1", bytes(body)))


def _split(body: memoryview, layout: TableLayout, has_quotes: bool) -> tuple[Sheet, dict[int, list[str]]]:
    """The rows of the usual length, and the cells of the others by their numbers."""
    texts: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        texts[layout.rows_above + row.number] = row.text
        return "skip"

    places = list(map(str, range(layout.usual_length)))
    block_size = _BLOCK_BYTES * min(math.ceil(len(places) / _COLUMNS_PER_BLOCK), 64)

    def read(on_odd_row: Callable[[Any], str] | None) -> Any:
        # Threads would lose count of the rows, which the odd ones need.
        threads = on_odd_row is None and get_num_threads() > 1
        return pyarrow.csv.read_csv(
            pa.py_buffer(body),
            pyarrow.csv.ReadOptions(use_threads=threads, block_size=block_size, column_names=places),
            pyarrow.csv.ParseOptions(
                delimiter=layout.separator,
                newlines_in_values=has_quotes,
                ignore_empty_lines=False,
                invalid_row_handler=on_odd_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string()), check_utf8=False),
        )

    try:
        table = read(None)
    except pa.ArrowInvalid:
        table = read(set_aside)
    odd_rows = {number: cells_of(text, layout.separator) for number, text in texts.items()}
    first = layout.rows_above + 1
    numbers = np.arange(first, first + len(table) + len(odd_rows))
    if odd_rows:
        numbers = np.delete(numbers, np.array(list(odd_rows), np.int64) - first)
    columns = list(map(Column, places, table.columns))
    return Sheet(columns, numbers, layout.separator, layout.notes), odd_rows


def _first_overfull_row(sheet: Sheet, width: int) -> dict[int, list[str]]:
    is_sound = np.all([is_blank(column.strings) for column in sheet.columns[width:]], axis=0)
    if is_sound.all():
        return {}
    row = int(np.argmin(is_sound))
    return {int(sheet.row_numbers[row]): [column.cell(row) for column in sheet.columns]}


def _insert(sheet: Sheet, odd_rows: dict[int, list[str]], layout: TableLayout) -> None:
    """Those that differ from the others only by empty cells at their ends."""
    length, rows = len(sheet.columns), {}
    for number, row in sorted(odd_rows.items()):
        if not width_of(row):
            continue
        if not width_of(row) <= len(layout.names) <= len(row):
            raise _ragged(number, row, layout)
        rows[number] = row[:length]
    if rows:
        numbers = np.concat([sheet.row_numbers, list(rows)])
        order = np.argsort(numbers)
        sheet.row_numbers = numbers[order]
        for column, added in zip(sheet.columns, zip(*rows.values(), strict=True), strict=True):
            column.strings = pa.chunked_array([*column.strings.chunks, added], pa.string()).take(order)


def _drop_empty_rows(sheet: Sheet) -> None:
    is_empty = is_blank(sheet.columns[0].strings)
    for column in sheet.columns[1:]:
        if is_empty.any():
            is_empty[is_empty.copy()] = is_blank(filtered(column.strings, is_empty))
    if is_empty.any():
        sheet.keep_rows(~is_empty)


def _ragged(number: int, row: Sequence[str], layout: TableLayout) -> ValueError:
    width = len(layout.names)
    remedy = "mend or remove it, and put quotes around a cell that holds the separator"
    if number == layout.rows_above + 1 and len(row) == width + 1:
        remedy += ". If the first cells are R's row names, write the table with row.names=FALSE"
    expected = f"the header has {width}" if layout.has_header else f"most rows have {width}"
    return ValueError(
        f"row {number} has {counted(len(row), 'cell')}, but {expected}: {quoted(row)}; {remedy}"
    )
