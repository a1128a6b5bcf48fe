"""A table's cells as the file spells them, held in Arrow's arrays.

Arrays pass between Arrow and NumPy as buffers, since PyArrow's own conversions import pandas if it is there.
"""

import unicodedata
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gradloom.data import cells
from gradloom.ir import Array

Strings: TypeAlias = Any  # Arrow's, in chunks that stay in the cache while they are worked on


class Distinct(NamedTuple):
    """A column's different texts in the order of their first rows, and which of them each row has."""

    texts: list[str]
    codes: Array

    def first_row(self, code: int) -> int:
        return int(np.argmax(self.codes == code))


@dataclass
class Column:
    name: str
    strings: Strings
    _patterns: Distinct | None = None

    def cell(self, row: int) -> str:
        text: str = self.strings[row].as_py()
        return text.strip()

    def distinct(self) -> Distinct:
        if self._patterns and not any("9" in pattern for pattern in self._patterns.texts):
            return self._patterns  # no digit was masked
        return _distinct(self.strings)

    def patterns(self) -> Distinct:
        """The cells with a 9 for each digit but a leading zero: 0.99 for 0.25.

        A million numbers have a few dozen patterns, and those tell how each of them is written.
        """
        if self._patterns is None:
            self._patterns = _distinct(_rewritten(self.strings, _with_nines))
        return self._patterns

    def numbers(self, mark: str) -> Array:
        """The values if `mark` is the decimal mark, with NaN for each cell that is no number then."""
        patterns, codes = self.patterns()
        is_number = np.array([cells.is_number(pattern.strip(), mark) for pattern in patterns])
        characters = set("".join(np.array(patterns, object)[is_number]))
        if is_number.all():
            return _parsed(self.strings, mark, characters)
        rows = is_number[codes]
        values = np.full(len(codes), np.nan)
        values[rows] = _parsed(filtered(self.strings, rows), mark, characters)
        return values


@dataclass
class Sheet:
    columns: list[Column]
    row_numbers: Array
    separator: str
    notes: list[str]

    def keep_rows(self, is_kept: Array) -> None:
        self.row_numbers = self.row_numbers[is_kept]
        for place, column in enumerate(self.columns):
            self.columns[place] = Column(column.name, filtered(column.strings, is_kept))


def filtered(strings: Strings, is_kept: Array) -> Strings:
    bits = pa.py_buffer(np.packbits(is_kept, bitorder="little"))
    return strings.filter(pa.Array.from_buffers(pa.bool_(), len(is_kept), [None, bits]))


def is_blank(strings: Strings) -> Array:
    is_empty = pc.invert(pc.cast(pc.binary_length(strings), pa.bool_()))
    return _joined(pc.cast(pc.or_(is_empty, pc.utf8_is_space(strings)), pa.uint8()).chunks, np.bool_)


def is_utf8(data: bytes) -> bool:
    try:
        _as_one_cell(data, pa.large_string()).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def matches(data: bytes | memoryview, pattern: str) -> bool:
    """Arrow's regular expressions take no memory and little time, however long the text."""
    return bool(pc.match_substring_regex(_as_one_cell(data, pa.large_binary()), pattern)[0].as_py())


def _as_one_cell(data: bytes | memoryview, kind: Any) -> Any:
    offsets = pa.py_buffer(np.array([0, len(data)], np.int64))
    return pa.Array.from_buffers(kind, 1, [None, offsets, pa.py_buffer(data)])


def _joined(chunks: Iterable[Any], dtype: Any) -> Array:
    return np.concat([np.empty(0, dtype), *map(np.from_dlpack, chunks)], dtype=dtype, casting="unsafe")


def _distinct(strings: Strings) -> Distinct:
    chunks = pc.dictionary_encode(strings).chunks  # they share one dictionary
    texts = chunks[-1].dictionary.to_pylist()
    return Distinct(texts, _joined((chunk.indices for chunk in chunks), np.min_scalar_type(len(texts))))


def _rewritten(strings: Strings, rewrite: Callable[[Array, Array], Array]) -> Strings:
    """Byte for byte. `rewrite` is given a chunk's bytes, and where its cells start."""
    chunks = []
    for chunk in strings.chunks:
        _, offsets, data = chunk.buffers()
        starts = np.frombuffer(offsets, np.int32, len(chunk) + 1, 4 * chunk.offset)
        changed = rewrite(np.frombuffer(data or b"", np.uint8, starts[-1]), starts)
        chunks.append(pa.StringArray.from_buffers(len(chunk), pa.py_buffer(starts), pa.py_buffer(changed)))
    return pa.chunked_array(chunks, pa.string())


def _with_nines(data: Array, starts: Array) -> Array:
    is_digit = data - np.uint8(ord("0")) < 10
    follows_digit = np.concat([[False], is_digit])
    follows_digit[starts] = False
    is_masked = is_digit & (follows_digit[:-1] | (data != ord("0")))
    return np.asarray(np.maximum(data, is_masked.view(np.uint8) * np.uint8(ord("9"))))


def _with_points(data: Array, starts: Array) -> Array:
    return np.asarray(data + (data == ord(",")).view(np.uint8) * np.uint8(ord(".") - ord(",")))


def _parsed(strings: Strings, mark: str, characters: set[str]) -> Array:
    """Arrow parses the numbers, once those of their `characters` that it does not know are replaced."""
    for character in characters - set(f"0123456789+-eE{mark}"):
        plain = "-" if character == "\u2212" else str(unicodedata.decimal(character, ""))
        strings = pc.replace_substring(strings, character, plain)
    if mark == ",":  # many times as fast as `replace_substring`
        strings = _rewritten(strings, _with_points)
    return _joined(pc.cast(strings, pa.float64()).chunks, np.float64)
