"""Frames from earlier or later in the same sequence."""

import operator

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ops.creation import device_for, iota, zeros
from gradloom.ops.elementwise import where
from gradloom.ops.gather import refuse, take_p
from gradloom.ops.manipulation import concat
from gradloom.sequence.packed import Packed, as_packed, by_frame


def _checked_delay(name: str, delay: int) -> int:
    if operator.index(delay) < 1:
        raise ValueError(f"{name}: expected a delay of at least 1, got {delay}")
    return delay


def _or_initial(name: str, packed: Packed, inside: Tensor, shifted: Tensor, initial: TensorLike) -> Packed:
    (shifted, start), frame = promote(shifted, initial), packed.data.shape[2:]
    whole = (packed.sequences, *frame)
    if start.ndim > len(whole) or any(
        n not in (1, full) for n, full in zip(start.shape[::-1], whole[::-1], strict=False)
    ):
        raise ValueError(
            f"{name}: expected an initial state that broadcasts to a frame, {frame}, or to one for each "
            f"sequence, {whole}, got shape {start.shape}"
        )
    start = packed.placement.per_frame(start) if start.ndim == len(whole) else start
    return packed.with_data(where(by_frame(inside, shifted), shifted, start))


def _shifted(packed: Packed, distance: int) -> Tensor:
    """The frames `distance` steps on, or any where there are none. A lookup fuses with what follows it."""
    return bind(take_p, packed.data, iota(packed.steps) + distance)


def past_value(
    packed: Packed, delay: int = 1, initial_state: TensorLike = 0.1, history: TensorLike | None = None
) -> Packed:
    """At each frame, the one `delay` steps earlier in its sequence, or else the initial state.

    A window that continues sequences needs the `history` of the windows before it. No gradient goes there.
    """
    name, placement = "past_value", as_packed("past_value", packed).placement
    inside = placement.frames_before() >= _checked_delay(name, delay)
    if history is None:
        message = f"{name}: {{}} frames look back before this window; pass history=gl.sequence.history(...)"
        refuse((inside & packed.mask)[:delay], message)
        shifted = _shifted(packed, -delay)
    else:
        earlier = _last_steps(name, packed, delay, history)
        shifted = concat([earlier[: packed.steps], packed.data[: max(0, packed.steps - delay)]])
    return _or_initial(name, packed, inside, shifted, initial_state)


def future_value(packed: Packed, delay: int = 1, initial_state: TensorLike = 0.1) -> Packed:
    """At each frame, the one `delay` steps later in its sequence, or else the initial state."""
    name, placement = "future_value", as_packed("future_value", packed).placement
    inside = placement.frames_after() >= _checked_delay(name, delay)
    refuse(
        (inside & packed.mask)[-delay:], f"{name}: {{}} frames look past this window; pack whole sequences"
    )
    shifted = _shifted(packed, delay)
    return _or_initial(name, packed, inside, shifted, initial_state)


def history(packed: Packed, delay: int = 1, earlier: TensorLike | None = None) -> Tensor:
    """What `past_value` needs in the next window: the last `delay` steps of `earlier` and this one."""
    as_packed("history", packed)
    if earlier is None and _checked_delay("history", delay) > packed.steps:
        refuse(
            packed.placement.begin < 0,
            "history: the delay is longer than a window; pass the earlier history too",
        )
    before = (
        zeros((delay, *packed.data.shape[1:]), packed.dtype, device=device_for(packed.data))
        if earlier is None
        else _last_steps("history", packed, delay, earlier)
    )
    return concat([before, packed.data[-delay:]])[-delay:].detach()


def _last_steps(name: str, packed: Packed, delay: int, history: TensorLike) -> Tensor:
    saved = as_tensor(history, packed.dtype)
    if saved.shape[1:] != packed.data.shape[1:] or saved.shape[0] < delay:
        raise ValueError(
            f"{name}: expected a history of shape {(delay, *packed.data.shape[1:])}, got {saved.shape}; "
            "make it with gl.sequence.history and the same delay"
        )
    return saved[-delay:].detach()
