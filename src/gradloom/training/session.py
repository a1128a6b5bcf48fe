"""What surrounds the steps of a run, wherever they are taken: validation, callbacks, checkpoints, Ctrl-C."""

import math
import signal
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from gradloom import random
from gradloom.training.callbacks import Callback, Run
from gradloom.training.checkpoints import Checkpoint
from gradloom.training.divergence import diverged
from gradloom.training.progress import Progress
from gradloom.training.states import differences
from gradloom.training.team import Team


class Interrupted(BaseException):
    """Ends a validation at Ctrl-C, so that the run can be saved."""


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...


class Session:
    def __init__(
        self,
        run: Run,
        learner: Stateful,
        epochs: int,
        validate: Callable[[], Mapping[str, float]] | None,
        callbacks: Sequence[Callback],
        checkpoint: Any,
        progress: Progress,
        team: Team | None = None,
    ) -> None:
        self.run = run
        self.learner = learner
        self.epochs = epochs
        self.callbacks = callbacks
        self.progress = progress
        self.team = team or Team()
        self.checkpoint = checkpoint if isinstance(checkpoint, Checkpoint | None) else Checkpoint(checkpoint)
        path = self.team.from_first(self.checkpoint and self.checkpoint.path)
        if not self.team.is_first:  # it never opens the file, which may be on another machine
            self.checkpoint = Checkpoint(path, every_seconds=None) if path else None
        self._validate = validate
        self.seed: int | None = None  # of the workers' orders and draws, if it has workers
        self._has_warned_of_validation = False

    @property
    def interrupted(self) -> bool:
        return self.team.interrupted

    @property
    def is_over(self) -> bool:
        return self.run.stopped or self.run.epoch >= self.epochs

    def start(self, arrangement: Mapping[str, Any]) -> dict[str, Any] | None:
        """Resume from the checkpoint, if there is one. Within an epoch, it gives the place in the data.

        That place holds only for the same `arrangement` of the data.
        """
        self._arrangement = {**arrangement, **self.team.arrangement()}
        self.team.align(self.run)
        for callback in self.callbacks:
            callback.on_start(self.run)
        place = self._resume()
        self.team.align(self.run)
        return place

    def _resume(self) -> dict[str, Any] | None:
        if self.checkpoint is None:
            return None
        state = None
        if self.team.is_first:
            self.checkpoint.prepare()
            state = self.checkpoint.read()
        if (state := self.team.from_first(state)) is None:
            return None
        was_reshaped = self._was_reshaped_since(state)
        try:
            self._restore(state)
        except (ValueError, KeyError) as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(
                f"cannot resume from {self.checkpoint.path}: {reason}. To start afresh, remove it"
            ) from None
        for callback in self.callbacks:
            callback.on_resume(self.run)
        if self.team.is_first:
            self._announce(self.checkpoint, state)
            if was_reshaped:
                warnings.warn(
                    f"the model has other sizes than in {self.checkpoint.path}, and went back to those; "
                    "to keep a change such as grow or resize, make it in a callback or choose another path",
                    stacklevel=2,
                )
        place: dict[str, Any] | None = state["place"]
        return place

    def _was_reshaped_since(self, state: Mapping[str, Any]) -> bool:
        """A model that has not trained yet may well differ, if a callback has grown the saved one."""
        if self.run.optimizer is None or not self.run.optimizer._steps.item():
            return False
        return bool(differences(self.run.model.state_dict(), state.get("model", {})))

    def _announce(self, checkpoint: Checkpoint, state: Mapping[str, Any]) -> None:
        run = self.run
        where = f"{checkpoint.path}, after epoch {run.epoch} and step {run.step:,}"
        if not self.is_over:
            self.progress.say(f"Resuming from {where}")
            return
        self.progress.say(f"Nothing is left to train in {where}{': it stopped early' if run.stopped else ''}")
        if changes := self._changes(state["arrangement"]):
            warnings.warn(
                f"nothing was trained: {checkpoint.path} holds a finished run, whose weights were loaded, "
                f"but {changes}. To start afresh, remove it or choose another path",
                stacklevel=2,
            )
        elif run.stopped and self.epochs > state.get("epochs", self.epochs):
            warnings.warn(
                f"nothing was trained: a callback stopped the run in {checkpoint.path} after epoch "
                f"{run.epoch}. If that was EarlyStopping, give it more patience",
                stacklevel=2,
            )

    def _changes(self, saved: Mapping[str, Any]) -> str:
        own = self._arrangement
        changed = [key for key in {**saved, **own} if saved.get(key) != own.get(key)]
        return ", ".join(f"{key} was {saved.get(key)} and is {own.get(key)}" for key in changed)

    def _restore(self, state: Mapping[str, Any]) -> None:
        run = self.run
        changes = self._changes(state["arrangement"])
        if state["place"] is not None and changes:
            raise ValueError(f"it stopped within an epoch, and {changes}")
        self.learner.load_state_dict(self.team.own_state(state))
        for name, callback in self._named_callbacks().items():
            if name in state["callbacks"]:
                callback.load_state_dict(state["callbacks"][name])
        run.history.update(state["history"])
        run.epoch, run.step, run.stopped = state["epoch"], state["step"], state["stopped"]
        self.seed = state["seed"]
        random.set_state(state["random"])

    def _named_callbacks(self) -> dict[str, Callback]:
        kinds = [type(callback).__name__ for callback in self.callbacks]
        return {f"{kind} {kinds[:n].count(kind)}": self.callbacks[n] for n, kind in enumerate(kinds)}

    def record(self) -> dict[str, Any]:
        """A checkpoint's contents, but for the learner's state and the place in the data."""
        return {
            "random": random.get_state(),
            "seed": self.seed,
            "epoch": self.run.epoch,
            "epochs": self.epochs,
            "step": self.run.step,
            "stopped": self.run.stopped,
            "history": {name: list(scores) for name, scores in self.run.history.items()},
            "callbacks": {name: callback.state_dict() for name, callback in self._named_callbacks().items()},
            "arrangement": self._arrangement,
            **self.team.state_dict(),
        }

    def save(self, place: Mapping[str, Any] | None) -> None:
        if self.checkpoint is not None and self.team.is_first:
            self.checkpoint.write({**self.learner.state_dict(), **self.record(), "place": place})

    def validated(self, scores: Mapping[str, float]) -> dict[str, float]:
        held_out = self._validate() if self._validate else {}
        return {**scores, **{f"val_{name}": float(score) for name, score in held_out.items()}}

    def end_step(self, scores: dict[str, float]) -> None:
        self.run.scores = scores
        for callback in self.callbacks:
            callback.on_step(self.run)
        self.team.agree(self.run)

    def end_epoch(self, scores: dict[str, float]) -> None:
        run = self.run
        if math.isinf(scores.get("loss", 0)):  # a strategy's steps are not checked one by one here
            raise diverged(f"the loss is infinite in epoch {run.epoch + 1}")
        if math.isnan(scores.get("loss", 0)) and not run.stopped:  # any other NaN has ended its step
            raise FloatingPointError(
                f"the loss is NaN in epoch {run.epoch + 1}, because it has only ignored labels; "
                "check the targets and ignore_index"
            )
        run.epoch, run.scores = run.epoch + 1, dict(scores)
        self.progress.summarise(scores)
        for name, score in scores.items():
            run.history.setdefault(name, []).append(score)
        for callback in self.callbacks:
            callback.on_epoch(run)
        self.team.align(run)
        for name in [name for name in run.scores if name not in scores]:
            run.history.setdefault(name, []).append(float(run.scores[name]))
        may_warn = self.team.is_first and not self._has_warned_of_validation
        if may_warn and not math.isfinite(scores.get("val_loss", 0)):
            self._has_warned_of_validation = True
            warnings.warn(
                f"the validation loss is {scores['val_loss']} after epoch {run.epoch}; check the validation "
                "data for NaN, infinity and labels that are all ignored, or try a lower learning rate",
                stacklevel=2,
            )

    def end(self) -> None:
        for callback in self.callbacks:
            callback.on_end(self.run)
        self.team.align(self.run)

    def interruption(self) -> KeyboardInterrupt:
        assert self.checkpoint is not None
        self.team.agree(self.run)  # so that none ends the job while the first is writing
        self.progress.say(f"Interrupted after step {self.run.step:,}, and saved {self.checkpoint.path}")
        return KeyboardInterrupt()

    @contextmanager
    def deferring_interrupts(self) -> Iterator[None]:
        """With a checkpoint to save, the first Ctrl-C only sets `interrupted`. A second acts at once."""
        usual = signal.default_int_handler
        is_main = threading.current_thread() is threading.main_thread()
        if self.checkpoint is None or not is_main or signal.getsignal(signal.SIGINT) is not usual:
            yield
            return

        def defer(*_: Any) -> None:
            self.team.interrupt()
            signal.signal(signal.SIGINT, usual)

        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, usual)
