"""Errors of Gradloom's own, the user's line for them, and remedies for names that it lacks."""

import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)


class TracingError(TypeError):
    """Python code used a traced tensor in a way that cannot be recorded."""


def user_line() -> str:
    """The innermost line on the stack outside Gradloom, formatted to follow a sentence."""
    for frame in reversed(traceback.extract_stack()):
        if not Path(frame.filename).is_relative_to(PACKAGE_DIRECTORY):
            return f'\n  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
    return ""


# What NumPy or PyTorch calls it, and what to write here.
_SPELLINGS = {
    **{f"arc{name}": f"gl.a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **dict.fromkeys(("array", "tensor", "as_tensor", "from_numpy"), "gl.asarray"),
    **dict.fromkeys(("cat", "concatenate", "hstack", "vstack"), "gl.concat"),
    **dict.fromkeys(("mm", "bmm"), "gl.matmul"),
    **dict.fromkeys(("relu", "softmax", "log_softmax", "one_hot"), "the function in gl.nn"),
    "allclose": "gl.isclose(a, b).all()",
    "chunk": "gl.split",
    "clamp": "gl.clip",
    "clone": "gl.copy",
    "expand": "gl.broadcast_to",
    "gather": "gl.take_along_axis",
    "manual_seed": "gl.seed",
    "masked_fill": "gl.where",
    "norm": "gl.linalg.vector_norm",
    "power": "gl.pow",
    "rand": "gl.random.uniform",
    "randn": "gl.random.normal",
    "transpose": "gl.permute_dims or gl.swapaxes",
    "unique": "gl.unique_values",
    "unsqueeze": "gl.expand_dims",
    "at": "assignment, as in x[index] = value",
    "functional": "gl.nn.functional",
    "view": "gl.reshape",
    **dict.fromkeys(("backward", "no_grad"), "gl.grad, which alone records gradients"),
}


def missing_name(owner: str, name: str) -> AttributeError:
    spelling = "a plain function, such as nn.cross_entropy" if name.endswith("Loss") else _SPELLINGS.get(name)
    remedy = f"; use {spelling}" if spelling else ""
    return AttributeError(f"{owner} has no attribute {name!r}{remedy}")


def missing_in(module: str) -> Callable[[str], NoReturn]:
    """A `__getattr__` for the module."""

    def missing(name: str) -> NoReturn:
        raise missing_name(f"module {module!r}", name)

    return missing


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number} {noun}s"
