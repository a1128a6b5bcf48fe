"""A CSV or TSV file as a sheet of cells. chardet finds its encoding, and Arrow splits it."""

import codecs
import csv
import math
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from gradloom.data.headers import TableLayout, cells_of, outline_of, rows_of, width_of
from gradloom.data.sheets import POOL, Column, Sheet, filtered, is_blank, is_utf8, matches
from gradloom.data.wording import counted, quoted

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_ARCHIVES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")
_QUOTED = '"[^"]*(?:""[^"]*)*"'
_BLOCK_BYTES, _COLUMNS_PER_BLOCK = 2**21, 128  # a wider table gets larger blocks, so that they hold many rows


def read_sheet(path: Path, expected: Collection[str], header: bool | None, encoding: str | None) -> Sheet:
    """The header is the row that has most of the `expected` names."""
    data = _as_utf8(path.read_bytes(), encoding)
    outline = outline_of(data, expected, header)
    body = memoryview(data)[outline.bytes_above :]
    if b'"' in data:
        _check_quotes(data, outline.separator)
        body = _without_spaces_before_quotes(body, outline.separator)
    sheet, odd_rows = _split(body, outline)
    odd_rows |= _first_overfull_row(sheet, len(outline.names))
    sheet.columns = [
        Column(name, column.strings) for name, column in zip(outline.names, sheet.columns, strict=False)
    ]
    _insert(sheet, odd_rows, outline)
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


def _split(body: memoryview, outline: TableLayout) -> tuple[Sheet, dict[int, list[str]]]:
    """The rows of the usual length, and the cells of the others by their numbers."""
    texts: dict[int, str] = {}

    def set_aside(row: Any) -> str:
        texts[outline.rows_above + row.number] = row.text
        return "skip"

    places = list(map(str, range(outline.usual_length)))
    block_size = _BLOCK_BYTES * min(math.ceil(len(places) / _COLUMNS_PER_BLOCK), 64)
    table = pyarrow.csv.read_csv(
        pa.py_buffer(body),
        # Threads would lose count of the rows.
        pyarrow.csv.ReadOptions(use_threads=False, block_size=block_size, column_names=places),
        pyarrow.csv.ParseOptions(
            delimiter=outline.separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string()), check_utf8=False),
        memory_pool=POOL,
    )
    odd_rows = {number: cells_of(text, outline.separator) for number, text in texts.items()}
    first = outline.rows_above + 1
    numbers = np.arange(first, first + len(table) + len(odd_rows))
    numbers = np.delete(numbers, np.array(list(odd_rows), np.int64) - first)
    columns = list(map(Column, places, table.columns))
    return Sheet(columns, numbers, outline.separator, outline.notes), odd_rows


def _first_overfull_row(sheet: Sheet, width: int) -> dict[int, list[str]]:
    is_sound = np.all([is_blank(column.strings) for column in sheet.columns[width:]], axis=0)
    if is_sound.all():
        return {}
    row = int(np.argmin(is_sound))
    return {int(sheet.row_numbers[row]): [column.cell(row) for column in sheet.columns]}


def _insert(sheet: Sheet, odd_rows: dict[int, list[str]], outline: TableLayout) -> None:
    """Those that differ from the others only by empty cells at their ends."""
    length, rows = len(sheet.columns), {}
    for number, row in sorted(odd_rows.items()):
        if not width_of(row):
            continue
        if not width_of(row) <= len(outline.names) <= len(row):
            raise _ragged(number, row, outline)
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


def _ragged(number: int, row: Sequence[str], outline: TableLayout) -> ValueError:
    width = len(outline.names)
    remedy = "mend or remove it, and put quotes around a cell that holds the separator"
    if number == outline.rows_above + 1 and len(row) == width + 1:
        remedy += ". If the first cells are R's row names, write the table with row.names=FALSE"
    expected = f"the header has {width}" if outline.has_header else f"most rows have {width}"
    return ValueError(
        f"row {number} has {counted(len(row), 'cell')}, but {expected}: {quoted(row)}; {remedy}"
    )
