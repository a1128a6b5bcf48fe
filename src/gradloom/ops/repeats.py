"""Finding repeated indices, in time that depends on their number alone."""

from gradloom.codegen import Grid, Ref
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Type
from gradloom.ir.types import int64, uint64
from gradloom.ops.composite import compose, composite
from gradloom.ops.gather import take_p
from gradloom.ops.rules import no_slope, zeros_of
from gradloom.ops.sorting import argsort, searchsorted

_SLOTS_PER_INDEX = 4  # so that most searches end at their first slot
_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, for Fibonacci hashing


def _slots_type(indices: Type) -> Type:
    return Type((_SLOTS_PER_INDEX * indices.size,), int64)


def _by_sorting(indices: Tensor) -> list[Tensor]:
    order = argsort(indices)
    ends = searchsorted(bind(take_p, indices, order), indices, side="right")
    return [bind(take_p, order, ends - 1), zeros_of(_slots_type(indices.type)).copy()]


def _by_hashing(grid: Grid, indices: Ref, last: Ref, slots: Ref) -> None:
    """Linear probing, from the end. A slot holds the first position that came to it, or -1."""
    builder, (count,), (capacity,) = grid.builder, indices.shape, slots.shape
    for _ in grid.parallel((1,)):
        for empty in builder.range(0, capacity):
            slots[empty] = -1
        for done in builder.range(0, count):
            position = builder.index(count) - 1 - done
            index = indices[position]
            fraction = (index.astype(uint64) * _GOLDEN) >> 32
            slot = builder.variable(((fraction * builder.index(capacity).astype(uint64)) >> 32).astype(int64))
            found = builder.variable(position)
            with builder.loop() as loop:
                held = slots[slot.value]
                found.value = (held < 0).select(position, held)
                loop.leave_if(indices[found.value].equals(index))
                slot.value = (slot.value + 1 < capacity).select(slot.value + 1, 0)
            slots[slot.value] = found.value
            last[position] = found.value


# Its second result is only working memory for the kernel.
last_occurrence_p = composite(
    "last_occurrence",
    _by_sorting,
    lambda indices: [indices, _slots_type(indices)],
    kernel=_by_hashing,
    derivative=no_slope,
)


def last_occurrence(indices: Tensor) -> Tensor:
    """For each of a vector of int64 indices, the last position that holds the same."""
    return compose(last_occurrence_p, indices)[0]
