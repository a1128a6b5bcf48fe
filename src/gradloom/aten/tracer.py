"""Recording a `torch.nn.Module` for each mode and kind of arguments, and again for sizes that need it."""

from __future__ import annotations

import contextlib
import copy
import threading
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self
from unittest import mock

import numpy as np
import torch
from torch._export.non_strict_utils import _NonStrictTorchFunctionHandler, _override_builtin_ops
from torch._export.utils import _compiling_state_context
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
)
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    StatelessSymbolicContext,
)
from torch.nn.modules import transformer

from gradloom.aten.functions import recording_functions
from gradloom.aten.nestings import register_holders
from gradloom.aten.recorder import Recorder, Untraceable
from gradloom.aten.sizes import Bindings
from gradloom.aten.steps import AtenGraph
from gradloom.aten.tensors import TORCH_DTYPES, array_of
from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Number, Tensor
from gradloom.core.tracing import state
from gradloom.ir.polynomials import Size
from gradloom.ir.sizes import example, is_static
from gradloom.ir.symbols import LEAST_SIZE
from gradloom.transforms.jit.arguments import Static

_DATA_DEPENDENT = DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode
_lock = threading.RLock()  # PyTorch's flags for tracing belong to the process


def own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    for holder in (module._parameters, module._buffers):
        yield from ((name, tensor) for name, tensor in holder.items() if tensor is not None)


class Traced(NamedTuple):
    recording: AtenGraph
    structure: tree.Structure  # of the outputs
    axes: list[Any]  # of the arguments: a number or a symbol for each
    guards: list[Any]
    examples: tuple[int, ...]

    def holds_for(self, extents: Sequence[int]) -> bool:
        """It asks the examples of run-time sizes, so as to leave no guard."""
        for axis, extent in zip(self.axes, extents, strict=True):
            if isinstance(axis, int):
                if axis != example(extent) or (axis >= LEAST_SIZE and not is_static(extent)):
                    return False
            elif example(extent) < LEAST_SIZE:
                return False
        return all(map(Bindings(zip(self.axes, map(example, extents), strict=True)), self.guards))

    def sizes(self, extents: Sequence[int]) -> Bindings:
        """For extents that it holds for. Its guards become those of the run-time sizes among them."""
        pairs = zip(self.axes, extents, strict=True)
        sizes = Bindings([(axis, int(n) if isinstance(axis, int) else n) for axis, n in pairs])
        for guard in self.guards:
            sizes(guard)
        return sizes


