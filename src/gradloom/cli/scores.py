"""How well a run's model does on some examples."""

from pathlib import Path
from typing import Any

import numpy as np

from gradloom import nn
from gradloom.cli import folders
from gradloom.cli.sources import Pair
from gradloom.cli.terminal import show_table
from gradloom.core.tensor import Tensor
from gradloom.data import Encoding, Pipeline
from gradloom.ir import Array
from gradloom.training import accuracy, plotting, predict

_MOST_CLASSES_SHOWN, _MOST_CLASSES_DRAWN = 30, 1000


def scoring(pipeline: Pipeline) -> dict[str, Any]:
    """The loss and the metrics. For numbers, the loss is in units of the targets' variance."""
    if not pipeline.target_mean.size:
        return {"loss": nn.cross_entropy, "metrics": [accuracy]}

    def loss(prediction: Tensor, target: Tensor) -> Tensor:
        return nn.mse_loss(prediction / pipeline.target_scale, target / pipeline.target_scale)

    return {"loss": loss, "metrics": {"mean_error": nn.l1_loss}}


class Scores:
    def __init__(self, pipeline: Pipeline, encoding: Encoding, examples: Pair) -> None:
        self._encoding, self._true = encoding, examples[1]
        outputs = predict(pipeline, examples[0])
        self.figures = {"loss": float(scoring(pipeline)["loss"](outputs, self._true))}
        self._predicted: Array = np.asarray(outputs.argmax(1) if encoding.classes else outputs)
        if encoding.classes:
            self.figures["accuracy"] = float(np.mean(self._predicted == self._true))
        else:
            errors = self._predicted.astype(float) - self._true
            variance = self._true.astype(float).var(0).mean()
            self.figures |= {"mean_error": abs(errors).mean(), "rms_error": np.sqrt((errors**2).mean())}
            if variance:
                self.figures["r2"] = 1 - (errors**2).mean() / variance

    def __str__(self) -> str:
        figures = self.figures
        if "accuracy" in figures:
            return f"accuracy: {figures['accuracy']:.2%}"
        fit = f", R² {figures['r2']:.3f}" if "r2" in figures else ""
        mean, root = _rounded(figures["mean_error"]), _rounded(figures["rms_error"])
        return f"mean error: {mean} (root mean square {root}{fit})"

    def show_classes(self) -> None:
        classes = self._encoding.classes or []
        if 0 < len(classes) <= _MOST_CLASSES_SHOWN:
            counts = self._confusion()
            rows = [
                [name, f"{total:,}", *(f"{right / n:.1%}" if n else "-" for n in (total, chosen))]
                for name, right, total, chosen in zip(
                    classes, counts.diagonal(), counts.sum(1), counts.sum(0), strict=True
                )
            ]
            show_table([["class", "examples", "recall", "precision"], *rows])

    def _confusion(self) -> Array:
        size = self._encoding.outputs
        return np.bincount(self._true * size + self._predicted, minlength=size**2).reshape(size, size)

    def draw(self, folder: Path) -> None:
        if (classes := self._encoding.classes) is None:
            true, predicted = map(self._encoding.with_offset, (self._true, self._predicted))
            plotting.scatter(folder / folders.PREDICTIONS, true, predicted, self._encoding.target)
        elif len(classes) <= _MOST_CLASSES_DRAWN:
            plotting.confusion(folder / folders.CONFUSION, self._confusion(), classes)


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}"
