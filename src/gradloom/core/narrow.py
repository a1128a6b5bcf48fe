"""Widening narrow floats for arithmetic and rounding its results, and narrowing under `autocast`."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from gradloom.core import tree
from gradloom.core.convert import as_tensor, is_scalar, promote
from gradloom.core.tensor import Function, Tensor, TensorLike
from gradloom.core.tracing import state
from gradloom.ir import Array, Node
from gradloom.ir.types import NARROW, as_dtype, bfloat16, computed_dtype, float32, kind_of, promote_types


def needs_widening(node: Node) -> bool:
    for value in node.inputs:
        if value.type.dtype in NARROW:
            return not node.primitive.takes_narrow
    return False


def widened(x: Tensor) -> Tensor:
    return as_tensor(x, computed_dtype(x.dtype)) if x.dtype in NARROW else x


def rounds_once(function: Function) -> Function:
    """For a function whose counts, sums or constants a narrow float cannot hold.

    Its first argument is widened, and promotion widens the others. Under `autocast`, the results are as
    narrow as that argument, whatever the weights are.
    """
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def rounding(*args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get(first)
        if getattr(x, "dtype", None) not in NARROW:
            return function(*args, **kwargs)
        given = [y.dtype for y in (*args, *kwargs.values()) if hasattr(y, "dtype") and not is_scalar(y)]
        dtype = x.dtype if state.autocast is not None else functools.reduce(promote_types, given, x.dtype)
        if not args:
            del kwargs[first]
        result = function(tree.map(lambda y: widened(as_tensor(y)), x), *args[1:], **kwargs)
        return tree.map(lambda y: as_tensor(y, dtype) if kind_of(y.dtype) == "f" else y, result)

    return cast(Function, rounding)


@contextmanager
def autocast(dtype: Any = bfloat16, *, enabled: bool = True) -> Iterator[None]:
    """In this thread, matrix products, convolutions and attention round their float32 operands to `dtype`.

    Their results are narrow too, and losses are float32. Parameters and their gradients keep their dtypes.
    """
    if isinstance(dtype, str) and dtype in ("cpu", "cuda"):
        raise TypeError(f"autocast: expected gl.bfloat16 or gl.float16, got {dtype!r}; it serves any device")
    if enabled and as_dtype(dtype) not in NARROW:
        raise TypeError(f"autocast: expected gl.bfloat16 or gl.float16, got {as_dtype(dtype)}")
    outer, state.autocast = state.autocast, as_dtype(dtype) if enabled else None
    try:
        yield
    finally:
        state.autocast = outer


def narrowed(x: Any) -> Any:
    """An operand of a product, as `autocast` has it."""
    if state.autocast is None or x is None:
        return x
    x = as_tensor(x)
    return as_tensor(x, state.autocast) if computed_dtype(x.dtype) == float32 else x


def promote_factors(*operands: TensorLike, floating: bool = False) -> list[Tensor]:
    """Like `promote`, for the operands of a product."""
    if state.autocast is None:
        return promote(*operands, floating=floating)
    dtype = promote(*operands, floating=floating)[0].dtype
    if computed_dtype(dtype) == float32:
        dtype = state.autocast
    return [as_tensor(x, dtype) for x in operands]


def sums_wide(reference: Callable[..., Array]) -> Callable[..., Array]:
    """For the reference of a product that takes narrow floats. It sums in float32, and rounds once."""

    @functools.wraps(reference)
    def rounding(a: Array, b: Array, **settings: Any) -> Array:
        if a.dtype not in NARROW:
            return reference(a, b, **settings)
        return reference(a.astype(float32), b.astype(float32), **settings).astype(a.dtype)

    return rounding
