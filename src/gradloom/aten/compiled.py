"""The back end of `torch.compile`: a graph of Dynamo's as a compiled function, and a node of autograd."""

import contextlib
import ctypes
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import sympy
import torch

from gradloom.aten import FallbackWarning
from gradloom.aten.dynamo import recorded
from gradloom.aten.interpreter import from_order, in_order, run
from gradloom.aten.sizes import Bindings
from gradloom.aten.steps import AtenGraph, Slot, slots_in
from gradloom.aten.tensors import array_of, torch_tensor
from gradloom.backends.cpu.target import OpenMP, own_threads
from gradloom.core.tensor import Tensor
from gradloom.ir import Array
from gradloom.ir.symbols import Symbols
from gradloom.ops import generator
from gradloom.transforms.jit.arguments import Arguments
from gradloom.transforms.jit.dynamic import symbols_for
from gradloom.transforms.jit.function import Jitted
from gradloom.transforms.jit.pausing import PausedCall, both_passes
from gradloom.transforms.jit.variant import Variant

_warned: set[str] = set()


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"gradloom: {message}", FallbackWarning, stacklevel=2)


def _uncompiled(graph: Any, error: Exception) -> Callable[..., Sequence[Any]]:
    _warn_once(f"a whole graph runs in PyTorch, because of {str(error).partition(chr(10))[0]}")
    return graph.forward  # type: ignore[no-any-return]


@functools.cache
def _pytorchs_threads() -> OpenMP | int:
    """Its OpenMP where that has GNU's interface, as on Linux and macOS. Else Gradloom's own pool."""
    library = ctypes.CDLL(torch._C.__file__)
    functions: list[Any] = [getattr(library, name, None) for name in ("GOMP_parallel", "omp_get_thread_num")]
    return OpenMP(*(ctypes.cast(x, ctypes.c_void_p).value or 0 for x in functions)) if all(functions) else 0


def _on_pytorchs_threads() -> contextlib.AbstractContextManager[None]:
    return own_threads(torch.get_num_threads(), _pytorchs_threads())


def compiled(graph: Any, examples: Sequence[Any]) -> Callable[..., Any]:
    try:
        recording = recorded(graph, examples)
    except RuntimeError as error:  # Dynamo has run the graph on fake tensors, so it is no fault of that
        return _uncompiled(graph, error)
    for name in recording.missing:
        _warn_once(f"{name} has no rule, so it runs in PyTorch")
    wanted = [torch.is_grad_enabled() and getattr(x, "requires_grad", False) for x in examples]
    return CompiledGraph(graph, recording, wanted)


class _SizedAsInPyTorch(Jitted):
    """Its run-time sizes are the axes that Dynamo has made symbolic."""

    def __init__(self, function: Callable[..., Any], axes: Sequence[Any]) -> None:
        super().__init__(function)
        numbers = {axis: -place for place, axis in enumerate(axes, 1) if isinstance(axis, sympy.Basic)}
        self._unlike_any = tuple(numbers.get(axis, axis) for axis in axes)

    def _symbols(self, arguments: Arguments) -> Symbols | None:
        return symbols_for(arguments.extents, [self._unlike_any])


