"""An optimiser's state together with its schedules', and how two models' states differ."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gradloom.optim import Optimizer
from gradloom.optim.groups import Group

_MOST_LISTED = 20


def _schedules(groups: Iterable[Group]) -> Iterator[Any]:
    """Those that have a state of their own. One schedule may hand over to another."""
    for group in groups:
        schedule = group.lr
        while callable(schedule):
            if hasattr(schedule, "state_dict"):
                yield schedule
            schedule = getattr(schedule, "lr", None)


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    schedules = [schedule.state_dict() for schedule in _schedules(optimizer.param_groups)]
    return {"optimizer": optimizer.state_dict(), "schedules": schedules}


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    groups: Sequence[Group] = optimizer.param_groups
    if len(groups) > 1 and state["schedules"]:
        groups = optimizer.groups_as_saved(state["optimizer"])
    schedules = list(_schedules(groups))
    if len(schedules) != len(state["schedules"]):
        raise ValueError("it was made with another kind of learning-rate schedule")
    optimizer.load_state_dict(state["optimizer"])
    for schedule, own in zip(schedules, state["schedules"], strict=True):
        schedule.load_state_dict(own)


def differences(own: Mapping[str, Any], saved: Mapping[str, Any]) -> str:
    def shape(state: Mapping[str, Any], name: str) -> str:
        return str(np.shape(state[name])) if name in state else "absent"

    lines = [
        f"{name} is {shape(saved, name)} there and {shape(own, name)} here"
        for name in {**own, **saved}
        if shape(own, name) != shape(saved, name)
    ]
    if not lines:
        return ""
    if len(lines) > _MOST_LISTED:
        lines[_MOST_LISTED:] = [f"and {len(lines) - _MOST_LISTED} more"]
    return f"it is another model's: {'; '.join(lines)}"
