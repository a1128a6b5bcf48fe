"""A model with its optimiser: their compiled steps, and their state."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from gradloom import debug, random
from gradloom.core import tree
from gradloom.core.module import Module, state_of
from gradloom.core.parameter import Parameter
from gradloom.optim import Optimizer
from gradloom.transforms.grad import value_and_grad
from gradloom.transforms.jit import jit

_MOST_LISTED = 20


class Learner:
    """`score(model, batch)` gives the loss, and all scores by name."""

    def __init__(self, model: Module, optimizer: Optimizer, score: Callable[..., Any]) -> None:
        self.model, self.optimizer, self.score = model, optimizer, score

        def gradients(batch: Any) -> Any:
            (_, scores), found = value_and_grad(score, has_aux=True)(model, batch)
            return scores, found

        def train_step(batch: Any) -> Any:
            scores, found = gradients(batch)
            optimizer.step(found)
            return scores

        def validation_step(batch: Any) -> Any:
            return score(model, batch)[1]

        def update(found: Any) -> None:
            optimizer.step(found)

        self.gradients, self.update = jit(gradients), jit(update)
        self.train_step, self.validation_step = jit(train_step), jit(validation_step)

    def careful_step(self, batch: Any) -> Any:
        """The same step, unless its loss or a gradient is not finite. Then it finds the op to blame."""
        state, buffers = (
            random.get_state(),
            {x: x.copy() for x in state_of(self.model).values() if not isinstance(x, Parameter)},
        )
        scores, found = self.gradients(batch)
        if not all(np.isfinite(np.asarray(x)).all() for x in tree.leaves([scores["loss"], found])):
            random.set_state(state)
            for buffer, before in buffers.items():
                buffer[...] = before
            names = {**state_of(self.model), **{f"batch.{path}": x for path, x in tree.named_leaves(batch)}}
            debug.find_nan(value_and_grad(lambda model: self.score(model, batch)[0]), self.model, names=names)
            raise FloatingPointError(
                "the compiled step gave NaN or infinity, and the same ops on NumPy did not"
            )
        self.update(found)
        return scores

    def _schedules(self) -> Iterator[Any]:
        """Those that have a state of their own. One schedule may hand over to another."""
        for group in self.optimizer.param_groups:
            schedule = group.lr
            while callable(schedule):
                yield from [schedule] * hasattr(schedule, "state_dict")
                schedule = getattr(schedule, "lr", None)

    def optimizer_state(self) -> dict[str, Any]:
        schedules = [schedule.state_dict() for schedule in self._schedules()]
        return {"optimizer": self.optimizer.state_dict(), "schedules": schedules}

    def load_optimizer_state(self, state: Mapping[str, Any]) -> None:
        if len(schedules := list(self._schedules())) != len(state["schedules"]):
            raise ValueError("it was made with another kind of learning-rate schedule")
        self.optimizer.load_state_dict(state["optimizer"])
        for schedule, own in zip(schedules, state["schedules"], strict=True):
            schedule.load_state_dict(own)

    def state_dict(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), **self.optimizer_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All or nothing."""
        before = self.model.state_dict()
        try:
            self.model.load_state_dict(state["model"])
        except ValueError as error:
            raise ValueError(differences(before, state["model"]) or error) from None
        try:
            self.load_optimizer_state(state)
        except (ValueError, KeyError):
            self.model.load_state_dict(before)
            raise


def differences(own: Mapping[str, Any], saved: Mapping[str, Any]) -> str:
    def shape(state: Mapping[str, Any], name: str) -> str:
        return str(np.shape(state[name])) if name in state else "absent"

    lines = [
        f"{name} is {shape(saved, name)} there and {shape(own, name)} here"
        for name in {**own, **saved}
        if shape(own, name) != shape(saved, name)
    ]
    more = f"; and {len(lines) - _MOST_LISTED} more" * (len(lines) > _MOST_LISTED)
    return f"it is another model's: {'; '.join(lines[:_MOST_LISTED])}{more}" * bool(lines)


def check_optimizer(model: Module, optimizer: Optimizer) -> None:
    held = {id(tensor) for group in optimizer.param_groups for tensor in group.params.values()}
    own = {id(parameter) for parameter in model.parameters().values()}
    if held.isdisjoint(own):
        raise ValueError(
            f"fit: the optimiser holds none of this {type(model).__name__}'s trainable parameters; "
            "after making a new model, make a new optimiser for it"
        )
    if own - held and held - set(map(id, model._distinct(Parameter).values())):
        warnings.warn(
            "fit: the optimiser holds parameters that the model no longer has, and lacks some that it has; "
            "after replacing a layer, make a new optimiser",
            stacklevel=3,
        )
