"""Recording operations as IR, and turning writes to memory into new values."""

from __future__ import annotations

import operator
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradloom.core import memory
from gradloom.core.errors import TracingError, user_line
from gradloom.ir import Array, DType, IRGraph, Layout, Node, Primitive, Shape, Type, Value, live_nodes
from gradloom.ir.devices import CPU, CUDA, address_proxy, mixed, moved, on_gpu
from gradloom.ir.primitive import registry
from gradloom.ir.substitution import pinned
from gradloom.ir.types import as_dtype, check_fits, is_inexact


class Storage:
    """What a tensor and its views share: an array or, when made inside a trace, that trace's value.

    A `portable` one lies on the CPU, but is copied to the GPU for an op there. Scalars are portable, and so
    is all that came from NumPy, from Python or from Gradloom's own constants, and from no tensor.
    """

    __slots__ = ("__weakref__", "array", "portable", "trace", "value")

    def __init__(
        self,
        array: Array | None,
        value: Value | None = None,
        trace: Trace | None = None,
        portable: bool = False,
    ) -> None:
        self.array = array
        self.value = value
        self.trace = trace
        self.portable = portable

    @property
    def pinned_device(self) -> str | None:
        """The device that ops on its array must run on, if there is one."""
        if self.array is None:
            return None
        if on_gpu(self.array):
            return CUDA
        return None if self.portable or not self.array.ndim else CPU

    @property
    def layout(self) -> Layout:
        """The layout that eager mode gives it, which decides whether a reshape is a view."""
        if self.array is not None:
            return Layout.of(self.array)
        assert self.value is not None
        return Layout.dense(self.value.type.shape)


class SizedStorage(Storage):
    """An argument whose array is only an example: the trace sees `shape`, with its run-time sizes."""

    __slots__ = ("shape",)

    def __init__(self, array: Array, shape: Shape, portable: bool) -> None:
        super().__init__(array, portable=portable)
        self.shape = shape

    @property
    def layout(self) -> Layout:
        return Layout.dense(self.shape)


@dataclass(eq=False)
class Borrowed:
    """A storage from outside the trace: the value that stands for it at first, and the current one."""

    array: Array
    input: Value
    current: Value
    written: bool = False
    neighbours: list[Borrowed] = field(default_factory=list)  # whose ranges of addresses meet its own


_type_of, _array_of = operator.attrgetter("type"), operator.attrgetter("array")
_NO_MEMORY = np.empty(0)  # for the storage of an outer trace, which overlaps nothing


class _ThreadState(threading.local):
    trace: Trace | None = None
    device: str | None = None  # see `making_on`
    autocast: DType | None = None  # that of products, in a block of `autocast`
    strict_gradients = False  # see `debug.strict_gradients`
    any_size = False  # see `for_any_size`
    order = 0  # how many derivatives will be taken of the code that is running


state = _ThreadState()


def active_trace() -> Trace:
    assert state.trace is not None
    return state.trace


@contextmanager
def differentiating(times: int = 1) -> Iterator[None]:
    state.order += times
    try:
        yield
    finally:
        state.order -= times


@contextmanager
def for_any_size(wanted: bool = True) -> Iterator[None]:
    """Have ops take no shortcut that only some sizes allow, since it would cost a guard.

    The trace with integers that checks one with run-time sizes must do the same.
    """
    outer, state.any_size = state.any_size, wanted
    try:
        yield
    finally:
        state.any_size = outer


@contextmanager
def making_on(device: str | None) -> Iterator[None]:
    """Have new tensors made, and portable ones computed with, on `device`."""
    outer, state.device = state.device, device or state.device
    try:
        yield
    finally:
        state.device = outer


def escaped() -> TracingError:
    return TracingError(
        "this tensor was made while gl.jit or another transform traced a function, and has no contents "
        "outside that trace; return it from the function, or write it into an existing tensor or buffer "
        "(t[...] = value)." + user_line()
    )


