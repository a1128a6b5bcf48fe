"""Leaving the gaps between packed sequences out of reductions and products that run along their rows."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from gradloom.core.tensor import Tensor


class Gaps(Protocol):
    """Knows which axes of which tensors run along rows, some of which are gaps."""

    def real_places(self, x: Tensor, axes: Sequence[int]) -> Tensor | None:
        """Flags that broadcast to `x`, false in the gaps along `axes`; None if those axes have no gaps."""

    def masked(self, x: Tensor, axes: Sequence[int], neutral: Any) -> Tensor:
        """`x` with `neutral` in the gaps along `axes`."""


class _Active(threading.local):
    gaps: Gaps | None = None


_active = _Active()


@contextmanager
def skipping(gaps: Gaps) -> Iterator[None]:
    outer, _active.gaps = _active.gaps, gaps
    try:
        yield
    finally:
        _active.gaps = outer


def has_gaps() -> bool:
    return _active.gaps is not None


def real_places(x: Tensor, axes: Sequence[int]) -> Tensor | None:
    return None if _active.gaps is None else _active.gaps.real_places(x, axes)


def without_gaps(x: Tensor, axes: Sequence[int], neutral: Any) -> Tensor:
    return x if _active.gaps is None else _active.gaps.masked(x, axes, neutral)
