"""`fit`, `evaluate` and `predict`. Each compiles its step."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.module import Module, Parameter
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import DType
from gradloom.ir.types import float32
from gradloom.ops.manipulation import concat
from gradloom.optim import Optimizer
from gradloom.training.batches import Batches, count_rows
from gradloom.training.progress import Progress
from gradloom.transforms.grad import value_and_grad
from gradloom.transforms.jit import jit

Score: TypeAlias = Callable[[Any, Any], Tensor]
Metrics: TypeAlias = Sequence[Score | str] | Mapping[str, Score]


class History(dict[str, list[float]]):
    """Each epoch's mean "loss" and metrics by name, and with validation the same behind "val_"."""


def accuracy(logits: TensorLike, target: TensorLike) -> Tensor:
    """The share of examples whose largest logit is the target's class."""
    predicted, target = as_tensor(logits).argmax(1), as_tensor(target)
    classes = target.argmax(1) if target.shape == np.shape(logits) else target
    if classes.shape != predicted.shape:
        raise ValueError(f"accuracy: expected classes of shape {predicted.shape}, got {target.shape}")
    return (predicted == classes).mean()


def _named(metrics: Metrics) -> dict[str, Score]:
    if isinstance(metrics, Mapping):
        return dict(metrics)
    named: dict[str, Score] = {}
    for metric in metrics:
        score = accuracy if metric == "accuracy" else metric
        if not callable(score):
            raise ValueError(
                f"expected metrics as functions of (prediction, target) or 'accuracy', got {metric!r}"
            )
        name = getattr(score, "__name__", type(score).__name__)
        named[f"{name}_{len(named)}" if name in named else name] = score
    return named


def _forward(model: Module, inputs: Any) -> Any:
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def _scorer(loss: Score | None, objective: Score | None, metrics: Metrics) -> Callable[..., Any]:
    """A function from a model and a batch to its loss, and all its scores by name."""
    named = _named(metrics)
    if (loss is None) == (objective is None) or (objective and named):
        raise TypeError(
            "expected either loss(prediction, target), with any metrics, or objective(model, batch); "
            "with an objective, pass None as the loss"
        )

    def score(model: Module, batch: Any) -> tuple[Tensor, dict[str, Tensor]]:
        if objective is not None:
            value = objective(model, batch)
            return value, {"loss": value}
        if isinstance(batch, dict) or len(batch) != 2:
            raise ValueError("expected data as (inputs, targets); put several inputs in a tuple of their own")
        assert loss is not None
        prediction, target = _forward(model, batch[0]), batch[1]
        value = loss(prediction, target)
        return value, {"loss": value, **{name: metric(prediction, target) for name, metric in named.items()}}

    return score


def _float_dtype(model: Module) -> DType:
    return next((p.dtype for p in model._distinct(Parameter).values()), float32)


@contextmanager
def _mode(model: Module, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def _mean_scores(
    step: Callable[[Any], Any], batches: Batches, progress: Progress | None = None
) -> dict[str, float]:
    """One pass. A batch counts in proportion to its rows, so a short last one skews nothing."""
    totals: dict[str, float] = defaultdict(float)
    seen = 0
    for done, batch in enumerate(batches, 1):
        rows = count_rows(batch)
        for name, score in step(batch).items():
            totals[name] += float(score) * rows
        seen += rows
        if progress is not None and seen:
            progress.advance(done, seen, totals["loss"] / seen)
    if not seen:
        raise ValueError(
            "the data holds no examples; a generator is used up after one pass, so pass a list instead"
        )
    return {name: total / seen for name, total in totals.items()}


def fit(
    model: Module,
    loss: Score | None,
    optimizer: Optimizer,
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int | None = 32,
    validation: Any = None,
    shuffle: bool = True,
    metrics: Metrics = (),
    objective: Score | None = None,
    progress: bool = True,
) -> History:
    """Train `model` in place, to minimise `loss(prediction, target)` or else `objective(model, batch)`.

    `data` and `validation` are `(inputs, targets)`, each any nesting of arrays, or iterables of such batches.
    A tuple of inputs calls `model(*inputs)`, and floats take the model's dtype.
    """
    if operator.index(epochs) < 0:
        raise ValueError(f"fit: expected zero or more epochs, got {epochs}")
    score, dtype = _scorer(loss, objective, metrics), _float_dtype(model)
    batches = Batches(data, batch_size, dtype, shuffle)
    held_out = None if validation is None else Batches(validation, batch_size, dtype)

    @jit
    def train_step(batch: Any) -> Any:
        (_, scores), gradients = value_and_grad(score, has_aux=True)(model, batch)
        optimizer.step(gradients)
        return scores

    validation_step = jit(lambda batch: score(model, batch)[1])
    history, shown = History(loss=[]), Progress(epochs, batches.count, progress)
    for epoch in range(1, epochs + 1):
        with shown.epoch(epoch):
            with _mode(model, training=True):
                scores = _mean_scores(train_step, batches, shown)
            if held_out is not None:
                with _mode(model, training=False):
                    scores |= {
                        f"val_{name}": mean for name, mean in _mean_scores(validation_step, held_out).items()
                    }
        shown.summarise(scores)
        for name, mean in scores.items():
            history.setdefault(name, []).append(mean)
    return history


def evaluate(
    model: Module,
    loss: Score | None,
    data: Any,
    *,
    batch_size: int | None = 256,
    metrics: Metrics = (),
    objective: Score | None = None,
) -> dict[str, float]:
    """The mean "loss" and metrics over `data`, in evaluation mode."""
    score = _scorer(loss, objective, metrics)
    with _mode(model, training=False):
        return _mean_scores(
            jit(lambda batch: score(model, batch)[1]), Batches(data, batch_size, _float_dtype(model))
        )


def predict(model: Module, inputs: Any, *, batch_size: int = 256) -> Any:
    """The model's outputs for all rows of `inputs`, in evaluation mode."""
    step, batches = (
        jit(lambda batch: _forward(model, batch[0])),
        Batches((inputs,), batch_size, _float_dtype(model)),
    )
    with _mode(model, training=False):
        outputs = [step(batch) for batch in batches] or [step((inputs,))]
    return tree.map(lambda *parts: concat(parts), *outputs)
