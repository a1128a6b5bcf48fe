"""The derivative transforms, with JAX's signatures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.parameter import Parameter
from gradloom.core.tape import Tape, recording
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import Trace, escaped, state
from gradloom.ir.devices import CUDA
from gradloom.ir.types import kind_of
from gradloom.ops.arguments import integers
from gradloom.ops.complex_parts import conj
from gradloom.transforms.autodiff import pull_back, push_forward
from gradloom.transforms.recorded import RecordedCall, derivatives_like


def _check_scalar(result: Any) -> None:
    if not isinstance(result, Tensor):
        raise TypeError(
            f"grad: expected the function to return a scalar tensor, got {type(result).__name__}; "
            "to return more beside it, pass has_aux=True"
        )
    if result.shape != () or kind_of(result.dtype) != "f":
        raise TypeError(
            f"grad: expected the function to return a floating-point scalar, got {result.type}; "
            + (
                "take its abs() or its real part"
                if result.dtype.kind == "c"
                else "reduce it with sum() or mean()"
            )
        )


def _cotangents(trace: Trace, call: RecordedCall, cotangent: Any, sparse: bool = False) -> Any:
    seeds = call.paired("cotangent", call.outputs, cotangent)
    found = pull_back(
        trace, call.nodes, tree.leaves(call.inputs), seeds, is_last=not state.order, sparse=sparse
    )
    return derivatives_like(call.inputs, found)


def _uphill(cotangent: Tensor) -> Tensor:
    """A complex gradient holds the slopes in the real and the imaginary part, as in PyTorch."""
    return conj(cotangent) if cotangent.dtype.kind == "c" else cotangent


def positions_of(name: str, argnums: int | Sequence[int], count: int) -> list[int]:
    if not all(-count <= position < count for position in integers(argnums)):
        raise TypeError(f"{name}: argnums={argnums} needs more positional arguments than the {count} given")
    return [position % count for position in integers(argnums)]


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """Like `grad`, but the new function returns `(value, gradient)`, or `((value, aux), gradient)`."""

    @functools.wraps(function, updated=())
    def with_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions, several = positions_of("grad", argnums, len(args)), np.ndim(argnums) > 0
        with recording() as trace:
            call = RecordedCall(
                "grad", trace, functools.partial(function, **kwargs), args, positions, has_aux
            )
            _check_scalar(call.result)
            gradients = tree.map(_uphill, _cotangents(trace, call, 1.0, sparse=True))
        for path, leaf in tree.named_leaves([args[p] for p in positions] if several else args[positions[0]]):
            if isinstance(leaf, Parameter):
                leaf.record_gradient_key(path)
        return (call.result, call.aux) if has_aux else call.result, gradients if several else gradients[0]

    return with_gradient


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """A function that gives the gradient of the scalar `function` for the arguments at `argnums`.

    The gradient is nested like its argument; that of a module is a dict with the keys of `parameters()`.
    That of a table which only sparse embeddings read is a `gl.sparse.RowGradient`.
    With `has_aux`, `function` returns `(value, aux)` and the new function `(gradient, aux)`.
    """
    both = value_and_grad(function, argnums, has_aux)

    @functools.wraps(function, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        result, gradients = both(*args, **kwargs)
        return (gradients, result[1]) if has_aux else gradients

    return gradient


def vjp(function: Callable[..., Any], *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`function(*primals)`, and a function from a cotangent like that result to one for each primal."""
    with recording(outlived=True) as recorded_on:
        call = RecordedCall("vjp", recorded_on, function, primals, range(len(primals)), has_aux)

    def pullback(cotangent: Any) -> Any:
        with recording() as trace:
            # A tape's values keep their contents, so any later trace can use them as constants.
            if not trace.lies_within(recorded_on) and not isinstance(recorded_on, Tape):
                raise escaped()
            trace.settle_on(CUDA if recorded_on.root.device == CUDA else None)
            return _cotangents(trace, call, cotangent)

    return (call.result, pullback, call.aux) if has_aux else (call.result, pullback)


def jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """`function(*primals)`, and its slope along `tangents`. A module's is a dict like its gradient."""
    if not all(isinstance(given, tuple | list) for given in (primals, tangents)) or len(primals) != len(
        tangents
    ):
        raise TypeError(
            "jvp: expected primals and tangents as tuples of equal length, one item for each argument"
        )
    with recording() as trace:
        call = RecordedCall("jvp", trace, function, primals, range(len(primals)), has_aux)
        seeds = call.paired("tangent", call.inputs, tangents)
        slope = derivatives_like(call.outputs, push_forward(call.nodes, tree.leaves(call.outputs), seeds))
    return (call.result, slope, call.aux) if has_aux else (call.result, slope)
