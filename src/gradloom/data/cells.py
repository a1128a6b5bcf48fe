"""What a cell of a table means: a number, a text, or nothing."""

import math
import re
import unicodedata

_NEVER_LABELS = {"", "?", "#n/a", "n/a", "na", "nan", "null"}
_MISSING = _NEVER_LABELS | {"-", "none"}
_SPACES = " \u00a0\u202f\u2009'\u2019"  # which may stand between thousands, with either decimal mark
_NUMBERS = {
    mark: re.compile(
        rf"[-+\u2212]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}{_SPACES}])\d{{3}}(\2\d{{3}})*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {
    mark: str.maketrans({**dict.fromkeys(other + _SPACES), mark: ".", "\u2212": "-"})
    for mark, other in (".,", ",.")
}
# A number with a currency, a unit or an accountant's sign; or a date or a time.
_DRESSED = re.compile(r"[^\w]{0,3}\d[\d.,\s]*([^\w]{0,2}[^\W\d]{0,4}[^\w]?\d?)|\d+([-/.:]\d+){2}.*", re.ASCII)

MARKS = tuple(_NUMBERS)


def key(text: str) -> str:
    """What two spellings of one name or label have in common."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_missing_label(cell: str) -> bool:
    """Stricter than `is_missing`, since "none" and "-" are common names of classes."""
    return cell.casefold() in _NEVER_LABELS


def is_zero_padded(cell: str) -> bool:
    return len(cell) > 1 and cell.startswith("0") and cell.isdecimal()


def number(cell: str, mark: str) -> float | None:
    """Its value if `mark` is the decimal mark, NaN if it is missing, or None if it is no number then."""
    if _NUMBERS[mark].fullmatch(cell):
        return float(cell.translate(_PLAIN[mark]))
    return math.nan if is_missing(cell) else None


def resembles_number(cell: str) -> bool:
    return bool(_DRESSED.fullmatch(cell))
