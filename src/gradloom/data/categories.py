"""Texts as numbered categories."""

from collections.abc import Sequence

import numpy as np

from gradloom.data import cells
from gradloom.ir import Array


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