def _argument(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return as_tensor(array_of(leaf))
    if isinstance(leaf, np.ndarray):
        return as_tensor(leaf)
    if isinstance(leaf, Number):
        return float(leaf)
    return int(leaf) if type(leaf) is Size else leaf


class Tracer:
    """Copies of a module share it. It reads the original's code and settings, and never its numbers."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self._traces: dict[Hashable, list[Traced]] = {}
        self._addresses = self._current_addresses()

    def _current_addresses(self) -> dict[str, int]:
        return {name: x.data_ptr() for name, x in self.original.named_parameters()}

    def _warn_of_moved_parameters(self) -> None:
        earlier, self._addresses = self._addresses, self._current_addresses()
        if moved := [name for name, address in self._addresses.items() if earlier.get(name) != address]:
            warnings.warn(
                f"from_torch: the original's {moved[0]} has got other memory since it was converted, so "
                "the two modules no longer share it; write parameters in place, or convert it again",
                stacklevel=2,
            )

    def modes_after_train(self, module: Module, mode: bool) -> list[tuple[Module, bool]]:
        """For each part. The original's own `train` may keep some in another mode."""
        pairs = self.pairs(module)
        twins = _twins(pairs, {id(x): x for _, original in pairs for _, x in own_tensors(original)})
        twins[id(self.original)].train(mode)
        return [(part, twins[id(original)].training) for part, original in pairs]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracer, (self.original,)

    def pairs(self, module: Module) -> list[tuple[Module, Any]]:
        """Each of the module's parts once, with its original."""
        found: dict[int, tuple[Module, Any]] = {}

        def visit(part: Module, original: Any) -> None:
            if getattr(part, "_kind", None) != type(original).__name__:
                raise TypeError(
                    f"from_torch: a {type(original).__name__} of the original does not match what is in its "
                    "place here; to replace a part, change the PyTorch model and convert it again"
                )
            found[id(original)] = part, original
            for name, child in original._modules.items():
                if child is not None and id(child) not in found:
                    visit(getattr(part, name, None), child)  # type: ignore[arg-type]

        visit(module, self.original)
        return list(found.values())

    def fitting(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Traced, list[Tensor], Bindings]:
        """A recording for the call, its inputs, and the values of its symbols."""
        leaves, structure = tree.flatten((args, kwargs))
        leaves, pairs = list(map(_argument, leaves)), self.pairs(module)
        given = [x for x in leaves if isinstance(x, Tensor)]
        held = {id(x): getattr(part, name) for part, original in pairs for name, x in own_tensors(original)}
        key = (
            structure,
            *((x.ndim, x.dtype) if isinstance(x, Tensor) else Static(x) for x in leaves),
            *(x.type for x in held.values()),
            *(part.training for part, _ in pairs),
            state.autocast,
        )
        extents = [n for x in given for n in x.shape]
        with _lock:
            self._warn_of_moved_parameters()
            known = self._traces.setdefault(key, [])
            traced = next((own for own in known if own.holds_for(extents)), None)
            if traced is None:
                traced = _trace(pairs, held, leaves, structure, self._varying(extents))
                known.insert(0, traced)
        return traced, [*given, *held.values()], traced.sizes(extents)

    def _varying(self, extents: Sequence[int]) -> Iterator[bool]:
        """As under jit, an axis becomes symbolic once it has changed."""
        earlier = [
            x.examples for own in self._traces.values() for x in own if len(x.examples) == len(extents)
        ]
        for axis, extent in enumerate(extents):
            yield not is_static(extent) or any(own[axis] != extent for own in earlier)


def _fake(mode: Any, x: Tensor, varies: Sequence[bool]) -> Any:
    dynamism = [DimDynamic.DYNAMIC if flag else DimDynamic.STATIC for flag in varies]
    real = torch.empty(tuple(map(example, x.shape)), dtype=TORCH_DTYPES[x.dtype])
    if isinstance(x, Parameter):
        real = torch.nn.Parameter(real)
    return mode.from_tensor(real, symbolic_context=StatelessSymbolicContext(dynamic_sizes=dynamism))


def _twins(pairs: Sequence[tuple[Module, Any]], fakes: dict[int, Any]) -> dict[int, Any]:
    """Shallow copies of the originals, with fake tensors. What their code assigns is lost with them."""
    twins = {id(original): object.__new__(type(original)) for _, original in pairs}
    for part, original in pairs:
        own = vars(twins[id(original)])
        own.update(
            {name: copy.copy(x) if type(x) in (list, dict) else x for name, x in vars(original).items()}
        )
        own["training"] = part.training
        for holder, replacements in (("_parameters", fakes), ("_buffers", fakes), ("_modules", twins)):
            own[holder] = {name: replacements.get(id(x)) for name, x in own[holder].items()}
    return twins


def _write_rebound_buffers(original: Any, twin: Any, fakes: dict[int, Any]) -> None:
    for name, buffer in original._buffers.items():
        if buffer is not None and (new := twin._buffers[name]) is not (old := fakes[id(buffer)]):
            if new is None or new.shape != old.shape:
                raise Untraceable(f"a buffer, {name}, whose shape changes")
            old.copy_(new.detach())


@contextlib.contextmanager
def _as_in_an_export() -> Iterator[None]:
    """Models then skip their checks of values, and Python's indexing and `max` keep sizes symbolic."""
    dtype = None if state.autocast is None else TORCH_DTYPES[state.autocast]
    narrow = torch.autocast("cpu", dtype, enabled=dtype is not None)
    # A transformer looks at its mask only to see whether it can do without.
    masks = mock.patch.object(transformer, "_detect_is_causal_mask", lambda _, hint=None, *__: hint is True)
    try:
        with (
            _compiling_state_context(),
            _override_builtin_ops(),
            _NonStrictTorchFunctionHandler(),
            narrow,
            masks,
        ):
            yield
    except (Untraceable, *_DATA_DEPENDENT) as error:
        cause = error if isinstance(error, Untraceable) else "Python code that depends on a tensor's values"
        raise NotImplementedError(
            f"from_torch cannot trace {cause}; the traceback above shows where. "
            'torch.compile(model, backend="gradloom") runs such a part in PyTorch'
        ) from error


def _trace(
    pairs: Sequence[tuple[Module, Any]],
    held: dict[int, Tensor],
    leaves: Sequence[Any],
    structure: tree.Structure,
    varies: Iterator[bool],
) -> Traced:
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with torch.inference_mode(False), torch.enable_grad():
        recorder = Recorder(mode)
        given = [
            _fake(mode, x, [next(varies) for _ in x.shape]) if isinstance(x, Tensor) else x for x in leaves
        ]
        fakes = {key: _fake(mode, x, [False] * x.ndim) for key, x in held.items()}
    for x in filter(torch.is_tensor, given):
        recorder.add_input(x)
    axes = [axis for slot in recorder.recording.inputs for axis in slot.shape]
    originals = {id(x): x for _, original in pairs for _, x in own_tensors(original)}
    for key, fake in fakes.items():
        recorder.add_input(fake, originals[key])
    twins, (args, kwargs) = _twins(pairs, fakes), tree.unflatten(structure, given)
    with _as_in_an_export(), recorder.active(), recording_functions(recorder):
        returned = twins[id(pairs[0][1])](*args, **kwargs)
        for _, original in pairs:
            _write_rebound_buffers(original, twins[id(original)], fakes)
    if missing := recorder.recording.missing:
        raise NotImplementedError(
            f"from_torch: there is no rule for {', '.join(missing)}; write that part with other operations, "
            'or use torch.compile(model, backend="gradloom"), which runs such ops in PyTorch'
        )
    register_holders(returned)
    outputs, result_structure = tree.flatten(returned)
    recorder.recording.outputs = list(map(recorder.noted, outputs))
    examples = tuple(example(n) for x in leaves if isinstance(x, Tensor) for n in x.shape)
    return Traced(
        recorder.recording, result_structure, axes, [x.expr for x in mode.shape_env.guards], examples
    )
