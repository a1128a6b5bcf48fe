"""Deciding how compiled code follows each tensor and NumPy array that its function captures."""

import hashlib
from collections.abc import Collection
from typing import Any

import numpy as np

from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Storage
from gradloom.ir import Array
from gradloom.ir.devices import CUDA
from gradloom.transforms.jit.guards import Guard, Read
from gradloom.transforms.jit.sites import expression_at, expression_using
from gradloom.transforms.jit.trace import JitTrace
from gradloom.transforms.jit.watcher import Capture


def array_of(value: Any) -> Array:
    return value._array() if isinstance(value, Tensor) else value


def signature(array: Array) -> tuple[Any, ...]:
    """All about an array that generated code is specialised to."""
    flags = array.flags
    placing = flags.aligned if isinstance(array, np.ndarray) else CUDA
    return array.shape, array.dtype, None if flags.c_contiguous else array.strides, placing


def _kind(value: Any) -> tuple[Any, ...]:
    return type(value), *signature(array_of(value))


def _storage(value: Any) -> Any:
    """A tensor keeps its identity when `Module.astype` or `to_device` gives it other memory."""
    return getattr(value, "_storage", None)


def _digest(array: Array) -> bytes:
    contents = array.tobytes() if array.dtype.hasobject else np.ravel(array, "K").view(np.uint8).data
    return hashlib.sha1(contents, usedforsecurity=False).digest()


class Captures:
    """`guards` for the captures, and the storages that are `fetched` anew at each call, like arguments."""

    def __init__(self, trace: JitTrace, captures: Collection[Capture], named: Collection[Guard]) -> None:
        self._trace = trace
        self.guards: list[Guard] = []
        self.fetched: dict[Storage, Read] = {}
        self.hashed: dict[str, int] = {}  # the bytes of each array whose contents are guarded
        arrays = [capture.value for capture in captures if isinstance(capture.value, np.ndarray)]
        # NumPy arrays that nothing outside names. Python would make them anew, so writes must not last.
        self.temporary = {
            storage
            for storage in trace.adopted.values()
            if not any(np.may_share_memory(storage.array, array) for array in arrays)
        }.union(trace.frozen)
        # What NumPy computed while tracing may come from any captured array.
        known = {id(guard.expected) for guard in named}
        self._numpy_computed = bool(self.temporary) or any(id(x) not in known for x in trace.numpy_scalars)
        for capture in captures:
            self._follow(capture)

    def _follow(self, capture: Capture) -> None:
        value, (source, *aliases) = capture.value, capture.sources.values()
        storage = value._storage if isinstance(value, Tensor) else self._trace.adopted.get(id(value))
        if storage is not None and storage.array is None:
            return  # left over from a trace, so the function cannot have used it
        borrowed = None if storage is None else self._trace.borrowed.get(storage)
        identical = [Guard(way.name, way.read, value, way.announced) for way in (source, *aliases)]
        if not all(guard.holds() for guard in identical):  # the function rebinds it
            self.guards += identical if borrowed else []
        elif isinstance(value, np.ndarray) and self._fed_numpy(capture):
            self.guards += [*identical, source.guard(_kind), source._replace(announced=False).guard(_digest)]
            self.hashed[source.name] = value.nbytes
        elif self._is_tied_to_its_memory(value, storage):
            self.guards += [
                *identical,
                source.guard(_kind),
                source._replace(name=f"the memory of {source.name}").guard(_storage),
            ]
        else:
            self.guards += [
                source.guard(_kind),
                *(Guard(a.name, _agree(source.read, a.read), True) for a in aliases),
            ]
            if borrowed and storage:
                self.fetched[storage] = source.read

    def _views(self, array: Array) -> list[Storage]:
        return [s for s in self._trace.adopted.values() if np.may_share_memory(s.array, array)]

    def _is_written(self, storage: Storage | None) -> bool:
        return storage in self._trace.borrowed and self._trace.borrowed[storage].written

    def _fed_numpy(self, capture: Capture) -> bool:
        """Whether constants in the code may come from the array's contents. Views of it stay live."""
        views = self._views(capture.value)
        if not capture.uses or any(map(self._is_written, views)):
            return False
        if self._is_only_an_operand(capture, views):
            return False
        return self._numpy_computed or sum(self._trace.adoptions[id(s.array)] for s in views) < capture.uses

    def _is_only_an_operand(self, capture: Capture, views: Collection[Storage]) -> bool:
        """Whether each use of it goes straight into an expression of its own, which applied an op to it."""
        sites = [site for view in views for site in self._trace.operand_sites[id(view.array)]]
        applied = {expression_at(site) for site in sites if site is not None}
        using = [None if site is None else expression_using(site) for site in capture.sites]
        return len(set(using)) == len(using) and applied.issuperset(using)

    def _is_tied_to_its_memory(self, value: Any, storage: Storage | None) -> bool:
        """Whether code reaches it through a view, or writes it, so that no other can take its place."""
        if self._is_written(storage):
            return True
        if isinstance(value, Tensor):
            return bool(value._steps)
        return any(view is not storage for view in self._views(value))


def _agree(first: Read, second: Read) -> Read:
    return lambda: first() is second()
