"""The row of totals that a spreadsheet may have at its foot."""

import math
import re

import numpy as np

from gradloom.data import cells
from gradloom.data.sheets import Column, Sheet

_SUMMARY = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|average|mean):?")
_ROUNDING = 1e-3  # a total is often that of the numbers before they were rounded


def drop_totals(sheet: Sheet) -> None:
    """A last row that is called a total goes if it adds up. If not, it may be data, and gets a note."""
    titles = [column.cell(-1) for column in sheet.columns if _ends_in_title(column)]
    if not titles or len(sheet.row_numbers) < 3:
        return
    row = sheet.row_numbers[-1]
    if not any(_adds_up(column, mark) for column in sheet.columns for mark in cells.MARKS):
        sheet.notes.append(f"Read row {row} as data, though it says {titles[0]!r}; remove it if it is not")
        return
    sheet.notes.append(f"Skipped row {row}, which holds the totals")
    sheet.keep_rows(sheet.row_numbers != row)


def _ends_in_title(column: Column) -> bool:
    if not _SUMMARY.fullmatch(cells.key(column.cell(-1))):
        return False
    codes = column.distinct().codes
    return codes[-1] not in codes[:-1]


def _adds_up(column: Column, mark: str) -> bool:
    if not cells.is_number(column.cell(-1), mark):
        return False
    values = column.numbers(mark)
    above = values[:-1][np.isfinite(values[:-1])]
    return int(np.count_nonzero(above)) > 1 and math.isclose(above.sum(), values[-1], rel_tol=_ROUNDING)
