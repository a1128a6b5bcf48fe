"""`evaluate` and `predict`. Each compiles its step."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.modes import overriding
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.placement import gpu_of
from gradloom.core.tensor import Tensor
from gradloom.data.batching import Batches, weight_of
from gradloom.data.rows import count_rows
from gradloom.ir import DType
from gradloom.ir.types import default_float, real_dtype
from gradloom.ops.manipulation import concat
from gradloom.sequence import Packed
from gradloom.training.scoring import Means, Metrics, Score, forward, scorer
from gradloom.transforms.jit import jit


def _float_dtype(model: Module) -> DType:
    return next((real_dtype(p.dtype) for p in model._distinct(Parameter).values()), default_float())


def _in_evaluation_mode(model: Module, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Only `step` sees that mode, so other threads can use the model meanwhile, even to train it."""
    modes = {id(module): module.training for module in model.modules()}
    with overriding(modes):
        model.train(False)

    def evaluating(batch: Any) -> Any:
        with overriding(modes):
            return step(batch)

    return evaluating


def batches_for(
    model: Module, data: Any, batch_size: int | None, shuffle: bool = False, drop_last: bool = False
) -> Batches:
    """With floats in the model's dtype. `Batches` keep their own settings."""
    batches = (
        copy.copy(data) if isinstance(data, Batches) else Batches(data, batch_size, None, shuffle, drop_last)
    )
    if batches.rows and not batches.count:
        raise ValueError(
            f"drop_last leaves no batch of {batches.batch_size} among {batches.rows} examples; "
            "lower the batch_size, or leave drop_last out"
        )
    batches.dtype, batches.device = _float_dtype(model), gpu_of(model)
    return batches


def means_over(model: Module, step: Callable[[Any], Any], batches: Iterable[Any]) -> Means:
    means, step = Means(), _in_evaluation_mode(model, step)
    for batch in filter(weight_of, batches):
        means.add(step(batch), batch)
    return means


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
    score = scorer(loss, objective, metrics)
    step = jit(lambda batch: score(model, batch)[1])
    return means_over(model, step, batches_for(model, data, batch_size)).scores()


def predict(model: Module, inputs: Any, *, batch_size: int = 256) -> Any:
    """The model's outputs for all rows of `inputs`, in evaluation mode. Packed ones come as lists.

    `inputs` may be an iterable of batches, each the inputs alone, `(inputs,)` or `(inputs, targets)`.
    """

    @jit
    def step(batch: Any) -> Any:
        outputs, rows = forward(model, batch[0]), count_rows(batch)
        shapes = [np.shape(part) for part in tree.parts(outputs) if not isinstance(part, Packed)]
        if wrong := [shape for shape in shapes if shape[:1] != (rows,)]:
            raise ValueError(
                f"predict: expected outputs with one row for each of a batch's {rows} examples, got shape "
                f"{wrong[0]}; keep the batch axis, or call the model yourself"
            )
        return outputs

    if isinstance(inputs, Batches) and inputs.shuffle:
        raise ValueError("predict: expected the examples in their order, got Batches with shuffle=True")
    is_batched = _is_batched(inputs)
    data = map(_inputs_only, inputs) if is_batched else (inputs,)
    evaluating = _in_evaluation_mode(model, step)
    outputs = [evaluating(batch) for batch in batches_for(model, data, batch_size)]
    if is_batched and not outputs:
        raise ValueError("predict: got no batches; a generator is used up after one pass")
    outputs = outputs or [evaluating((inputs,))]
    columns = zip(*map(tree.parts, outputs), strict=True)
    return tree.with_parts(outputs[0], map(_joined, columns))


def _is_batched(inputs: Any) -> bool:
    if isinstance(inputs, list):  # one of arrays holds sequences
        return bool(inputs) and all(isinstance(item, tuple) for item in inputs)
    is_whole = isinstance(inputs, tuple | dict | str | Tensor | Packed) or hasattr(inputs, "__array__")
    return isinstance(inputs, Iterable) and not is_whole


def _inputs_only(batch: Any) -> tuple[Any]:
    if not isinstance(batch, tuple | list):
        return (batch,)
    if len(batch) not in (1, 2):
        raise ValueError(
            f"predict: expected each batch as (inputs,) or (inputs, targets), got {len(batch)} parts; "
            "put several inputs in a tuple of their own"
        )
    return (batch[0],)


def _joined(batches: Sequence[Any]) -> Any:
    if isinstance(batches[0], Packed):
        return [sequence for batch in batches for sequence in batch.unpack()]
    return concat(batches)
