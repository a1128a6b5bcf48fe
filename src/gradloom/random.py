"""Random numbers. Each is a function of the seed and a counter, so eager and compiled draws agree."""

import math
import operator
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from gradloom.core.checks import check_option, check_probability, require
from gradloom.core.convert import as_tensor, is_scalar, promote
from gradloom.core.dispatch import bind, constant, write
from gradloom.core.namespaces import showing
from gradloom.core.narrow import widened
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import Storage
from gradloom.ir import Array, DType, Shape
from gradloom.ir.polynomials import as_index
from gradloom.ir.types import as_dtype, computed_dtype, float32, int64, kind_of, uint64
from gradloom.ops.arguments import ShapeLike, as_shape, common_shape
from gradloom.ops.creation import device_for, positions
from gradloom.ops.elementary import cos, log, sqrt
from gradloom.ops.gather import take
from gradloom.ops.manipulation import broadcast_to, stack
from gradloom.ops.rules import zeros_of
from gradloom.ops.sorting import argsort
from gradloom.ops.threefry import threefry_p, unit_interval

__all__ = [
    "bernoulli",
    "categorical",
    "get_state",
    "normal",
    "permutation",
    "randint",
    "seed",
    "set_state",
    "uniform",
]
__dir__ = showing(__all__)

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


def _bits(shape: Shape, device: str | None = None) -> Tensor:
    count = math.prod(shape)
    state = reserve(count)
    counters = positions(count, device).reshape(shape).astype(uint64) + state[1]
    return bind(threefry_p, broadcast_to(state[0], shape), counters)


def is_state(storage: Storage) -> bool:
    """Whether this is the storage of the generator's state."""
    return storage is _thread.state._storage


def independent_states(count: int) -> Tensor:
    """`count` states whose sequences are unrelated to each other and to this one."""
    seeds = _bits((count,))
    return stack([seeds, zeros_of(seeds)], axis=1)


def numpy_generator() -> np.random.Generator:
    """For work that NumPy does outside compiled code, such as wiring. It follows `seed`."""
    return np.random.default_rng(int(randint((), 2**63 - 1)))


def _unit(shape: Shape, dtype: DType, device: str | None) -> Tensor:
    return cast(Tensor, unit_interval(_bits(shape, device), dtype))


def _draw_shape(name: str, shape: ShapeLike, *parameters: TensorLike) -> Shape:
    """The shape of the result, so that elements with parameters of their own never share a draw."""
    return common_shape(
        name, as_shape(name, shape), *(() if is_scalar(x) else np.shape(x) for x in parameters)
    )


def _comparable(parameter: TensorLike) -> Any:
    """A number as it is, so that checking it costs compiled code nothing."""
    return parameter if is_scalar(parameter) else as_tensor(parameter)


def _float_dtype(name: str, dtype: Any) -> DType:
    found = as_dtype(float32 if dtype is None else dtype)
    if kind_of(found) != "f":
        raise TypeError(f"{name}: expected a floating-point dtype, got {found}; randint draws integers")
    return found


@beside_operands
def uniform(
    shape: ShapeLike = (),
    low: TensorLike = 0.0,
    high: TensorLike = 1.0,
    dtype: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Uniform between `low` and `high`."""
    dtype = _float_dtype("uniform", dtype)
    for bound in map(_comparable, (low, high)):
        check_option("uniform", "finite bounds", abs(bound) < math.inf, low, high)
    low, high = as_tensor(low, computed_dtype(dtype)), as_tensor(high, computed_dtype(dtype))
    unit = _unit(_draw_shape("uniform", shape, low, high), dtype, device)
    return as_tensor((unit * (high / 2 - low / 2) + low / 2) * 2, dtype)  # halved, lest the span overflow


@beside_operands
def normal(
    shape: ShapeLike = (),
    mean: TensorLike = 0.0,
    std: TensorLike = 1.0,
    dtype: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Normally distributed, by the Box-Muller transform."""
    dtype = _float_dtype("normal", dtype)
    spread = _comparable(std)  # NaN, as from a model that diverged, goes on into the result
    check_option("normal", "a standard deviation of zero or more", (spread >= 0) | (spread != spread), std)
    wide = computed_dtype(dtype)  # a narrow float's few digits would cut off the tails
    mean, std = as_tensor(mean, wide), as_tensor(std, wide)
    shape = _draw_shape("normal", shape, mean, std)
    radius = sqrt(-2 * log(1 - _unit(shape, wide, device)))
    return as_tensor(radius * cos(math.tau * _unit(shape, wide, device)) * std + mean, dtype)


@beside_operands
def bernoulli(shape: ShapeLike = (), p: TensorLike = 0.5, *, device: str | None = None) -> Tensor:
    """Bools that are true with probability `p`."""
    check_probability("bernoulli", "a probability", _comparable(p))
    return _unit(_draw_shape("bernoulli", shape, p), float32, device) < p


def randint(
    shape: ShapeLike, low: int, high: int | None = None, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    """Integers from `low` up to, but not including, `high`. Given one bound, from 0 up to it."""
    if isinstance(high, tuple | list):
        raise TypeError(f"randint: expected (shape, low, high), got {high} as high; the shape comes first")
    low, high = (0, as_index(low)) if high is None else (as_index(low), as_index(high))
    dtype = as_dtype(int64 if dtype is None else dtype)
    if dtype.kind not in "iu":
        raise TypeError(f"randint: expected an integer dtype, got {dtype}")
    if not np.iinfo(dtype).min <= low < high <= np.iinfo(dtype).max + 1:
        raise ValueError(f"randint: expected low < high within the range of {dtype}, got {low} and {high}")
    bits = _bits(as_shape("randint", shape), device)
    # The remainder favours some values by at most (high - low) / 2**64.
    return (
        (bits % (high - low) if high - low < 2**64 else bits) + (low if low >= 0 else low % 2**64)
    ).astype(dtype)


def categorical(shape: ShapeLike, logits: TensorLike) -> Tensor:
    """Classes drawn from the softmax of the last axis. The other axes of `logits` broadcast to `shape`."""
    (scores,), shape = promote(logits, floating=True), as_shape("categorical", shape)
    if not scores.ndim or common_shape("categorical", scores.shape[:-1], shape) != shape:
        raise ValueError(
            f"categorical: expected the shape of the draws first, such as {scores.shape[:-1]}, "
            f"then logits with a last axis of classes, got {shape} and {scores.shape}"
        )
    require(
        (scores > -math.inf).any(-1) & (scores == scores).all(-1),
        "categorical: expected logits with no NaN and some class above -inf in each row; check their mask",
    )
    scores = widened(scores)
    # The largest logit plus Gumbel noise. Noise of -inf would rule a class out, so the draw stays above 0.
    noise = -log(-log(_unit((*shape, scores.shape[-1]), scores.dtype, device_for(scores)).clip(1e-30)))
    return (scores + noise).argmax(-1)


def permutation(x: int | TensorLike, *, device: str | None = None) -> Tensor:
    """The integers below `x` in random order or, given a tensor, its rows."""
    if isinstance(x, int | np.integer):
        return argsort(_bits(as_shape("permutation", as_index(x)), device))
    rows = as_tensor(x) if device is None else as_tensor(x).to_device(device)
    return take(rows, permutation(rows.shape[0] if rows.ndim else len(rows), device=device_for(rows)), axis=0)
