"""The server's rules, as a state machine that knows nothing of models, threads or networks.

A worker takes the model, computes on some batches of its share, and pushes the result. At the end of its
share it says that it has finished the epoch. After either message, it waits until it `may_start` again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

SYNCS = ("bsp", "asp", "ssp", "backup")


class Position(NamedTuple):
    """The next batch of a worker's share."""

    epoch: int
    batch: int = 0


@dataclass(frozen=True)
class Push:
    worker: int
    start: Position
    batches: int
    issued: int  # the pauses that the server had ended when its worker took the model
    contents: Any = None
    turns: int = 1  # the pushes that it stands for, with those that its worker skipped to catch up


class Verdict(NamedTuple):
    """The pushes to apply now, together and in the workers' order, and one that came too late to count."""

    applied: Sequence[Push] = ()
    late: Sequence[Push] = ()


class Rules:
    def __init__(
        self,
        sync: str,
        epochs: int,
        places: Sequence[Position],
        clocks: Sequence[int],
        staleness: int,
        backups: int,
    ) -> None:
        self._sync = sync
        self._epochs = epochs
        self._staleness = staleness
        self._quorum = 1
        if sync == "bsp":
            self._quorum = len(places)
        elif sync == "backup":
            self._quorum = len(places) - backups
        self.places = list(places)
        self.clocks = list(clocks)  # a clock counts a worker's turns
        self.round = max(clocks)  # under "backup", each round is one turn of every worker
        self._pending: dict[int, Push] = {}

    @property
    def completed(self) -> int:
        """The epochs that every worker has finished."""
        return min(place.epoch for place in self.places)

    def is_done(self, worker: int) -> bool:
        return self.places[worker].epoch >= self._epochs

    @property
    def active(self) -> list[int]:
        """The workers whose pushes can still be waited for."""
        horizon = self.completed + 1 if self._sync == "bsp" else self._epochs
        return [worker for worker, place in enumerate(self.places) if place.epoch < horizon]

    def may_start(self, worker: int) -> bool:
        active = self.active
        if worker in self._pending or worker not in active:
            return False
        lead = self.clocks[worker] - min(self.clocks[other] for other in active)
        return self._sync != "ssp" or lead <= self._staleness

    def missed(self, worker: int) -> int:
        """The pushes that a straggler must skip. Else it would go on alone after the others are done."""
        return max(0, self.round - self.clocks[worker]) if self._sync == "backup" else 0

    def push(self, push: Push) -> Verdict:
        if push.start != self.places[push.worker] or push.worker in self._pending:
            return Verdict()  # a repeat, from a worker or from the one that it replaces
        self.places[push.worker] = Position(push.start.epoch, push.start.batch + push.batches)
        self.clocks[push.worker] += push.turns
        if self._sync == "backup" and self.clocks[push.worker] <= self.round:
            return Verdict(late=[push])
        self._pending[push.worker] = push
        return self._release_if_quorum()

    def finish(self, worker: int, place: Position) -> Verdict:
        if place != self.places[worker] or worker in self._pending:
            return Verdict()
        self.places[worker] = Position(place.epoch + 1)
        return self._release_if_quorum()

    def _release_if_quorum(self) -> Verdict:
        if not self._pending or len(self._pending) < min(self._quorum, len(self.active)):
            return Verdict()
        pushes = [self._pending[worker] for worker in sorted(self._pending)]
        self._pending = {}
        self.round += 1
        return Verdict(pushes)

    def withdraw(self) -> None:
        """Have the pushes that wait made again."""
        self.places, self.clocks = self.settled()
        self._pending = {}

    def skip_to(self, epoch: int) -> None:
        """Leave out what is left of the epochs before it."""
        self.withdraw()
        self.places = [max(place, Position(epoch)) for place in self.places]

    def settled(self) -> tuple[list[Position], list[int]]:
        """The places and clocks as if the pushes that wait had never come. A run can go on from these."""
        places, clocks = list(self.places), list(self.clocks)
        for worker, push in self._pending.items():
            places[worker] = push.start
            clocks[worker] -= push.turns
        return places, clocks
