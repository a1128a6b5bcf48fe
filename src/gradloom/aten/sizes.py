"""PyTorch's symbolic sizes, which are SymPy's expressions, as integers or as run-time sizes."""

import functools
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from gradloom.ir import sizes

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def expression(x: Any) -> Any:
    """`x` itself, unless it is symbolic."""
    return x.node.expr if isinstance(x, SYMBOLIC) else x


def hint(x: Any) -> Any:
    """What it is in the example. Asking adds no guard."""
    return x.node.hint if isinstance(x, SYMBOLIC) else x


class _Arithmetic(PythonReferenceAnalysis):  # type: ignore[misc]
    """Its equalities are guards, where Gradloom's own `==` would compare expressions."""

    eq = staticmethod(lambda a, b: not a - b)
    ne = staticmethod(lambda a, b: bool(a - b))
    not_ = staticmethod(lambda a: not a)
    minimum = staticmethod(lambda a, b: min(a, b) if sizes.is_static(a, b) else sizes.minimum(a, b))
    maximum = staticmethod(lambda a, b: max(a, b) if sizes.is_static(a, b) else sizes.maximum(a, b))
    to_dtype = staticmethod(lambda x, dtype: x * 1.0)
    trunc_to_int = staticmethod(lambda x, dtype: int(x))
    sqrt = staticmethod(lambda x: x**0.5)


class Bindings:
    """Values for the symbols of a recording."""

    def __init__(self, pairs: Iterable[tuple[Any, Any]]) -> None:
        """Of an expression and its value. The first for each symbol counts."""
        values: dict[Any, Any] = {}
        for symbol, value in pairs:
            if isinstance(symbol, sympy.Symbol):
                values.setdefault(symbol, value)
        self.symbols = values.keys()
        self._evaluate = functools.cache(functools.partial(sympy_interp, _Arithmetic, values))

    def __call__(self, x: Any) -> Any:
        return self._evaluate(x) if isinstance(x, sympy.Basic) else x
