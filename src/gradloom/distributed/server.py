"""The server: it applies what the rules let through, and writes the checkpoints.

Workers and the driver call it from threads of their own, directly or through Ray. When the last worker has
finished an epoch, it stands still until the driver has validated the model and run the callbacks. If any
of those has `on_step`, it does so after each step too.

Any call may come twice, at once or much later, since one whose answer is lost is sent again.
"""

import contextlib
import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from gradloom.distributed.combining import blended, widened_push
from gradloom.distributed.protocol import Position, Push, Rules, Verdict
from gradloom.distributed.replicas import Replica
from gradloom.training.checkpoints import Checkpoint
from gradloom.training.divergence import check_loss
from gradloom.training.scoring import Means

_SECONDS_BETWEEN_REPORTS = 0.1

# A replica on its way to the server or the workers. Each call makes a copy of it.
PackedReplica: TypeAlias = Callable[[], Replica]


@dataclass(frozen=True)
class RunPlan:
    """What all parts of a run agree on."""

    workers: int
    sync: str
    group: int | None  # batches in a push; None for all of an epoch
    sums: bool
    averages_models: bool
    staleness: int
    backups: int
    epochs: int
    seed: int
    narrows_pushes: bool = False
    reports_steps: bool = False

    @property
    def steps_privately(self) -> bool:
        return self.averages_models or self.group != 1


class Work(NamedTuple):
    """The contents of a push: the sum of its gradients and the statistics, or else the whole model."""

    result: Any
    statistics: Any
    means: Means
    dtypes: Sequence[Any] | None = None  # that the result's leaves had, if they travel in bfloat16


class Order(NamedTuple):
    place: Position
    weights: Any
    skips: int  # pushes to leave out first
    issued: int  # the pauses that the server has ended
    version: int  # the pause in which the replica was last sent whole


class Report(NamedTuple):
    step: int
    batches: int
    means: Means
    state: dict[str, Any] | None  # only in a pause
    step_scores: dict[str, float] | None = None  # only in the pause after a step


