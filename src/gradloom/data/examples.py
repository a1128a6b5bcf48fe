"""Examples as a file has them, before their targets are encoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.ir import Array


@dataclass
class Examples:
    inputs: Any
    labels: Array | None  # as the file has them: texts or numbers
    place: Callable[[Array], str]  # where the first of the chosen labels is
    names: Sequence[Any] = ()  # of the rows, to show beside predictions
    heading: str = "index"


def by_position(path: Any) -> Callable[[Array], str]:
    return lambda chosen: f"{path}: the target at index {np.argmax(chosen)}"
