"""The trace that `grad` uses outside `jit`: it computes each node as it records it."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

from gradloom.core.memory import keep_freed_pages
from gradloom.core.tracing import Storage, Trace, escaped, native, state
from gradloom.ir import Array, Value
from gradloom.ir.devices import CPU, dense_copy, fill


class Tape(Trace):
    """Every value has its contents attached, so Python's `if` and `while` work as usual."""

    immediate = True

    def __init__(self, outlived: bool) -> None:
        super().__init__()
        keep_freed_pages()
        self._outlived, self.device = outlived, state.device
        self._held: list[weakref.ref[Storage]] = []

    def forget(self, start: int) -> None:
        self._differentiated.difference_update(value for node in self.nodes[start:] for value in node.outputs)
        del self.nodes[start:]

    def hold(self, value: Value) -> Storage:
        storage = Storage(None, value, self)
        self._held.append(weakref.ref(storage))
        return storage

    def adopt(self, array: Array) -> Storage:
        # NumPy may change the array between two uses, or before the backward pass, so each use is a snapshot.
        storage = super().adopt(array)
        borrowed = self.borrow(storage)
        if borrowed.current is borrowed.input and not self._outlived:  # else it is a copy already
            borrowed.current = Value.constant(_array(borrowed.input).copy())
        return storage

    def stand_in(self, storage: Storage) -> Value:
        if storage.array is None:
            raise escaped()
        return Value.constant(native(storage.array).copy() if self._outlived else native(storage.array))

    def close(self) -> None:
        """Make surviving tensors ordinary ones, and carry out the writes to outside arrays."""
        for reference in self._held:
            if (
                (storage := reference()) is not None
                and storage.value is not None
                and storage.value.array is not None
            ):
                array = dense_copy(storage.value.array, storage.value.type.dtype, self.device or CPU)
                storage.array, storage.value, storage.trace = array, None, None
        # Copied first, because one array's new contents may be a view of another that is also written.
        for target, contents in [
            (borrowed.array, _array(borrowed.current).copy()) for borrowed in self._written
        ]:
            fill(target, contents)


def _array(value: Value) -> Array:
    return cast(Array, value.array)


@contextmanager
def recording(outlived: bool = False) -> Iterator[Trace]:
    """The trace in progress or, outside any, a new tape.

    If the nodes are to be used after the tape has closed, it copies the outside arrays that they read.
    """
    if state.trace is not None:
        yield state.trace
        return
    tape = Tape(outlived)
    try:
        with tape.active():
            yield tape
    finally:
        tape.close()
