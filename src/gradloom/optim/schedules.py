"""Learning-rate schedules. Each maps the number of steps taken so far to a rate, inside the compiled step."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradloom.core.checks import check_not_negative, check_positive
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.watched import Watched
from gradloom.ir.types import float64
from gradloom.ops.arithmetic import minimum
from gradloom.ops.creation import asarray
from gradloom.ops.elementary import cos
from gradloom.ops.elementwise import where
from gradloom.optim.groups import Schedule


def _positive(owner: object, name: str, value: float) -> Any:
    check_positive(type(owner).__name__, name, value)
    return value


class StepDecay(Watched):
    """`lr`, multiplied by `gamma` after every `step_size` steps."""

    def __init__(self, lr: float, step_size: int, gamma: float = 0.1) -> None:
        self.lr, self.gamma = _positive(self, "lr", lr), _positive(self, "gamma", gamma)
        self.step_size = _positive(self, "step_size", step_size)

    def __call__(self, step: TensorLike) -> Tensor:
        rate: Tensor = self.lr * self.gamma ** (asarray(step, float64) // self.step_size)
        return rate


class ExponentialDecay(StepDecay):
    """`lr`, multiplied by `gamma` after every step."""

    def __init__(self, lr: float, gamma: float) -> None:
        super().__init__(lr, 1, gamma)


class CosineDecay(Watched):
    """Half a cosine from `lr` down to `min_lr` over `steps` steps, and `min_lr` after that."""

    def __init__(self, lr: float, steps: int, min_lr: float = 0.0) -> None:
        check_not_negative("CosineDecay", "min_lr", min_lr)
        self.lr, self.steps, self.min_lr = _positive(self, "lr", lr), _positive(self, "steps", steps), min_lr

    def __call__(self, step: TensorLike) -> Tensor:
        angle = math.pi * minimum(asarray(step, float64) / self.steps, 1)
        rate: Tensor = self.min_lr + (self.lr - self.min_lr) * (1 + cos(angle)) / 2
        return rate


class Warmup(Watched):
    """A straight rise over `steps` steps, then `lr`: a number, or a schedule that starts at its step 0."""

    def __init__(self, lr: float | Schedule, steps: int) -> None:
        if not callable(lr):
            check_not_negative("Warmup", "lr", lr)
        self.lr, self.steps = lr, _positive(self, "steps", steps)

    def __call__(self, step: TensorLike) -> Tensor:
        step = asarray(step)
        later = self.lr(where(step < self.steps, 0, step - self.steps)) if callable(self.lr) else self.lr
        return asarray(later, float64) * minimum((step.astype(float64) + 1) / self.steps, 1)


class Plateau(Watched):
    """`lr`, multiplied by `factor` whenever a score given to `observe` has not improved for a while.

    That is, for more than `patience` observations, by more than the fraction `threshold` of the best.
    """

    def __init__(
        self,
        lr: float,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        min_lr: float = 0.0,
    ) -> None:
        if mode not in ("min", "max") or not 0 < factor < 1:
            raise ValueError(
                f"Plateau: expected the mode 'min' or 'max' and 0 < factor < 1, got {mode!r} and {factor}"
            )
        for name, value in {"patience": patience, "threshold": threshold, "min_lr": min_lr}.items():
            check_not_negative("Plateau", name, value)
        self.mode, self.factor, self.patience = mode, factor, patience
        self.threshold, self.min_lr = threshold, min_lr
        self._rate = Tensor.of_array(np.array(_positive(self, "lr", lr), float64))
        self._best: float | None = None
        self._waited = 0

    def __call__(self, step: TensorLike) -> Tensor:
        return self._rate.copy()

    def observe(self, score: float | Tensor) -> None:
        cost = float(score) if self.mode == "min" else -float(score)
        if cost < (math.inf if self._best is None else self._best - self.threshold * abs(self._best)):
            self._best, self._waited = cost, 0
        elif self._waited < self.patience:
            self._waited += 1
        else:
            rate = self._rate.item()
            self._rate[...], self._waited = min(rate, max(rate * self.factor, self.min_lr)), 0

    def state_dict(self) -> dict[str, Any]:
        return {"lr": self._rate.item(), "best": self._best, "waited": self._waited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rate[...], self._best, self._waited = state["lr"], state["best"], state["waited"]
