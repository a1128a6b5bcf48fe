"""A model's loss and metrics on a batch, and their means over many."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.module import Module
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.data.batching import weight_of
from gradloom.data.rows import count_rows
from gradloom.ops.elementwise import where
from gradloom.sequence import Packed

Score: TypeAlias = Callable[[Any, Any], Tensor]
Metrics: TypeAlias = Score | str | Sequence[Score | str] | Mapping[str, Score]


def accuracy(logits: TensorLike | Packed, target: Any) -> Tensor:
    """The share of examples or frames whose largest logit is the target's class, if that is not negative."""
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
    share: Tensor = (predicted == classes).sum() / (classes >= 0).sum()
    return share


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
        named[f"{name}_{len(named) + 1}" if name in ("loss", *named) else name] = score
    return named


def forward(model: Module, inputs: Any) -> Any:
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def scorer(loss: Score | None, objective: Score | None, metrics: Metrics) -> Callable[..., Any]:
    """A function from a model and a batch to its loss, and all its scores by name."""
    named = _named(metrics)
    if callable(loss) == callable(objective) or (objective and named):
        raise TypeError(
            "expected either a function loss(prediction, target), such as nn.cross_entropy, with any "
            f"metrics, or None and a function objective(model, batch); got the loss {loss!r}"
        )

    def score(model: Module, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        if objective is not None:
            value = objective(model, batch)
            return value, {"loss": value}
        if isinstance(batch, dict) or len(batch) != 2:
            raise ValueError("expected data as (inputs, targets); put several inputs in a tuple of their own")
        assert loss is not None
        prediction, target = forward(model, batch[0]), batch[1]
        value = loss(prediction, target)
        return value, {"loss": value, **{name: metric(prediction, target) for name, metric in named.items()}}

    return score


@dataclass
class Means:
    """The mean scores of the batches so far. Larger batches count for more."""

    totals: dict[str, float] = field(default_factory=dict)
    weight: int = 0
    rows: int = 0

    def add(self, scores: Mapping[str, Any], batch: Any) -> None:
        weight = weight_of(batch)
        self.merge(
            Means({name: float(score) * weight for name, score in scores.items()}, weight, count_rows(batch))
        )

    def merge(self, other: Means) -> None:
        self.totals |= {name: self.totals.get(name, 0.0) + total for name, total in other.totals.items()}
        self.weight, self.rows = self.weight + other.weight, self.rows + other.rows

    def scores(self) -> dict[str, float]:
        if not self.rows:
            raise ValueError(
                "the data holds no examples; a generator is used up after one pass, so pass a list"
            )
        return {name: total / self.weight for name, total in self.totals.items()}
