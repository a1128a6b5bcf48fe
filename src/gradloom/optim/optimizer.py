"""What all optimisers share: finding each tensor's gradient, and keeping state."""

import numbers
import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from gradloom.core import tree
from gradloom.core.checks import check_not_negative
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.loading import converted
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Storage
from gradloom.core.watched import Watched
from gradloom.ir import Array, DType, Type, devices
from gradloom.ir.types import int64, real_dtype, refuse_narrow
from gradloom.ops.complex_parts import as_reals, from_reals
from gradloom.ops.gather import take_p
from gradloom.ops.row_gradients import RowGradient, rows_as_leaves
from gradloom.optim.groups import GROUP_PREFIX, Group, is_trainable, make_groups
from gradloom.optim.matching import Match, match, members


class StateKeys(NamedTuple):
    """What an optimiser remembers about each tensor that it has moved, and what only some settings add."""

    always: Set[str]
    optional: Set[str] = frozenset()


class State(dict[str, Tensor]):
    """What an optimiser remembers about one tensor: "step", and tensors like it. Each starts as zeros."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        if isinstance(parameter, Parameter):
            parameter.followers[id(self)] = self

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy goes through `__init__`, so that it follows its parameter."""
        return State, (self.parameter,), None, None, iter(self.items())

    def type_of(self, key: str) -> Type:
        if key == "step":
            return Type((), int64)
        shape, dtype = self.parameter.type
        return Type((*shape, 2), real_dtype(dtype)) if dtype.kind == "c" else self.parameter.type

    def device_of(self, key: str) -> str:
        return devices.CPU if key == "step" else self.parameter.device

    def __missing__(self, key: str) -> Tensor:
        return self.setdefault(key, Tensor.of_array(devices.zeros(*self.type_of(key), self.device_of(key))))

    def rearrange(self, sources: Array) -> None:
        """What is remembered about an element moves with it, and a new element starts from zero."""
        for key in self.keys() - {"step"}:
            moved, old = np.zeros(self.parameter.shape, self[key].dtype), sources >= 0
            moved[old] = np.asarray(self[key])[sources[old]]
            self[key] = Tensor.of_array(moved).to_device(self.device_of(key))

    def follow_parameter(self) -> None:
        """Catch up with `Module.astype` and `Module.to_device`."""
        for key, tensor in self.items():
            if tensor.type != self.type_of(key) or tensor.device != self.device_of(key):
                tensor.dtype = self.type_of(key).dtype
                array = devices.dense_copy(tensor._array(), tensor.dtype, self.device_of(key))
                tensor._storage = Storage(array)


class RowState(State):
    """Copies of some rows of a tensor and of its state, for an update to work on."""

    def __init__(self, whole: State, indices: Tensor) -> None:
        super().__init__(whole.parameter[indices])
        self._whole, self._indices = whole, indices

    def __missing__(self, key: str) -> Tensor:
        if key == "step":
            return self._whole[key]
        return self.setdefault(key, bind(take_p, self._whole[key], self._indices))

    def write_back(self) -> None:
        """Of repeated indices the last wins, which is the one that had the row's gradient."""
        self._whole.parameter[self._indices] = self.parameter
        for key, rows in self.items():
            self._whole[key][self._indices] = rows


def _match(tensors: Mapping[str, Tensor], given: Set[str], named_alike: bool) -> dict[str, Any] | None:
    """The key among `given` for each tensor.

    A part of a model, or a list of its layers, has other names than the whole model gives them, and they
    may coincide. So unless the gradients are nested and named exactly as the tensors were, the names that
    each parameter had in `grad` calls are tried first, the latest call's before the others.
    """
    own = [name.removeprefix(GROUP_PREFIX) for name in tensors]
    histories = [t.gradient_keys if isinstance(t, Parameter) else {} for t in tensors.values()]
    recorded = [next((key for key in reversed(keys) if key in given), None) for keys in histories]
    exact = [own] if named_alike and set(tensors) == given else []
    in_order = [list(map(str, range(len(own))))] if len(own) == len(given) else []
    candidates: list[Sequence[str | None]] = [*exact, recorded, own, *in_order]
    for keys in candidates:
        if len(given & set(keys)) == len(tensors):
            return dict(zip(tensors, keys, strict=True))
    return None


