"""Means over the labels that are not ignored. Their counts let `fit` and `evaluate` weigh each batch."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace, state


class _Collector(threading.local):
    counts: list[Tensor] | None = None
    trace: Trace | None = None


_collector = _Collector()


def divisor_of_mean(count: Tensor) -> Tensor:
    # A count from inside a branch, a loop or `vmap` has no value outside it.
    if _collector.counts is not None and _collector.trace is state.trace:
        _collector.counts.append(count)
    return count


@contextmanager
def collecting_counts() -> Iterator[list[Tensor]]:
    """A list that gets each `divisor_of_mean` which this thread takes in the block."""
    outer = _collector.counts, _collector.trace
    counts: list[Tensor] = []
    _collector.counts, _collector.trace = counts, state.trace
    try:
        yield counts
    finally:
        _collector.counts, _collector.trace = outer
