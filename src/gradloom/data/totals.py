"""The row of totals that a spreadsheet may have at its foot."""

import math
import re

import numpy as np

from gradloom.data import cells
from gradloom.data.delimited import Cells, Sheet

_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?")
_ROUNDING = 1e-3  # a total is often that of the numbers before they were rounded


def drop_totals(sheet: Sheet) -> None:
    """A last row that is called a total goes if it adds up. If not, it may be data, and gets a note."""
    titles = [column.texts[-1] for column in sheet.columns if _ends_in_title(column)]
    if not titles or len(sheet.row_numbers) < 3:
        return
    row = sheet.row_numbers[-1]
    if not any(_adds_up(column, mark) for column in sheet.columns for mark in cells.MARKS):
        sheet.notes.append(f"Read row {row} as data, though it says {titles[0]!r}; remove it if it is not")
        return
    sheet.notes.append(f"Skipped row {row}, which holds the totals")
    sheet.row_numbers = sheet.row_numbers[:-1]
    sheet.columns = list(map(_without_last, sheet.columns))


def _ends_in_title(column: Cells) -> bool:
    code = column.codes[-1]
    return bool(_SUMMARY.fullmatch(cells.key(column.texts[code]))) and code not in column.codes[:-1]


def _adds_up(column: Cells, mark: str) -> bool:
    values = np.array([cells.number(text, mark) for text in column.texts], float)[column.codes]
    above = values[:-1][np.isfinite(values[:-1])]
    return int(np.count_nonzero(above)) > 1 and math.isclose(above.sum(), values[-1], rel_tol=_ROUNDING)


def _without_last(column: Cells) -> Cells:
    codes = column.codes[:-1]
    return Cells(column.name, column.texts[: codes.max() + 1], codes)
