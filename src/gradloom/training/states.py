"""An optimiser's state together with its schedules', and how two models' states differ."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradloom.optim import Optimizer

_MOST_LISTED = 20


def _schedules(optimizer: Optimizer) -> Iterator[Any]:
    """Those that have a state of their own. One schedule may hand over to another."""
    for group in optimizer.param_groups:
        schedule = group.lr
        while callable(schedule):
            if hasattr(schedule, "state_dict"):
                yield schedule
            schedule = getattr(schedule, "lr", None)


def optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    schedules = [schedule.state_dict() for schedule in _schedules(optimizer)]
    return {"optimizer": optimizer.state_dict(), "schedules": schedules}


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    if len(schedules := list(_schedules(optimizer))) != len(state["schedules"]):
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
    more = f"; and {len(lines) - _MOST_LISTED} more" * (len(lines) > _MOST_LISTED)
    return f"it is another model's: {'; '.join(lines[:_MOST_LISTED])}{more}" * bool(lines)
