"""One row for each sequence, in their given order, and back. A sequence with no frames gives zeros."""

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.types import accumulator_dtype, is_inexact, kind_of, total_dtype
from gradloom.ops.arithmetic import maximum
from gradloom.ops.creation import device_for, stop_gradient, zeros
from gradloom.ops.elementary import exp
from gradloom.ops.elementwise import where
from gradloom.ops.gather import scatter_add_p, take_p
from gradloom.ops.logic import isfinite, isnan
from gradloom.sequence.packed import Packed, as_packed, by_frame, masked
from gradloom.sequence.recurrence import recur


def _frames_at(packed: Packed, steps: Tensor) -> Tensor:
    return masked(
        packed.lengths > 0, bind(take_p, packed.rows, steps * packed.streams + packed.placement.stream)
    )


def first(packed: Packed) -> Tensor:
    return _frames_at(packed, as_packed("first", packed).placement.visible()[0])


def last(packed: Packed) -> Tensor:
    return _frames_at(packed, as_packed("last", packed).placement.visible()[1] - 1)


def _wide_sum(packed: Packed) -> Tensor:
    frames = masked(packed.mask, packed.data).astype(accumulator_dtype(total_dtype(packed.dtype)))
    totals = zeros((packed.sequences, *frames.shape[2:]), frames.dtype, device=device_for(frames))
    return bind(scatter_add_p, totals, packed.placement.ids, frames)


def sum(packed: Packed) -> Tensor:
    return _wide_sum(as_packed("sum", packed)).astype(total_dtype(packed.dtype))


def mean(packed: Packed) -> Tensor:
    totals = _wide_sum(as_packed("mean", packed))
    means = totals / by_frame(packed.lengths.clip(1), totals).astype(totals.dtype)
    return as_tensor(means, packed.dtype if is_inexact(packed.dtype) else None)


def spread(packed: Packed, rows: TensorLike) -> Packed:
    """Sequences like `packed` in which every frame is its own sequence's row."""
    rows = as_tensor(rows)
    if rows.shape[:1] != (as_packed("spread", packed).sequences,):
        raise ValueError(
            f"spread: expected a row for each of {len(packed)} sequences, got shape {rows.shape}"
        )
    return packed.with_data(packed.placement.per_frame(rows))


def _largest(packed: Packed) -> Tensor:
    def step(best: Tensor, x: Tensor) -> tuple[Tensor, None]:
        return maximum(best, x), None

    frames = stop_gradient(packed)
    # With an axis of their own, even scalar frames make a row for each sequence.
    largest: Tensor = recur(step, first(frames)[:, None], frames.map_frames(lambda rows: rows[:, None]))[0]
    return largest[:, 0]


def max(packed: Packed) -> Tensor:
    """Ties share the gradient."""
    largest = _largest(as_packed("max", packed))
    if kind_of(packed.dtype) != "f":
        return largest
    winners = packed.map_frames(lambda x, best: (x == best) | isnan(x), spread(packed, largest))
    # The winners' mean carries the gradient. Taken from the largest, it neither rounds nor overflows.
    shift = where(isfinite(largest), largest, 0)
    offsets = (packed - spread(packed, shift)).map_frames(lambda x, wins: where(wins, x, 0), winners)
    return shift + sum(offsets) / sum(winners).clip(1)


@rounds_once
def softmax(packed: Packed) -> Packed:
    """Along each sequence, as attention over its frames needs."""
    scores = Packed(promote(as_packed("softmax", packed).data, floating=True)[0], packed.placement)
    weights = (scores - spread(packed, _largest(scores))).map_frames(exp)
    return weights / spread(packed, sum(weights))
