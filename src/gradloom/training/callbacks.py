"""Code of the user's that runs during training."""

import copy
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gradloom.core import tree
from gradloom.core.module import Module
from gradloom.core.parameter import Buffer
from gradloom.core.tensor import Tensor
from gradloom.optim import Optimizer
from gradloom.training.history import History

# Short names must not match inside other words, as in "layer2" and "previous".
_GAINS = re.compile(
    r"acc|auc|f1|(?<!laye)r2|recall|precision|sensitivity|specificity|dice|iou(?![a-z])", re.I
)
_COSTS = re.compile(r"loss|error|inacc", re.I)


@dataclass
class Run:
    """What callbacks see. `epoch` and `step` count those that are done; `scores` are the latest of them."""

    model: Any
    optimizer: Any
    history: History = field(default_factory=lambda: History(loss=[]))
    epoch: int = 0
    step: int = 0
    scores: dict[str, float] = field(default_factory=dict)
    stopped: bool = False

    def stop(self) -> None:
        """End the training after this step or epoch."""
        self.stopped = True


class Callback:
    """Override the methods that you need. A plain function of the `Run` is called as `on_epoch` is."""

    def on_start(self, run: Run) -> None:
        """Before training, and before a checkpoint is loaded."""

    def on_resume(self, run: Run) -> None:
        """After a checkpoint is loaded."""

    def on_step(self, run: Run) -> None:
        """After each step, with that batch's scores."""

    def on_epoch(self, run: Run) -> None:
        """After each epoch and its validation, with the means. Scores that it adds enter the history."""

    def on_end(self, run: Run) -> None:
        """After the last epoch, and the last checkpoint."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep of it, as `gl.save` takes."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""


class _EpochFunction(Callback):
    def __init__(self, function: Callable[[Run], Any]) -> None:
        self._function = function

    def on_epoch(self, run: Run) -> None:
        self._function(run)


def as_callbacks(given: Any) -> list[Callback]:
    listed = list(given) if isinstance(given, Iterable) else [given]
    if wrong := [x for x in listed if isinstance(x, type) or not (isinstance(x, Callback) or callable(x))]:
        raise TypeError(
            f"expected callbacks as functions of the run or instances of gl.Callback, got {wrong[0]!r}"
        )
    return [x if isinstance(x, Callback) else _EpochFunction(x) for x in listed]


def _snapshot(model: Any) -> Any:
    if isinstance(model, Module):
        return model.state_dict()
    return [
        None if isinstance(x, Optimizer) else copy.deepcopy(x) for x in tree.leaves(model, with_buffers=True)
    ]


def _restored(leaf: Any, saved: Any) -> Any:
    """Parameters are written in place, since an optimiser beside them goes on holding them."""
    if isinstance(leaf, Buffer):
        leaf[...] = Tensor(saved).to_device(leaf.device)
    return leaf if isinstance(leaf, Buffer | Optimizer) else saved


class EarlyStopping(Callback):
    """Stops once the score `monitor` has gone `patience` epochs without improving by more than `min_delta`.

    `mode` is "min" or "max"; by default, higher is better if the name has "acc", "auc", "f1", "r2",
    "recall", "precision", "sensitivity", "specificity", "dice" or "iou", and neither "loss" nor "error".
    With `restore_best_weights`, the model ends as it was after its `best_epoch`.
    A run that it stopped goes on from its checkpoint if it is given more `patience`.
    """

    best: float
    best_epoch: int
    _weights: Any
    _saved_patience: int | None

    def __init__(
        self,
        monitor: str = "val_loss",
        min_delta: float = 0.0,
        patience: int = 3,
        mode: str = "auto",
        restore_best_weights: bool = False,
    ) -> None:
        if not isinstance(monitor, str) or mode not in ("auto", "min", "max") or min(patience, min_delta) < 0:
            raise ValueError(
                "EarlyStopping: expected a score's name, min_delta and patience of zero or more, and the "
                f"mode 'min' or 'max', got {monitor!r}, {min_delta}, {patience} and {mode!r}"
            )
        is_gain = _GAINS.search(monitor) and not _COSTS.search(monitor)
        rises = mode == "max" or (mode == "auto" and is_gain)
        self.monitor, self.min_delta, self.patience = monitor, min_delta, patience
        self.restore_best_weights, self._sign = restore_best_weights, -1 if rises else 1
        self._forget()

    def _forget(self) -> None:
        self.load_state_dict({"best": self._sign * math.inf, "best_epoch": 0, "weights": None})
        self._saved_patience = None

    def on_start(self, run: Run) -> None:
        self._forget()

    def on_resume(self, run: Run) -> None:
        waited = run.epoch - self.best_epoch
        if self._saved_patience is not None and max(self._saved_patience, 1) <= waited < self.patience:
            run.stopped = False

    def on_epoch(self, run: Run) -> None:
        if self.monitor not in run.scores:
            raise ValueError(
                f"EarlyStopping: expected {self.monitor!r} among the scores {list(run.scores)}; "
                "pass validation data to fit, or monitor another"
            )
        if self._sign * run.scores[self.monitor] < self._sign * self.best - self.min_delta:
            self.best, self.best_epoch = run.scores[self.monitor], run.epoch
            self._weights = _snapshot(run.model) if self.restore_best_weights else None
        elif run.epoch - self.best_epoch >= self.patience:
            run.stop()

    def on_end(self, run: Run) -> None:
        if not self.restore_best_weights or self._weights is None:
            return
        if isinstance(run.model, Module):
            run.model.load_state_dict(self._weights)
        else:
            run.model = tree.with_leaves(
                run.model, map(_restored, tree.leaves(run.model, with_buffers=True), self._weights)
            )

    def state_dict(self) -> dict[str, Any]:
        return {
            "best": self.best,
            "best_epoch": self.best_epoch,
            "weights": self._weights,
            "patience": self.patience,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best = state["best"]
        self.best_epoch = state["best_epoch"]
        self._weights = state["weights"]
        self._saved_patience = state.get("patience", 0)
