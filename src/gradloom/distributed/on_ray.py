"""The server and its workers as Ray's actors. A worker that dies is replaced."""

import contextlib
import functools
import logging
import math
import os
import time
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

from gradloom.backends import cpu
from gradloom.core.placement import gpu_of
from gradloom.distributed.protocol import Place, Push
from gradloom.distributed.replicas import Replica
from gradloom.distributed.server import Order, Parcel, Plan, Server
from gradloom.distributed.shares import Share
from gradloom.distributed.worker import Worker
from gradloom.formats.extras import require

require("ray", "ray", "backend='ray'")

import ray  # noqa: E402
from ray import cloudpickle  # noqa: E402
from ray.exceptions import RayActorError, RayError, RayTaskError  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

_MOST_DEATHS = 3  # of one worker, with no step of the run between them
_SECONDS_TO_START = 30


class _RemoteServer(Server):
    def __init__(self, plan: Plan, parcel: Parcel, *others: Any) -> None:
        cpu.set_num_threads(1)  # it shares its node with workers
        super().__init__(plan, parcel(), *others)


class _Link:
    stopped = False  # the actor is killed instead

    def __init__(self, server: Any) -> None:
        self._server = server

    def join(self, worker: int) -> Order | None:
        return _get(self._server.join.remote(worker))  # type: ignore[no-any-return]

    def latest(self) -> tuple[int, Parcel]:
        return _get(self._server.latest.remote())  # type: ignore[no-any-return]

    def push(self, push: Push) -> Order | None:
        return _get(self._server.push.remote(push))  # type: ignore[no-any-return]

    def finish(self, worker: int, place: Place) -> Order | None:
        return _get(self._server.finish.remote(worker, place))  # type: ignore[no-any-return]


def _get(reply: Any) -> Any:
    try:
        return ray.get(reply)
    except RayActorError as error:
        raise ConnectionError(
            "the parameter server died; with checkpoint=, the same call goes on from the last checkpoint"
        ) from error


def _ended(calls: Mapping[Any, Any]) -> list[Any]:
    return ray.wait(list(calls), num_returns=len(calls), timeout=0)[0] if calls else []


def _resources(options: Mapping[str, Any]) -> dict[str, float]:
    """What an actor with these options reserves, by the names that nodes use."""
    usual = {"CPU": options.get("num_cpus"), "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    asked = usual | (options.get("resources") or {})
    return {name: amount for name, amount in asked.items() if amount}


def _room_on(node: Mapping[str, float], needs: Mapping[str, float]) -> int:
    fitting = min(node.get(name, 0) / amount for name, amount in needs.items())
    return math.floor(round(fitting, 4))  # else 0.3 / 0.1 would be 2


class _RemoteWorker:
    def __init__(self, card: int | None) -> None:
        if card is not None:  # CUDA reads this when it starts, which is when the model is unpickled
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[card] if visible else str(card)

    def run(self, number: int, plan: Plan, parcel: Parcel, share: Share, server: Any, threads: int) -> None:
        cpu.set_num_threads(min(threads, cpu.get_num_threads()))
        Worker(number, plan, parcel(), share).run(_Link(server))


class Actors:
    """The server is on the driver's node, so a checkpoint's path means the same to both."""

    def __init__(
        self,
        plan: Plan,
        replica: Replica,
        shares: Sequence[Share],
        *for_server: Any,
        address: str | None,
        options: Mapping[str, Any],
    ) -> None:
        self._plan = plan
        self._parcel = self.pack(replica)
        self._resource = "GPU" if gpu_of(replica.owned) else "CPU"
        self._shares = shares
        self._for_server = for_server
        self._address = address
        self._options = options
        self._server: Any = None
        self._actors: list[Any] = []
        self._workers: dict[Any, int] = {}  # their numbers, by the call that runs each
        self._starting: dict[Any, float] = {}  # when each is overdue, by a call that ends once it is placed
        self._deaths = Counter[tuple[int, int]]()
        self._step = 0
        self._owns_ray = False

    @staticmethod
    def pack(replica: Replica) -> Parcel:
        """Pickled apart, since arrays in Ray's store are read-only.

        It is copied first. Else a function that names the model might be imported there, with another.
        """
        return functools.partial(cloudpickle.loads, cloudpickle.dumps(replica.copy()))

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        self._connect()
        self._check_room()
        self._stored_parcel = ray.put(self._parcel)
        self._stored_shares = [ray.put(share.portable()) for share in self._shares]
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        calls = 4 * self._plan.workers + 4  # each worker waits in a call, and so may those that died
        server = ray.remote(_RemoteServer).options(
            num_cpus=0, scheduling_strategy=here, max_concurrency=calls
        )
        self._server = server.remote(self._plan, self._stored_parcel, *self._for_server)
        self._actors.append(self._server)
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
        needs = _resources(self._options)
        if not needs:
            return
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(_room_on(node, needs) for node in nodes)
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
        alive = [node for node in ray.nodes() if node["Alive"]]
        nodes = (
            sorted((n for n in alive if n["Resources"].get(self._resource)), key=lambda n: n["NodeID"])
            or alive
        )
        node = nodes[number % len(nodes)]
        sharers = len(range(number % len(nodes), self._plan.workers, len(nodes)))
        # Under a soft affinity, Ray puts an actor that reserves nothing on a random node.
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        options = dict(self._options or {"num_cpus": 0, "scheduling_strategy": place})
        threads = max(1, int(options.get("num_cpus") or node["Resources"].get("CPU", 1) // sharers))
        cards = int(node["Resources"].get("GPU", 0)) if self._resource == "GPU" and not self._options else 0
        actor = (
            ray.remote(_RemoteWorker)
            .options(**options)
            .remote(number // len(nodes) % cards if cards else None)
        )
        self._actors.append(actor)
        self._starting[actor.__ray_ready__.remote()] = time.monotonic() + _SECONDS_TO_START
        share = self._stored_shares[number]
        running = actor.run.remote(number, self._plan, self._stored_parcel, share, self._server, threads)
        self._workers[running] = number

    def call(self, method: str, *args: Any) -> Any:
        found = _get(getattr(self._server, method).remote(*args))
        self._step = getattr(found, "step", self._step)
        self._replace_the_dead()
        self._warn_of_the_unplaced()
        return found

    def _replace_the_dead(self) -> None:
        for ended in _ended(self._workers):
            number = self._workers.pop(ended)
            try:
                ray.get(ended)
            except RayTaskError:
                raise
            except RayError as error:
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
            for actor in reversed(self._actors):
                with contextlib.suppress(RayError):
                    ray.kill(actor)
        finally:
            if self._owns_ray:
                ray.shutdown()
