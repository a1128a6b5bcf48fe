"""Queueing a call's steps again without walking its program, and its launches as CUDA graphs."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from gradloom.backends.cuda import device
from gradloom.backends.cuda.code import Launch
from gradloom.backends.interface import Routine

LEAST_STEPS, MOST_STEPS = 4, 4096
_MOST_CALLS = 256


class Queued(NamedTuple):
    step: Any
    take: Callable[[Any, list[int]], None]
    addresses: list[int]


class Replay(NamedTuple):
    actions: list[Callable[[], None]]
    unchecked: Sequence[Routine]  # the kernels that can fail, in the order of their statuses


class Replays:
    """By a call's sizes and addresses. Those recur in a loop, since CuPy's pool reuses its memory."""

    def __init__(self) -> None:
        self._calls: dict[Hashable, Replay | None] = {}

    def get(self, call: Hashable) -> Replay | None:
        return self._calls.get(call)

    def note(self, call: Hashable, steps: Sequence[Queued], unchecked: Sequence[Routine]) -> None:
        """Capturing costs more than launching, so it waits until a call has come twice."""
        if call in self._calls:
            self._calls[call] = Replay(_actions(steps), tuple(unchecked))
            return
        if len(self._calls) >= _MOST_CALLS:
            self._calls.clear()
        self._calls[call] = None


def _actions(steps: Sequence[Queued]) -> list[Callable[[], None]]:
    """CuPy refuses to capture cuBLAS, so the launches between two products are one graph."""
    actions: list[Callable[[], None]] = []
    for are_launches, run in itertools.groupby(steps, lambda queued: isinstance(queued.step, Launch)):
        own: list[Callable[[], None]] = [partial(take, step, addresses) for step, take, addresses in run]
        actions += [device.captured(own)] if are_launches and len(own) > 1 else own
    return actions
