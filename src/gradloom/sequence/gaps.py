"""Running a user's function on rows, some of which are gaps, so that the gaps do not count."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.errors import user_line
from gradloom.core.tape import Tape
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace, state
from gradloom.ir import Value
from gradloom.ir.sizes import magnitude
from gradloom.ir.types import is_inexact
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.gaps import skipping
from gradloom.ops.gather import take_p
from gradloom.sequence.row_axes import RowAxes

# For a batch with no frame at all. Logarithms, quotients, roots and logits are finite there.
_HARMLESS = 0.5


def filled(real: Tensor, rows: Tensor, source: Tensor) -> Tensor:
    """`rows` with the one numbered `source` in every gap.

    A gap's cotangent is zero, but a matrix product turns zero times log(0) into NaN. What a function makes of
    a real frame is as finite as the answer itself.
    """
    copy = bind(take_p, rows.detach(), source)
    if is_inexact(rows.dtype):
        copy = where(bind(take_p, real, source), copy, _HARMLESS)
    return where(real.reshape((rows.shape[0], *[1] * (rows.ndim - 1))), rows, copy)


class RowWatcher:
    """While it is active, reductions and products along the rows of what it watches skip the gaps."""

    def __init__(self, name: str, trace: Trace, real: Tensor) -> None:
        self._name, self._trace, self._real = name, trace, real
        self._axes, self._followed = RowAxes(real.size), len(trace.nodes)

    @property
    def has_masked(self) -> bool:
        return bool(self._axes.masked)

    def watch(self, tensors: Iterable[Tensor]) -> None:
        """Each of `tensors` is no view, and has the rows along its first axis."""
        for tensor in tensors:
            self._axes.start(tensor._value())
        self._followed = len(self._trace.nodes)

    def _value(self, x: Tensor) -> Value:
        """The value of `x`, with all that led to it followed."""
        value, nodes = x._value(), self._trace.nodes
        self._axes.follow(nodes[self._followed :])
        self._followed = len(nodes)
        return value

    def real_places(self, x: Tensor, axes: Sequence[int]) -> Tensor | None:
        if state.trace is not self._trace:  # in a branch or a loop, which `check` looks into
            return None
        flags = None
        for stride in sorted(self._axes[self._value(x)].strides, key=magnitude):
            found = self._axes.locate(x.shape, stride)
            if found is None or found[0] not in axes:
                continue
            axis, run = found
            counted = self._real | ~self._real.any()  # the mean or maximum of no rows would not be finite
            own = bind(take_p, counted, iota(x.shape[axis]) // run % counted.size)
            own = own.reshape((own.size, *[1] * (x.ndim - axis - 1)))
            flags = own if flags is None else flags & own
        return flags

    def masked(self, x: Tensor, axes: Sequence[int], neutral: Any) -> Tensor:
        flags = self.real_places(x, axes)
        if flags is None:
            return x
        result = where(flags, x, as_tensor(neutral, x.dtype))
        self._axes.masked.add(result._value())
        return result

    def check(self, results: Iterable[Tensor]) -> None:
        """Warn if gaps may have reached the real rows of `results`."""
        for result in results:
            value = self._value(result)
            strides, mixer = self._axes[value]
            if mixer is None and not strides <= self._axes.first_axis(value).strides:
                mixer = "a change of shape"
            if mixer is not None:
                warnings.warn(
                    f"{self._name}: the function mixes rows, in {mixer}, so the gaps between sequences may "
                    "count in its result. Along time, use the functions of gl.sequence, or padded()."
                    + user_line(),
                    stacklevel=3,
                )
                return


class _WholeTape(Tape):
    def forget(self, start: int) -> None:
        """The nodes of a gradient are kept, for the rows are followed through them too."""


@contextmanager
def _recording() -> Iterator[Trace]:
    if state.trace is not None:
        yield state.trace
        return
    tape = _WholeTape(outlived=False)
    try:
        with tape.active():
            yield tape
    finally:
        tape.close()


@contextmanager
def watching_rows(name: str, real: Tensor) -> Iterator[RowWatcher]:
    """`real` has a flag for each row. Outside a trace the ops are recorded on a tape, to be followed."""
    with _recording() as trace:
        watcher = RowWatcher(name, trace, real)
        with skipping(watcher):
            yield watcher
