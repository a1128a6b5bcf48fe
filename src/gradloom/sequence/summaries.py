"""One frame for each sequence, in their given order. A sequence with no frames gives zeros."""

from gradloom.core.convert import promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir.types import accumulator_dtype, total_dtype
from gradloom.ops.creation import zeros
from gradloom.ops.gather import scatter_add_p, take_p
from gradloom.sequence.packed import Packed, as_packed, by_frame, masked


def _frames_at(packed: Packed, steps: Tensor) -> Tensor:
    return masked(
        packed.lengths > 0, bind(take_p, packed.rows, steps * packed.streams + packed.placement.stream)
    )


def first(packed: Packed) -> Tensor:
    return _frames_at(packed, as_packed("first", packed).placement.visible()[0])


def last(packed: Packed) -> Tensor:
    return _frames_at(packed, as_packed("last", packed).placement.visible()[1] - 1)


def sum(packed: Packed) -> Tensor:
    dtype = total_dtype(as_packed("sum", packed).dtype)
    frames = masked(packed.mask, packed.data).astype(accumulator_dtype(dtype))
    totals = zeros((len(packed), *frames.shape[2:]), frames.dtype)
    return bind(scatter_add_p, totals, packed.placement.ids, frames).astype(dtype)


def mean(packed: Packed) -> Tensor:
    (totals,) = promote(sum(as_packed("mean", packed)), floating=True)
    return totals / by_frame(packed.lengths.clip(1), totals)
