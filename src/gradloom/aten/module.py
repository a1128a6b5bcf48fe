"""A `torch.nn.Module` as one of Gradloom's. It is recorded for each mode, and for sizes that need it."""

from __future__ import annotations

import copy
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, Self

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

from gradloom.aten.functions import recording_functions
from gradloom.aten.interpreter import run
from gradloom.aten.nestings import register_holders
from gradloom.aten.recorder import Recorder, Untraceable
from gradloom.aten.sizes import Bindings
from gradloom.aten.steps import Recording
from gradloom.aten.tensors import TORCH_DTYPES, array_of, obstacle
from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.module import Module
from gradloom.core.parameter import Buffer, Parameter
from gradloom.core.tensor import Number, Tensor
from gradloom.core.tracing import state
from gradloom.ir.polynomials import Size
from gradloom.ir.sizes import example, is_static
from gradloom.transforms.jit.arguments import Static

_DATA_DEPENDENT = DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode
_recording_lock = threading.RLock()  # PyTorch's flags for tracing belong to the process


def _own_tensors(module: Any) -> Iterator[tuple[str, Any]]:
    for holder in (module._parameters, module._buffers):
        yield from ((name, tensor) for name, tensor in holder.items() if tensor is not None)


class TorchPart(Module):
    """What one of PyTorch's modules holds: its mode, and its members under their names."""

    def __init__(self, original: Any, made: dict[int, Any]) -> None:
        made[id(original)] = self
        self.training, self._kind = original.training, type(original).__name__
        for name, tensor in _own_tensors(original):
            if id(tensor) not in made:
                made[id(tensor)] = _sharing(name, tensor, name not in original._non_persistent_buffers_set)
            object.__setattr__(self, name, made[id(tensor)])
        for name, child in original._modules.items():
            if child is not None:
                setattr(self, name, made.get(id(child)) or TorchPart(child, made))

    def __getitem__(self, key: int | str) -> Any:
        """For those that were a `Sequential`, a `ModuleList` or a `ModuleDict`."""
        children = {name: x for name, x in vars(self).items() if isinstance(x, Module)}
        return list(children.values())[key] if isinstance(key, int) else children[key]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(
            f"this {self._kind} only holds state, as a part of what from_torch was given; "
            "to call it, give it to from_torch too"
        )

    def __repr__(self) -> str:
        return self._kind + super().__repr__().removeprefix(type(self).__name__)


def _sharing(name: str, tensor: Any, is_saved: bool) -> Tensor:
    if reason := "a lazy parameter" if torch.nn.parameter.is_lazy(tensor) else obstacle(tensor):
        raise TypeError(f"from_torch: expected dense tensors on the CPU, got {reason} as {name}")
    contents = Tensor.of_array(array_of(tensor))
    if not is_saved:
        return contents
    is_parameter = isinstance(tensor, torch.nn.Parameter) and (
        tensor.is_floating_point() or tensor.is_complex()
    )
    shared = Parameter(0.0, tensor.requires_grad) if is_parameter else Buffer(0.0)
    shared._become(contents)
    return shared


class TorchModule(TorchPart):
    def __init__(self, original: Any) -> None:
        super().__init__(original, {})
        self._tracer = _Tracer(original)

    def train(self, mode: bool = True) -> Self:
        """The original follows. Its own `train` may keep some of its parts in another mode."""
        super().train(mode)
        self._tracer.original.train(mode)
        for part, original in self._tracer.pairs(self):
            part.training = original.training
        return self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        traced, tensors, sizes = self._tracer.fitting(self, args, kwargs)
        found = run(traced.recording, tensors, sizes, traced.recording.outputs)
        return tree.unflatten(traced.structure, found)


def converted(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchModule:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"from_torch: expected a torch.nn.Module, got {type(module).__name__}")
    made = TorchModule(getattr(module, "_orig_mod", module))  # which torch.compile wraps
    if args or kwargs:
        register_holders((args, kwargs))
        made._tracer.fitting(made, args, kwargs)
    return made


class _Traced(NamedTuple):
    recording: Recording
    structure: tree.Structure  # of the outputs
    axes: list[Any]  # of the arguments: a number or a symbol for each
    guards: list[Any]

    def sizes_for(self, extents: Sequence[int]) -> Bindings | None:
        """None if it does not hold for these. It is not made to fit by pinning a run-time size."""
        for axis, extent in zip(self.axes, extents, strict=True):
            if extent < 2 if not isinstance(axis, int) else not is_static(extent) or extent != axis:
                return None
        examples = Bindings(zip(self.axes, map(example, extents), strict=True))
        sizes = Bindings(zip(self.axes, extents, strict=True))
        # The examples go first, so that only the recording which fits leaves guards.
        return sizes if all(map(examples, self.guards)) and all(map(sizes, self.guards)) else None


