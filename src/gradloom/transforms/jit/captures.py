"""Deciding how compiled code follows each tensor and NumPy array that its function captures."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Storage, Trace
from gradloom.ir import Array
from gradloom.transforms.jit.guards import Guard, Read
from gradloom.transforms.jit.watcher import Capture


def array_of(value: Any) -> Array:
    return value._array() if isinstance(value, Tensor) else value


def signature(array: Array) -> tuple[Any, ...]:
    """All about an array that generated code is specialised to."""
    flags = array.flags
    return array.shape, array.dtype, None if flags.c_contiguous else array.strides, flags.aligned


def _kind(value: Any) -> tuple[Any, ...]:
    return type(value), *signature(array_of(value))


def _digest(array: Array) -> bytes:
    return hashlib.sha1(array.tobytes(), usedforsecurity=False).digest()


def follow_captures(trace: Trace, captures: Iterable[Capture]) -> tuple[list[Guard], dict[Storage, Read]]:
    """Guards for the captures, and the storages to fetch anew at each call, like arguments."""
    guards: list[Guard] = []
    fetched: dict[Storage, Read] = {}
    for capture in captures:
        value, sources = capture.value, list(capture.sources.values())
        storage = value._storage if isinstance(value, Tensor) else trace.adopted.get(id(value))
        if storage is not None and storage.array is None:
            continue  # left over from a trace, so the function cannot have used it
        borrowed = None if storage is None else trace.borrowed.get(storage)
        identical = [Guard(source.name, source.read, value, source.announced) for source in sources]
        if not all(guard.holds() for guard in identical):  # the function rebinds it
            guards += identical if borrowed else []
        elif isinstance(value, np.ndarray) and trace.adoptions[id(value)] < capture.uses:
            # Some use went through NumPy. A view stays live, but a computed result is a constant in the code.
            guards += [*identical, sources[0].guard(_kind)]
            views = [
                a
                for s in trace.adopted.values()
                if (a := s.array) is not None and np.may_share_memory(a, value)
            ]
            if sum(trace.adoptions[id(view)] for view in views) < capture.uses:
                guards.append(sources[0]._replace(announced=False).guard(_digest))
        elif borrowed and (borrowed.written or (isinstance(value, Tensor) and value._steps)):
            guards += identical
        else:
            guards.append(sources[0].guard(_kind))
            for other in sources[1:]:
                guards.append(Guard(other.name, _agree(sources[0].read, other.read), True))
            if borrowed and storage:
                fetched[storage] = sources[0].read
    return guards, fetched


def _agree(first: Read, second: Read) -> Read:
    return lambda: first() is second()
