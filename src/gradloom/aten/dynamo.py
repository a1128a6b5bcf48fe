"""Recording a graph that Dynamo has captured, with Dynamo's own symbols for its sizes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo.source import FloatTensorSource

from gradloom.aten.functions import checkpointed, recording_functions
from gradloom.aten.recorder import Recorder, Untraceable, memory_of
from gradloom.aten.steps import AtenGraph, op_steps, slots_in


class _GraphRunner(torch.fx.Interpreter):  # type: ignore[misc]
    def __init__(self, graph: Any, recorder: Recorder) -> None:
        super().__init__(graph)
        self.extra_traceback, self._recorder = False, recorder

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return checkpointed(self._recorder, _GraphRunner(args[0], self._recorder).run, *args[1:])
        return target(*args, **kwargs)


def _input(recorder: Recorder, example: Any) -> Any:
    if not isinstance(example, torch.Tensor):
        recorder.add_input(example)
        return example
    if type(example) not in (torch.Tensor, torch.nn.Parameter):
        raise Untraceable(f"a tensor of the class {type(example).__name__}")
    context = torch._guards.TracingContext.get()
    known = context.tensor_to_context[example]
    fake = context.fake_mode.from_tensor(
        example, symbolic_context=known, source=known.tensor_source, trace=False
    )
    if isinstance(known.tensor_source, FloatTensorSource):
        recorder.add_float(fake)
    else:
        recorder.add_input(fake)
    return fake


def recorded(graph: Any, examples: Sequence[Any]) -> AtenGraph:
    recorder = Recorder(torch._guards.TracingContext.get().fake_mode)
    recording, fakes = recorder.recording, [_input(recorder, example) for example in examples]
    with recorder.active(), recording_functions(recorder):
        recording.outputs = recorder.noted(_GraphRunner(graph, recorder).run(*fakes))
    users = Counter(memory_of(x) for x in fakes if isinstance(x, torch.Tensor))
    for fake, slot in zip(fakes, recording.inputs, strict=True):
        if slot in recording.written and users[memory_of(fake)] > 1:
            raise Untraceable("a write to an input that shares its memory with another")
    if not recording.symbols <= {
        *recording.inputs,
        *(n for x in slots_in(recording.inputs) for n in x.shape),
    }:
        raise Untraceable("a size that depends on a tensor's values")
    if recorder.has_gradients and any(step.arguments.get("sparse") for step in op_steps(recording.steps)):
        raise Untraceable("a sparse gradient")
    if any(view.detached and view.root in recording.written for view in recording.shared_outputs):
        raise Untraceable("a detached view among its results, of memory that it writes")
    return recording
