"""Counts and lists, for messages."""

from collections.abc import Sequence


def counted(number: int, noun: str) -> str:
    if number == 1:
        return f"1 {noun}"
    return f"{number:,} {noun}{'es' if noun.endswith('s') else 's'}"


def listed(names: Sequence[str], most: int = 8) -> str:
    shown = ", ".join(name[:40] for name in names[:most])
    if len(names) > most:
        return f"{shown} and {len(names) - most:,} more"
    return shown


def quoted(texts: Sequence[str], most: int = 12) -> str:
    return listed([repr(text[:38]) for text in texts], most)
