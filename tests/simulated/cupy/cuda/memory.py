"""Which addresses are the GPU's, so that a kernel that is given others fails."""

import ctypes
import threading
import weakref

import numpy as np

_blocks, _lock = {}, threading.RLock()


def register(array):
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if owner.flags.owndata and id(owner) not in _blocks:
        with _lock:
            _blocks[id(owner)] = np.lib.array_utils.byte_bounds(owner)
        weakref.finalize(owner, _blocks.pop, id(owner), None)
    return array


def check(start, stop):
    with _lock:
        blocks = list(_blocks.copy().values())
    assert any(low <= start and stop <= high for low, high in reversed(blocks)), (
        "this is not the GPU's memory"
    )


def elements(first, count, dtype):
    check(first, first + count * dtype.itemsize)
    return np.frombuffer((ctypes.c_char * (count * dtype.itemsize)).from_address(first), dtype)
