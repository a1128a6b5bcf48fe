"""The processes that MPI has started, and the ways in which they talk.

Every exchange starts with a meeting, at which each rank says what it has come for. A rank that has failed, or
whose program has ended, comes to the next meeting and says so, and the others raise. Where that cannot be
done, the job is aborted. No call blocks, so Ctrl-C is heard, and every wait has a deadline.
"""

import atexit
import contextlib
import faulthandler
import functools
import itertools
import math
import os
import pickle
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradloom.formats.extras import require
from gradloom.ir import Array, cgroups

T = TypeVar("T")

TIMEOUT = 600.0  # seconds

_FAILED, _ENDED = "has failed", "has ended"
_SECONDS_OF_GRACE = 5.0  # that a rank which has failed waits for the others
_SECONDS_AWAKE, _SECONDS_ASLEEP = 0.1, 0.001
_MOST_ELEMENTS = 2**30  # before MPI 4, a count is a C int
_LAUNCHERS_COUNTS = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS")

_yield_core: Callable[[], None] = getattr(os, "sched_yield", functools.partial(time.sleep, 0))


class Message(NamedTuple):
    purpose: str
    contents: Any


class Ranks:
    """Its messages are pickles, which pass only between the processes of one job."""

    def __init__(self, mpi: Any, timeout: float) -> None:
        self.timeout = timeout
        self.failure_is_known = False  # to all ranks
        self._mpi = mpi
        # Apart from each other and from the user's, so that one kind of call is never matched with another.
        self._meetings, self._arrays = mpi.COMM_WORLD.Dup(), mpi.COMM_WORLD.Dup()
        self.rank: int = self._meetings.Get_rank()
        self.count: int = self._meetings.Get_size()
        self._is_cut_off = False
        self._process = os.getpid()
        if self.count > 1:
            atexit.register(self._leave)  # mpi4py finalises after this

    def gather(self, purpose: str, value: T) -> list[T]:
        """Every rank's value. `purpose` says what a rank is doing, as in "is validating"."""
        messages = self._meet(Message(purpose, value), self.timeout)
        if any(message.purpose != purpose for message in messages):
            self.failure_is_known = True
            raise _disagreement(messages)
        return [message.contents for message in messages]

    def from_first(self, value: Any) -> Any:
        """Rank 0's value. The others' are not used."""
        sent = pickle.dumps(value, pickle.HIGHEST_PROTOCOL) if self.rank == 0 else b""
        length = self.gather("is taking rank 0's state", len(sent))[0]
        data = np.frombuffer(sent, np.uint8) if self.rank == 0 else np.empty(length, np.uint8)
        self._in_pieces(data, self._arrays.Ibcast)
        return value if self.rank == 0 else pickle.loads(data.data)

    def add(self, flat: Array) -> None:
        """Sum in place. It must follow a meeting at which all have agreed on the size."""
        self._in_pieces(flat, lambda piece: self._arrays.Iallreduce(self._mpi.IN_PLACE, piece, self._mpi.SUM))

    def take_largest(self, flat: Array) -> None:
        self._in_pieces(flat, lambda piece: self._arrays.Iallreduce(self._mpi.IN_PLACE, piece, self._mpi.MAX))

    def own_cores(self) -> int:
        """Those that this rank may use, divided among the ranks that may use them too."""
        here = self._mpi.Get_processor_name()
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        places = self.gather("is starting", (here, allowed))
        sharers = sum(1 for machine, cores in places if machine == here and cores & allowed)
        return max(1, cgroups.available_cores() // sharers)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block raises on one rank, it raises on all."""
        self.failure_is_known = False
        try:
            yield
        except BaseException as error:
            if not self.failure_is_known:
                summary = f"{type(error).__name__}: {error}".removesuffix(": ")
                with contextlib.suppress(ConnectionError, TimeoutError):  # the job is then aborted at exit
                    self._meet(Message(_FAILED, (summary, traceback.format_exc())), _SECONDS_OF_GRACE)
                    self.failure_is_known = True
            raise
        self.gather("has finished", None)

    def _meet(self, message: Message, seconds: float) -> list[Message]:
        own = np.frombuffer(pickle.dumps(tuple(message)), np.uint8)
        lengths = np.empty(self.count, np.int64)
        with self._talking():
            self._wait(self._meetings.Iallgather(np.array([own.size], np.int64), lengths), seconds, True)
            data = np.empty(lengths.sum(), np.uint8)
            self._wait(self._meetings.Iallgatherv(own, (data, lengths.tolist())), self.timeout, False)
        bounds = itertools.pairwise([0, *lengths.cumsum().tolist()])
        return [Message(*pickle.loads(data.data[start:stop])) for start, stop in bounds]

    def _in_pieces(self, flat: Array, start: Callable[[Array], Any]) -> None:
        with self._talking():
            for first in range(0, flat.size, _MOST_ELEMENTS):
                self._wait(start(flat[first : first + _MOST_ELEMENTS]), self.timeout, False)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[None]:
        """MPI cannot cancel a collective call, so after one that was left unfinished there can be no more."""
        if self._is_cut_off:
            raise ConnectionError("AllReduce: an earlier error cut this rank off; start the job again")
        self._is_cut_off = True
        yield
        self._is_cut_off = False

    def _wait(self, request: Any, seconds: float, may_sleep: bool) -> None:
        """Data moves only while it is asked after, so a rank sleeps only until the others arrive."""
        self._request = request  # it keeps its buffers alive, even if this raises
        started = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - started
            if waited > seconds:
                raise TimeoutError(
                    f"AllReduce: rank {self.rank} has waited {seconds:g} s for the others; if one needs so "
                    "long, pass a larger timeout"
                )
            if may_sleep and waited > _SECONDS_AWAKE:
                time.sleep(_SECONDS_ASLEEP)
            else:
                _yield_core()

    def _leave(self) -> None:
        """Finalising waits for all ranks, so one that went straight there would leave the others waiting."""
        if os.getpid() != self._process or self._mpi.Is_finalized():
            return
        seconds = _SECONDS_OF_GRACE if hasattr(sys, "last_value") else math.inf  # an uncaught exception
        try:
            while any(other.purpose != _ENDED for other in self._meet(Message(_ENDED, None), seconds)):
                pass
        except BaseException:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
                sys.stderr.flush()
            time.sleep(_SECONDS_AWAKE)  # the launcher drops output that it has not yet passed on
            self._mpi.COMM_WORLD.Abort(1)


def _disagreement(messages: Sequence[Message]) -> Exception:
    purposes = [message.purpose for message in messages]
    if _FAILED in purposes:
        rank = purposes.index(_FAILED)
        summary, trace = messages[rank].contents
        error = ConnectionError(f"rank {rank} failed with {summary}")
        error.add_note(f"On rank {rank}:\n{trace.rstrip()}")
        return error
    if _ENDED in purposes:
        return ConnectionError(f"rank {purposes.index(_ENDED)} has ended its program, so none can go on")
    other = next(rank for rank, purpose in enumerate(purposes) if purpose != purposes[0])
    return ValueError(
        f"AllReduce: rank 0 {purposes[0]}, but rank {other} {purposes[other]}; call fit on every rank, with "
        "the same data, epochs and validation"
    )


_connected: Ranks | None = None


def launched_processes() -> int:
    """How many `mpiexec` or `srun` has started, this one among them."""
    return max(int(os.environ.get(name) or 1) for name in _LAUNCHERS_COUNTS)


def connect(timeout: float = TIMEOUT) -> Ranks:
    """This process's one connection. Every rank must make it."""
    global _connected
    if _connected is None:
        require("mpi4py", "mpi", "AllReduce")
        _connected = _wait_for_all_ranks_to_start(timeout)
    started = launched_processes()
    if _connected.count == 1 < started:  # each would train alone, and all would write
        raise ConnectionError(
            f"AllReduce: {started} processes were started, but MPI sees this one alone; use the mpiexec of "
            "the MPI library that mpi4py loads, or give srun that library's --mpi option"
        )
    _connected.timeout = timeout
    return _connected


def _wait_for_all_ranks_to_start(timeout: float) -> Ranks:
    """A launcher may overlook a process that ended before it started MPI, and the others would wait for it.

    They hold the GIL meanwhile, so only faulthandler's thread can end them.
    """
    faulthandler.dump_traceback_later(timeout, exit=True, file=2)
    try:
        return Ranks(import_module("mpi4py.MPI"), timeout)
    finally:
        faulthandler.cancel_dump_traceback_later()
