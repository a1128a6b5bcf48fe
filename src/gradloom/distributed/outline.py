"""Telling whether callbacks have changed more of a replica than its state carries."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor
from gradloom.distributed.references import held_by, reached
from gradloom.optim import Optimizer
from gradloom.optim.groups import Group
from gradloom.transforms.jit.guards import same


class Outline:
    """All that `roots` refer to, but for the contents of the `carried` arrays and the optimisers' state."""

    def __init__(self, roots: Iterable[Any], carried: Iterable[Any]) -> None:
        carried_ids = set(map(id, carried))
        self._entries = tuple(
            (thing, tuple(held), _array_facts(thing, id(thing) in carried_ids))
            for thing, held in reached(roots, _held_beside_state).values()
            if not isinstance(thing, int | float | str)  # equal ones may or may not be one object
        )

    def matches(self, other: "Outline") -> bool:
        return same(self._entries, other._entries)


def _held_beside_state(thing: Any) -> list[Any]:
    if isinstance(thing, Group):
        return [*thing.params.values(), *filter(callable, thing.settings().values())]
    is_stateful_schedule = callable(thing) and hasattr(type(thing), "state_dict")
    if isinstance(thing, Optimizer) or (is_stateful_schedule and not isinstance(thing, Module)):
        return [value for name, value in vars(thing).items() if not name.startswith("_")]
    return held_by(thing)


def _array_facts(thing: Any, is_carried: bool) -> tuple[Any, ...]:
    array: Any = thing._shown() if isinstance(thing, Tensor) else thing
    is_array = isinstance(thing, Tensor | np.ndarray) and array is not None
    if not is_array or isinstance(array, np.memmap):  # a file may be of any size
        return ()
    digest = None if is_carried else hashlib.sha1(array.tobytes(), usedforsecurity=False).digest()
    return array.shape, array.dtype, isinstance(thing, Parameter) and thing.requires_grad, digest
