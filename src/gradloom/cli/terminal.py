"""Showing the user's data, so that its text stays text."""

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.cells import cell_len

from gradloom.data import cells
from gradloom.graphs.listing import printable


def say(line: str) -> None:
    print(printable(line), flush=True)


def note(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(f"note: {line}"), file=sys.stderr, flush=True)


def show_table(rows: Sequence[Sequence[str]]) -> None:
    """The first column is set left, and the others right."""
    shown = [list(map(printable, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*shown, strict=True)]
    for first, *others in shown:
        padded = (
            " " * (width - cell_len(cell)) + cell for cell, width in zip(others, widths[1:], strict=True)
        )
        print("  ".join([first + " " * (widths[0] - cell_len(first)), *padded]))


def for_spreadsheet(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = printable(text)
    if text.lstrip().startswith(tuple("=+-@")) and text != "-" and not cells.is_number(text, "."):
        return f"'{text}"
    return text


def check_free(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path}: exists; choose another name, or pass --overwrite")
