"""What a cell of a table means: a number, a text, or nothing."""

import re
import unicodedata
from collections.abc import Sequence

_NEVER_LABELS = {"", "?", "#n/a", "n/a", "na", "nan", "null"}
_MISSING = _NEVER_LABELS | {"-", "none"}
_SPACES = " \u00a0\u202f\u2009'\u2019"  # which may stand between thousands, with either decimal mark
_NUMBERS = {
    mark: re.compile(
        rf"[-+\u2212]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other}{_SPACES}])\d{{3}}(\2\d{{3}})*)([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
# A number with a currency, a unit or an accountant's sign; or a date or a time.
_AMOUNT = re.compile(r"[^\w]{0,3}\d[\d.,\s]*([^\w]{0,2}[^\W\d]{0,4}[^\w]?\d?)|\d+([-/.:]\d+){2}.*", re.ASCII)
_ODD_SPACING = re.compile(r"\s(?:\s+|(?<! ))")  # any but a single plain space

MARKS = tuple(_NUMBERS)


def key(text: str) -> str:
    """What two spellings of one name or label have in common."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")


def keys(texts: Sequence[str]) -> list[str]:
    """The `key` of each, all at once."""
    joined = _tidied(unicodedata.normalize("NFKC", "\0".join(texts)).casefold())
    return f"{joined}\0".replace(".\0", "\0").split("\0")[: len(texts)]


def spellings(texts: list[str]) -> list[str]:
    """With composed accents and single spaces."""
    joined = "\0".join(texts)
    tidied = _tidied(unicodedata.normalize("NFC", joined))
    return texts if tidied == joined else tidied.split("\0")


def _tidied(joined: str) -> str:
    """Cells are joined by NUL, which none of them holds."""
    if "  " in joined or not joined.replace("\0", "").isprintable():  # only the plain space is printable
        joined = _ODD_SPACING.sub(" ", joined)
    return joined.strip().replace(" \0", "\0").replace("\0 ", "\0")


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def is_missing_label(cell: str) -> bool:
    """Stricter than `is_missing`, since "none" and "-" are common names of classes."""
    return cell.casefold() in _NEVER_LABELS


def is_zero_padded(cell: str) -> bool:
    return len(cell) > 1 and cell.startswith("0") and cell.isdecimal()


def is_number(cell: str, mark: str | None = None) -> bool:
    """With that decimal mark, or else with either."""
    if mark is None:
        return any(pattern.fullmatch(cell) for pattern in _NUMBERS.values())
    return bool(_NUMBERS[mark].fullmatch(cell))


def resembles_number(cell: str) -> bool:
    return bool(_AMOUNT.fullmatch(cell))
