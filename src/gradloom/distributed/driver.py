"""The user's process while a parameter server trains: it shows progress, validates and runs the callbacks."""

from collections.abc import Callable
from typing import Any, Protocol

from gradloom.distributed.replicas import Replica
from gradloom.distributed.server import PackedReplica, Report
from gradloom.training.session import Interrupted, Session


class Deployment(Protocol):
    """The server and its workers, on threads or on Ray."""

    def call(self, method: str, *args: Any) -> Any: ...

    def pack(self, replica: Replica) -> PackedReplica: ...


class Driver:
    def __init__(self, session: Session, replica: Replica, deployment: Deployment, sees_steps: bool) -> None:
        self._session = session
        self._replica = replica
        self._call, self._pack = deployment.call, deployment.pack
        self._sees_steps = sees_steps

    def follow(self) -> None:
        """Until the run is over. At Ctrl-C it raises `Interrupted`."""
        session = self._session
        while not session.is_over:
            self._end_epoch(self._follow_epoch())
            self._heed_interrupt()

    def _heed_interrupt(self) -> None:
        """Callbacks must see every step that is saved, so with `on_step` this is left to the next pause."""
        session = self._session
        if session.interrupted and (session.is_over or not self._sees_steps):
            raise Interrupted

    def _follow_epoch(self) -> dict[str, float]:
        session = self._session
        with session.progress.epoch(session.run.epoch + 1):
            while True:
                report: Report = self._call("report")
                if report.means.rows:
                    loss = report.means.scores().get("loss")
                    session.progress.advance(report.batches, report.means.rows, loss)
                if report.state is None:
                    self._heed_interrupt()
                    continue
                session.learner.load_state_dict(report.state)
                session.run.step = report.step
                if report.step_scores is not None:
                    self._end_step(report.step_scores)
                if report.step_scores is None or session.run.stopped:
                    return session.validated(report.means.scores())

    def _end_step(self, scores: dict[str, float]) -> None:
        session = self._session
        state = self._state_after(session.end_step, scores)
        is_interrupted = session.interrupted and not session.run.stopped
        self._call("after_step", state, session.record(), not (is_interrupted or session.run.stopped))
        if is_interrupted:
            raise Interrupted

    def _end_epoch(self, scores: dict[str, float]) -> None:
        state = self._state_after(self._session.end_epoch, scores)
        self._call("carry_on", state, self._session.record())

    def _state_after(
        self, run_callbacks: Callable[[dict[str, float]], None], scores: dict[str, float]
    ) -> dict[str, Any] | PackedReplica:
        """It gives the whole replica only if need be, since a new one compiles again."""
        replica = self._replica
        before = replica.outline() if self._session.callbacks else None
        run_callbacks(scores)
        if before is None or before.matches(replica.outline()):
            return replica.state_dict()
        return self._pack(replica)
