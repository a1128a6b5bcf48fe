"""The update rules."""

from typing import Any

import numpy as np

from gradloom.core.checks import check_positive, check_probability
from gradloom.core.tensor import Tensor
from gradloom.ops.arithmetic import maximum
from gradloom.ops.creation import zeros_like
from gradloom.ops.elementary import sqrt
from gradloom.ops.elementwise import where
from gradloom.ops.row_gradients import RowGradient
from gradloom.optim.groups import Schedule
from gradloom.optim.optimizer import Optimizer, RowState, State, StateKeys


def _direction(parameter: Tensor, gradient: Tensor, group: Any, decays: bool = True) -> Tensor:
    gradient = -gradient if group.maximize else gradient
    return gradient + group.weight_decay * parameter if decays and group.weight_decay else gradient


def _decayed(memory: Tensor, keep: float) -> Tensor:
    """Where gradients stay zero, it would sink among the subnormals for good, which slow many processors."""
    return keep * where(abs(memory) < float(np.finfo(memory.dtype).smallest_normal), 0, memory)


def _average(average: Tensor, sample: Tensor, keep: float) -> Tensor:
    return _decayed(average, keep) + (1 - keep) * sample


def _average_into(average: Tensor, sample: Tensor, keep: float) -> Tensor:
    average[...] = _average(average, sample, keep)
    return average


def _refuse_decay(owner: str, name: str, group: Any) -> None:
    if group.weight_decay:
        raise ValueError(
            f"{owner}.step: weight_decay moves every row, but {name!r} has a sparse gradient; "
            "give it a group with weight_decay=0, or use an embedding with sparse=False"
        )


def _check_betas(owner: str, betas: Any) -> None:
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"{owner}: expected two betas from 0 to below 1, got {betas}")


class SGD(Optimizer):
    """Gradient descent. With momentum μ: u ← μu + g, and the step is u, or g + μu with `nesterov`."""

    _state_keys = StateKeys({"step"}, {"momentum_buffer"})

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
        super().check(group)
        if group.nesterov and (not group.momentum or group.dampening):
            raise ValueError(
                f"SGD: nesterov expects momentum and no dampening, got {group.momentum} and {group.dampening}"
            )

    def sparse_gradient(self, name: str, gradient: RowGradient, group: Any) -> Tensor | RowGradient:
        _refuse_decay("SGD", name, group)
        return gradient.to_dense() if group.momentum else gradient  # momentum moves other rows too

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        direction = _direction(parameter, gradient, group)
        if group.momentum:
            velocity, push = state["momentum_buffer"], direction
            if group.dampening:
                push = where(state["step"] == 0, direction, (1 - group.dampening) * direction)
            velocity[...] = _decayed(velocity, group.momentum) + push
            direction = direction + group.momentum * velocity if group.nesterov else velocity
        return rate.astype(parameter.dtype) * direction


class Adam(Optimizer):
    """Steps by the gradient's running mean over its running root mean square, both corrected for bias.

    With `constant_correction`, the divisors stay those of the first step, as in RayBNN.
    """

    _state_keys = StateKeys({"step", "exp_avg", "exp_avg_sq"}, {"max_exp_avg_sq"})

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
        constant_correction: bool = False,
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad, maximize=maximize
        )
        self.constant_correction = constant_correction

    def check(self, group: Any) -> None:
        super().check(group)
        _check_betas(type(self).__name__, group.betas)

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        return self._adaptive_step(_direction(parameter, gradient, group), state, rate, group)

    def _adaptive_step(self, direction: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        first, second = group.betas
        mean = _average_into(state["exp_avg"], direction, first)
        square = _average_into(state["exp_avg_sq"], direction * direction, second)
        if group.amsgrad:
            state["max_exp_avg_sq"][...] = maximum(state["max_exp_avg_sq"], square)
            square = state["max_exp_avg_sq"]
        earlier = zeros_like(state["step"]) if self.constant_correction else state["step"]
        step = (earlier + 1).astype(rate.dtype)
        size = (rate / (1 - first**step)).astype(direction.dtype)
        correction = (1 / sqrt(1 - second**step)).astype(direction.dtype)
        change: Tensor = size * mean / (sqrt(square) * correction + group.eps)
        return change


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameter directly, and stays out of the running means."""

    _state_keys = Adam._state_keys

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize)

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        step = self._adaptive_step(_direction(parameter, gradient, group, decays=False), state, rate, group)
        decay: Tensor = rate * group.weight_decay
        return step + decay.astype(parameter.dtype) * parameter


class SparseAdam(Optimizer):
    """Adam in which only the rows that have a gradient move, and only their running means change.

    Of a dense gradient, those are the vectors along its last axis that are not all zeros.
    """

    _state_keys = StateKeys({"step", "exp_avg", "exp_avg_sq"})

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        super().__init__(params, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def check(self, group: Any) -> None:
        super().check(group)
        _check_betas("SparseAdam", group.betas)
        check_positive("SparseAdam", "eps", group.eps)

    def sparse_gradient(self, name: str, gradient: RowGradient, group: Any) -> Tensor | RowGradient:
        return gradient

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        direction, (first, second) = _direction(parameter, gradient, group, decays=False), group.betas
        mean, square = state["exp_avg"], state["exp_avg_sq"]
        touched: Tensor | bool = True
        if not isinstance(state, RowState):
            touched = (gradient != 0).any(-1 if gradient.ndim else None, keepdims=True)
        mean[...] = where(touched, _average(mean, direction, first), mean)
        square[...] = where(touched, _average(square, direction * direction, second), square)
        step = (state["step"] + 1).astype(rate.dtype)
        size = (rate * sqrt(1 - second**step) / (1 - first**step)).astype(parameter.dtype)
        return where(touched, size * mean / (sqrt(square) + group.eps), 0)


class RMSprop(Optimizer):
    """Steps by the gradient over its running root mean square or, if `centered`, standard deviation."""

    _state_keys = StateKeys({"step", "square_avg"}, {"grad_avg", "momentum_buffer"})

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            maximize=maximize,
        )

    def check(self, group: Any) -> None:
        super().check(group)
        check_probability("RMSprop", "alpha", group.alpha)

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        direction = _direction(parameter, gradient, group)
        square = _average_into(state["square_avg"], direction * direction, group.alpha)
        if group.centered:
            square = square - _average_into(state["grad_avg"], direction, group.alpha) ** 2
        step: Tensor = direction / (sqrt(square) + group.eps)
        if group.momentum:
            step += _decayed(state["momentum_buffer"], group.momentum)
            state["momentum_buffer"][...] = step
        return rate.astype(parameter.dtype) * step


class Adagrad(Optimizer):
    """Steps by the gradient over the root of the sum of all its squares so far."""

    _state_keys = StateKeys({"step", "sum"})

    def __init__(
        self,
        params: Any,
        lr: float | Schedule = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            params,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
        )

    def sparse_gradient(self, name: str, gradient: RowGradient, group: Any) -> Tensor | RowGradient:
        _refuse_decay("Adagrad", name, group)
        return gradient

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        direction = _direction(parameter, gradient, group)
        state["sum"] += direction * direction
        size = (rate / (1 + state["step"].astype(rate.dtype) * group.lr_decay)).astype(parameter.dtype)
        change: Tensor = size * direction / (sqrt(state["sum"] + group.initial_accumulator_value) + group.eps)
        return change
