"""The server and its workers as Ray's actors. A worker that dies or cannot be reached is replaced."""

import contextlib
import dataclasses
import functools
import logging
import os
import time
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gradloom.backends import cpu
from gradloom.core.placement import gpu_of
from gradloom.core.tensor import Tensor
from gradloom.distributed.protocol import Position, Push
from gradloom.distributed.ray_resources import reserved, room_on, with_share_of_cards
from gradloom.distributed.replicas import Replica
from gradloom.distributed.server import Order, PackedReplica, RunPlan, Server
from gradloom.distributed.shares import Share
from gradloom.distributed.worker import Worker
from gradloom.formats.extras import require
from gradloom.ir import DType
from gradloom.ir.devices import CPU
from gradloom.ir.types import default_float, set_default_dtype

require("ray", "ray", "backend='ray'")

import ray  # noqa: E402
from ray import cloudpickle  # noqa: E402
from ray.exceptions import ActorUnavailableError, RayActorError, RayError, RayTaskError  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

_MOST_DEATHS = 3  # of one worker, with no step of the run between them
_SECONDS_TO_START = 30
_SECONDS_IN_A_CALL = 10
_MOST_RETRIES = 20  # of a call whose connection breaks; with Ray's pauses between them, over a minute


class _StillWaiting(Exception):
    """The server's answer to a call that has waited long. The worker asks again."""


class _RemoteServer(Server):
    def __init__(self, plan: RunPlan, packed: PackedReplica, *others: Any) -> None:
        cpu.set_num_threads(1)  # it shares its node with workers
        super().__init__(plan, packed(), *others)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Not for ever: calls whose callers have gone would take up all of the actor's threads."""
        if not self._condition.wait_for(condition, _SECONDS_IN_A_CALL):
            raise _StillWaiting


