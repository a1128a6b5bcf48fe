"""Widening narrow floats for arithmetic, and rounding its results."""

import functools
import inspect
from typing import Any, cast

from gradloom.core import tree
from gradloom.core.convert import as_tensor, is_scalar
from gradloom.core.tensor import Function, Tensor
from gradloom.ir import Node
from gradloom.ir.types import NARROW, computed_dtype, promote_types


def needs_widening(node: Node) -> bool:
    for value in node.inputs:
        if value.type.dtype in NARROW:
            return not node.primitive.takes_narrow
    return False


def widened(x: Tensor) -> Tensor:
    return as_tensor(x, computed_dtype(x.dtype)) if x.dtype in NARROW else x


def rounds_once(function: Function) -> Function:
    """For a function whose counts, sums or constants a narrow float cannot hold.

    Its first argument is widened, and promotion widens the others.
    """
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def rounding(*args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else kwargs.get(first)
        if getattr(x, "dtype", None) not in NARROW:
            return function(*args, **kwargs)
        given = [y.dtype for y in (*args, *kwargs.values()) if hasattr(y, "dtype") and not is_scalar(y)]
        dtype = functools.reduce(promote_types, given, x.dtype)
        if not args:
            del kwargs[first]
        result = function(tree.map(lambda y: widened(as_tensor(y)), x), *args[1:], **kwargs)
        return tree.map(lambda y: as_tensor(y, dtype) if y.dtype.kind == "f" else y, result)

    return cast(Function, rounding)
