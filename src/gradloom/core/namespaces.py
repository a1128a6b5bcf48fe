"""Letting `dir` and completion show only what a public module offers."""

from collections.abc import Callable, Sequence


def showing(names: Sequence[str]) -> Callable[[], list[str]]:
    """A module's `__dir__`. What it imports for its own use stays reachable, but out of sight."""
    return lambda: list(names)
