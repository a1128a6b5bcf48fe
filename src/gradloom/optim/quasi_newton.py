"""L-BFGS. Python steers the search, and the function that it calls may be compiled."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.checks import check_positive
from gradloom.core.tracing import state
from gradloom.ir import Array
from gradloom.ops.complex_parts import as_reals
from gradloom.optim.optimizer import Optimizer

_DECREASE, _CURVATURE, _MOST_TRIALS = 1e-4, 0.9, 30  # Wolfe's conditions, and the points tried on one line


class _Trial(NamedTuple):
    place: Array
    loss: float
    gradient: Array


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


def _searched(evaluate: Callable[[Array], _Trial], start: _Trial, direction: Array, length: float) -> _Trial:
    """Doubles and halves the length until Wolfe's conditions hold. A loss that is not finite is too far."""
    best, slope, short, long = start, start.gradient @ direction, 0.0, math.inf
    for _ in range(_MOST_TRIALS):
        trial = evaluate(start.place + length * direction)
        own = trial.gradient @ direction
        if not (trial.loss <= start.loss + _DECREASE * length * slope and math.isfinite(trial.loss + own)):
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
        if not callable(closure) or state.trace is not None:
            raise TypeError(
                "LBFGS.step: expected a function such as lambda: gl.value_and_grad(loss)(model); "
                "compile that function and not the step, and call it in a loop of your own in place of fit"
            )
        loss, gradients = closure()
        tensors = {name: self._states[name].parameter for name in self._gradients(gradients)}
        ends = np.cumsum([as_reals(x).size for x in tensors.values()])

        def flat(named: Mapping[str, Any]) -> Array:
            return np.concat([np.asarray(as_reals(named[name]), np.float64).ravel() for name in tensors])

        def move_to(place: Array) -> None:
            for x, part in zip(tensors.values(), np.split(place, ends), strict=False):
                x[...] = (part.view(np.complex128) if x.dtype.kind == "c" else part).reshape(x.shape)

        def evaluate(place: Array) -> _Trial:
            move_to(place)
            loss, gradients = closure()
            return _Trial(flat(tensors), float(loss), flat(self._gradients(gradients)))

        here = _Trial(flat(tensors), float(loss), flat(self._gradients(gradients)))
        if not np.isfinite([here.loss, *here.gradient]).all():
            raise FloatingPointError(
                f"LBFGS: expected a finite loss and gradient to start from, got {here.loss}"
            )
        if self._history and self._history[0].shape[1] != len(here.place):
            self._history.clear()
        try:
            for _ in range(self.max_iter):
                if abs(here.gradient).max(initial=0) <= self.tolerance_grad:
                    break
                length = float(self.param_groups[0].rate_at(self._steps))
                length *= 1 if self._history else min(1, 1 / abs(here.gradient).sum())
                last, here = here, _searched(evaluate, here, _direction(here.gradient, self._history), length)
                step, change = here.place - last.place, here.gradient - last.gradient
                if step @ change > 0:
                    self._history[:] = [*self._history, np.stack([step, change])][-self.history_size :]
                if min(abs(step).max(), last.loss - here.loss) <= self.tolerance_change:
                    break
        finally:
            move_to(here.place)  # and not the last trial, even if that raised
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
