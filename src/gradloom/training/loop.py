"""`fit`, `evaluate` and `predict`. Each compiles its step."""

from __future__ import annotations

import math
import operator
import warnings
from collections import defaultdict, deque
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
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import concat
from gradloom.optim import Optimizer
from gradloom.sequence import Packed
from gradloom.training.batches import Batches, count_rows, weight_of
from gradloom.training.progress import Progress
from gradloom.transforms.grad import value_and_grad
from gradloom.transforms.jit import jit

Score: TypeAlias = Callable[[Any, Any], Tensor]
Metrics: TypeAlias = Score | str | Sequence[Score | str] | Mapping[str, Score]


class History(dict[str, list[float]]):
    """Each epoch's mean "loss" and metrics by name, and with validation the same behind "val_"."""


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


def _forward(model: Module, inputs: Any) -> Any:
    return model(*inputs) if isinstance(inputs, tuple) else model(inputs)


def _scorer(loss: Score | None, objective: Score | None, metrics: Metrics) -> Callable[..., Any]:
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
        prediction, target = _forward(model, batch[0]), batch[1]
        value = loss(prediction, target)
        return value, {"loss": value, **{name: metric(prediction, target) for name, metric in named.items()}}

    return score


def _float_dtype(model: Module) -> DType:
    return next((p.dtype for p in model._distinct(Parameter).values()), float32)


@contextmanager
def _mode(model: Module, training: bool) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    if not (training and model.training):  # else a part that is in evaluation mode was put there on purpose
        model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def _running_means(step: Callable[[Any], Any], batches: Batches) -> Iterator[tuple[int, dict[str, float]]]:
    """After each batch: the rows so far, and the mean scores. Larger batches count for more."""
    totals: dict[str, float] = defaultdict(float)
    seen = weights = 0
    for batch in batches:
        if weight := weight_of(batch):
            for name, score in step(batch).items():
                totals[name] += float(score) * weight
            seen, weights = seen + count_rows(batch), weights + weight
            yield seen, {name: total / weights for name, total in totals.items()}
    if not seen:
        hint = "; a generator is used up after one pass, so pass a list" if batches.count is None else ""
        raise ValueError(f"the data holds no examples{hint}")


def _evaluate(model: Module, step: Callable[[Any], Any], batches: Batches) -> dict[str, float]:
    with _mode(model, training=False):
        return deque(_running_means(step, batches), maxlen=1)[0][1]


def _check_optimizer(model: Module, optimizer: Optimizer) -> None:
    held = {id(tensor) for group in optimizer.param_groups for tensor in group.params.values()}
    own = {id(parameter) for parameter in model.parameters().values()}
    if held.isdisjoint(own):
        raise ValueError(
            f"fit: the optimiser holds none of this {type(model).__name__}'s trainable parameters; "
            "after making a new model, make a new optimiser for it"
        )
    if own - held and held - set(map(id, model._distinct(Parameter).values())):
        warnings.warn(
            "fit: the optimiser holds parameters that the model no longer has, and lacks some that it has; "
            "after replacing a layer, make a new optimiser",
            stacklevel=3,
        )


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
    drop_last: bool = False,
    progress: bool = True,
) -> History:
    """Train `model` in place, to minimise `loss(prediction, target)` or else `objective(model, batch)`.

    `data` and `validation` are `(inputs, targets)`, each any nesting of arrays, or iterables of such batches.
    A tuple of inputs calls `model(*inputs)`, lists of sequences are packed, and floats take the model's
    dtype.
    """
    if operator.index(epochs) < 0:
        raise ValueError(f"fit: expected zero or more epochs, got {epochs}")
    _check_optimizer(model, optimizer)
    score, dtype = _scorer(loss, objective, metrics), _float_dtype(model)
    batches = Batches(data, batch_size, dtype, shuffle, drop_last)
    held_out = None if validation is None else Batches(validation, batch_size, dtype)

    @jit
    def train_step(batch: Any) -> Any:
        (_, scores), gradients = value_and_grad(score, has_aux=True)(model, batch)
        optimizer.step(gradients)
        return scores

    validation_step = jit(lambda batch: score(model, batch)[1])
    history, shown = History(loss=[]), Progress(epochs, batches.count, progress)
    for epoch in range(1, epochs + 1):
        with shown.epoch(epoch), _mode(model, training=True):
            for number, (rows, scores) in enumerate(_running_means(train_step, batches), 1):
                if math.isnan(scores["loss"]):
                    raise FloatingPointError(
                        f"training diverged: the loss is NaN at step {number} of epoch {epoch}; "
                        "try a lower learning rate, and check the data for NaN"
                    )
                shown.advance(number, rows, scores["loss"])
            if held_out is not None:
                scores |= {
                    f"val_{name}": mean for name, mean in _evaluate(model, validation_step, held_out).items()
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
    batches = Batches(data, batch_size, _float_dtype(model))
    return _evaluate(model, jit(lambda batch: score(model, batch)[1]), batches)


def predict(model: Module, inputs: Any, *, batch_size: int = 256) -> Any:
    """The model's outputs for all rows of `inputs`, in evaluation mode. Packed ones come as lists."""

    @jit
    def step(batch: Any) -> Any:
        outputs, rows = _forward(model, batch[0]), count_rows(batch)
        shapes = [np.shape(part) for part in tree.parts(outputs) if not isinstance(part, Packed)]
        if wrong := [shape for shape in shapes if shape[:1] != (rows,)]:
            raise ValueError(
                f"predict: expected outputs with one row for each of a batch's {rows} examples, got shape "
                f"{wrong[0]}; keep the batch axis, or call the model yourself"
            )
        return outputs

    with _mode(model, training=False):
        outputs = [step(batch) for batch in Batches((inputs,), batch_size, _float_dtype(model))] or [
            step((inputs,))
        ]
    columns = zip(*map(tree.parts, outputs), strict=True)
    return tree.with_parts(outputs[0], map(_joined, columns))


def _joined(batches: Sequence[Any]) -> Any:
    if isinstance(batches[0], Packed):
        return [sequence for batch in batches for sequence in batch.unpack()]
    return concat(batches)
