"""The update rules."""

from typing import Any

from gradloom.core.tensor import Tensor
from gradloom.ops.elementwise import maximum, sqrt, where
from gradloom.optim.groups import Schedule
from gradloom.optim.optimizer import Optimizer, State


def _require(optimizer: Optimizer, holds: bool, expected: str, got: Any) -> None:
    if not holds:
        raise ValueError(f"{type(optimizer).__name__}: expected {expected}, got {got}")


def _descent_direction(parameter: Tensor, gradient: Tensor, group: Any) -> Tensor:
    gradient = -gradient if group.maximize else gradient
    return gradient + group.weight_decay * parameter if group.weight_decay else gradient


class SGD(Optimizer):
    """Gradient descent. With momentum μ: u ← μu + g, and the step is u, or g + μu with `nesterov`."""

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
        )

    def check(self, group: Any) -> None:
        _require(self, group.momentum >= 0, "a momentum of zero or more", group.momentum)
        _require(self, group.weight_decay >= 0, "a weight_decay of zero or more", group.weight_decay)
        usable = not group.nesterov or (group.momentum > 0 and group.dampening == 0)
        _require(
            self, usable, "momentum and no dampening for nesterov", f"{group.momentum} and {group.dampening}"
        )

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        direction = _descent_direction(parameter, gradient, group)
        if group.momentum:
            velocity = state["momentum_buffer"]
            # The first step is not dampened.
            push = (
                where(state["step"] == 0, direction, (1 - group.dampening) * direction)
                if group.dampening
                else direction
            )
            velocity[...] = group.momentum * velocity + push
            direction = direction + group.momentum * velocity if group.nesterov else velocity
        return rate.astype(parameter.dtype) * direction


class Adam(Optimizer):
    """Steps by the gradient's running mean over its running root mean square, both corrected for bias."""

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize
        )

    def check(self, group: Any) -> None:
        usable = len(group.betas) == 2 and all(0 <= beta < 1 for beta in group.betas)
        _require(self, usable, "two betas of at least 0 and below 1", group.betas)
        _require(self, group.eps >= 0, "an eps of zero or more", group.eps)
        _require(self, group.weight_decay >= 0, "a weight_decay of zero or more", group.weight_decay)

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        direction, (first, second) = _descent_direction(parameter, gradient, group), group.betas
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        mean[...] = first * mean + (1 - first) * direction
        square[...] = second * square + (1 - second) * direction * direction
        if group.amsgrad:
            state["max_exp_avg_sq"][...] = maximum(state["max_exp_avg_sq"], square)
            square = state["max_exp_avg_sq"]
        step = (state["step"] + 1).astype(rate.dtype)
        size = (rate / (1 - first**step)).astype(parameter.dtype)
        correction = (1 / sqrt(1 - second**step)).astype(parameter.dtype)
        change: Tensor = size * mean / (sqrt(square) * correction + group.eps)
        return change
