"""Placing sequences in streams."""

import bisect
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradloom.core.convert import is_number_list, promote
from gradloom.core.dispatch import bind, constant
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Type
from gradloom.ir.devices import CUDA
from gradloom.ir.types import check_fits, int64
from gradloom.ops.creation import operand
from gradloom.ops.gather import take_p
from gradloom.ops.manipulation import concat
from gradloom.ops.rules import zeros_of
from gradloom.sequence.packed import Packed, Placement


def pack(sequences: Iterable[TensorLike], streams: int | None = None, steps: int | None = None) -> Packed:
    """Put each sequence, in order, into the first stream that has room for it.

    Given one size, the other grows to fit. Given neither, both are rounded up, so that batches of similar
    sequences have few shapes and compile few times.
    """
    parts = _as_tensors(sequences)
    lengths = [len(part) for part in parts]
    streams, steps = _sizes(
        lengths, *(size if size is None else operator.index(size) for size in (streams, steps))
    )
    check_fits(16 * steps * streams, "pack")
    stream, begin = np.array(_first_fit(lengths, steps), int64).T
    end, owners = begin + lengths, np.repeat(np.arange(len(parts)), lengths)
    frames = np.arange(len(owners))
    places = frames + np.repeat(end - np.cumsum(lengths), lengths), stream[owners]
    ids, sources = np.full((steps, streams), -1, int64), np.full((steps, streams), len(frames), int64)
    ids[places], sources[places] = owners, frames
    real = [part for part in parts if len(part)] or parts[:1]
    table = concat([*real, zeros_of(Type((1, *real[0].shape[1:]), real[0].dtype))])
    placement = Placement(
        *(constant(array.copy()) for array in (ids, stream, begin, end, np.flatnonzero(ids >= 0)))
    )
    packed = Packed(bind(take_p, table, constant(sources)), placement)
    return packed.to_device(CUDA) if packed.device == CUDA else packed


def _as_tensors(sequences: Iterable[TensorLike]) -> list[Tensor]:
    given: list[Any] = [x if is_number_list(x) else operand(x) for x in sequences]
    tensors = [x for x in given if isinstance(x, Tensor) and x.size]
    # A list of numbers takes the dtype of the tensors beside it.
    by_dtype = {x.dtype: x for x in tensors}.values()
    parts = [x if isinstance(x, Tensor) else promote(x, *by_dtype)[0] for x in given]
    frames = list(
        dict.fromkeys(part.shape[1:] if part.ndim else "a scalar" for part in parts if part.shape[:1] != (0,))
    )
    if not parts or len(frames) > 1 or "a scalar" in frames:
        raise ValueError(
            f"pack: expected one or more sequences whose frames have one shape, got {frames or 'none'}; "
            "time is the first axis of each"
        )
    return parts


def _first_fit(lengths: Sequence[int], steps: int) -> list[tuple[int, int]]:
    """Each sequence's stream and first step. A tree of the most room below each node finds the stream."""
    leaves = 1 << (len(lengths) - 1).bit_length()
    room, places = [steps] * (2 * leaves), []
    for length in lengths:
        node = 1
        while node < leaves:
            node = 2 * node if room[2 * node] >= length else 2 * node + 1
        places.append((node - leaves, steps - room[node]) if length else (0, 0))
        room[node] -= length
        while node := node // 2:
            room[node] = max(room[2 * node], room[2 * node + 1])
    return places


def _streams_needed(lengths: Sequence[int], steps: int) -> int:
    return 1 + max(stream for stream, _ in _first_fit(lengths, steps))


def _sizes(lengths: Sequence[int], streams: int | None, steps: int | None) -> tuple[int, int]:
    longest = max(1, *lengths)
    if any(size is not None and size < 1 for size in (streams, steps)):
        raise ValueError(f"pack: expected sizes of at least 1, got streams={streams} and steps={steps}")
    if steps is None and streams is None:
        return _rounded_sizes(lengths)
    if steps is None:
        assert streams is not None
        # A stream with no room for a sequence is nearly full, so the last of these is sure to fit.
        tries = range(max(longest, -(-sum(lengths) // streams)), sum(lengths) // streams + longest + 1)
        fits = bisect.bisect_left(tries, True, key=lambda count: _streams_needed(lengths, count) <= streams)
        return streams, tries[fits]
    if longest > steps:
        raise ValueError(
            f"pack: a sequence of {longest} frames does not fit in steps={steps}; leave steps out, "
            "and cut the result with windows() if you want"
        )
    needed = _streams_needed(lengths, steps)
    if streams is not None and needed > streams:
        raise ValueError(
            f"pack: with steps={steps} these sequences need {needed} streams, got streams={streams}; "
            "leave one size out, and it grows to fit"
        )
    return streams or needed, steps


def _power_of_two_from(count: int) -> int:
    return 1 << (max(count, 1) - 1).bit_length()


def _rounded_sizes(lengths: Sequence[int]) -> tuple[int, int]:
    """Powers of two, with a size between each pair where there are many streams."""
    # The mean varies less from batch to batch than the longest does, so it sets a floor.
    steps = _power_of_two_from(
        max(*lengths, 2 * sum(lengths) // len(lengths)) if len(lengths) > 1 else lengths[0]
    )
    needed = max(_streams_needed(lengths, steps), min(4, len(lengths)))
    streams = _power_of_two_from(needed)
    return streams * 3 // 4 if streams >= 32 and streams * 3 // 4 >= needed else streams, steps
