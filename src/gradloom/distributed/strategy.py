"""`ParameterServer`: its settings, and how a run starts."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from importlib import import_module
from typing import Any

from gradloom.core import tree
from gradloom.data.batching import Batches, new_seed
from gradloom.data.rows import Rows, as_columns, count_rows
from gradloom.distributed.copying import copied, warn_of_fixed_names
from gradloom.distributed.driver import Driver
from gradloom.distributed.on_threads import Threads
from gradloom.distributed.protocol import SYNCS
from gradloom.distributed.replicas import FunctionReplica, ModuleReplica, Replica
from gradloom.distributed.server import RunPlan
from gradloom.distributed.shares import PARTITIONS, is_batch, shares_of, writable
from gradloom.training import Callback, Checkpoint, History, Run
from gradloom.training.callbacks import as_callbacks
from gradloom.training.learner import Learner
from gradloom.training.progress import Progress
from gradloom.training.session import Interrupted, Session

MOST_WORKERS = 1024
_PRECISIONS = ("float32", "bfloat16")


@dataclass
class ParameterServer:
    """Trains on several workers, as the `strategy` of `gl.fit` or through `train`.

    `sync` says when the server steps: on all workers' pushes ("bsp"), on each ("asp"), on each but with none
    more than `staleness` pushes ahead ("ssp"), or on all but the last `backup_workers` ("backup"). A worker
    pushes after `every` "batch", "epoch" or so many batches. Pushes are averaged by their rows, unless
    `reduce` is "sum". With `model_averaging`, workers push whole models. `backend` is "local", for threads,
    or "ray", for actors on the cluster at `address` or on a Ray of its own. `ray_options` replace its own
    placing of the workers. With the `push_precision` "bfloat16", gradients are rounded to that for the way.
    """

    workers: int
    sync: str = "bsp"
    every: str | int = "batch"
    partition: str = "contiguous"
    backend: str = "local"
    _: KW_ONLY
    reduce: str = "mean"
    staleness: int = 2
    backup_workers: int = 1
    model_averaging: bool = False
    address: str | None = None
    ray_options: Mapping[str, Any] = field(default_factory=dict)
    push_precision: str = "float32"
    history: History = field(default_factory=History, init=False, repr=False)  # of the latest `train`

    def __post_init__(self) -> None:
        choices = {
            "sync": SYNCS,
            "partition": PARTITIONS,
            "backend": ("local", "ray"),
            "reduce": ("mean", "sum"),
        }
        for name, options in choices.items():
            _expect(getattr(self, name) in options, f"{name} among {options}", getattr(self, name))
        _expect(
            1 <= operator.index(self.workers) <= MOST_WORKERS, f"1 to {MOST_WORKERS} workers", self.workers
        )
        counted = not isinstance(self.every, str) and operator.index(self.every) >= 1
        _expect(
            counted or self.every in ("batch", "epoch"), "every as 'batch', 'epoch' or a count", self.every
        )
        _expect(operator.index(self.staleness) >= 0, "a staleness of zero or more", self.staleness)
        if self.sync == "backup":
            fits = 0 <= operator.index(self.backup_workers) < self.workers
            _expect(fits, f"fewer backup_workers than the {self.workers} workers", self.backup_workers)
        if self.model_averaging:
            _expect(self.sync in ("bsp", "backup"), "sync 'bsp' or 'backup' for model_averaging", self.sync)
        precision = self.push_precision
        _expect(str(precision) in _PRECISIONS, f"push_precision among {_PRECISIONS}", precision)
        if self.model_averaging:  # a small step would be rounded away
            _expect(str(precision) == "float32", "push_precision 'float32' for model_averaging", precision)
        if self.address is not None or self.ray_options:
            _expect(self.backend == "ray", "backend 'ray' with an address or ray_options", self.backend)

    def fit(self, session: Session, learner: Learner, batches: Batches, batch_size: int | None) -> None:
        """What `gl.fit` calls."""
        # A replaced worker must choose the same code, and only arrays are sure to give it the same shapes.
        is_dense = batches.rows is not None and not any(isinstance(x, Rows) for x in tree.parts(batches.data))
        replica = ModuleReplica(learner.model, learner.optimizer, learner.score, has_usual_shapes=is_dense)
        self._drive(session, replica, batches, batch_size)

    def train(
        self,
        model: Any,
        data: Any,
        *,
        gradients: Callable[..., Any],
        aggregate: Callable[..., Any],
        hyperparams: Any = None,
        epochs: int = 1,
        batch_size: int = 64,
        shuffle: bool = False,
        validation: Any = None,
        validate: Callable[..., Any] | None = None,
        callbacks: Sequence[Callback | Callable[[Run], Any]] = (),
        checkpoint: Checkpoint | str | os.PathLike[str] | None = None,
        progress: bool = False,
    ) -> Any:
        """Train any nesting of tensors with your own functions, and return the trained copy.

        `gradients(model, hyperparams, features, labels)` runs on the workers. `aggregate(model, hyperparams,
        gradients)` returns the next model. `validate` is called like `gradients`, once each epoch with all of
        `validation`. It returns a loss, a loss and an accuracy, or a dict, which go in `self.history`.
        """
        _expect(operator.index(epochs) >= 0, "zero or more epochs", epochs)
        replica = FunctionReplica(copied(model), gradients, aggregate, hyperparams)
        batches = Batches(data, batch_size, shuffle=shuffle)
        validates = _has_rows(validation)
        _expect(not validates or callable(validate), "a function validate for the validation data", validate)

        def scores() -> dict[str, float]:
            assert validate is not None
            found = validate(replica.model, hyperparams, *writable(validation))
            if isinstance(found, Mapping):
                return dict(found)
            values = found if isinstance(found, tuple | list) else [found]
            return dict(zip(("loss", "accuracy"), values, strict=False))

        run = Run(replica.model, None, History())
        following = [_ShowingModel(replica), *as_callbacks(callbacks), _TakingModel(replica)]
        shown = Progress(epochs, None, progress)
        session = Session(run, replica, epochs, scores if validates else None, following, checkpoint, shown)
        self.history = run.history
        with session.deferring_interrupts():
            self._drive(session, replica, batches, batch_size)
        run.model = replica.model
        session.end()
        return run.model

    def _drive(self, session: Session, replica: Replica, batches: Batches, batch_size: int | None) -> None:
        arrangement = {name: getattr(self, name) for name in ("workers", "sync", "every", "partition")}
        place = session.start(
            arrangement | {name: getattr(batches, name) for name in ("rows", "batch_size", "shuffle")}
        )
        if session.seed is None:
            session.seed = new_seed() if batches.seed is None else batches.seed
        plan = RunPlan(
            workers=self.workers,
            sync=self.sync,
            group=_batches_per_push(self.every),
            sums=self.reduce == "sum",
            averages_models=self.model_averaging,
            staleness=self.staleness,
            backups=self.backup_workers,
            epochs=session.epochs,
            seed=session.seed,
            narrows_pushes=str(self.push_precision) == "bfloat16",
            reports_steps=any(map(_watches_steps, session.callbacks)),
        )
        shares = shares_of(batches, batch_size, self.partition, self.workers, plan.seed)
        if session.is_over:
            return
        session.progress.batches = (
            None if batches.rows is None else sum(share.batches(0).count or 0 for share in shares)
        )
        warn_of_fixed_names(replica.owned)
        parts = plan, replica, shares, session.checkpoint, session.record(), place
        if self.backend == "ray":
            deployment = import_module("gradloom.distributed.on_ray").Actors(
                *parts, address=self.address, options=self.ray_options
            )
        else:
            deployment = Threads(*parts)
        with deployment:
            deployment.start()
            try:
                Driver(session, replica, deployment, plan.reports_steps).follow()
            except Interrupted:
                session.run.step = deployment.call("stop", True)
                raise session.interruption() from None


def _batches_per_push(every: str | int) -> int | None:
    if isinstance(every, str):
        return 1 if every == "batch" else None
    return every


def _watches_steps(callback: Callback) -> bool:
    """The server pauses after each step only for a callback of the user's that has a use for it."""
    if isinstance(callback, _ShowingModel | _TakingModel):
        return False
    return getattr(callback.on_step, "__func__", None) is not Callback.on_step


