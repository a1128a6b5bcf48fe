"""Recording a `torch.autograd.Function` with its own backward pass, and a checkpointed region."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.utils._pytree import tree_leaves

from gradloom.aten.recorder import Recorder
from gradloom.aten.steps import CheckpointStep, GradientStep

_patching = threading.RLock()


class _FunctionContext(FunctionCtx):  # type: ignore[misc]
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _is_inexact(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and bool(x.is_floating_point() or x.is_complex())


def _apply(recorder: Recorder, function: Any, *args: Any, **kwargs: Any) -> Any:
    context = _FunctionContext()
    context.needs_input_grad = tuple(map(_is_inexact, args))
    with torch.no_grad():
        if function.setup_context is _SingleLevelFunction.setup_context:
            returned = function.forward(context, *args, **kwargs)
        else:
            returned = function.forward(*args, **kwargs)
            function.setup_context(context, args, returned)
    if not torch.is_grad_enabled():
        return returned
    values = list(returned) if isinstance(returned, tuple) else [returned]
    constant = set(map(id, context.non_differentiable))
    places = [place for place, x in enumerate(values) if _is_inexact(x) and id(x) not in constant]
    cotangents = [torch.zeros_like(x) if isinstance(x, torch.Tensor) else None for x in values]

    def backward() -> list[Any]:
        found = function.backward(context, *cotangents)
        pairs = zip(found if isinstance(found, tuple) else (found,), args, strict=False)
        return [gradient for gradient, x in pairs if _is_inexact(x)]

    operands, before = recorder.noted(list(filter(_is_inexact, args))), [values[place] for place in places]
    block, after = recorder.block(backward), list(map(torch.empty_like, before))
    old, new, seeds = recorder.noted([before, after, [cotangents[place] for place in places]])
    recorder.recording.steps.append(GradientStep(operands, old, new, seeds, block))
    for place, x in zip(places, after, strict=True):
        values[place] = x
    return tuple(values) if isinstance(returned, tuple) else values[0]


@contextlib.contextmanager
def recording_functions(recorder: Recorder) -> Iterator[None]:
    """No mode sees `Function.apply`, whose gradient would be lost. So it is replaced, for this thread."""
    thread = threading.get_ident()

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() == thread:
            return _apply(recorder, function, *args, **kwargs)
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)

    with _patching, mock.patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield


def checkpointed(recorder: Recorder, function: Callable[..., Any], *args: Any) -> Any:
    returned = []

    def call() -> list[Any]:
        returned.append(function(*args))
        return [x for x in tree_leaves(returned) if isinstance(x, torch.Tensor)]

    block = recorder.block(call)
    recorder.recording.steps.append(CheckpointStep(block))
    return returned[0]
