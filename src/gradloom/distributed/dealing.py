"""Dealing each step's examples over the ranks."""

import copy
import itertools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.data.batching import Batches
from gradloom.data.shuffling import Shuffle

# For a rank that a short last step leaves out. It must still take part.
_NO_ROWS = (np.empty(0),)


def dealt(whole: Batches, rank: int, ranks: int) -> Batches:
    """Every rank gets as many batches. Together, theirs are those of a `batch_size` so many times larger."""
    if whole.rows is not None:
        return _DealtRows(whole, rank, ranks)
    own = copy.copy(whole)
    own.data = _DealtBatches(whole.data, rank, ranks)
    own.count = None if whole.count is None else (whole.count + ranks - 1) // ranks
    return own


class _DealtRows(Batches):
    def __init__(self, whole: Batches, rank: int, ranks: int) -> None:
        assert whole.batch_size is not None
        joint = whole.batch_size * ranks
        super().__init__(
            whole.data,
            joint,
            whole.dtype,
            whole.shuffle,
            whole.drop_last,
            seed=whole.seed,
            prefetch=whole.prefetch,
        )
        if self.rows and not self.count:
            raise ValueError(
                f"drop_last leaves no step of {ranks} batches of {whole.batch_size} among {self.rows} "
                "examples; lower the batch_size, or leave drop_last out"
            )
        self.device = whole.device
        self._rank, self._ranks = rank, ranks

    def _cut(self, rows: int, order: Shuffle | None, start: int) -> Iterator[Any]:
        assert self.batch_size is not None and self.count is not None
        for step in range(start, self.count):
            own = np.arange(step * self.batch_size, min((step + 1) * self.batch_size, rows))
            own = own[self._rank :: self._ranks]
            if own.size:
                yield tree.map(operator.itemgetter(own if order is None else order(own)), self.data)
            else:
                yield _NO_ROWS


@dataclass(frozen=True)
class _DealtBatches:
    batches: Iterable[Any]
    rank: int
    ranks: int

    def __iter__(self) -> Iterator[Any]:
        remaining = iter(self.batches)
        while group := list(itertools.islice(remaining, self.ranks)):
            yield group[self.rank] if self.rank < len(group) else _NO_ROWS