class CompiledGraph:
    """Tensors pass as arrays whose axes are in the order of memory. So channels-last images stay that."""

    def __init__(self, graph: Any, recording: AtenGraph, wanted: Sequence[bool]) -> None:
        self._graph, self._recording = graph, recording
        self._fallback: Callable[..., Sequence[Any]] | None = None
        inputs = recording.inputs
        self._tensors = [place for place, x in enumerate(inputs) if isinstance(x, Slot)]
        self._wanted = [place for place in self._tensors if wanted[place]]
        self._written = [place for place in self._tensors if inputs[place] in recording.written]
        self._views = recording.shared_outputs
        computed = (x.root if x in self._views else x for x in slots_in(recording.outputs))
        self._results = [x for x in dict.fromkeys(computed) if x not in inputs]
        if self._wanted:  # then it writes copies, which autograd must see assigned
            self._results += [inputs[place] for place in self._written]
        axes = [inputs[place].shape[axis] for place in self._tensors for axis in inputs[place].order]
        unbound = recording.symbols - set(axes)
        self._numbers = [place for place, x in enumerate(inputs) if x in unbound]
        counts = [inputs[place] for place in self._numbers if inputs[place].is_integer]
        self._jitted = _SizedAsInPyTorch(
            self._traced, [*axes, *(n for count in counts for n in (count, -count, 0))]
        )
        self._read_on_resuming: dict[Variant, list[int]] = {}

    def _traced(self, *given: Any) -> Any:
        slots, count = self._recording.inputs, len(self._tensors)
        inputs: list[Any] = [None] * len(slots)
        for place, x in zip(self._tensors, given, strict=False):
            inputs[place] = x
        known = [
            (slots[place].shape[axis], extent)
            for place in self._tensors
            for axis, extent in zip(slots[place].order, inputs[place].shape, strict=True)
        ]
        for place, x in zip(self._numbers, given[count:], strict=True):
            known.append((slots[place], x.shape[0] - x.shape[1] if getattr(x, "ndim", 0) else x))

        def function(*primals: Tensor) -> list[Tensor]:
            own = {**dict(enumerate(inputs)), **dict(zip(self._wanted, primals, strict=True))}
            for place in self._tensors:
                x = own[place].copy() if self._wanted and place in self._written else own[place]
                own[place] = from_order(x, slots[place].order)
            found = run(self._recording, list(own.values()), Bindings(known), self._results)
            return [in_order(x, slot.order) for x, slot in zip(found, self._results, strict=True)]

        return (
            both_passes(function, *(inputs[place] for place in self._wanted)) if self._wanted else function()
        )

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._fallback is not None:
            return self._fallback(*args)
        slots, given = self._recording.inputs, list(args)
        for place in self._written if self._wanted else ():
            given[place] = args[place].clone()
        arrays = [in_order(array_of(given[place]), slots[place].order) for place in self._tensors]
        numbers = (
            args[place].item() if torch.is_tensor(args[place]) else args[place] for place in self._numbers
        )
        # An integer passes as the extents of an empty array, which makes it a run-time size.
        sized = (np.empty((max(x, 0), max(-x, 0), 0)) if type(x) is int else x for x in numbers)
        with _on_pytorchs_threads(), generator.own_state():
            try:
                variant, inputs = self._jitted.prepare((*arrays, *sized), {})
            except (NotImplementedError, TypeError, ValueError) as error:
                self._fallback = _uncompiled(self._graph, error)
                return self._fallback(*args)
            if variant.draws:
                generator.seed(torch.randint(2**63 - 1, ()).item())
            if self._wanted:
                found = _AutogradNode.apply(
                    self, variant, inputs, given, *(given[place] for place in self._wanted)
                )
            else:
                found = self.results(variant(inputs))
                torch.autograd.graph.increment_version([args[place] for place in self._written])
        return self._outputs(args, dict(zip(self._results, found, strict=True)))

    def results(self, tensors: Sequence[Tensor]) -> list[Any]:
        pairs = zip(tensors, self._results, strict=True)
        return [torch_tensor(from_order(x._array(), slot.order)) for x, slot in pairs]

    def _outputs(self, args: Sequence[Any], found: dict[Slot, Any]) -> list[Any]:
        slots, outputs = self._recording.inputs, self._recording.outputs
        for place in self._written if self._wanted else ():
            target = args[place]
            with torch.set_grad_enabled(not (target.is_leaf and target.requires_grad)):
                target.copy_(found[slots[place]])
        if all(isinstance(x, Slot) and x in found for x in outputs) and not self._written:
            return [found[x] for x in outputs]
        found |= {slots[place]: args[place] for place in self._tensors}
        sizes = Bindings((x, args[place]) for place, x in enumerate(slots) if not isinstance(x, Slot))
        for view in self._views:
            base = found[view.root].detach() if view.detached else found[view.root]
            offset = base.storage_offset() + sizes(view.offset - view.root.offset)
            found[view] = base.as_strided([*map(sizes, view.shape)], [*map(sizes, view.strides)], offset)
        return [found[x] if isinstance(x, Slot) else sizes(x) for x in outputs]

    def read_on_resuming(self, variant: Variant) -> list[int]:
        """The places of the tensors that its backward pass reads."""
        if variant not in self._read_on_resuming:
            used = variant.executable.program.slots_used_on_resuming()  # type: ignore[attr-defined]
            self._read_on_resuming[variant] = [
                place for slot, place in enumerate(self._tensors) if slot in used
            ]
        return self._read_on_resuming[variant]

    def gradients(self, call: PausedCall, cotangents: Sequence[Any], is_last: bool) -> list[Any]:
        arrays = [
            None if x is None else array_of(x.permute(slot.order).contiguous())
            for x, slot in zip(cotangents, self._results, strict=True)
        ]
        with _on_pytorchs_threads():
            found = call.gradients(arrays, is_last)
        orders = (self._recording.inputs[place].order for place in self._wanted)
        return [
            None if x is None else torch_tensor(from_order(x, order))
            for x, order in zip(found, orders, strict=True)
        ]


class _AutogradNode(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        context: Any,
        graph: CompiledGraph,
        variant: Variant,
        inputs: Sequence[Array],
        args: Sequence[Any],
        *_: Any,
    ) -> tuple[Any, ...]:
        context.graph, context.call = graph, PausedCall(variant, inputs)
        results, cotangents = graph.results(context.call.passes.results), context.call.passes.cotangents
        context.set_materialize_grads(False)
        context.mark_non_differentiable(
            *(x for x, own in zip(results, cotangents, strict=True) if own is None)
        )
        # So that PyTorch raises if one of them changes, or if the backward pass comes twice.
        context.save_for_backward(*(args[place] for place in graph.read_on_resuming(variant)))
        return tuple(results)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        _ = context.saved_tensors
        if torch.is_grad_enabled():
            raise NotImplementedError(
                "the back end 'gradloom' gives no second derivatives, got create_graph=True; "
                "leave this part uncompiled, or use gl.from_torch and gl.grad"
            )
        call, is_last = context.call, not torch._C._autograd._get_current_graph_task_keep_graph()
        if call is None:
            raise RuntimeError("Trying to backward through the graph a second time; pass retain_graph=True")
        if is_last:
            context.call = None
        return None, None, None, None, *context.graph.gradients(call, cotangents, is_last)