class Server:
    def __init__(
        self,
        plan: RunPlan,
        replica: Replica,
        checkpoint: Checkpoint | None,
        record: dict[str, Any],
        place: Mapping[str, Any] | None,
    ) -> None:
        """`record` is the driver's part of a checkpoint. `place` is the server's, within an epoch."""
        self._plan = plan
        self._replica = replica
        self._checkpoint = checkpoint
        self._record = record
        self._step: int = record["step"]
        self._means = defaultdict[int, Means](Means)
        self._batches = defaultdict[int, int](int)
        places = [Position(record["epoch"])] * plan.workers
        clocks = [0] * plan.workers
        if place is not None:
            places = [Position(*own) for own in place["places"]]
            clocks = place["clocks"]
            self._means.update({epoch: Means(**means) for epoch, means in place["means"].items()})
            self._batches.update(place["batches"])
        self._rules = Rules(plan.sync, plan.epochs, places, clocks, plan.staleness, plan.backups)
        self._condition = threading.Condition()
        self._weights: Any = None
        self._version = 0
        self._packed: PackedReplica | None = None
        self._pauses: int = record["epoch"]
        self._valid_from = 0  # pushes that were issued before this pause ended are made again
        self._step_scores: dict[str, float] | None = None  # while the driver has a step to see
        self._failure: BaseException | None = None
        self.stopped = False

    @property
    def _is_paused(self) -> bool:
        return self._step_scores is not None or self._rules.completed > self._record["epoch"]

    def join(self, worker: int) -> Order | None:
        """Wait until the worker may start. None ends it."""
        with self._condition:
            rules = self._rules
            self._wait_until(
                lambda: (
                    self.stopped or rules.is_done(worker) or (not self._is_paused and rules.may_start(worker))
                )
            )
            if self.stopped or rules.is_done(worker):
                return None
            if self._weights is None:
                self._weights = self._replica.weights(self._plan.steps_privately)
            place = rules.places[worker]
            has_scores = self._means.get(place.epoch, Means()).rows > 0
            skips = rules.missed(worker) if has_scores else 0  # an epoch that all skip would have no loss
            return Order(place, self._weights, skips, self._pauses, self._version)

    def latest(self) -> tuple[int, PackedReplica]:
        """For a worker whose replica is of an earlier version."""
        with self._condition:
            assert self._packed is not None
            return self._version, self._packed

    def push(self, push: Push) -> Order | None:
        with self._condition:
            if self._wait_for_driver() and push.issued >= self._valid_from:
                self._carry_out(self._rules.push(push))
            return self.join(push.worker)

    def finish(self, worker: int, place: Position) -> Order | None:
        with self._condition:
            if self._wait_for_driver():
                self._carry_out(self._rules.finish(worker, place))
            return self.join(worker)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        self._condition.wait_for(condition)

    def _wait_for_driver(self) -> bool:
        self._wait_until(lambda: self.stopped or not self._is_paused)
        return not self.stopped

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """An error is kept for the driver, since the answer that carries it may be lost."""
        try:
            yield
        except BaseException as error:
            self._failure = error
            self.stopped = True  # the model may be half changed, so it must be neither used nor saved
            raise
        finally:
            self._condition.notify_all()

    def _raise_any_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def _carry_out(self, verdict: Verdict) -> None:
        with self._changing():
            for push in (*verdict.applied, *verdict.late):
                epoch, batch = push.start
                where = f"at step {batch + 1} of epoch {epoch + 1} on worker {push.worker}"
                check_loss(push.contents.means.totals.get("loss", 0), where)
                self._means[epoch].merge(push.contents.means)
                self._batches[epoch] += push.batches
            if works := [push.contents for push in verdict.applied if push.contents.means.labels]:
                self._apply(works)
                self._step += 1
                self._weights = None
                if self._plan.reports_steps:
                    self._step_scores = Means.of_all(work.means for work in works).scores()
                else:
                    self._save_if_due()

    def _apply(self, works: Sequence[Work]) -> None:
        plan = self._plan
        replica = self._replica
        sizes = [work.means.labels for work in works]
        shares = [size / sum(sizes) for size in sizes]
        results = [widened_push(work.result, work.dtypes) for work in works]
        if plan.averages_models:
            replica.load(blended(results, [1 / len(works)] * len(works) if plan.sums else shares))
            return
        replica.update_with_sum(results, [1.0] * len(works) if plan.sums else shares)
        statistics = [work.statistics for work in works]
        if plan.sync in ("asp", "ssp"):  # one worker's are from its share alone, so they get only its part
            part = 1 / len(self._rules.active)
            statistics.append(replica.statistics())
            shares = [part, 1 - part]
        replica.load_statistics(blended(statistics, shares))

    def _save_if_due(self) -> None:
        if self._checkpoint is not None and self._checkpoint.is_due(self._step):
            self._save()

    def _save(self) -> None:
        if self._checkpoint is None:
            return
        places, clocks = self._rules.settled()
        place = None
        if any(own != Position(self._record["epoch"]) for own in places):
            means = {epoch: dataclasses.asdict(own) for epoch, own in self._means.items()}
            place = {
                "places": list(map(list, places)),
                "clocks": clocks,
                "means": means,
                "batches": dict(self._batches),
            }
        self._checkpoint.write(
            {**self._replica.state_dict(), **self._record, "step": self._step, "place": place}
        )

    def report(self) -> Report:
        with self._condition:
            ended = self._condition.wait_for(
                lambda: self._is_paused and not self.stopped, _SECONDS_BETWEEN_REPORTS
            )
            self._raise_any_failure()
            epoch = self._record["epoch"]
            means = dataclasses.replace(self._means[epoch], totals=dict(self._means[epoch].totals))
            if not ended:
                return Report(self._step, self._batches[epoch], means, None)
            return Report(
                self._step, self._batches[epoch], means, self._replica.state_dict(), self._step_scores
            )

    def after_step(
        self, state: Mapping[str, Any] | PackedReplica, record: dict[str, Any], goes_on: bool
    ) -> None:
        """Take back what `on_step` has left. Unless the run `goes_on`, it stays paused until its end."""
        with self._condition, self._changing():
            self._raise_any_failure()
            if self._step_scores is None or record["step"] != self._step:
                return  # a repeat
            self._take_back(state, record, withdraws=callable(state))
            if goes_on:
                self._step_scores = None
                self._save_if_due()

    def carry_on(self, state: Mapping[str, Any] | PackedReplica, record: dict[str, Any]) -> None:
        """Take back the state, or the whole replica, as the callbacks left it, and start the next epoch."""
        with self._condition, self._changing():
            self._raise_any_failure()
            if record["epoch"] <= self._record["epoch"]:
                return  # a repeat, which would undo the steps made since
            for totals in (self._means, self._batches):
                totals.pop(self._record["epoch"], None)
            # Work under way may not fit a new replica, and a whole model would undo what callbacks wrote.
            self._take_back(state, record, withdraws=callable(state) or self._plan.averages_models)
            if self._step_scores is not None:  # `on_step` has cut the epoch short
                self._step_scores = None
                self._rules.skip_to(record["epoch"])
            self.stopped = record["stopped"]
            self._save()

    def _take_back(
        self, state: Mapping[str, Any] | PackedReplica, record: dict[str, Any], withdraws: bool
    ) -> None:
        self._pauses += 1
        if callable(state):
            self._replica = state()
            self._packed = state
            self._version = self._pauses
        else:
            self._replica.load_state_dict(state)
        if withdraws:
            self._rules.withdraw()
            self._valid_from = self._pauses
        self._record = record
        self._weights = None

    def stop(self, saves: bool = False) -> int:
        """End the workers, and give the number of steps taken."""
        with self._condition, self._changing():
            was_running = not self.stopped
            self.stopped = True
            if saves:
                self._raise_any_failure()
            if saves and was_running:
                self._save()
            return self._step