def _argument(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return as_tensor(array_of(leaf))
    if isinstance(leaf, Number):
        return float(leaf)
    return int(leaf) if type(leaf) is Size else as_tensor(leaf) if isinstance(leaf, np.ndarray) else leaf


class _Tracer:
    """Copies of a module share it. It reads the original's code and settings, and never its numbers."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self._traces: dict[Hashable, list[tuple[tuple[int, ...], _Traced]]] = {}

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _Tracer, (self.original,)

    def pairs(self, module: TorchPart) -> list[tuple[TorchPart, Any]]:
        """Each part once, with its original."""
        found: dict[int, tuple[TorchPart, Any]] = {}

        def visit(part: TorchPart, original: Any) -> None:
            if id(original) not in found:
                if not isinstance(part, TorchPart):
                    raise TypeError(
                        f"from_torch: a {type(original).__name__} was replaced by a {type(part).__name__}; "
                        "change the PyTorch model, and convert it again"
                    )
                found[id(original)] = part, original
                for name, child in original._modules.items():
                    if child is not None:
                        visit(getattr(part, name), child)

        visit(module, self.original)
        return list(found.values())

    def fitting(
        self, module: TorchPart, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[_Traced, list[Tensor], Bindings]:
        """A recording for the call, its inputs, and the values of its symbols."""
        leaves, structure = tree.flatten((args, kwargs))
        leaves, pairs = list(map(_argument, leaves)), self.pairs(module)
        given = [x for x in leaves if isinstance(x, Tensor)]
        held = {id(x): getattr(part, name) for part, original in pairs for name, x in _own_tensors(original)}
        key = (
            structure,
            *((x.ndim, x.dtype) if isinstance(x, Tensor) else Static(x) for x in leaves),
            *(x.type for x in held.values()),
            *(part.training for part, _ in pairs),
            state.autocast,
        )
        extents, tensors = [n for x in given for n in x.shape], [*given, *held.values()]
        with _recording_lock:
            known = self._traces.setdefault(key, [])
            for _, traced in known:
                if (sizes := traced.sizes_for(extents)) is not None:
                    return traced, tensors, sizes
            # As under jit, an axis becomes symbolic once it has changed.
            earlier = [
                own for traces in self._traces.values() for own, _ in traces if len(own) == len(extents)
            ]
            varies = [
                not is_static(n) or any(own[axis] != n for own in earlier) for axis, n in enumerate(extents)
            ]
            traced = _trace(pairs, held, leaves, structure, iter(varies))
            known.insert(0, (tuple(map(example, extents)), traced))
        for axis, extent in zip(traced.axes, extents, strict=True):
            if isinstance(axis, int):
                int(extent)  # which pins it
        sizes = traced.sizes_for(
            [n if not isinstance(axis, int) else axis for axis, n in zip(traced.axes, extents, strict=True)]
        )
        assert sizes is not None
        return traced, tensors, sizes


def _fake(mode: Any, x: Tensor, varies: Sequence[bool]) -> Any:
    dynamism = [DimDynamic.DYNAMIC if flag else DimDynamic.STATIC for flag in varies]
    real = torch.empty(tuple(map(example, x.shape)), dtype=TORCH_DTYPES[x.dtype])
    if isinstance(x, Parameter):
        real = torch.nn.Parameter(real)
    return mode.from_tensor(real, symbolic_context=StatelessSymbolicContext(dynamic_sizes=dynamism))


def _twins(pairs: Sequence[tuple[TorchPart, Any]], fakes: dict[int, Any]) -> dict[int, Any]:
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


def _trace(
    pairs: Sequence[tuple[TorchPart, Any]],
    held: dict[int, Tensor],
    leaves: Sequence[Any],
    structure: tree.Structure,
    varies: Iterator[bool],
) -> _Traced:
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
    originals = {id(x): x for _, original in pairs for _, x in _own_tensors(original)}
    for key, fake in fakes.items():
        recorder.add_input(fake, originals[key])
    twins, (args, kwargs) = _twins(pairs, fakes), tree.unflatten(structure, given)
    narrow = torch.autocast("cpu", TORCH_DTYPES.get(state.autocast), enabled=state.autocast is not None)
    try:
        with _compiling_state_context(), _override_builtin_ops(), _NonStrictTorchFunctionHandler(), narrow:
            with recorder.active(), recording_functions(recorder):
                returned = twins[id(pairs[0][1])](*args, **kwargs)
                for _, original in pairs:
                    for name, x in original._buffers.items():
                        if x is not None and (new := twins[id(original)]._buffers[name]) is not fakes[id(x)]:
                            _assign(name, fakes[id(x)], new)
    except (Untraceable, *_DATA_DEPENDENT) as error:
        cause = error if isinstance(error, Untraceable) else "Python code that depends on a tensor's values"
        raise NotImplementedError(
            f"from_torch cannot trace {cause}; the traceback above shows where. "
            'torch.compile(model, backend="gradloom") runs such a part in PyTorch'
        ) from error
    if missing := recorder.recording.missing:
        raise NotImplementedError(
            f"from_torch: there is no rule for {', '.join(missing)}; write that part with other operations, "
            'or use torch.compile(model, backend="gradloom"), which runs such ops in PyTorch'
        )
    register_holders(returned)
    outputs, result_structure = tree.flatten(returned)
    recorder.recording.outputs = list(map(recorder.noted, outputs))
    return _Traced(
        recorder.recording, result_structure, axes, [guard.expr for guard in mode.shape_env.guards]
    )


def _assign(name: str, buffer: Any, new: Any) -> None:
    """Code that rebinds a buffer writes it here."""
    if new is None or new.shape != buffer.shape:
        raise Untraceable(f"a buffer, {name}, whose shape changes")
    buffer.copy_(new.detach())
