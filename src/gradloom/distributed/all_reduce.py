"""`AllReduce`: every rank of an MPI job runs `fit`'s own loop, and they keep each other in step."""

import contextlib
import math
import warnings
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gradloom import random
from gradloom.backends import cpu
from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.data.batching import Batches
from gradloom.distributed.dealing import dealt
from gradloom.distributed.joint_step import JointStep
from gradloom.distributed.ranks import TIMEOUT, Ranks, connect
from gradloom.training.callbacks import Run
from gradloom.training.learner import Learner
from gradloom.training.scoring import Means
from gradloom.training.team import Step, Team

T = TypeVar("T")

_ROWS_COMPARED = 16


class AllReduce:
    """Trains on all processes that `mpiexec` or `srun` has started, as the `strategy` of `gl.fit`.

    Every rank makes the same call, on the same data. It starts from rank 0's model, and takes rows `rank`,
    `rank + ranks`, … of each step, which has `batch_size` rows for each rank. A rank that has waited
    `timeout` seconds for the others ends the job.
    """

    def __init__(self, *, timeout: float = TIMEOUT) -> None:
        if not 0 < timeout < math.inf:
            raise ValueError(f"AllReduce: expected a finite timeout above zero, in seconds, got {timeout!r}")
        self.timeout = timeout
        self._ranks = connect(timeout)

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self._ranks.rank

    @property
    def ranks(self) -> int:
        """How many processes there are."""
        return self._ranks.count

    def team_for(self, learner: Learner) -> tuple[Team, Step]:
        """What `gl.fit` calls."""
        self._ranks.timeout = self.timeout
        return RankTeam(self._ranks, learner), JointStep(self._ranks, learner)


class Standing(NamedTuple):
    """What a rank tells the others after its callbacks."""

    stopped: bool
    interrupted: bool
    generator: list[int]
    shapes: str | None  # its usual ones, if they have changed


class RankTeam(Team):
    def __init__(self, ranks: Ranks, learner: Learner) -> None:
        self.is_first = ranks.rank == 0
        self._ranks, self._learner = ranks, learner
        self._heard_interrupt = False
        # A rank's batches may have other shapes than rank 0's, and must get the same code after a resume.
        self._shapes = ["{}"] * ranks.count

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with self._ranks.together(), cpu.own_threads(min(cpu.get_num_threads(), self._ranks.own_cores()), 0):
            yield

    def interrupt(self) -> None:
        self._heard_interrupt = True

    def from_first(self, value: T) -> T:
        first: T = self._ranks.from_first(value)
        return first

    def share(self, batches: Batches) -> Batches:
        names = ("rows", "batch_size", "count", "shuffle", "seed")
        own = {name: getattr(batches, name) for name in names}
        everyone = self._ranks.gather("is dealing out data", (own, _sample_checksum(batches)))
        first, first_sample = everyone[0]
        for rank, (settings, _) in enumerate(everyone):
            if name := next((name for name in names if settings[name] != first[name]), None):
                raise ValueError(
                    f"AllReduce: expected the same data on every rank, got {name} {first[name]} on rank 0 "
                    f"and {settings[name]} on rank {rank}; give each all of it, and it takes its own rows"
                )
        if self.is_first and any(sample != first_sample for _, sample in everyone):
            warnings.warn(
                "AllReduce: the ranks were given different arrays, and each uses only a part of its own; "
                "call gl.seed before the data is drawn or split",
                stacklevel=3,
            )
        return dealt(batches, self._ranks.rank, self._ranks.count)

    def total(self, means: Means) -> Means:
        return Means.of_all(self._ranks.gather("is validating", means))

    def agree(self, run: Run) -> None:
        shapes = self._learner.usual_shapes()
        news = None if shapes == self._shapes[self._ranks.rank] else shapes
        own = Standing(run.stopped, self._heard_interrupt, random.get_state().tolist(), news)
        everyone = self._ranks.gather("has run its callbacks", own)
        run.stopped = any(other.stopped for other in everyone)
        self.interrupted = any(other.interrupted for other in everyone)
        self._shapes = [other.shapes or known for other, known in zip(everyone, self._shapes, strict=True)]
        if own.generator != everyone[0].generator:
            random.set_state(np.array(everyone[0].generator, np.uint64))

    def align(self, run: Run) -> None:
        self.agree(run)
        state = self._learner.state_dict()
        del state["usual_shapes"]
        checksums = self._ranks.gather("is comparing models", _checksum(state))
        if len(set(checksums)) == 1:
            return
        state = self._ranks.from_first(state)
        if checksums[self._ranks.rank] != checksums[0]:
            try:
                self._learner.load_state_dict(state)
            except (ValueError, KeyError) as error:
                raise ValueError(
                    f"AllReduce: rank {self._ranks.rank} cannot take rank 0's state: {error}. Build the same "
                    "model and optimiser on every rank"
                ) from None

    def arrangement(self) -> dict[str, Any]:
        return {"ranks": self._ranks.count}

    def state_dict(self) -> dict[str, Any]:
        return {"rank_shapes": self._shapes}

    def own_state(self, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        saved = checkpoint.get("rank_shapes", [])
        is_same_team = len(saved) == self._ranks.count
        return {**checkpoint, "usual_shapes": saved[self._ranks.rank] if is_same_team else "{}"}


def _checksum(nesting: Any) -> int:
    total = 0
    for leaf in tree.leaves(nesting):
        if isinstance(leaf, Tensor | np.ndarray):
            total = zlib.crc32(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data, total)
        else:
            total = zlib.crc32(repr(leaf).encode(), total)
    return total


def _sample_checksum(batches: Batches) -> int:
    """Of a few rows of the arrays in memory. Reading other kinds of data might draw random numbers."""
    if not batches.rows:
        return 0
    stride = max(1, batches.rows // _ROWS_COMPARED)
    columns = [x for x in tree.leaves(batches.data) if isinstance(x, np.ndarray) and x.dtype.kind in "biufc"]
    return _checksum([column[::stride] for column in columns])
