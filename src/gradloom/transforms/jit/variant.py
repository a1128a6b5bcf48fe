"""One compiled form of a function: tracing it, telling whether it fits a call, and calling it."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradloom.backends import cpu, llvm
from gradloom.backends.cpu.runtime import start_loading
from gradloom.backends.driver import compile_graph
from gradloom.backends.interface import Backend
from gradloom.compiler import Lowered, Plan, lower, make_plan
from gradloom.core.dispatch import read_only
from gradloom.core.errors import TracingError
from gradloom.core.memory import is_native
from gradloom.core.tracing import Borrowed
from gradloom.ir import Array, IRGraph, Layout, Type
from gradloom.ir.devices import CPU, address_proxy, device_of, is_writable
from gradloom.ir.symbols import Stage, Symbols, at_stage
from gradloom.ops import generator
from gradloom.transforms.agreement import agree
from gradloom.transforms.jit.arguments import Arguments
from gradloom.transforms.jit.captures import Captures, array_of, signature
from gradloom.transforms.jit.guards import Guards
from gradloom.transforms.jit.packages import packages_in
from gradloom.transforms.jit.results import Returned
from gradloom.transforms.jit.sharing import Sharing
from gradloom.transforms.jit.sizing import Sizing
from gradloom.transforms.jit.sources import Accessor
from gradloom.transforms.jit.staging import StagedInputs
from gradloom.transforms.jit.trace import JitTrace
from gradloom.transforms.jit.watcher import Watcher

_serialised: weakref.WeakSet[Variant] = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held one at the fork does not exist in the child."""
    for variant in _serialised:
        variant._lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


def _backend(device: str) -> Backend:
    if device == CPU:
        with llvm.lock:  # the first time this imports LLVM, and a fork must not copy the locks of that taken
            return cpu.CpuBackend(cpu.settings.target, cpu.get_num_threads())
    from gradloom.backends.cuda.backend import GpuBackend  # which needs CuPy

    return GpuBackend()


def _traced_call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], libraries: set[str]) -> Any:
    try:
        return function(*args, **kwargs)
    except (AttributeError, TypeError) as error:
        callers = [package for package in packages_in(error.__traceback__) if package in libraries]
        if not callers or isinstance(error, TracingError):
            raise
        raise TypeError(
            f"jit: expected a function of Gradloom's ops, got one that runs code of {callers[0]} "
            f"({error}); write it with gl and gl.nn, or export it to ONNX and load that with gl.onnx.load"
        ) from error


