"""`fit`."""

import dataclasses
import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, runtime_checkable

from gradloom import random
from gradloom.core.module import Module
from gradloom.data.batching import Batches, weight_of
from gradloom.optim import Optimizer
from gradloom.training.callbacks import Callback, Run, as_callbacks
from gradloom.training.checkpoints import Checkpoint
from gradloom.training.divergence import check_loss
from gradloom.training.history import History
from gradloom.training.inference import batches_for, means_over
from gradloom.training.learner import Learner, check_optimizer
from gradloom.training.progress import Progress
from gradloom.training.scoring import Means, Metrics, Score, scorer
from gradloom.training.session import Interrupted, Session
from gradloom.training.team import Step, Team


class Strategy(Protocol):
    """Another way to take a run's steps, such as `gl.distributed.ParameterServer`."""

    def fit(self, session: Session, learner: Learner, batches: Batches, batch_size: int | None) -> None: ...


@runtime_checkable
class Collective(Protocol):
    """A strategy under which several processes each run `fit`'s loop, such as `gl.distributed.AllReduce`."""

    def team_for(self, learner: Learner) -> tuple[Team, Step]: ...


def fit(
    model: Module,
    loss: Score | None,
    optimizer: Optimizer,
    data: Any,
    *,
    epochs: int = 1,
    batch_size: int | None = 32,
    validation: Any = None,
    shuffle: bool = True,
    metrics: Metrics = (),
    callbacks: Sequence[Callback | Callable[[Run], Any]] = (),
    objective: Score | None = None,
    checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
    strategy: Strategy | Collective | None = None,
    drop_last: bool = False,
    progress: bool = True,
    debug: bool = False,
    precision: str = "float32",
) -> History:
    """Train `model` in place, to minimise `loss(prediction, target)` or else `objective(model, batch)`.

    `data` and `validation` are `(inputs, targets)`, each any nesting of arrays, or iterables of such batches.
    A tuple of inputs calls `model(*inputs)`, lists of sequences are packed, and floats take the model's
    dtype. With a `checkpoint`, the same call goes on from where an earlier one was stopped. With `debug`,
    a NaN or an infinity is traced to the op that made it. `batch_size`, `shuffle` and `drop_last` apply to a
    tuple only: `Batches` and other iterables keep their own. With the `precision` "bfloat16", the model
    runs under `autocast`.
    """
    if operator.index(epochs) < 0:
        raise ValueError(f"fit: expected zero or more epochs, got {epochs}")
    is_collective = isinstance(strategy, Collective) and not isinstance(strategy, type)
    if strategy is not None and (debug or not (is_collective or hasattr(strategy, "fit"))):
        raise TypeError(
            "fit: expected a strategy such as a ParameterServer or an AllReduce, and no debug with it, "
            f"got {strategy!r}"
        )
    check_optimizer(model, optimizer)
    learner = Learner(model, optimizer, scorer(loss, objective, metrics, precision))
    batches = batches_for(model, data, batch_size, shuffle, drop_last)
    held_out = None if validation is None else batches_for(model, validation, batch_size)
    if isinstance(strategy, Collective):
        team, step = strategy.team_for(learner)
    else:
        team, step = Team(), _counting(learner.careful_step if debug else learner.train_step)

    def validate() -> dict[str, float]:
        assert held_out is not None
        own = means_over(model, learner.validation_step, _until_interrupted(held_out, session))
        return team.total(own).scores()

    with team.together():
        batches, held_out = team.share(batches), held_out and team.share(held_out)
        run, shown = Run(model, optimizer), Progress(epochs, batches.count, progress and team.is_first)
        validating = validate if held_out is not None and held_out.count != 0 else None
        session = Session(run, learner, epochs, validating, as_callbacks(callbacks), checkpoint, shown, team)
        with _in_training_mode(model), session.deferring_interrupts():
            if strategy is None or isinstance(strategy, Collective):
                _train(session, step, batches)
            else:
                strategy.fit(session, learner, batches, batch_size)
        session.end()
    return run.history


def _counting(step: Callable[[Any], Any]) -> Step:
    return lambda batch, means: means.add(step(batch), batch) if weight_of(batch) else None


@contextmanager
def _in_training_mode(model: Module) -> Iterator[None]:
    before = [(module, module.training) for module in model.modules()]
    if not model.training:  # else a part that is in evaluation mode was put there on purpose
        model.train(True)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


def _until_interrupted(batches: Batches, session: Session) -> Iterator[Any]:
    for batch in batches:
        if session.interrupted:
            raise Interrupted
        yield batch


def _train(session: Session, step: Step, batches: Batches) -> None:
    settings = ("rows", "batch_size", "count", "shuffle", "seed")
    place = session.start({name: getattr(batches, name) for name in settings})
    while not session.is_over:
        with session.progress.epoch(session.run.epoch + 1):
            scores = _Epoch(session, batches, place).scores(step)
        session.end_epoch(scores)
        session.save(place := None)
        if session.interrupted:
            raise session.interruption()


class _Epoch:
    """A pass over the data, from its start or from a checkpoint's place in it."""

    def __init__(self, session: Session, batches: Batches, place: Mapping[str, Any] | None) -> None:
        self._session, now = session, random.get_state()
        self._first_random = place["random"] if place else now
        self._done: int = place["batches"] if place else 0
        self._means = Means(**place["means"]) if place else Means()
        random.set_state(self._first_random)  # for the same order
        self._batches = batches.epoch(session.run.epoch, self._done)
        if place:
            random.set_state(now)

    def _save(self) -> None:
        means = dataclasses.asdict(self._means)
        self._session.save({"batches": self._done, "means": means, "random": self._first_random})

    def scores(self, step: Step) -> dict[str, float]:
        session = self._session
        for batch in self._batches:
            self._done += 1
            if self._take(step, batch):
                if session.run.stopped:
                    break
                if session.interrupted:
                    self._save()
                    raise session.interruption()
                if session.checkpoint is not None and session.checkpoint.is_due(session.run.step):
                    self._save()
        before = random.get_state()
        try:
            return session.validated(self._means.scores())
        except Interrupted:
            random.set_state(before)
            self._save()
            raise session.interruption() from None

    def _take(self, step: Step, batch: Any) -> bool:
        """It says whether the batch had anything to train on."""
        session, run = self._session, self._session.run
        where = f"at step {self._done} of epoch {run.epoch + 1}"
        try:
            scores = step(batch, self._means)
        except FloatingPointError as error:
            raise FloatingPointError(f"training diverged {where}: {error}") from None
        if scores is None:
            return False
        check_loss(self._means.totals["loss"], where)
        loss = self._means.mean("loss")
        run.step += 1
        session.progress.advance(self._done, self._means.rows, None if math.isnan(loss) else loss)
        session.end_step(scores)
        return True