def _has_rows(validation: Any) -> bool:
    if validation is None:
        return False
    is_whole = isinstance(validation, tuple) or (
        isinstance(validation, list) and not any(map(is_batch, validation))
    )
    if not is_whole:
        raise TypeError(
            "ParameterServer: expected validation as a tuple (features, labels), which validate gets whole; "
            f"got a {type(validation).__name__}. Join any batches first"
        )
    return bool(validation) and count_rows(as_columns(tuple(validation))) > 0


class _ShowingModel(Callback):
    """The first callback. The user's functions make new models, and the others are to see the latest."""

    def __init__(self, replica: FunctionReplica) -> None:
        self._replica = replica

    def on_epoch(self, run: Run) -> None:
        run.model = self._replica.model

    def on_step(self, run: Run) -> None:
        self.on_epoch(run)


class _TakingModel(Callback):
    """The last callback. Training goes on with a copy of any model that the others have assigned."""

    def __init__(self, replica: FunctionReplica) -> None:
        self._replica = replica

    def on_start(self, run: Run) -> None:
        self.on_epoch(run)

    def on_step(self, run: Run) -> None:
        self.on_epoch(run)

    def on_epoch(self, run: Run) -> None:
        if run.model is not self._replica.model:
            run.model = self._replica.model = copied(run.model)


def _expect(holds: bool, wanted: str, got: Any) -> None:
    if not holds:
        raise ValueError(f"ParameterServer: expected {wanted}, got {got!r}")
