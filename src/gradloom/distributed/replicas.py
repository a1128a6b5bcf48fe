"""What the server and each worker keep a copy of: a module with its optimiser, or a user's own functions."""

from __future__ import annotations

import copy
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from gradloom.core import tree
from gradloom.core.module import Module, Parameter, state_of
from gradloom.core.tensor import Tensor
from gradloom.optim import Optimizer
from gradloom.training.learner import Learner, differences


class Replica(Protocol):
    def weights(self, with_optimizer: bool) -> Any:
        """A snapshot of all that training changes."""

    def statistics(self) -> Any:
        """The part of that which changes without a gradient."""

    def load(self, weights: Any) -> None:
        """Copy in what `weights` gave."""

    def load_statistics(self, statistics: Any) -> None: ...

    def gradients(self, batch: Any) -> tuple[Mapping[str, Any], Any]:
        """The batch's scores, and its gradients."""

    def update(self, gradients: Any) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class ModuleReplica:
    """A copy or a pickle of it has a model and an optimiser of its own, and compiles its own steps."""

    def __init__(self, model: Module, optimizer: Optimizer, score: Callable[..., Any]) -> None:
        self._learner = learner = Learner(model, optimizer, score)
        self.gradients, self.update = learner.gradients, learner.update
        self.state_dict, self.load_state_dict = learner.state_dict, learner.load_state_dict
        for name, parameter in model.parameters().items():  # the server steps without ever calling `grad`
            parameter.record_gradient_key(name)
        self._buffers = {name: x for name, x in state_of(model).items() if not isinstance(x, Parameter)}
        self._tensors = {**model.parameters(), **self._buffers}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._learner.model, self._learner.optimizer, self._learner.score)

    def weights(self, with_optimizer: bool) -> Any:
        arrays = {name: np.array(x) for name, x in self._tensors.items()}
        return arrays, self._learner.optimizer_state() if with_optimizer else None

    def statistics(self) -> Any:
        return {name: np.array(x) for name, x in self._buffers.items()}

    def load(self, weights: Any) -> None:
        self.load_statistics(weights[0])
        if weights[1] is not None:
            self._learner.load_optimizer_state(weights[1])

    def load_statistics(self, statistics: Any) -> None:
        for name, array in statistics.items():
            self._tensors[name][...] = array


class FunctionReplica:
    """The model is any nesting of tensors, and holds its optimiser's state too."""

    def __init__(
        self, model: Any, gradients: Callable[..., Any], aggregate: Callable[..., Any], hyperparams: Any
    ) -> None:
        self.model, self._gradients, self._aggregate, self._hyperparams = (
            model,
            gradients,
            aggregate,
            hyperparams,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> FunctionReplica:
        return FunctionReplica(copy.deepcopy(self.model), self._gradients, self._aggregate, self._hyperparams)

    def weights(self, with_optimizer: bool) -> Any:
        return copy.deepcopy(self.model)

    def load(self, weights: Any) -> None:
        self.model = copy.deepcopy(weights)

    def _buffers(self) -> list[Tensor]:
        modules = [part for part in tree.flatten(self.model)[0] if isinstance(part, Module)]
        return [x for module in modules for x in state_of(module).values() if not isinstance(x, Parameter)]

    def statistics(self) -> Any:
        return [np.array(x) for x in self._buffers()]

    def load_statistics(self, statistics: Any) -> None:
        for buffer, array in zip(self._buffers(), statistics, strict=True):
            buffer[...] = array

    def gradients(self, batch: Any) -> tuple[Mapping[str, Any], Any]:
        found = self._gradients(self.model, self._hyperparams, *batch)
        if found is None:
            raise TypeError(
                "expected gradients(model, hyperparams, features, labels) to return them, got None"
            )
        return {}, copy.deepcopy(found)  # the function may write the next ones to the same place

    def update(self, gradients: Any) -> None:
        updated = self._aggregate(self.model, self._hyperparams, gradients)
        self.model = self.model if updated is None else updated

    def state_dict(self) -> dict[str, Any]:
        """Its leaves, by their positions."""
        leaves = tree.leaves(self.model, with_buffers=True)
        return {"model": {str(place): copy.deepcopy(leaf) for place, leaf in enumerate(leaves)}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.state_dict()["model"]
        if mismatch := differences(own, state["model"]):
            raise ValueError(mismatch)
        leaves = [_like(leaf, state["model"][name]) for name, leaf in own.items()]
        self.model = tree.with_leaves(self.model, leaves)


def _like(original: Any, value: Any) -> Any:
    """A copy of `value`, as the kind of array that the user gave."""
    if isinstance(original, np.ndarray | np.generic):
        return np.array(value)
    return Tensor(value) if isinstance(value, Tensor | np.ndarray) else value


def weighted_sum(nestings: Sequence[Any], weights: Sequence[float]) -> Any:
    def total(*leaves: Any) -> Any:
        return functools.reduce(operator.iadd, map(operator.mul, leaves, weights))

    return tree.map(total, *nestings)


def blended(nestings: Sequence[Any], weights: Sequence[float]) -> Any:
    """The weighted mean of states. What is alike in all keeps its bits, and a count is the largest."""

    def mean(*leaves: Any) -> Any:
        first, arrays = leaves[0], list(map(np.asarray, leaves))
        if all(np.array_equal(arrays[0], other) for other in arrays[1:]):
            return first
        found = functools.reduce(np.maximum, arrays)
        if found.dtype.kind == "f":
            found = np.where(
                found == functools.reduce(np.minimum, arrays), found, weighted_sum(arrays, weights)
            )
        return _like(first, np.asarray(found)) if hasattr(first, "shape") else found.item()

    columns = zip(*(tree.leaves(nesting, with_buffers=True) for nesting in nestings), strict=True)
    return tree.with_leaves(nestings[0], [mean(*column) for column in columns])
