"""A model with its optimiser: their compiled steps, and their state."""

import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gradloom import debug, random
from gradloom.core import tree
from gradloom.core.module import Module, state_of
from gradloom.core.parameter import Parameter
from gradloom.optim import Optimizer
from gradloom.training.scoring import weighed
from gradloom.training.states import differences, load_optimizer_state, optimizer_state
from gradloom.training.steps import UsualShapes
from gradloom.transforms.grad import value_and_grad
from gradloom.transforms.jit import jit


class Learner:
    """`score(model, batch)` gives the loss, and all scores by name."""

    def __init__(
        self, model: Module, optimizer: Optimizer, score: Callable[..., Any], has_usual_shapes: bool = True
    ) -> None:
        self.model, self.optimizer, self.score = model, optimizer, score
        self.usual = {
            use: UsualShapes([] if has_usual_shapes else None) for use in ("training", "validation")
        }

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

        self.differentiate = gradients  # not compiled, for a step of another kind to build on
        self.gradients, self.train_step = map(self.usual["training"].compiled, (gradients, train_step))
        self.validation_step, self.update = self.usual["validation"].compiled(validation_step), jit(update)

    def careful_step(self, batch: Any) -> Any:
        """The same step, unless its loss or a gradient is not finite. Then it finds the op to blame."""
        state = random.get_state()
        buffers = {x: x.copy() for x in state_of(self.model).values() if not isinstance(x, Parameter)}
        scores, found = self.gradients(batch)
        loss, weight = weighed(scores["loss"], 1)
        checked = [loss, found] if weight else found
        if not all(np.isfinite(np.asarray(x)).all() for x in tree.leaves(checked)):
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

    def usual_shapes(self) -> str:
        return json.dumps({use: usual.shapes for use, usual in self.usual.items()})

    def state_dict(self) -> dict[str, Any]:
        shapes = self.usual_shapes()
        return {"model": self.model.state_dict(), **optimizer_state(self.optimizer), "usual_shapes": shapes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """All or nothing."""
        before = self.model.state_dict()
        try:
            self.model.load_state_dict(state["model"])
        except ValueError as error:
            raise ValueError(differences(before, state["model"]) or error) from None
        try:
            load_optimizer_state(self.optimizer, state)
        except (ValueError, KeyError):
            self.model.load_state_dict(before)
            raise
        for use, shapes in json.loads(state.get("usual_shapes", "{}")).items():
            self.usual[use].resume(shapes)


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
