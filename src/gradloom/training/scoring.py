"""A model's loss and metrics on a batch, and their means over many."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.module import Module
from gradloom.core.narrow import autocast, widened
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.data.batching import weight_of
from gradloom.data.rows import count_rows
from gradloom.ir.types import bfloat16, float64, kind_of
from gradloom.nn.counting import collecting_counts, divisor_of_mean
from gradloom.ops.arithmetic import minimum
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import stack
from gradloom.sequence import Packed

Score: TypeAlias = Callable[[Any, Any], Tensor]
Metrics: TypeAlias = Score | str | Sequence[Score | str] | Mapping[str, Score]


def accuracy(logits: TensorLike | Packed, target: Any, *, ignore_index: int = -100) -> Tensor:
    """The share of examples or frames whose largest logit is the target's class.

    Those whose class is `ignore_index`, or negative, are left out.
    """
    if isinstance(logits, Packed):
        logits.check_alike("accuracy", target)
        classes = target.data.argmax(2) if target.data.shape == logits.data.shape else target.data.astype(int)
        target = where(logits.mask, classes, -1).reshape(-1)
        logits = logits.rows
    if np.ndim(logits) < 2 or np.shape(logits)[1] < 2:
        raise ValueError(
            f"accuracy: expected logits of shape (batch, classes) for two or more classes, got "
            f"{np.shape(logits)}; for one logit, use a metric such as ((logits > 0) == target).mean()"
        )
    predicted, target = as_tensor(logits).argmax(1), as_tensor(target)
    classes = target.argmax(1) if target.shape == np.shape(logits) else target
    if classes.shape != predicted.shape:
        raise ValueError(f"accuracy: expected classes of shape {predicted.shape}, got {target.shape}")
    if kind_of(classes.dtype) != "f":
        classes = classes.astype(int, copy=False)  # a narrow dtype may not hold `ignore_index`
    counted = (classes >= 0) & (classes != ignore_index)
    hits: Tensor = ((predicted == classes) & counted).sum()
    return hits / divisor_of_mean(counted.sum())


class Counted(NamedTuple):
    """A batch's score, and how many labels it is the mean over. One result costs a step less than two."""

    mean_and_count: Tensor


def _counted(score: Score, *args: Any) -> tuple[Tensor, Tensor | Counted]:
    """The score, and the same with its count if it is made from means that can ignore labels."""
    with collecting_counts() as counts:
        value = score(*args)
    if not counts or np.size(value) != 1:
        return value, value
    count = functools.reduce(minimum, counts)  # one mean over nothing makes the whole score NaN
    return value, Counted(stack([as_tensor(x, float64).reshape(()) for x in (value, count)]))


def weighed(score: Any, size: int) -> tuple[float, float]:
    """A batch's score as a number, and its weight in the mean. `size` is the batch's rows or frames."""
    if not isinstance(score, Counted):
        return float(score), size
    mean, count = score.mean_and_count.tolist()
    if count == 0 and math.isnan(mean):
        return mean, 0
    return mean, count if count > 0 else size


def _named(metrics: Metrics) -> dict[str, Score]:
    if isinstance(metrics, str) or callable(metrics):
        metrics = [metrics]
    named: dict[str, Score] = {}
    for key, metric in metrics.items() if isinstance(metrics, Mapping) else ((None, m) for m in metrics):
        score = accuracy if metric == "accuracy" else metric
        if not callable(score):
            raise ValueError(
                f"expected metrics as functions of (prediction, target) or 'accuracy', got {metric!r}"
            )
        name = key or getattr(score, "__name__", type(score).__name__)
        if key is None and isinstance(score, functools.partial) and score.func is accuracy:
            name = "accuracy"
        named[f"{name}_{len(named) + 1}" if name in ("loss", *named) else name] = score
    return named


def forward(model: Module, inputs: Any) -> Any:
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def scorer(
    loss: Score | None, objective: Score | None, metrics: Metrics, precision: str = "float32"
) -> Callable[..., Any]:
    """A function from a model and a batch to its loss, and all its scores by name."""
    named = _named(metrics)
    if callable(loss) == callable(objective) or (objective and named):
        raise TypeError(
            "expected either a function loss(prediction, target), such as nn.cross_entropy, with any "
            f"metrics, or None and a function objective(model, batch); got the loss {loss!r}"
        )
    if str(precision) not in ("float32", "bfloat16"):
        raise ValueError(
            f"fit: expected the precision 'float32' or 'bfloat16', got {precision!r}"
            + ("; in float16, small gradients would vanish" if str(precision) == "float16" else "")
        )
    is_narrow = str(precision) == "bfloat16"

    def narrow_score(model: Module, batch: Any) -> tuple[Tensor, dict[str, Tensor | Counted]]:
        with autocast(bfloat16):
            return score(model, batch)

    def score(model: Module, batch: Any) -> tuple[Tensor, dict[str, Tensor | Counted]]:
        if objective is not None:
            value, counted = _counted(objective, model, batch)
            return value, {"loss": counted}
        if isinstance(batch, dict) or len(batch) != 2:
            raise ValueError("expected data as (inputs, targets); put several inputs in a tuple of their own")
        assert loss is not None
        prediction, target = forward(model, batch[0]), batch[1]
        if is_narrow:  # so that no loss or metric of the user's is rounded
            prediction = tree.map(lambda x: widened(x) if isinstance(x, Tensor) else x, prediction)
        value, counted = _counted(loss, prediction, target)
        scores = {"loss": counted}
        for name, metric in named.items():
            scores[name] = _counted(metric, prediction, target)[1]
        return value, scores

    return narrow_score if is_narrow else score


@dataclass
class Means:
    """The mean scores of the batches so far. Each batch counts by its labels that are not ignored."""

    totals: dict[str, float] = field(default_factory=dict)
    weight: int = 0  # rows, or frames of packed targets
    rows: int = 0
    # What each total is divided by. Earlier checkpoints have none, and mean `weight`.
    divisors: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.divisors = {name: self.divisors.get(name, self.weight) for name in self.totals}

    @classmethod
    def of_all(cls, parts: Iterable[Means]) -> Means:
        joint = cls()
        for part in parts:
            joint.merge(part)
        return joint

    @property
    def labels(self) -> float:
        """What the loss is a mean over, which leaves out ignored labels."""
        return self.divisors.get("loss", self.weight)

    def add(self, scores: Mapping[str, Any], batch: Any) -> dict[str, float]:
        """Count a batch's scores in, and give them as numbers."""
        size, numbers = weight_of(batch), {}
        for name, score in scores.items():
            numbers[name], weight = weighed(score, size)
            self._include(name, numbers[name] * weight if weight else 0.0, weight)
        self.weight, self.rows = self.weight + size, self.rows + count_rows(batch)
        return numbers

    def merge(self, other: Means) -> None:
        for name, total in other.totals.items():
            self._include(name, total, other.divisors[name])
        self.weight, self.rows = self.weight + other.weight, self.rows + other.rows

    def _include(self, name: str, total: float, divisor: float) -> None:
        self.totals[name] = self.totals.get(name, 0.0) + total
        self.divisors[name] = self.divisors.get(name, 0.0) + divisor

    def mean(self, name: str) -> float:
        return self.totals[name] / self.divisors[name] if self.divisors[name] else math.nan

    def scores(self) -> dict[str, float]:
        if not self.rows:
            raise ValueError(
                "the data holds no examples; a generator is used up after one pass, so pass a list"
            )
        return {name: self.mean(name) for name in self.totals}
