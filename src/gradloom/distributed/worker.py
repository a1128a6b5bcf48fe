"""A worker. It keeps nothing that the server cannot give it again, so another can take its place."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from gradloom import random
from gradloom.data.batching import weight_of
from gradloom.distributed.combining import narrowed_push, weighted_sum
from gradloom.distributed.protocol import Position, Push
from gradloom.distributed.replicas import Replica
from gradloom.distributed.server import Order, PackedReplica, RunPlan, Work
from gradloom.distributed.shares import Share, writable
from gradloom.ops import generator
from gradloom.training.scoring import Means


class Link(Protocol):
    """The server, as a worker reaches it."""

    stopped: bool

    def join(self, worker: int) -> Order | None: ...

    def latest(self) -> tuple[int, PackedReplica]: ...

    def push(self, push: Push) -> Order | None: ...

    def finish(self, worker: int, place: Position) -> Order | None: ...


class Worker:
    def __init__(self, number: int, plan: RunPlan, replica: Replica, share: Share) -> None:
        self._number = number
        self._plan = plan
        self._replica = replica
        self._version = 0
        self._share = share

    def _seed(self, *purpose: int) -> int:
        """Its draws depend on its place alone, and not on what it did before."""
        entropy = np.random.SeedSequence(self._plan.seed % 2**64, spawn_key=(self._number, *purpose))
        return int(entropy.generate_state(1, np.uint64)[0])

    def run(self, server: Link) -> None:
        with generator.own_state():
            random.seed(self._seed())
            source = self._share.batches(self._seed())
            batches: Iterator[Any] = iter(())
            reached = None
            had_batches = False
            order = server.join(self._number)
            while order is not None:
                if order.version != self._version:
                    self._version, packed = server.latest()
                    self._replica = packed()
                    order = server.join(self._number)
                    continue
                if order.place != reached:
                    random.seed(self._seed(order.place.epoch))
                    batches = source.epoch(*order.place)
                push = self._next_push(order, batches, server)
                reached = Position(order.place.epoch, order.place.batch + push.batches)
                if had_batches and not reached.batch:
                    raise ValueError(
                        f"ParameterServer: worker {self._number}'s loader is used up in epoch "
                        f"{reached.epoch + 1}; give a list, or a generator function in place of a generator"
                    )
                if push.batches:
                    had_batches = True
                    order = server.push(push)
                else:
                    order = server.finish(self._number, reached)

    def _next_push(self, order: Order, batches: Iterator[Any], server: Link) -> Push:
        """It has no batches if the epoch has none left."""
        skipped = turns = 0
        while turns < order.skips:
            count = sum(1 for _ in itertools.islice(batches, self._plan.group))
            if not count:
                break
            skipped += count
            turns += 1
        start = Position(order.place.epoch, order.place.batch + skipped)
        count, work = self._computed(start, order.weights, batches, server)
        if count:
            turns += 1
        return Push(self._number, order.place, skipped + count, order.issued, work, turns)

    def _computed(
        self, start: Position, weights: Any, batches: Iterator[Any], server: Link
    ) -> tuple[int, Work]:
        """One group of batches. Between them, it steps its own copy of the model."""
        plan = self._plan
        replica = self._replica
        means = Means()
        count = 0
        total = latest = None
        for count, batch in enumerate(itertools.islice(batches, plan.group), 1):
            if server.stopped:
                break
            if not weight_of(batch):
                continue
            if latest is None:
                replica.load(weights)
            else:
                replica.update(copy.deepcopy(latest) if latest is total else latest)
            random.seed(self._seed(start.epoch, start.batch + count))
            scores, latest = replica.gradients(writable(batch))
            means.add(scores, batch)
            if not plan.averages_models:
                total = latest if total is None else weighted_sum([total, latest], [1.0, 1.0])
        if plan.averages_models and latest is not None:
            replica.update(latest)
            return count, Work(replica.weights(with_optimizer=True), None, means)
        dtypes = None
        if plan.narrows_pushes:
            total, dtypes = narrowed_push(total)
        return count, Work(total, replica.statistics(), means, dtypes)
