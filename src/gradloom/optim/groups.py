"""Parameter groups: tensors that share an optimiser's settings."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, ValuesView
from typing import Any, TypeAlias

import numpy as np

from gradloom.core import tree
from gradloom.core.checks import check_not_negative
from gradloom.core.dispatch import write
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Number, Tensor
from gradloom.core.tracing import state
from gradloom.core.watched import Watched
from gradloom.ir.types import float64, is_inexact
from gradloom.ops.creation import asarray

# From the number of steps taken so far, a 0-d tensor, to the learning rate.
Schedule: TypeAlias = Callable[[Tensor], Any]

# Where groups bring the same names, each gets this and its position in front.
GROUP_PREFIX = "group "


class Group(Watched, Mapping[str, Any]):
    """Named tensors and their settings, which read and assign as `group["lr"]` or as `group.lr`."""

    _unguarded = frozenset({"_rate"})

    def __init__(self, params: dict[str, Tensor], settings: Mapping[str, Any]) -> None:
        self._params, self._keys = tuple(params.items()), tuple(settings)
        # A tensor, so that compiled code reads it afresh and a new rate needs no compiling.
        self._rate = Tensor.of_array(np.zeros((), float64))
        self._schedule: Schedule | None = None
        for key, value in settings.items():
            setattr(self, key, value)

    @property
    def params(self) -> dict[str, Tensor]:
        return dict(self._params)

    @property
    def lr(self) -> Any:
        if self._schedule is not None:
            return self._schedule
        return self._rate.item() if state.trace is None else Number.of_value(self._rate._value())

    @lr.setter
    def lr(self, rate: Any) -> None:
        if callable(rate):
            self._schedule = rate
            return
        check_not_negative("lr", "a learning rate", rate)
        write(self._rate, asarray(rate, float64).reshape(()))
        if self._schedule is not None:
            self._schedule = None

    def rate_at(self, step: Tensor) -> Tensor:
        return self._rate if self._schedule is None else asarray(self._schedule(step), float64)

    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._keys}

    def __getitem__(self, key: str) -> Any:
        return self.params if key == "params" else getattr(self, self._known(key))

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self, self._known(key), value)

    def __iter__(self) -> Iterator[str]:
        return iter(("params", *self._keys))

    def __len__(self) -> int:
        return 1 + len(self._keys)

    def _known(self, key: str) -> str:
        if key not in self._keys:
            raise KeyError(f"expected one of the group's settings {list(self._keys)}, got {key!r}")
        return key

    def __repr__(self) -> str:
        return f"Group({list(self.params)}, {self.settings()})"


def make_groups(owner: str, params: Any, defaults: Mapping[str, Any]) -> tuple[Group, ...]:
    """`params` is a nesting of modules and tensors, or a list of dicts that each hold one under "params"."""
    params = _listed(params)
    grouped = isinstance(params, list | tuple) and any(isinstance(p, dict) and "params" in p for p in params)
    specs = params if grouped else [{"params": params}]
    if not all(isinstance(spec, dict) and "params" in spec for spec in specs):
        raise TypeError(f"{owner}: expected every group to be a dict with the key 'params'")
    if unknown := {key for spec in specs for key in spec} - {"params", "name", *defaults}:
        raise TypeError(f"{owner}: expected group settings among {list(defaults)}, got {sorted(unknown)}")
    members = [_tensors(owner, spec["params"]) for spec in specs]
    if not any(is_trainable(tensor) for tensors in members for tensor in tensors.values()):
        raise ValueError(
            f"{owner}: got no trainable tensors; pass a module that has parameters which are not frozen"
        )
    counts = Counter(
        id(tensor) for tensors in members for tensor in {id(t): t for t in tensors.values()}.values()
    )
    if repeated := [
        name for tensors in members for name, tensor in tensors.items() if counts[id(tensor)] > 1
    ]:
        raise ValueError(f"{owner}: expected each tensor in one group, got {repeated[0]!r} in several")
    if len({name for tensors in members for name in tensors}) < sum(map(len, members)):
        members = [
            {f"{GROUP_PREFIX}{i}.{name}": tensor for name, tensor in tensors.items()}
            for i, tensors in enumerate(members)
        ]
    return tuple(
        Group(tensors, {**defaults, **{key: value for key, value in spec.items() if key != "params"}})
        for tensors, spec in zip(members, specs, strict=True)
    )


def _listed(params: Any) -> Any:
    return list(params) if isinstance(params, Iterator | ValuesView) else params


def is_trainable(tensor: Tensor) -> bool:
    return not isinstance(tensor, Parameter) or tensor.requires_grad


def _with_frozen(params: Any) -> Any:
    """Each module as a dict of all its parameters, so that one which is unfrozen later is trained."""
    leaves, structure = tree.flatten(params)
    return tree.unflatten(structure, [x._distinct(Parameter) if isinstance(x, Module) else x for x in leaves])


def _tensors(owner: str, params: Any) -> dict[str, Tensor]:
    """The tensors by dotted name. One that appears twice keeps its first."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, leaf in tree.named_leaves(_with_frozen(_listed(params))):
        if leaf is None:
            continue
        if not isinstance(leaf, Tensor) or not is_inexact(leaf.dtype):
            arrived = leaf.type if isinstance(leaf, Tensor) else type(leaf).__name__
            raise TypeError(f"{owner}: expected modules or floating-point tensors, got {arrived} at {name!r}")
        found.setdefault(id(leaf), (name, leaf))
    return dict(found.values())
