"""The server and its workers as Ray's actors. A worker that dies is replaced."""

import contextlib
import logging
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, Self

from gradloom.backends import cpu
from gradloom.distributed.protocol import Place, Push
from gradloom.distributed.replicas import Replica
from gradloom.distributed.server import Order, Plan, Server
from gradloom.distributed.shares import Share
from gradloom.distributed.worker import Worker
from gradloom.formats.extras import require

require("ray", "ray", "backend='ray'")

import ray  # noqa: E402
from ray import cloudpickle  # noqa: E402
from ray.exceptions import RayActorError, RayError, RayTaskError  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

_MOST_DEATHS = 3  # of one worker, with no step of the run between them


class _RemoteServer(Server):
    def __init__(self, plan: Plan, replica: bytes, *others: Any) -> None:
        cpu.set_num_threads(1)  # it shares its node with workers
        super().__init__(plan, cloudpickle.loads(replica), *others)


class _Link:
    stopped = False  # the actor is killed instead

    def __init__(self, server: Any) -> None:
        self._server = server

    def join(self, worker: int) -> Order | None:
        return _get(self._server.join.remote(worker))  # type: ignore[no-any-return]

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


class _RemoteWorker:
    def run(self, number: int, plan: Plan, replica: bytes, share: Share, server: Any, threads: int) -> None:
        cpu.set_num_threads(min(threads, cpu.get_num_threads()))
        Worker(number, plan, cloudpickle.loads(replica), share).run(_Link(server))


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
        self._plan, self._shares, self._for_server, self._address, self._options = (
            plan,
            shares,
            for_server,
            address,
            options,
        )
        # Pickled apart, since arrays in Ray's store are read-only.
        self._replica = cloudpickle.dumps(replica)
        self._server: Any = None
        self._workers: dict[Any, int] = {}  # their numbers, by the call that runs each
        self._actors, self._deaths, self._step, self._owns_ray = (
            list[Any](),
            Counter[tuple[int, int]](),
            0,
            False,
        )

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        if not ray.is_initialized():
            self._owns_ray = True
            local = (
                {"num_cpus": cpu.get_num_threads(), "include_dashboard": False}
                if self._address is None
                else {}
            )
            ray.init(self._address or "local", logging_level=logging.WARNING, **local)
        elif self._address not in (None, "auto", ray.get_runtime_context().gcs_address):
            warnings.warn(f"Ray is connected already, so address={self._address!r} is not used", stacklevel=2)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        # Each worker waits in a call, and so may those that died.
        options = {"num_cpus": 0, "scheduling_strategy": here, "max_concurrency": 4 * self._plan.workers + 4}
        self._stored = ray.put(self._replica), [ray.put(share.portable()) for share in self._shares]
        self._server = (
            ray.remote(_RemoteServer)
            .options(**options)
            .remote(self._plan, self._stored[0], *self._for_server)
        )
        self._actors.append(self._server)
        for number in range(self._plan.workers):
            self._launch(number)

    def _launch(self, number: int) -> None:
        """Workers are dealt over the nodes, and reserve no cores, so that a smaller cluster has room."""
        alive = [node for node in ray.nodes() if node["Alive"]]
        nodes = sorted((n for n in alive if n["Resources"].get("CPU")), key=lambda n: n["NodeID"]) or alive
        node, sharers = (
            nodes[number % len(nodes)],
            len(range(number % len(nodes), self._plan.workers, len(nodes))),
        )
        place = NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
        options = dict(self._options or {"num_cpus": 0, "scheduling_strategy": place})
        threads = max(1, int(options.get("num_cpus") or node["Resources"].get("CPU", 1) // sharers))
        self._actors.append(actor := ray.remote(_RemoteWorker).options(**options).remote())
        replica, shares = self._stored
        self._workers[
            actor.run.remote(number, self._plan, replica, shares[number], self._server, threads)
        ] = number

    def call(self, method: str, *args: Any) -> Any:
        found = _get(getattr(self._server, method).remote(*args))
        self._step = getattr(found, "step", self._step)
        for ended in (
            ray.wait(list(self._workers), num_returns=len(self._workers), timeout=0)[0]
            if self._workers
            else ()
        ):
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
        return found

    def __exit__(self, *_: object) -> None:
        try:
            for actor in reversed(self._actors):
                with contextlib.suppress(RayError):
                    ray.kill(actor)
        finally:
            if self._owns_ray:
                ray.shutdown()
