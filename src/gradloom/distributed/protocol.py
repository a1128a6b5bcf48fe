"""The server's rules, as a state machine that knows nothing of models, threads or networks.

A worker takes the model, computes on some batches of its share, and pushes the result. At the end of its
share it says that it has finished the epoch. After either message, it waits until it `may_start` again.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

SYNCS = ("bsp", "asp", "ssp", "backup")


class Place(NamedTuple):
    """The next batch of a worker's share."""

    epoch: int
    batch: int = 0


@dataclass(frozen=True)
class Push:
    worker: int
    start: Place
    batches: int
    round: int  # in which its worker took the model
    contents: Any = None


class Verdict(NamedTuple):
    """The pushes to apply now, together and in the workers' order, and one that came too late to count."""

    applied: Sequence[Push] = ()
    late: Sequence[Push] = ()


class Rules:
    def __init__(
        self,
        sync: str,
        epochs: int,
        places: Sequence[Place],
        clocks: Sequence[int],
        staleness: int,
        backups: int,
    ) -> None:
        self._sync, self._epochs, self._staleness = sync, epochs, staleness
        self._quorum = {"bsp": len(places), "backup": len(places) - backups}.get(sync, 1)
        self.places, self.clocks = list(places), list(clocks)  # a clock counts a worker's pushes
        self.round = 0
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
        if worker in self._pending or worker not in (active := self.active):
            return False
        return (
            self._sync != "ssp"
            or self.clocks[worker] - min(self.clocks[w] for w in active) <= self._staleness
        )

    def push(self, push: Push) -> Verdict:
        if push.start != self.places[push.worker] or push.worker in self._pending:
            return Verdict()  # a repeat, from a worker or from the one that it replaces
        self.places[push.worker] = Place(push.start.epoch, push.start.batch + push.batches)
        self.clocks[push.worker] += 1
        if self._sync == "backup" and push.round < self.round:
            return Verdict(late=[push])
        self._pending[push.worker] = push
        return self._ripe()

    def finish(self, worker: int, place: Place) -> Verdict:
        if place != self.places[worker] or worker in self._pending:
            return Verdict()
        self.places[worker] = Place(place.epoch + 1)
        return self._ripe()

    def _ripe(self) -> Verdict:
        if not self._pending or len(self._pending) < min(self._quorum, len(self.active)):
            return Verdict()
        pushes, self._pending = [self._pending[worker] for worker in sorted(self._pending)], {}
        self.round += 1
        return Verdict(pushes)

    def settled(self) -> tuple[list[Place], list[int]]:
        """The places and clocks as if the pushes that wait had never come. A run can go on from these."""
        waiting = self._pending
        places = [
            waiting[worker].start if worker in waiting else own for worker, own in enumerate(self.places)
        ]
        return places, [clock - (worker in waiting) for worker, clock in enumerate(self.clocks)]
