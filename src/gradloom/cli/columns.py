"""A table as a network's inputs."""

from collections.abc import Collection, Sequence

import numpy as np

from gradloom.cli.encoding import Encoding, is_blurred
from gradloom.cli.terminal import counted, listed, note
from gradloom.data import Table, cells
from gradloom.ir import Array

_MOST_CATEGORIES, _FEW_CATEGORIES = 1000, 20


def is_text(column: Array) -> bool:
    return column.dtype.kind in "OU"


def distinct(column: Array) -> list[str]:
    return sorted(set(column.tolist()), key=lambda text: (cells.key(text), text))


def numbered(column: Array, names: Sequence[str], is_verbatim: bool) -> Array:
    """Each text's place among the names, or -1. Its spelling matters only if it `is_verbatim`."""
    places = {} if is_verbatim else {cells.key(name): n for n, name in reversed(list(enumerate(names)))}
    places_as_spelled = {name: place for place, name in enumerate(names)}
    codes = {
        text: places_as_spelled.get(text, places.get(cells.key(text), -1)) for text in set(column.tolist())
    }
    return np.fromiter(map(codes.__getitem__, column), np.int64, len(column))


def input_columns(table: Table, target: str, declared_text: Collection[str]) -> dict[str, list[str] | None]:
    """They go by their names, so that their order in the file does not matter."""
    found: dict[str, list[str] | None] = {}
    for name in sorted((name for name in table if cells.key(name) != cells.key(target)), key=cells.key):
        column = table[name]
        categories = distinct(column) if is_text(column) else None
        most = min(max(_FEW_CATEGORIES, len(column) // 2), _MOST_CATEGORIES)
        if categories is None and np.isnan(column).all():
            note([f"Left out column {name!r}, which is empty"])
        elif categories and len(categories) > most and cells.key(name) not in map(cells.key, declared_text):
            note(
                [f"Left out column {name!r}, which has {len(categories):,} different texts; --text keeps it"]
            )
        else:
            found[name] = categories
            if categories is None and len(column) > _FEW_CATEGORIES and (np.diff(column) == 1).all():
                note([f"Column {name!r} counts the rows; if it is only an id, pass --ignore for it"])
            if categories is None and is_blurred(column):
                note([f"Column {name!r} is too far from zero for float32; subtract a constant from it"])
    if not found:
        raise ValueError(f"{table.path}: has no column to learn {target!r} from")
    return found


def matrix_of(table: Table, encoding: Encoding) -> Array:
    matrix = np.empty((len(table.row_numbers), len(encoding.columns)), np.float32)
    for place, (name, categories) in enumerate(encoding.columns.items()):
        values = table[name]
        if categories is not None:
            values = numbered(values, categories, name in encoding.verbatim)
        matrix[:, place] = values
        if categories is None and (missing := np.isnan(values)).any():
            count = counted(int(missing.sum()), "missing cell")
            note([f"The training mean stands in for {count}, first in {table.place(name, missing)}"])
        elif categories is not None and (new := values < 0).any():
            texts = listed(list(map(repr, distinct(table[name][new]))), 3)
            note(
                [
                    f"Training saw no {texts}, first in {table.place(name, new)}; it counts as none of the "
                    "others"
                ]
            )
    return matrix
