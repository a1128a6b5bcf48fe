"""How a run turns the user's data into a network's inputs, and its outputs back."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradloom import nn
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Shape
from gradloom.ir.types import float32
from gradloom.ops.creation import asarray
from gradloom.ops.elementwise import where
from gradloom.ops.gather import take
from gradloom.ops.logic import isnan
from gradloom.training import accuracy

_MOST_SPREADS_FROM_ZERO = 1e4


@dataclass
class Encoding:
    """An example is an array of `shape`. A table's has its columns in order, with texts as numbers."""

    shape: list[int]
    target: str = "class"
    classes: list[str] | None = None  # None where the targets are numbers
    text_labels: bool = False
    columns: dict[str, list[str] | None] = field(default_factory=dict)  # with the categories of a text column
    mean: list[float] = field(default_factory=list)  # one for all or one for each column; none for pixels
    scale: list[float] = field(default_factory=list)
    target_mean: list[float] = field(default_factory=list)
    target_scale: list[float] = field(default_factory=list)
    target_offset: list[float] = field(default_factory=list)  # taken off in float64, where float32 would blur
    verbatim: list[str] = field(default_factory=list)  # the columns whose spellings are not merged
    decimal: str | None = None  # the training table's mark

    @staticmethod
    def of_mnist() -> "Encoding":
        return Encoding([1, 28, 28], classes=list(map(str, range(10))))

    @property
    def features(self) -> Shape:
        return (sum(len(own or [0]) for own in self.columns.values()),) if self.columns else tuple(self.shape)

    @property
    def outputs(self) -> int:
        return len(self.classes or self.target_mean)

    def with_offset(self, outputs: Array) -> Array:
        """A pipeline's numbers in the targets' own terms."""
        return np.asarray(outputs.astype(np.float64) + np.array(self.target_offset or 0.0))


def is_blurred(values: Array) -> bool:
    """Whether float32 keeps fewer than three digits of their differences."""
    known = values[np.isfinite(values)]
    return bool(
        known.size and np.ptp(known) > 0 and abs(known.mean()) > _MOST_SPREADS_FROM_ZERO * known.std()
    )


def moments(values: Array, axis: int | None = 0) -> tuple[list[float], list[float]]:
    """The mean and the standard deviation, without NaN. Where nothing varies, the latter is 1."""
    known = np.ma.masked_invalid(np.asarray(values, np.float64))
    mean, spread = (np.atleast_1d(np.ma.filled(x, 0.0)) for x in (known.mean(axis), known.std(axis)))
    return mean.tolist(), np.where(spread > 1e-7 * abs(mean) + 1e-30, spread, 1).tolist()


class Pipeline(nn.Module):
    """The network between its scalings, so that they are compiled and exported with it."""

    def __init__(self, network: nn.Module, encoding: Encoding, flattens: bool) -> None:
        self.network, self.flattens = network, flattens
        self.mean, self.scale, self.target_mean, self.target_scale = (
            asarray(np.array(values, float32))
            for values in (encoding.mean, encoding.scale, encoding.target_mean, encoding.target_scale)
        )
        # For each feature: its column, and the category that it stands for, or -1 for a number.
        pairs = [
            (place, code)
            for place, categories in enumerate(encoding.columns.values())
            for code in (range(len(categories)) if categories else [-1])
        ]
        self.sources, self.codes = (asarray(own.copy()) for own in np.array(pairs, np.int64).reshape(-1, 2).T)

    def forward(self, inputs: Tensor) -> Tensor:
        x = (inputs - self.mean) / self.scale if self.mean.size else inputs
        if self.sources.size:
            x = take(x, self.sources, 1)
            x = where(self.codes < 0, where(isnan(x), 0, x), (x == self.codes).astype(float32))
        y: Tensor = self.network(nn.Flatten()(x) if self.flattens else x)
        return y * self.target_scale + self.target_mean if self.target_mean.size else y

    def scoring(self) -> dict[str, Any]:
        """The loss and the metrics. For numbers, the loss is in units of the targets' variance."""
        if not self.target_mean.size:
            return {"loss": nn.cross_entropy, "metrics": [accuracy]}

        def loss(prediction: Tensor, target: Tensor) -> Tensor:
            return nn.mse_loss(prediction / self.target_scale, target / self.target_scale)

        return {"loss": loss, "metrics": {"mean_error": nn.l1_loss}}
