"""The generator of random bits: its state, which is a seed and a counter, and draws from it."""

import math
import operator
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind, constant, write
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import Storage
from gradloom.ir import Array, Shape
from gradloom.ir.types import uint64
from gradloom.ops.creation import positions
from gradloom.ops.manipulation import broadcast_to, stack
from gradloom.ops.rules import zeros_of
from gradloom.ops.threefry import threefry_p

# The seed, then how many numbers have been drawn. Compiled code reads and writes it like any tensor.
_shared = Tensor.of_array(np.array([secrets.randbits(64), 0], uint64), portable=True)


class _Thread(threading.local):
    state = _shared


_thread = _Thread()


@contextmanager
def own_state() -> Iterator[None]:
    """Give this thread a sequence that no other draws from, in compiled functions too."""
    outer, _thread.state = _thread.state, constant(np.array(_thread.state))
    try:
        yield
    finally:
        _thread.state = outer


def state_memory() -> tuple[Array, bool]:
    """This thread's state, and whether other threads share it."""
    return _thread.state._array(), _thread.state is _shared


def seed(n: int) -> None:
    """Restart the sequence of random numbers."""
    write(_thread.state, constant(np.array([operator.index(n) % 2**64, 0], uint64)))


def get_state() -> Tensor:
    return _thread.state.copy()


def set_state(state: TensorLike) -> None:
    """Go back to where `get_state` was called."""
    state = as_tensor(state)
    if state.type != _thread.state.type:
        raise ValueError(
            f"set_state: expected the {_thread.state.type} that get_state gives, got {state.type}"
        )
    write(_thread.state, state)


def reserve(count: int) -> Tensor:
    """The state as it is, for an op that makes the next `count` draws itself."""
    state = get_state()
    write(_thread.state, state + constant(np.array([0, 1], uint64)) * count)
    return state


def draw_bits(shape: Shape, device: str | None = None) -> Tensor:
    count = math.prod(shape)
    state = reserve(count)
    counters = positions(count, device).reshape(shape).astype(uint64) + state[1]
    return bind(threefry_p, broadcast_to(state[0], shape), counters)


def is_state(storage: Storage) -> bool:
    """Whether this is the storage of the generator's state."""
    return storage is _thread.state._storage


def independent_states(count: int) -> Tensor:
    """`count` states whose sequences are unrelated to each other and to this one."""
    seeds = draw_bits((count,))
    return stack([seeds, zeros_of(seeds)], axis=1)
