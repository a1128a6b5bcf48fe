"""What the server and each worker keep a copy of: a module with its optimiser, or a user's own functions."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from gradloom.core import tree
from gradloom.core.module import Module, state_of
from gradloom.core.parameter import Buffer, Parameter
from gradloom.distributed.combining import copy_like, weighted_sum
from gradloom.distributed.copying import copied
from gradloom.distributed.outline import Outline
from gradloom.optim import Optimizer
from gradloom.training.learner import Learner
from gradloom.training.states import differences, load_optimizer_state, optimizer_state
from gradloom.transforms.jit import jit


class Replica(Protocol):
    @property
    def owned(self) -> Any:
        """What each copy has for itself."""

    def copy(self) -> Replica: ...

    def outline(self) -> Outline:
        """While it stays the same, `state_dict` and `weights` are enough to bring copies up to date."""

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

    def update_with_sum(self, pushes: Sequence[Any], weights: Sequence[float]) -> None:
        """The same with a weighted sum of gradients, which it only reads."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class ModuleReplica:
    """A copy or a pickle of it has a model and an optimiser of its own, and compiles its own steps."""

    def __init__(
        self, model: Module, optimizer: Optimizer, score: Callable[..., Any], has_usual_shapes: bool = True
    ) -> None:
        self._learner, self._has_usual_shapes = (
            Learner(model, optimizer, score, has_usual_shapes),
            has_usual_shapes,
        )
        self.gradients = self._learner.gradients
        self.update = self._learner.update
        self.state_dict = self._learner.state_dict
        self.load_state_dict = self._learner.load_state_dict
        self._summing_updates: dict[int, Callable[..., None]] = {}  # by the number of pushes
        record_gradient_keys(model)
        self._buffers = buffers_of(model)
        self._tensors = {**model.parameters(), **self._buffers}

    @property
    def owned(self) -> tuple[Module, Optimizer, Callable[..., Any]]:
        return self._learner.model, self._learner.optimizer, self._learner.score

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleReplica, (*self.owned, self._has_usual_shapes)

    def copy(self) -> ModuleReplica:
        model, optimizer, score = copied(self.owned)
        return ModuleReplica(model, optimizer, score, self._has_usual_shapes)

    def outline(self) -> Outline:
        model = self._learner.model
        return Outline(self.owned, carried=[*model.parameters().values(), *buffers_of(model).values()])

    def weights(self, with_optimizer: bool) -> Any:
        arrays = {name: np.array(x) for name, x in self._tensors.items()}
        return arrays, optimizer_state(self._learner.optimizer) if with_optimizer else None

    def statistics(self) -> Any:
        return {name: np.array(x) for name, x in self._buffers.items()}

    def update_with_sum(self, pushes: Sequence[Any], weights: Sequence[float]) -> None:
        """Compiled together, they take one pass over memory, and the sum is never stored."""
        optimizer = self._learner.optimizer

        def update(pushes: Sequence[Any], weights: Sequence[float]) -> None:
            optimizer.step(weighted_sum(pushes, weights))

        if len(pushes) not in self._summing_updates:
            self._summing_updates[len(pushes)] = jit(update)
        self._summing_updates[len(pushes)](pushes, weights)

    def load(self, weights: Any) -> None:
        arrays, state = weights
        self.load_statistics(arrays)
        if state is not None:
            load_optimizer_state(self._learner.optimizer, state)

    def load_statistics(self, statistics: Any) -> None:
        for name, array in statistics.items():
            self._tensors[name][...] = array


class FunctionReplica:
    """The model is any nesting of tensors, and holds its optimiser's state too."""

    def __init__(
        self, model: Any, gradients: Callable[..., Any], aggregate: Callable[..., Any], hyperparams: Any
    ) -> None:
        self.model = model
        self._gradients = gradients
        self._aggregate = aggregate
        self._hyperparams = hyperparams
        for module in self._modules():
            record_gradient_keys(module)

    @property
    def owned(self) -> Any:
        return self.model

    def __reduce__(self) -> tuple[Any, ...]:
        return FunctionReplica, (self.model, self._gradients, self._aggregate, self._hyperparams)

    def copy(self) -> FunctionReplica:
        return FunctionReplica(copied(self.model), self._gradients, self._aggregate, self._hyperparams)

    def outline(self) -> Outline:
        roots = [self.model, self._gradients, self._aggregate, self._hyperparams]
        return Outline(roots, carried=tree.leaves(self.model, with_buffers=True))

    def weights(self, with_optimizer: bool) -> Any:
        return self.state_dict()

    def load(self, weights: Any) -> None:
        self.load_state_dict(weights)

    def _modules(self) -> list[Module]:
        return [part for part in tree.parts(self.model) if isinstance(part, Module)]

    def _buffers(self) -> list[Buffer]:
        return [buffer for module in self._modules() for buffer in buffers_of(module).values()]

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

    def update_with_sum(self, pushes: Sequence[Any], weights: Sequence[float]) -> None:
        self.update(weighted_sum(pushes, weights))

    def state_dict(self) -> dict[str, Any]:
        return {"model": {path: _snapshot(leaf) for path, leaf in _by_path(self.model).items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Modules, optimisers and their tensors refer to each other, so they are written in place."""
        own = _by_path(self.model)
        saved = state["model"]
        outer: dict[str, Any] = {
            path: {} if isinstance(x, Module | Optimizer) else x for path, x in own.items()
        }
        if mismatch := differences(outer, saved):
            raise ValueError(f"{mismatch}. A model keeps its nesting and shapes, through aggregate too")
        optimizers = {path: leaf for path, leaf in own.items() if isinstance(leaf, Optimizer)}
        stepped = {
            id(tensor)
            for optimizer in optimizers.values()
            for group in optimizer.param_groups
            for tensor in group.params.values()
        }
        for path, leaf in own.items():
            if isinstance(leaf, Module):
                leaf.load_state_dict(saved[path])
            elif isinstance(leaf, Buffer) or id(leaf) in stepped:
                leaf[...] = saved[path]
            elif path not in optimizers:  # it may share its memory with another leaf, or with a constant
                own[path] = copy_like(leaf, saved[path])
        for path, optimizer in optimizers.items():  # last, since a sparse module may have changed its sizes
            load_optimizer_state(optimizer, saved[path])
        _, structure = tree.flatten(self.model, with_fixed=False)
        self.model = tree.unflatten(structure, own.values())


def record_gradient_keys(module: Module) -> None:
    """For a model that steps without ever calling `grad`, which would do this."""
    for name, parameter in module.parameters().items():
        parameter.record_gradient_key(name)


def buffers_of(module: Module) -> dict[str, Buffer]:
    return {name: x for name, x in state_of(module).items() if not isinstance(x, Parameter)}


def _by_path(model: Any) -> dict[str, Any]:
    """The leaves, with modules whole. Unlike positions, paths hold when `aggregate` reorders a dict."""
    paths = tree.paths(tree.with_parts(model, itertools.repeat(0)))
    found: dict[str, Any] = {}
    for path, part in zip(paths, tree.parts(model), strict=True):
        found.update([(path, part)] if isinstance(part, Module) else tree.named_leaves(part, path))
    return found


def _snapshot(leaf: Any) -> Any:
    if isinstance(leaf, Module):
        return leaf.state_dict()
    if isinstance(leaf, Optimizer):
        return optimizer_state(leaf)
    return copy.deepcopy(leaf)