class Variant:
    """Its inputs are the arguments' arrays, then captures fetched at each call, then fixed captures."""

    def __init__(
        self, function: Callable[..., Any], arguments: Arguments, symbols: Symbols | None = None
    ) -> None:
        start_loading()
        self.symbols, self.stays_static = symbols, ""  # and why, if run-time sizes were tried
        watcher = Watcher()
        watcher.watch(function, arguments.statics())
        trace = JitTrace(watcher)
        with trace.active():
            args, kwargs = arguments.traced(trace, symbols.sizes.values() if symbols else arguments.extents)
            passed = list(trace.borrowed)
            self.results = Returned(_traced_call(function, args, kwargs, watcher.boundary.libraries))
        trace.finish()
        self.device = trace.device or CPU

        guards = watcher.guards()
        captures = Captures(trace, watcher.captures.values(), guards)
        self.backend = _backend(self.device)
        setup = [
            Accessor("threads", cpu.get_num_threads).guard(),
            Accessor("target", partial(getattr, cpu.settings, "target")).guard(),
        ]
        self._guards = Guards([*guards, *captures.guards, *setup])
        self.hashed = captures.hashed
        self._fetchers = list(captures.fetched.values())
        storages = list(dict.fromkeys([*passed, *captures.fetched, *trace.borrowed]))
        inputs = [trace.borrowed[storage] for storage in storages]
        self._inspected = {i: b.array.tobytes() for i, b in enumerate(inputs) if b.input in trace.inspected}
        written = [
            i for i, storage in enumerate(storages) if inputs[i].written and storage not in captures.temporary
        ]
        types = [borrowed.input.type for borrowed in inputs]
        self._sizing = (
            None if symbols is None else Sizing(symbols, arguments.arrays, types, self.results.types)
        )
        self._bind(inputs, len(passed) + len(self._fetchers), written)
        self._overwrites = dict(enumerate(written, len(self.results.values)))
        self._generator = next(
            (slot for slot, storage in enumerate(storages) if generator.is_state(storage)), None
        )
        self.graph = IRGraph(
            [b.input for b in inputs],
            trace.nodes,
            self.results.values + [inputs[i].current for i in written],
        )

    def _bind(self, inputs: Sequence[Borrowed], varying: int, written: Sequence[int]) -> None:
        arrays = [borrowed.array for borrowed in inputs]
        resized = self._sizing.slots if self._sizing else []
        self._fixed, self._written = tuple(arrays[varying:]), written
        self.first_inputs = arrays[:varying]  # for the call that was traced, which then drops them
        self._fetched_signatures = list(map(signature, arrays[varying - len(self._fetchers) : varying]))
        self._written_arguments = [slot for slot in written if slot < varying]
        self._sharing = Sharing(list(map(address_proxy, arrays)), varying, set(written), resized)
        # These are copied for each call, which spares kernels other devices, byte orders, aliases and gaps.
        self._staged = {
            slot: inputs[slot].input.type.dtype
            for slot, array in enumerate(arrays)
            if device_of(array) != self.device
            or not is_native(address_proxy(array))
            or slot in self._sharing.slots
            or (slot in written and not Layout.of(array).is_dense)
        }
        self._layouts = [
            Layout.dense(b.input.type.shape)
            if slot in self._staged or slot in resized
            else Layout.of(b.array)
            for slot, b in enumerate(inputs)
        ]
        # Calls that write captured tensors, the random state among them, take turns.
        self._lock: Any = contextlib.nullcontext()
        if len(written) > len(self._written_arguments):
            self._lock = threading.RLock()
            _serialised.add(self)

    def plan(self) -> Plan:
        return make_plan(self.graph, self._layouts, self._overwrites, self.backend.options)

    def lower(self, plan: Plan) -> Lowered:
        return lower(plan, arrays=len(self._layouts) + len(self.results.types))

    def compile(self) -> None:
        with at_stage(self.symbols, Stage.PLANNING):
            self.executable = compile_graph(
                self.graph, self._layouts, self._overwrites, self.backend, self.symbols
            )
        if self._sizing:
            self._sizing.close()

    def reason_to_stay(self, arguments: Sequence[Array]) -> str:
        """Why a static variant, just traced, can have no twin with run-time sizes, if it cannot."""
        if broken := self._guards.broken():
            return f"it changes {broken.name}, so tracing it twice would do so twice"
        if any(slot < len(arguments) for slot in self._sharing.slots):
            return "it writes memory that an argument shares"
        if not all(arguments[slot].flags.c_contiguous for slot in self._written if slot < len(arguments)):
            return "it writes an argument that is not contiguous"
        return ""

    def agrees_with(self, static: Variant) -> bool:
        assert self.symbols is not None
        results = self.results.counterparts(static.results)
        if results is None or self._written != static._written:
            return False
        outputs = [*results, *static.graph.outputs[len(static.results.values) :]]
        return agree(
            self.graph, self.symbols.examples, IRGraph(static.graph.inputs, static.graph.nodes, outputs)
        )

    def fits(self, arguments: Sequence[Array]) -> bool:
        """Whether the arguments meet the guards on its run-time sizes."""
        return self._sizing is None or self._sizing.fits(arguments, self._written_arguments)

    def inputs_for(self, arguments: Sequence[Array]) -> Sequence[Array] | str:
        """The arrays that vary from call to call or, if this variant does not fit, what has changed."""
        if broken := self._guards.broken():
            return broken.name
        if self._sizing and not self.fits(arguments):
            return ""
        varying = arguments
        if self._fetchers:
            fetched = [array_of(read()) for read in self._fetchers]
            if list(map(signature, fetched)) != self._fetched_signatures:
                return "a tensor that another thread rebinds"  # since the guards looked at it
            varying = [*arguments, *fetched]
        inputs = (*varying, *self._fixed) if self._inspected else ()
        for slot, number in self._inspected.items():
            if inputs[slot].tobytes() != number:
                return "a float argument or a size whose value Python code reads"
        proxies = varying if self.device == CPU else list(map(address_proxy, varying))
        return varying if self._sharing.matches(proxies) else "the memory that its tensors share"

    def __call__(self, varying: Sequence[Array]) -> Any:
        for written in self._written_arguments:
            if not is_writable(varying[written]):
                raise read_only()
        varying, sizes, types = self._sized(varying) if self._sizing else (varying, (), self.results.types)
        outputs = [self.backend.empty(*type) for type in types]
        inputs, lock = (*varying, *self._fixed), self._lock
        if (slot := self._generator) is not None:  # which may be another than the tracing thread's
            memory, is_shared = generator.state_memory()
            inputs = (*inputs[:slot], memory, *inputs[slot + 1 :])
            if not is_shared and self._written == [*self._written_arguments, slot]:
                lock = contextlib.nullcontext()
        with lock:
            if self._staged:
                staged = StagedInputs(inputs, self._staged, self.device)
                self.executable((*staged.arrays, *outputs), sizes)
                staged.write_back(self._written)
            else:
                self.executable((*inputs, *outputs), sizes)
        return self.results.rebuilt(outputs)

    def _sized(self, varying: Sequence[Array]) -> tuple[Sequence[Array], tuple[int, ...], Sequence[Type]]:
        """The inputs as the code takes them, the symbols' values, and the results' types."""
        if self._sizing is None:
            return varying, (), self.results.types
        varying, sizes = list(varying), self._sizing.sizes(varying)
        for slot in self._sizing.slots:
            if not varying[slot].flags.c_contiguous:
                varying[slot] = varying[slot].copy()
        types = self._sizing.result_types(sizes)
        assert types is not None
        return varying, sizes, types

    @property
    def draws(self) -> bool:
        """Whether it uses the generator of random numbers."""
        return self._generator is not None

    def call_arguments(self, varying: Sequence[Array]) -> tuple[list[Array], list[Array], tuple[int, ...]]:
        """The executable's inputs, outputs and sizes. Writes to staged inputs do not reach the originals."""
        varying, sizes, types = self._sized(varying)
        inputs = [*varying, *self._fixed]
        if self._generator is not None:
            inputs[self._generator] = generator.state_memory()[0]
        staged = StagedInputs(inputs, self._staged, self.device)
        return staged.arrays, [self.backend.empty(*type) for type in types], sizes

    def spare_arguments(self, varying: Sequence[Array]) -> tuple[tuple[Array, ...], tuple[int, ...]]:
        """All that the executable takes, with copies of what it would write."""
        inputs, outputs, sizes = self.call_arguments(varying)
        for slot in self._written:
            inputs[slot] = inputs[slot].copy("K")
        return (*inputs, *outputs), sizes
