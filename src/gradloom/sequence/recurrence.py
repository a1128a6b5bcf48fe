"""Running a cell over packed sequences."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.gather import refuse, take_p
from gradloom.ops.manipulation import broadcast_to
from gradloom.sequence.gaps import filled, watching_rows
from gradloom.sequence.packed import as_packed, by_frame
from gradloom.transforms.control import scan


def recur(
    step: Callable[[Any, Any], tuple[Any, Any]], init: Any, packed: Any, reverse: bool = False
) -> tuple[Any, Any]:
    """`scan` each sequence from `init`, and give each one's last state and the packed ys.

    `state, y = step(state, x)` sees a row for each stream, of `packed` or of each in a nesting of them.
    In `init`, a vector is every sequence's state, and
    a tensor of more axes has a row for each sequence, or one for all. A sequence that continues from an
    earlier window starts from its row, so pass on the states that the last call gave.
    """
    inputs = packed
    packed, *others = tree.parts(inputs) or [None]
    placement, steps = as_packed("recur", packed).placement, packed.steps
    for other in others:
        packed.check_alike("recur", other)
    initial = tree.map(lambda leaf: _as_rows(leaf, packed.sequences), init)
    present, (begin, end) = packed.lengths > 0, placement.visible()
    if reverse:
        message = "recur: {} sequences go on after this window, so they cannot run backwards; pack them whole"
        refuse(present & (placement.end > steps), message)
    elif any(as_tensor(leaf).ndim < 2 or np.shape(leaf)[0] != packed.sequences for leaf in tree.leaves(init)):
        message = "recur: {} sequences continue from an earlier window; pass the states that it ended with"
        refuse(present & (placement.begin < 0), message)
    entry, exit = (end - 1, begin) if reverse else (begin, end - 1)
    # Gaps start afresh too, so that nothing can grow without bound in them.
    starts = (placement.per_frame(entry) == iota(steps)[:, None]) | ~packed.mask
    # There the step repeats the first step of a real sequence, on that one's frame and initial state.
    real = packed.mask.reshape(-1)
    source = real.size - 1 - real[::-1].argmax() if reverse else real.argmax()
    frames = [filled(real, part.rows, source).reshape(part.data.shape) for part in (packed, *others)]
    owners = where(packed.mask, placement.ids, bind(take_p, placement.ids.reshape(-1), source))

    needs_watching = True  # until a trip shows that the step has no reduction along the rows

    def trip(state: Any, frame: tuple[list[Tensor], Tensor, Tensor, Tensor]) -> tuple[Any, Any]:
        nonlocal needs_watching
        x, fresh, ids, is_real = frame

        def reset(old: Tensor, rows: Tensor) -> Tensor:
            return where(by_frame(fresh, old), rows if rows.shape[0] == 1 else bind(take_p, rows, ids), old)

        if not needs_watching:
            returned = _pair(step(tree.map(reset, state, initial), tree.with_parts(inputs, iter(x))))
            return returned[0], returned
        with watching_rows("recur", is_real) as watcher:
            state, x = tree.map(reset, state, initial), [rows.copy() for rows in x]
            watcher.watch([*tree.leaves(state), *x])
            returned = _pair(step(state, tree.with_parts(inputs, iter(x))))
            watcher.check(leaf for leaf in tree.leaves(returned) if isinstance(leaf, Tensor))
        needs_watching = watcher.has_masked
        return returned[0], returned

    def final(rows: Tensor, states: Tensor) -> Tensor:
        flat = states.reshape((steps * packed.streams, *states.shape[2:]))
        reached = bind(take_p, flat, exit * packed.streams + placement.stream)
        return where(by_frame(present, reached), reached, rows)

    first = tree.map(lambda rows: broadcast_to(rows[:1].detach(), (packed.streams, *rows.shape[1:])), initial)
    states, ys = scan(trip, first, (frames, starts, owners, packed.mask), reverse=reverse)[1]
    return tree.map(final, initial, states), tree.map(packed.with_data, ys)


def _pair(returned: Any) -> Any:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(
            f"recur: expected the step to return a pair (state, y), got {type(returned).__name__}"
        )
    return returned


def _as_rows(leaf: Any, sequences: int) -> Tensor:
    state = as_tensor(leaf)
    if state.ndim > 1 and state.shape[0] not in (1, sequences):
        raise ValueError(
            f"recur: expected an initial state with one row, or one for each of {sequences} sequences, "
            f"got shape {state.shape}; for a matrix that all start from, pass matrix[None]"
        )
    return state if state.ndim > 1 else state[None]
