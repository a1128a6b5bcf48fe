"""Gradient descent whose steps are found by backtracking."""

from collections.abc import Callable
from typing import Any

from gradloom.optim.groups import Group
from gradloom.optim.line_search import Objective
from gradloom.optim.optimizer import Optimizer


class Armijo(Optimizer):
    """Starts from the rate `lr`, and multiplies it by `factor` until the loss falls far enough.

    That is by `slope` × rate × |gradient|². If none of `max_trials` rates will do, nothing moves.
    """

    def __init__(
        self, params: Any, lr: Any = 1.0, *, factor: float = 0.5, slope: float = 0.1, max_trials: int = 30
    ) -> None:
        super().__init__(params, lr=lr, factor=factor, slope=slope, max_trials=max_trials)
        if len(self.param_groups) != 1:
            raise ValueError("Armijo: expected one group of parameters, since it finds one rate for all")

    def check(self, group: Group) -> None:
        factor, slope, trials = group["factor"], group["slope"], group["max_trials"]
        if not (0 < factor < 1 and 0 < slope < 1 and trials >= 1 and trials % 1 == 0):
            raise ValueError(
                "Armijo: expected a factor and a slope between 0 and 1, and max_trials of 1 or more, "
                f"got {factor}, {slope} and {trials}"
            )

    def step(  # type: ignore[override]
        self, closure: Callable[[], tuple[Any, Any]], loss: Callable[[], Any] | None = None
    ) -> float:
        """Take one step, and give the loss after it. `closure()` gives a loss and its gradients.

        Trials need no gradients, so they call `loss()` where it is given.
        """
        if loss is not None and not callable(loss):
            raise TypeError(f"Armijo.step: expected loss as a function, got a {type(loss).__name__}")
        (group,) = self.param_groups
        self.check(group)
        objective = Objective(self, closure)
        start, rate = objective.start, float(group.rate_at(self._steps))
        place, reached = start.place, start.loss
        try:
            for _ in range(int(self.max_trials)):
                move = -rate * start.gradient
                objective.move_to(start.place + move)
                found = float(closure()[0] if loss is None else loss())
                if start.is_improved_by(found, float(start.gradient @ move), self.slope):
                    place, reached = start.place + move, found
                    break
                rate *= self.factor
        finally:
            objective.move_to(place)  # and not the last trial, even if that raised
        self._steps[...] += 1
        return reached
