"""How data becomes a network's inputs, and its outputs become answers."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradloom.ir import Array, Shape

_MOST_SPREADS_FROM_ZERO = 1e4
_MOST_BYTES_SAMPLED = 2**24


@dataclass
class Encoding:
    """An example is an array of `shape`. A table's has its columns in order, with texts as numbers.

    `dataclasses.asdict` gives it as JSON can hold it, and `Encoding(**that)` takes it back.
    """

    shape: list[int]
    target: str = "class"
    classes: list[str] | None = None  # None where the targets are numbers
    text_labels: bool = False
    columns: dict[str, list[str] | None] = field(default_factory=dict)  # with the categories of a text column
    mean: list[float] = field(default_factory=list)  # one for all or one for each column; none for pixels
    scale: list[float] = field(default_factory=list)
    target_mean: list[float] = field(default_factory=list)
    target_scale: list[float] = field(default_factory=list)
    target_offset: list[float] = field(
        default_factory=list
    )  # taken off in float64, where float32 lacks digits
    verbatim: list[str] = field(default_factory=list)  # the columns whose spellings are not merged
    decimal: str | None = None  # the training table's mark
    width: int | None = None  # the training table's number of columns, if it had no header

    @staticmethod
    def of_mnist() -> "Encoding":
        return Encoding([1, 28, 28], classes=list(map(str, range(10))))

    @property
    def features(self) -> Shape:
        """The shape of what the network is given: each category of a column is a feature of its own."""
        if not self.columns:
            return tuple(self.shape)
        return (sum(len(categories) if categories else 1 for categories in self.columns.values()),)

    @property
    def outputs(self) -> int:
        """How many numbers the network must give for each example."""
        return len(self.classes or self.target_mean)

    def scale_inputs_by(self, inputs: Any) -> None:
        """Take their means and spreads; those of a sample, if they are many."""
        step = max(1, 4 * len(inputs) * math.prod(self.shape) // _MOST_BYTES_SAMPLED)
        self.mean, self.scale = _moments(inputs[::step], 0 if len(self.shape) == 1 else None)
        for place, categories in enumerate(self.columns.values()):
            if categories:
                self.mean[place], self.scale[place] = 0, 1

    def scale_targets_by(self, targets: Array) -> None:
        """Take their means and spreads, unless they are classes."""
        if self.classes is None:
            self.target_mean, self.target_scale = _moments(targets)

    def with_offset(self, outputs: Array) -> Array:
        """A pipeline's numbers in the targets' own terms."""
        return np.asarray(outputs.astype(np.float64) + np.array(self.target_offset or 0.0))


def loses_precision(values: Array) -> bool:
    """Whether float32 keeps fewer than three digits of their differences."""
    known = values[np.isfinite(values)]
    return bool(
        known.size and np.ptp(known) > 0 and abs(known.mean()) > _MOST_SPREADS_FROM_ZERO * known.std()
    )


def _moments(values: Array, axis: int | None = 0) -> tuple[list[float], list[float]]:
    """The mean and the standard deviation, without NaN. Where nothing varies, the latter is 1."""
    known = np.ma.masked_invalid(np.asarray(values, np.float64))
    mean, spread = (np.atleast_1d(np.ma.filled(x, 0.0)) for x in (known.mean(axis), known.std(axis)))
    return mean.tolist(), np.where(spread > 1e-7 * abs(mean) + 1e-30, spread, 1).tolist()