class Trace:
    """A list of nodes being recorded. Nested `grad` calls all record on the same trace."""

    # Whether it computes each node as it records it, so that every value has its contents attached.
    immediate = False
    _unknown = "which gl.jit does not know until the compiled function runs"

    def __init__(self) -> None:
        self.device: str | None = None  # the root's holds for all
        self.nodes: list[Node] = []
        self.borrowed: dict[Storage, Borrowed] = {}
        self._written: dict[Borrowed, int] = {}  # numbered by their first writes
        self._extents = memory.Extents[Borrowed]()
        self._differentiated: set[Value] = set()
        self._variables: set[Value] = set()
        # While autodiff linearises, nodes that read a tangent go to a list of their own.
        self.tangents: set[Value] = set()
        self.linear_nodes: list[Node] = []
        self.deriving: Node | None = None  # the node whose gradient is being recorded, for messages
        # Inputs that Python may look at, such as floats, and those of them that it has.
        self.numbers: dict[Value, Array] = {}
        self.inspected: set[Value] = set()

    @property
    def root(self) -> Trace:
        """The outermost trace. As an attribute it would be a cycle, which keeps a tape's arrays alive."""
        return self

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, state.trace = state.trace, self
        try:
            yield
        finally:
            state.trace = outer

    def settle_on(self, device: str | None) -> None:
        """All that is traced together runs on one device."""
        if device is not None and self.root.device not in (None, device):
            raise mixed("a function under jit or grad")
        self.root.device = device or self.root.device

    def apply(
        self, primitive: Primitive, inputs: Sequence[Value], settings: dict[str, Any]
    ) -> tuple[Value, ...]:
        settings, types, nbytes = primitive.infer(tuple(map(_type_of, inputs)), settings)
        check_fits(nbytes, primitive.name)
        node = Node(primitive, tuple(inputs), settings, tuple(map(Value, types)))
        if self.tangents.isdisjoint(inputs):
            self.record(node)
        else:
            self.tangents.update(node.outputs)
            self.linear_nodes.append(node)
        return node.outputs

    def emit(self, name: str, *inputs: Value, **settings: Any) -> Value:
        return self.apply(registry[name], inputs, settings)[0]

    def record(self, node: Node, results: Sequence[Array] | None = None) -> None:
        """Add a node. Where they are known already, its `results` spare computing it."""
        if self.immediate:
            if results is None:
                arrays = list(map(_array_of, node.inputs))
                results = node.primitive.evaluate(arrays, node.settings, self.root.device)
            for value, array in zip(node.outputs, results, strict=True):
                value.array = array
        if not self._differentiated.isdisjoint(node.inputs) and node.primitive.name != "stop_gradient":
            for value in node.outputs:
                if is_inexact(value.type.dtype):
                    self._differentiated.add(value)
        self.nodes.append(node)

    def forget(self, start: int) -> None:
        """Hear that the nodes from `start` on will be neither differentiated nor compiled."""

    def notice(self, holder: Any, name: str, assigned: bool) -> None:
        """Hear that an attribute of a module or optimiser is being read or assigned."""

    def notice_scalar(self, scalar: np.generic) -> None:
        """Hear that a NumPy scalar is being made a constant."""

    def hold(self, value: Value) -> Storage:
        return Storage(None, value, self)

    def adopt(self, array: Array) -> Storage:
        """The storage that stands for a NumPy array which is used as an operand."""
        return Storage(array, portable=True)

    def lies_within(self, trace: Trace) -> bool:
        return trace is self

    def read(self, storage: Storage) -> Value:
        if storage.trace is not self:
            return self.borrow(storage).current
        assert storage.value is not None
        return storage.value

    def rebind(self, storage: Storage, value: Value) -> None:
        """Let `value`, which has the same contents, stand for the storage from now on."""
        if storage.trace is self:
            storage.value = value
        else:
            self.borrow(storage).current = value

    def write(self, storage: Storage, value: Value) -> None:
        self.rebind(storage, value)
        if storage.trace is not self:
            changed = self.borrowed[storage]
            changed.written = True
            self._written.setdefault(changed, len(self._written))
            for other in changed.neighbours:
                self._propagate(changed, other)

    def borrow(self, storage: Storage) -> Borrowed:
        if storage not in self.borrowed:
            self.settle_on(storage.pinned_device)
            value = self.stand_in(storage)
            new = Borrowed(_NO_MEMORY if storage.array is None else storage.array, value, value)
            new.neighbours += self._extents.add(*memory.bounds(address_proxy(new.array)), new)
            for other in new.neighbours:
                other.neighbours.append(new)
            for other in sorted(self._written.keys() & new.neighbours, key=self._written.__getitem__):
                self._propagate(other, new)
            self.borrowed[storage] = new
        return self.borrowed[storage]

    def stand_in(self, storage: Storage) -> Value:
        if storage.array is None:
            raise escaped()
        shape = storage.shape if isinstance(storage, SizedStorage) else storage.array.shape
        return Value(Type(shape, as_dtype(storage.array.dtype)))

    def _propagate(self, source: Borrowed, target: Borrowed) -> None:
        """Show a write in another outside array that shares memory with the written one."""
        written, read = address_proxy(source.array), address_proxy(target.array)
        if not memory.overlaps(written, read):
            return
        if source.array.dtype != target.array.dtype:
            raise ValueError(
                f"cannot write memory that is read both as {source.array.dtype} and as "
                f"{target.array.dtype} under jit or grad; pass a copy of one of the arrays"
            )
        if memory.geometry(written) == memory.geometry(read):
            target.current = source.current
            return
        shared, index = memory.shared_elements(written, read)
        flat = self.emit("reshape", source.current, shape=(source.array.size,))
        taken = self.emit("take", flat, Value.constant(index))
        target.current = self.emit("where", Value.constant(shared), taken, target.current)

    def contents(self, value: Value, purpose: str) -> Array:
        """The numbers in `value`: known if it comes from constants and float arguments alone."""
        if value.array is not None:
            return moved(value.array, CPU)
        nodes = [] if value in self.numbers else live_nodes(self.nodes, [value], effects=False)
        sources = {value}.union(*(node.inputs for node in nodes)).difference(*(n.outputs for n in nodes))
        inputs = [source for source in sources if source.array is None]
        arrays = [found for source in inputs if (found := self.input_contents(source, purpose)) is not None]
        if len(arrays) < len(inputs):
            raise TracingError(
                f"{purpose} needs the contents of a traced {value.type}, {self._unknown}.{user_line()}\n"
                "Choose between values with gl.where, or between branches with gl.cond; "
                "print with gl.debug.print; or move this line out of the traced function."
            )
        graph = pinned(IRGraph(inputs, nodes, [value]).without_prints)
        return moved(graph.evaluate(*arrays)[0], CPU)

    def specialise(self, storage: Storage) -> None:
        """Let Python look at what an outside storage held when the call began."""
        if storage.array is not None:
            self.numbers[self.borrow(storage).input] = storage.array

    def input_contents(self, value: Value, purpose: str) -> Array | None:
        if value in self.numbers:
            self.inspected.add(value)
        return self.numbers.get(value)

    def differentiate(self, value: Value) -> Value:
        """A fresh name for `value`, so that one `grad` call can tell its own input from other uses."""
        fresh = self.emit("copy", value)
        self._differentiated.add(fresh)
        self._variables.add(fresh)
        return fresh

    def starts_derivative(self, node: Node) -> bool:
        """Whether it is the copy that `differentiate` made, which nothing may look through."""
        return node.output in self._variables

    def is_differentiated(self, value: Value) -> bool:
        return value in self._differentiated

    def is_constant(self, value: Value) -> bool:
        return isinstance(value.array, np.ndarray) and value not in self._differentiated

    def check_export(self, value: Value) -> None:
        """Raise where handing `value` to NumPy would silently stop a gradient."""
        if state.order and self.is_differentiated(value):
            raise TracingError(
                f"NumPy cannot carry the gradient of this {value.type}.{user_line()}\n"
                "Use the gl function of the same name, or call .detach() to treat it as a constant."
            )


def native(array: Array) -> Array:
    return array if array.dtype.isnative else np.asarray(array, as_dtype(array.dtype))