class _Lent:
    """Unpickles as a read-only tensor over Ray's store, where a tensor itself would make a copy."""

    def __init__(self, tensor: Tensor) -> None:
        self._array = np.asarray(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tensor.of_array, (self._array,)


def _lent(gradient: Any) -> Any:
    return _Lent(gradient) if type(gradient) is Tensor and gradient.device == CPU else gradient


class _ActorLink:
    stopped = False  # the actor is killed instead

    def __init__(self, server: Any) -> None:
        self._server = server

    def join(self, worker: int) -> Order | None:
        return self._call("join", worker)  # type: ignore[no-any-return]

    def latest(self) -> tuple[int, PackedReplica]:
        return self._call("latest")  # type: ignore[no-any-return]

    def push(self, push: Push) -> Order | None:
        work = push.contents
        if type(work.result) is dict:
            result = {name: _lent(gradient) for name, gradient in work.result.items()}
            push = dataclasses.replace(push, contents=work._replace(result=result))
        return self._call("push", push)  # type: ignore[no-any-return]

    def finish(self, worker: int, place: Position) -> Order | None:
        return self._call("finish", worker, place)  # type: ignore[no-any-return]

    def _call(self, method: str, *args: Any) -> Any:
        while True:
            try:
                return ray.get(getattr(self._server, method).remote(*args))
            except _StillWaiting:
                continue
            except RayActorError:
                ray.actor.exit_actor()  # if the driver still reaches the server, it replaces this worker


def _unpacked(pickled: bytes, default_dtype: DType) -> Replica:
    set_default_dtype(default_dtype)  # an actor is a new process, which would start with float32
    replica: Replica = cloudpickle.loads(pickled)
    return replica


def _ended(calls: Mapping[Any, Any]) -> list[Any]:
    return ray.wait(list(calls), num_returns=len(calls), timeout=0)[0] if calls else []


def _live_nodes() -> list[dict[str, Any]]:
    return sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"])


class _RemoteWorker:
    def __init__(self, card: int | None) -> None:
        if card is not None:  # CUDA reads this when it starts, which is when the model is unpickled
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[card] if visible else str(card)

    def run(
        self, number: int, plan: RunPlan, packed: PackedReplica, share: Share, server: Any, threads: int
    ) -> None:
        cpu.set_num_threads(min(threads, cpu.get_num_threads()))
        Worker(number, plan, packed(), share).run(_ActorLink(server))


class Actors:
    """The server is on the driver's node, so a checkpoint's path means the same to both."""

    def __init__(
        self,
        plan: RunPlan,
        replica: Replica,
        shares: Sequence[Share],
        *for_server: Any,
        address: str | None,
        options: Mapping[str, Any],
    ) -> None:
        self._plan = plan
        self._packed = self.pack(replica)
        self._resource = "GPU" if gpu_of(replica.owned) else "CPU"
        self._shares = shares
        self._for_server = for_server
        self._address = address
        self._options = options
        self._server: Any = None
        self._workers: dict[int, Any] = {}  # the latest actor of each number
        self._running: dict[Any, int] = {}  # their numbers, by the call that runs each
        self._starting: dict[Any, float] = {}  # when each is overdue, by a call that ends once it is placed
        self._deaths = Counter[tuple[int, int]]()
        self._step = 0
        self._owns_ray = False

    @staticmethod
    def pack(replica: Replica) -> PackedReplica:
        """Pickled apart, since arrays in Ray's store are read-only.

        It is copied first. Else a function that names the model might be imported there, with another.
        """
        return functools.partial(_unpacked, cloudpickle.dumps(replica.copy()), default_float())

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        self._connect()
        if self._options and self._resource == "GPU":
            cards = sum(int(node["Resources"].get("GPU", 0)) for node in _live_nodes())
            self._options = with_share_of_cards(self._options, self._plan.workers, cards)
        self._check_room()
        self._stored_replica = ray.put(self._packed)
        self._stored_shares = [ray.put(share.portable()) for share in self._shares]
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        calls = 4 * self._plan.workers + 4  # each worker waits in a call, and so may those that died
        server = ray.remote(_RemoteServer).options(
            num_cpus=0, scheduling_strategy=here, max_concurrency=calls, max_task_retries=_MOST_RETRIES
        )
        self._server = server.remote(self._plan, self._stored_replica, *self._for_server)
        for number in range(self._plan.workers):
            self._launch(number)

    def _connect(self) -> None:
        if ray.is_initialized():
            if self._address not in (None, "auto", ray.get_runtime_context().gcs_address):
                message = f"Ray is connected already, so address={self._address!r} is not used"
                warnings.warn(message, stacklevel=2)
            return
        self._owns_ray = True
        if self._address is None:
            cores = cpu.get_num_threads()
            ray.init("local", logging_level=logging.WARNING, num_cpus=cores, include_dashboard=False)
        else:
            ray.init(self._address, logging_level=logging.WARNING)

    def _check_room(self) -> None:
        """Ray would wait for ever. A cluster may still grow, but a Ray of our own cannot."""
        needs = reserved(self._options)
        if not needs:
            return
        room = sum(room_on(node["Resources"], needs) for node in _live_nodes())
        if room >= self._plan.workers:
            return
        message = (
            f"ParameterServer: Ray has room for {room} of the {self._plan.workers} workers, which each "
            f"reserve {needs}; lower ray_options or the number of workers"
        )
        if self._owns_ray and self._address is None:
            raise ValueError(message)
        warnings.warn(f"{message}. The run waits for more nodes", stacklevel=2)

    def _launch(self, number: int) -> None:
        """Workers are dealt over nodes and cards, and reserve none, so that a smaller cluster has room."""
        alive = _live_nodes()
        nodes = [node for node in alive if node["Resources"].get(self._resource)] or alive
        node = nodes[number % len(nodes)]
        sharers = len(range(number % len(nodes), self._plan.workers, len(nodes)))
        # Under a soft affinity, Ray puts an actor that reserves nothing on a random node.
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        options = dict(self._options or {"num_cpus": 0, "scheduling_strategy": place})
        threads = max(1, int(options.get("num_cpus") or node["Resources"].get("CPU", 1) // sharers))
        card = None
        if self._resource == "GPU" and not self._options and node["Resources"].get("GPU"):
            card = number // len(nodes) % int(node["Resources"]["GPU"])
        actor = self._workers[number] = ray.remote(_RemoteWorker).options(**options).remote(card)
        self._starting[actor.__ray_ready__.remote()] = time.monotonic() + _SECONDS_TO_START
        share = self._stored_shares[number]
        running = actor.run.remote(number, self._plan, self._stored_replica, share, self._server, threads)
        self._running[running] = number

    def call(self, method: str, *args: Any) -> Any:
        try:
            found = ray.get(getattr(self._server, method).remote(*args))
        except RayActorError as error:
            fate = "cannot be reached" if isinstance(error, ActorUnavailableError) else "died"
            raise ConnectionError(
                f"the parameter server {fate}; "
                "with checkpoint=, the same call goes on from the last checkpoint"
            ) from error
        self._step = getattr(found, "step", self._step)
        self._replace_the_dead()
        self._warn_of_the_unplaced()
        return found

    def _replace_the_dead(self) -> None:
        for ended in _ended(self._running):
            number = self._running.pop(ended)
            try:
                ray.get(ended)
            except RayTaskError:
                raise
            except RayError as error:
                ray.kill(self._workers[number])  # if it was only unreachable, it still runs
                self._deaths[number, self._step] += 1
                if self._deaths[number, self._step] > _MOST_DEATHS:
                    raise ConnectionError(
                        f"worker {number} keeps dying, with no step made: {error}"
                    ) from error
                self._launch(number)

    def _warn_of_the_unplaced(self) -> None:
        for placed in _ended(self._starting):
            del self._starting[placed]
        if any(deadline < time.monotonic() for deadline in self._starting.values()):
            count = len(self._starting)
            self._starting.clear()
            warnings.warn(
                f"ParameterServer: Ray has not started {count} of the workers in {_SECONDS_TO_START} s, and "
                f"the run still waits; compare ray_options={dict(self._options)} with `ray status`",
                stacklevel=2,
            )

    def __exit__(self, *_: object) -> None:
        try:
            for actor in [*self._workers.values(), self._server]:
                if actor is not None:
                    with contextlib.suppress(RayError):
                        ray.kill(actor)
        finally:
            if self._owns_ray:
                ray.shutdown()
