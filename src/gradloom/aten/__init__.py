"""PyTorch's models as they are. Their ATen ops are recorded on fake tensors, and a table of rules runs those.

The recording is made before autograd and before PyTorch takes layers apart, so the gradients are Gradloom's.
"""

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.core.module import Module
from gradloom.formats.extras import require

__all__ = ["FallbackWarning", "backend", "from_torch"]


class FallbackWarning(UserWarning):
    """Part of a compiled model runs in PyTorch."""


def from_torch(module: Any, /, *example_args: Any, **example_kwargs: Any) -> Module:
    """A module that computes what the `torch.nn.Module` does, on the memory of its parameters and buffers.

    It has their names and the original's mode, and takes any sizes that the original does. The examples are
    arguments of a call. They are traced at once, so that one error can list all ops that have no rule.
    """
    require("torch", "torch", "from_torch")
    from gradloom.aten.module import converted  # which imports PyTorch

    return converted(module, example_args, example_kwargs)


def backend(graph: Any, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
    """What `torch.compile(model, backend="gradloom")` calls for each graph that it captures."""
    if options:
        raise TypeError(f"the back end 'gradloom' has no modes or options, got {options}")
    from gradloom.aten.compiled import compiled

    return compiled(graph, example_inputs)
