"""A worker. It keeps nothing that the server cannot give it again, so another can take its place."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from gradloom import random
from gradloom.data.batching import weight_of
from gradloom.distributed.protocol import Place, Push
from gradloom.distributed.replicas import Replica, weighted_sum
from gradloom.distributed.server import Order, Plan, Work
from gradloom.distributed.shares import Share
from gradloom.training.scoring import Means


class Link(Protocol):
    """The server, as a worker reaches it."""

    stopped: bool

    def join(self, worker: int) -> Order | None: ...

    def push(self, push: Push) -> Order | None: ...

    def finish(self, worker: int, place: Place) -> Order | None: ...


class Worker:
    def __init__(self, number: int, plan: Plan, replica: Replica, share: Share) -> None:
        self._number, self._plan, self._replica, self._share = number, plan, replica, share

    def _seed(self, *purpose: int) -> int:
        """Its draws depend on its place alone, and not on what it did before."""
        entropy = np.random.SeedSequence(self._plan.seed % 2**64, spawn_key=(self._number, *purpose))
        return int(entropy.generate_state(1, np.uint64)[0])

    def run(self, server: Link) -> None:
        with random.own_state():
            random.seed(self._seed())
            source, order = self._share.batches(self._seed()), server.join(self._number)
            reached, batches = None, iter(())
            while order is not None:
                if order.place != reached:
                    random.seed(self._seed(order.place.epoch))
                    batches = source.epoch(*order.place)
                count, work = self._computed(order, batches, server)
                reached = Place(order.place.epoch, order.place.batch + count)
                if count:
                    order = server.push(Push(self._number, order.place, count, order.round, work))
                else:
                    order = server.finish(self._number, reached)

    def _computed(self, order: Order, batches: Iterator[Any], server: Link) -> tuple[int, Work]:
        """One group of batches. Between them, it steps its own copy of the model."""
        plan, replica, means, count = self._plan, self._replica, Means(), 0
        total = latest = None
        for count, batch in enumerate(itertools.islice(batches, plan.group), 1):
            if server.stopped:
                break
            if not weight_of(batch):
                continue
            if latest is None:
                replica.load(order.weights)
            else:
                replica.update(copy.deepcopy(latest) if latest is total else latest)
            random.seed(self._seed(order.place.epoch, order.place.batch + count))
            scores, latest = replica.gradients(batch)
            means.add(scores, batch)
            if not plan.averages_models:
                total = latest if total is None else weighted_sum([total, latest], [1.0, 1.0])
        if plan.averages_models and latest is not None:
            replica.update(latest)
            return count, Work(replica.weights(with_optimizer=True), None, means)
        return count, Work(total, replica.statistics(), means)
