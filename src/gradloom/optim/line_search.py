"""What optimisers that search along a line share. Python steers them, and the loss may be compiled."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.tracing import state
from gradloom.ir import Array
from gradloom.ops.complex_parts import as_reals
from gradloom.optim.optimizer import Optimizer


class Trial(NamedTuple):
    place: Array
    loss: float
    gradient: Array

    def is_improved_by(self, loss: float, promised: float, share: float) -> bool:
        """Armijo's condition: the loss fell by `share` of the change that the gradient here `promised`."""
        return math.isfinite(loss) and bool(loss <= self.loss + share * promised)


class Objective:
    """A closure's loss, as a function of one vector of all that an optimiser moves."""

    def __init__(self, optimizer: Optimizer, closure: Callable[[], tuple[Any, Any]]) -> None:
        owner = type(optimizer).__name__
        if not callable(closure) or state.trace is not None:
            raise TypeError(
                f"{owner}.step: expected a function such as lambda: gl.value_and_grad(loss)(model); "
                "compile that function and not the step, and call it in a loop of your own in place of fit"
            )
        self._optimizer, self._closure = optimizer, closure
        if not isinstance(returned := closure(), tuple | list) or len(returned) != 2:
            raise TypeError(
                f"{owner}.step: expected a function that gives a loss and its gradients, such as "
                f"lambda: gl.value_and_grad(loss)(model), got one that gives a {type(returned).__name__}"
            )
        loss, gradients = returned
        self._tensors = {name: optimizer._states[name].parameter for name in optimizer._gradients(gradients)}
        self._ends = np.cumsum([as_reals(x).size for x in self._tensors.values()])
        self.start = self._trial(loss, gradients)
        if not (math.isfinite(self.start.loss) and np.isfinite(self.start.gradient).all()):
            raise FloatingPointError(
                f"{owner}: expected a finite loss and gradient to start from, got {self.start.loss}"
            )

    def _flat(self, named: Mapping[str, Any]) -> Array:
        return np.concat([np.asarray(as_reals(named[name]), np.float64).ravel() for name in self._tensors])

    def _trial(self, loss: Any, gradients: Any) -> Trial:
        return Trial(
            self._flat(self._tensors), float(loss), self._flat(self._optimizer._gradients(gradients))
        )

    def move_to(self, place: Array) -> None:
        for x, part in zip(self._tensors.values(), np.split(place, self._ends), strict=False):
            x[...] = (part.view(np.complex128) if x.dtype.kind == "c" else part).reshape(x.shape)

    def evaluate(self, place: Array) -> Trial:
        self.move_to(place)
        return self._trial(*self._closure())
