"""The server and its workers as threads of this process, which share its cores."""

import threading
from collections.abc import Sequence
from typing import Any, Self

from gradloom.backends import cpu
from gradloom.distributed.replicas import Replica
from gradloom.distributed.server import PackedReplica, RunPlan, Server
from gradloom.distributed.shares import Share
from gradloom.distributed.worker import Worker


class Threads:
    def __init__(self, plan: RunPlan, replica: Replica, shares: Sequence[Share], *for_server: Any) -> None:
        self._server = Server(plan, replica.copy(), *for_server)
        self._errors: list[BaseException] = []
        workers = [Worker(number, plan, replica.copy(), share) for number, share in enumerate(shares)]
        cores = max(1, cpu.get_num_threads() // plan.workers)
        self._threads = [
            threading.Thread(
                target=self._run, args=(worker, number, cores), name=f"gradloom-worker-{number}", daemon=True
            )
            for number, worker in enumerate(workers)
        ]

    @staticmethod
    def pack(replica: Replica) -> PackedReplica:
        return replica.copy().copy  # the first copy stays as it is while the driver goes on

    def _run(self, worker: Worker, number: int, cores: int) -> None:
        try:
            with cpu.own_threads(cores, number):
                worker.run(self._server)
        except BaseException as error:
            self._errors.append(error)

    def __enter__(self) -> Self:
        return self

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def call(self, method: str, *args: Any) -> Any:
        found = getattr(self._server, method)(*args)
        if self._errors:
            raise self._errors[0]
        return found

    def __exit__(self, *_: object) -> None:
        self._server.stop()
        for thread in self._threads:
            if thread.is_alive():
                thread.join()