class Optimizer(Watched):
    """Subclasses give `update`. A setting assigned here, such as `lr`, is set in every group."""

    _unguarded = frozenset({"_states", "_steps", "_settings", "_is_sequence"})

    def __init__(self, params: Any, **defaults: Any) -> None:
        self._settings = frozenset(defaults)
        self.param_groups = make_groups(type(self).__name__, params, defaults)
        self._steps = Tensor.of_array(np.zeros((), int64))
        self._is_sequence = not isinstance(params, Module | Mapping | Tensor)
        self._states = {name: State(p) for group in self.param_groups for name, p in group.params.items()}
        for group in self.param_groups:
            self.check(group)

    def check(self, group: Group) -> None:
        """Raise if the group's settings are not valid. No number among them may be negative."""
        for key in group.keys() - {"params", "lr", "name"}:
            if isinstance(group[key], numbers.Real | Tensor):
                check_not_negative(type(self).__name__, key, group[key])

    def update(self, parameter: Tensor, gradient: Tensor, state: State, rate: Tensor, group: Any) -> Tensor:
        """What to subtract from `parameter`. `state["step"]` counts earlier updates; `rate` is float64."""
        raise NotImplementedError

    def sparse_gradient(self, name: str, gradient: RowGradient, group: Any) -> Tensor | RowGradient:
        """Return the gradient to have `update` run on its rows alone, or a dense one for all rows."""
        raise TypeError(
            f"{type(self).__name__}.step: expected a dense gradient for {name!r}, got a sparse one; "
            "use SparseAdam, SGD or Adagrad, or an embedding with sparse=False"
        )

    def __getattr__(self, name: str) -> Any:
        if name != "_settings" and name in self._settings:
            return self.param_groups[0][name]
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        if name in getattr(self, "_settings", ()):
            for group in self.param_groups:
                group[name] = value
        else:
            super().__setattr__(name, value)

    def step(self, grads: Any) -> None:
        """Update the tensors in place. Extra names in `grads` are ignored, and a None is skipped."""
        gradients = self._gradients(grads)
        for group in self.param_groups:
            self.check(group)
        for group in self.param_groups:
            rate = group.rate_at(self._steps)
            for name in group.params:
                if name in gradients:
                    state = self._states[name]
                    state.follow_parameter()
                    self._move(state, gradients[name], rate, group)
                    state["step"] += 1
        self._steps[...] += 1

    def _move(self, state: State, gradient: Tensor | RowGradient, rate: Tensor, group: Group) -> None:
        if isinstance(gradient, RowGradient):
            rows = RowState(state, gradient.indices)
            self._move(rows, gradient.values, rate, group)
            rows.write_back()
            return
        parameter = state.parameter
        change = self.update(as_reals(parameter), as_reals(gradient), state, rate, group)
        parameter -= from_reals(change) if parameter.dtype.kind == "c" else change

    def _gradients(self, grads: Any) -> dict[str, Any]:
        """The gradient of each tensor that is to move, all checked before any does."""
        given, owner = dict(tree.named_leaves(rows_as_leaves(grads))), type(self).__name__
        live = {name: s.parameter for name, s in self._states.items() if is_trainable(s.parameter)}
        keys = _match(live, given.keys(), isinstance(grads, list | tuple) == self._is_sequence)
        if keys is None:
            raise KeyError(
                f"{owner}.step: no gradient for {[name for name in live if name not in given]} among "
                f"{list(given)}; pass what gl.grad returns for these parameters, with None for any to skip"
            )
        found = {
            name: _as_gradient(given[key], live[name].dtype)
            for name, key in keys.items()
            if given[key] is not None
        }
        for name, gradient in found.items():
            # Eps and small updates would round to nothing.
            refuse_narrow(f"{owner}.step", gradient.dtype, ", and train under gl.autocast")
            if gradient.shape != live[name].shape:
                raise ValueError(
                    f"{owner}.step: expected a gradient of shape {live[name].shape} for {name!r}, "
                    f"got {gradient.shape}"
                )
            if isinstance(gradient, RowGradient):
                group = next(group for group in self.param_groups if name in group.params)
                found[name] = self.sparse_gradient(name, gradient, group)
        return found

    def reset(self) -> None:
        """Forget the running statistics, as after rewiring. A schedule keeps its place."""
        for state in self._states.values():
            for tensor in state.values():
                tensor[...] = 0

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the state and of the groups' members and settings, which `gl.save` can write."""
        return {
            "steps": self._steps.item(),
            "state": {
                name: {key: t.copy() for key, t in state.items()}
                for name, state in self._states.items()
                if state
            },
            "param_groups": {
                str(index): {**_saved_settings(group), "params": members(group)}
                for index, group in enumerate(self.param_groups)
            },
        }

    def groups_as_saved(self, snapshot: Mapping[str, Any]) -> list[Group]:
        """Its groups, in the order in which the snapshot has them."""
        return self._matched(snapshot).groups

    def _matched(self, snapshot: Mapping[str, Any]) -> Match:
        owner = f"{type(self).__name__}.load_state_dict"
        if snapshot.keys() != {"steps", "state", "param_groups"}:
            raise ValueError(f"{owner}: expected 'steps', 'state' and 'param_groups', got {list(snapshot)}")
        own = {str(index): _saved_settings(group) for index, group in enumerate(self.param_groups)}
        saved = {index: _without_members(group) for index, group in snapshot["param_groups"].items()}
        if _setting_names(saved) != _setting_names(own):
            raise ValueError(f"{owner}: expected groups like {own}, got {saved}; it is another optimiser's")
        return match(owner, self.param_groups, snapshot)

    def _loaded_state(self, name: str, saved: Mapping[str, Any]) -> dict[str, Tensor]:
        owner, state = f"{type(self).__name__}.load_state_dict", self._states[name]
        # A subclass may keep other tensors than its base does, so it inherits no list of them.
        keys = vars(type(self)).get("_state_keys")
        if saved and keys and not keys.always <= saved.keys() <= keys.always | keys.optional:
            raise ValueError(
                f"{owner}: expected {sorted(keys.always)} for {name!r}, got {sorted(saved)}; "
                "the state is incomplete, or another optimiser's"
            )
        loaded = {}
        for key, value in saved.items():
            if tuple(np.shape(value)) != (shape := state.type_of(key).shape):
                raise ValueError(
                    f"{owner}: expected shape {shape} for {name}.{key}, got {tuple(np.shape(value))}; "
                    "load the model first, since a sparse one takes over the saved structure"
                )
            tensor = converted(f"{owner}: {name}.{key}", state.type_of(key), value)
            loaded[key] = tensor.to_device(state.device_of(key))
        if "step" in loaded:
            check_not_negative(owner, f"{name}.step", loaded["step"])
        return loaded

    def load_state_dict(self, snapshot: Mapping[str, Any]) -> None:
        """Restore a snapshot in place, whatever the order of its groups. On an error, nothing has changed."""
        owner = f"{type(self).__name__}.load_state_dict"
        groups, names = self._matched(snapshot)
        loaded = {names[n]: self._loaded_state(names[n], saved) for n, saved in snapshot["state"].items()}
        steps = converted(f"{owner}: steps", self._steps.type, snapshot["steps"])
        check_not_negative(owner, "steps", steps)
        saved_groups = [snapshot["param_groups"][str(index)] for index in range(len(groups))]
        for saved in saved_groups:
            self.check(Group({}, _without_members(saved)))
        if "params" in saved_groups[0] and (new := sorted(self._states.keys() - set(names.values()))):
            warnings.warn(
                f"{owner}: the saved optimiser did not train {new}, which start afresh", stacklevel=2
            )

        self._steps[...] = steps
        for state in self._states.values():
            state.follow_parameter()
        self.reset()
        for name, tensors in loaded.items():
            for key, value in tensors.items():
                self._states[name][key][...] = value
        for group, saved in zip(groups, saved_groups, strict=True):
            for key, value in _without_members(saved).items():
                if not callable(getattr(group, key, None)):  # a schedule stays, and resumes from the count
                    setattr(group, key, value)


def _as_gradient(given: Any, dtype: DType) -> Tensor | RowGradient:
    return given.astype(dtype) if isinstance(given, RowGradient) else as_tensor(given, dtype)


def _saved_settings(group: Group) -> dict[str, Any]:
    return {key: value for key, value in group.settings().items() if not callable(value)}


def _without_members(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in saved.items() if key != "params"}


def _setting_names(groups: Mapping[str, Mapping[str, Any]]) -> dict[str, set[str]]:
    return {index: set(settings) - {"lr", "name"} for index, settings in groups.items()}
