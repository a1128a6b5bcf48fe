"""L-BFGS. Python steers the search, and the function that it calls may be compiled."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradloom.core.checks import check_positive
from gradloom.ir import Array
from gradloom.optim.line_search import Objective, Trial
from gradloom.optim.optimizer import Optimizer

_DECREASE, _CURVATURE, _MOST_TRIALS = 1e-4, 0.9, 30  # Wolfe's conditions, and the points tried on one line


def _direction(gradient: Array, history: list[Array]) -> Array:
    """By the two-loop recursion. The history has steps, each with the change in the gradient over it."""
    direction, shares = -gradient, []
    for step, change in reversed(history):
        shares.append(step @ direction / (step @ change))
        direction = direction - shares[-1] * change
    if history:
        step, change = history[-1]
        direction = direction * (step @ change / (change @ change))
    for step, change in history:
        direction = direction + (shares.pop() - change @ direction / (step @ change)) * step
    return direction


def _searched(evaluate: Callable[[Array], Trial], start: Trial, direction: Array, length: float) -> Trial:
    """Doubles and halves the length until Wolfe's conditions hold. A loss that is not finite is too far."""
    best, slope, short, long = start, start.gradient @ direction, 0.0, math.inf
    for _ in range(_MOST_TRIALS):
        trial = evaluate(start.place + length * direction)
        own = trial.gradient @ direction
        if not (start.is_improved_by(trial.loss, length * slope, _DECREASE) and math.isfinite(own)):
            long = length
        elif abs(own) <= -_CURVATURE * slope:
            return trial
        else:
            best = trial if trial.loss <= best.loss else best
            short, long = (length, long) if own < 0 else (short, length)
        length = 2 * length if long == math.inf else (short + long) / 2
    return best


class LBFGS(Optimizer):
    """For a loss that is smooth and not noisy. Its arguments are PyTorch's, but it always searches."""

    _unguarded = Optimizer._unguarded | {"_history"}

    def __init__(
        self,
        params: Any,
        lr: float = 1.0,
        max_iter: int = 20,
        *,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = "strong_wolfe",
    ) -> None:
        tolerances = {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        super().__init__(params, lr=lr, max_iter=max_iter, history_size=history_size, **tolerances)
        check_positive("LBFGS", "a history_size", history_size)
        if len(self.param_groups) != 1 or line_search_fn not in (None, "strong_wolfe"):
            raise ValueError("LBFGS: expected one group of parameters, and no line search but 'strong_wolfe'")
        self._history: list[Array] = []

    def step(self, closure: Callable[[], tuple[Any, Any]]) -> float:  # type: ignore[override]
        """Take up to `max_iter` steps, and give the last loss. `closure()` gives a loss and its gradients."""
        objective = Objective(self, closure)
        here = objective.start
        if self._history and self._history[0].shape[1] != len(here.place):
            self._history.clear()
        try:
            for _ in range(self.max_iter):
                if abs(here.gradient).max(initial=0) <= self.tolerance_grad:
                    break
                length = float(self.param_groups[0].rate_at(self._steps))
                length *= 1 if self._history else min(1, 1 / abs(here.gradient).sum())
                direction = _direction(here.gradient, self._history)
                last, here = here, _searched(objective.evaluate, here, direction, length)
                step, change = here.place - last.place, here.gradient - last.gradient
                if step @ change > 0:
                    self._history[:] = [*self._history, np.stack([step, change])][-self.history_size :]
                if min(abs(step).max(), last.loss - here.loss) <= self.tolerance_change:
                    break
        finally:
            objective.move_to(here.place)  # and not the last trial, even if that raised
        self._steps[...] += 1
        return here.loss

    def reset(self) -> None:
        self._history.clear()

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "history": [pair.copy() for pair in self._history]}

    def load_state_dict(self, snapshot: Mapping[str, Any]) -> None:
        history = [np.array(pair, np.float64) for pair in snapshot.get("history", ())]
        super().load_state_dict({key: part for key, part in snapshot.items() if key != "history"})
        self._history[:] = history
