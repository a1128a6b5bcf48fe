"""Choosing the code for a batch, in a way that a resumed run repeats."""

from collections.abc import Callable
from typing import Any

from gradloom.core import tree
from gradloom.transforms.jit import jit


class UsualShapes:
    """Those of a run's first batch, and of the first that differs from it only in its number of rows.

    They are compiled as constants, and all others share code with run-time sizes. The two round differently,
    so a checkpoint holds `shapes`. With None for those, no shape is usual.
    """

    def __init__(self, shapes: list[list[list[int]]] | None) -> None:
        self.shapes = shapes

    def resume(self, shapes: list[list[list[int]]] | None) -> None:
        if self.shapes is not None and shapes:
            self.shapes = shapes

    def admit(self, batch: Any) -> bool:
        if self.shapes is None:
            return False
        own = [list(getattr(leaf, "shape", ())) for leaf in tree.flatten(batch)[0]]
        if own in self.shapes:
            return True
        if len(self.shapes) == 2 or any(_without_rows(own) != _without_rows(first) for first in self.shapes):
            return False
        self.shapes.append(own)
        return True

    def compiled(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        static, dynamic = jit(step, dynamic=False), jit(step, dynamic=True)
        return lambda batch: static(batch) if self.admit(batch) else dynamic(batch)


def _without_rows(shapes: list[list[int]]) -> list[list[int]]:
    return [shape[1:] for shape in shapes]
