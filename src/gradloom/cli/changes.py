"""Whether a run's data is still what it was."""

import functools
import zlib
from collections.abc import Callable

import numpy as np

from gradloom.cli.records import Saved
from gradloom.cli.sources import Pair
from gradloom.data import Encoding, Rows, cells
from gradloom.data.wording import quoted


def fingerprint(*pairs: Pair) -> str:
    """Of all targets, and of all inputs that are in memory."""
    parts = [np.ascontiguousarray(x[:1] if isinstance(x, Rows) else x).data for pair in pairs for x in pair]
    return f"{functools.reduce(lambda total, part: zlib.crc32(part, total), parts, 0):08x}"


def check_unchanged(found: Saved, earlier: Saved, remedy: str) -> None:
    change = _change_in_names(found.encoding, earlier.encoding)
    if change or found.fingerprint != earlier.fingerprint:
        detail = f": {change}" if change else ""
        raise ValueError(f"{found.settings.data}: has changed since the run began{detail}; {remedy}")


def _change_in_names(found: Encoding, earlier: Encoding) -> str | None:
    """What a fingerprint misses: it has the numbers of classes and categories, and not their names."""
    if change := _renamed(list(found.columns), list(earlier.columns), is_verbatim=False):
        return f"among the columns, {change}"
    if found.shape != earlier.shape:
        return f"an example had the shape {tuple(earlier.shape)}, and has {tuple(found.shape)}"
    if change := _renamed(found.classes, earlier.classes, earlier.target in earlier.verbatim):
        return f"among the classes, {change}"
    for (name, before), now in zip(earlier.columns.items(), found.columns.values(), strict=True):
        if change := _renamed(now, before, name in earlier.verbatim):
            return f"in column {name!r}, {change}"
    return None


def _renamed(now: list[str] | None, before: list[str] | None, is_verbatim: bool) -> str | None:
    key: Callable[[str], str] = str if is_verbatim else cells.key
    new, old = ({key(name): name for name in names or ()} for names in (now, before))
    changes = []
    if gone := [name for own, name in old.items() if own not in new]:
        changes.append(f"{quoted(gone, 3)} went")
    if added := [name for own, name in new.items() if own not in old]:
        changes.append(f"{quoted(added, 3)} came")
    return " and ".join(changes) or None
