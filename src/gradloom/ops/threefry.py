"""Threefry-2x32 with 20 rounds (Salmon et al., "Parallel random numbers: as easy as 1, 2, 3", 2011)."""

from typing import Any

import numpy as np

from gradloom.ir import Array, DType
from gradloom.ir.types import float32, float_limits, uint32, uint64
from gradloom.ops.elementwise import pointwise
from gradloom.ops.rules import no_slope

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_CACHED_ELEMENTS = 1 << 15


def threefry(key: Any, counter: Any) -> Any:
    """Uses only operators that NumPy arrays and kernel expressions share, so both run this code."""
    keys = [(key >> 32).astype(uint32), key.astype(uint32)]
    keys.append(keys[0] ^ keys[1] ^ _KEY_PARITY)
    high, low = (counter >> 32).astype(uint32) + keys[0], counter.astype(uint32) + keys[1]
    for injection in range(1, 6):
        for rotation in _ROTATIONS[(injection - 1) % 2]:
            high += low
            wrapped = low >> (32 - rotation)
            low <<= rotation
            low |= wrapped
            low ^= high
        high += keys[injection % 3]
        low += keys[(injection + 1) % 3] + injection
    return (high.astype(uint64) << 32) | low.astype(uint64)


def unit_interval(bits: Any, dtype: DType) -> Any:
    """Uniform in [0, 1), from as many top bits as the dtype holds exactly. For tensors or expressions."""
    digits = float_limits(dtype).nmant + 1
    top = bits >> (64 - digits)
    return (top.astype(uint32) if dtype == float32 else top).astype(dtype) * 2.0**-digits


def _reference(key: Array, counter: Array) -> Array:
    counters, bits = counter.reshape(-1), np.empty(counter.size, uint64)
    keys, is_shared = key.reshape(-1), not any(key.strides)
    for start in range(0, counter.size, _CACHED_ELEMENTS):  # a hundred passes, so keep them in the cache
        piece = slice(start, start + _CACHED_ELEMENTS)
        bits[piece] = threefry(keys[:1] if is_shared else keys[piece], counters[piece])
    return bits.reshape(counter.shape)


# 64 random bits from a uint64 key and a uint64 counter.
threefry_p = pointwise("threefry", _reference, threefry, no_slope, kinds="iu", result=uint64)
