"""One step of all ranks, which is that of one process on all their rows."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom import random
from gradloom.core.parameter import Buffer
from gradloom.data.batching import weight_of
from gradloom.distributed.flat import FlatGradients, parameter_types
from gradloom.distributed.ranks import Ranks
from gradloom.distributed.replicas import buffers_of
from gradloom.ir import Array
from gradloom.ir.types import is_inexact
from gradloom.training.learner import Learner
from gradloom.training.scoring import Means

_BETWEEN_SEEDS = 0x9E3779B97F4A7C15  # far from the seeds that people choose for their next run


class Contribution(NamedTuple):
    """What a rank tells the others before they add their gradients."""

    means: Means
    signature: int  # of its parameters
    draws: int  # its generator's counter
    written: list[str]  # the buffers that its batch changed


class JointStep:
    def __init__(self, ranks: Ranks, learner: Learner) -> None:
        self._ranks, self._learner = ranks, learner
        self._flat: FlatGradients | None = None

    def __call__(self, batch: Any, means: Means) -> dict[str, float] | None:
        ranks, model = self._ranks, self._learner.model
        if self._flat is None or self._flat.types != parameter_types(model):
            self._flat = FlatGradients(self._learner)
        flat, buffers = self._flat, buffers_of(model)
        seed, draws = random.get_state().tolist()
        # The ranks share a generator, for the order of the rows, but each needs its own dropout.
        _set_generator(seed + ranks.rank * _BETWEEN_SEEDS, draws)
        try:
            own = _contribution(flat, buffers, batch)
            everyone = ranks.gather("is taking a step", own)
            draws = max(other.draws for other in everyone)
        finally:
            _set_generator(seed, draws)
        _check_alike(everyone)
        joint = Means.of_all(other.means for other in everyone)
        if not joint.rows:
            return None
        # Usually all have the most labels, and nothing is scaled until the update reads it.
        most = max(other.means.labels for other in everyone)
        flat.scale(own.means.labels / most if most else 0)
        for buffer in flat.buffers:
            ranks.add(buffer)
        flat.apply(most / joint.labels if most else 0.0)
        written = {name for other in everyone for name in other.written}
        _blend(ranks, [buffers[name] for name in sorted(written)], own.means.rows / joint.rows)
        means.merge(joint)
        return joint.scores()


def _set_generator(seed: int, draws: int) -> None:
    random.set_state(np.array([seed % 2**64, draws], np.uint64))


def _contribution(flat: FlatGradients, buffers: Mapping[str, Buffer], batch: Any) -> Contribution:
    means, written = Means(), []
    if weight_of(batch):
        before = {name: np.asarray(buffer).tobytes() for name, buffer in buffers.items()}
        means.add(flat.compute(batch), batch)
        written = [name for name, buffer in buffers.items() if np.asarray(buffer).tobytes() != before[name]]
    return Contribution(means, flat.signature, random.get_state().tolist()[1], written)


def _check_alike(everyone: Sequence[Contribution]) -> None:
    for rank, other in enumerate(everyone):
        if other.signature != everyone[0].signature:
            raise ValueError(
                f"AllReduce: rank {rank} trains other parameters than rank 0; freeze, resize and convert "
                "them alike on every rank"
            )


def _blend(ranks: Ranks, buffers: Sequence[Buffer], share: float) -> None:
    """Statistics are averaged by the ranks' rows, and a count is the largest."""
    if statistics := [buffer for buffer in buffers if is_inexact(buffer.dtype)]:
        is_complex = any(buffer.dtype.kind == "c" for buffer in statistics)
        flat = _joined(statistics, np.complex128 if is_complex else np.float64)
        flat = flat * share if share else np.zeros_like(flat)
        ranks.add(flat)
        _write(statistics, flat)
    if counts := [buffer for buffer in buffers if not is_inexact(buffer.dtype)]:
        flat = _joined(counts, np.int64)
        ranks.take_largest(flat)
        _write(counts, flat)


def _joined(buffers: Sequence[Buffer], dtype: type) -> Array:
    return np.concat([np.asarray(buffer).astype(dtype).ravel() for buffer in buffers])


def _write(buffers: Sequence[Buffer], flat: Array) -> None:
    ends = np.cumsum([buffer.size for buffer in buffers])
    for buffer, part in zip(buffers, np.split(flat, ends[:-1]), strict=True):
        values = part if buffer.dtype.kind == "c" else part.real
        buffer[...] = values.astype(buffer.dtype).reshape(buffer.shape)
