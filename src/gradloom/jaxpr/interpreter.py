"""Running a jaxpr's equations as ordinary ops. What depends only on constants is worked out at once."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Literal, jaxprs_in_params

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import constant
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import state
from gradloom.ir import Array, DType
from gradloom.ir.types import as_dtype, uint64
from gradloom.ops.manipulation import broadcast_to

# An array is a constant. A random key of either kind is a uint64: JAX's two words, the first on top.
Operand: TypeAlias = Tensor | Array
Rule: TypeAlias = Callable[..., Any]

# By the primitive's name. A rule takes tensors, and the equation's parameters as keywords.
rules: dict[str, Rule] = {}
# These take the equation itself and then operands, and so can see which of those are constants.
equation_rules: dict[str, Rule] = {}

_MOST_FOLDED_ELEMENTS = 4096


def rule(*names: str, table: dict[str, Rule] = rules) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        table.update(dict.fromkeys(names, function))
        return function

    return register


def is_key(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key))


def dtype_of(aval: Any) -> DType:
    return uint64 if is_key(aval.dtype) else as_dtype(aval.dtype)


def array_of(x: Any, aval: Any) -> Array:
    """A constant of JAX's."""
    if not is_key(aval.dtype):
        return np.asarray(x, aval.dtype)
    words = np.asarray(jax.random.key_data(x)).astype(uint64)
    return np.asarray(words[..., 0] << 32 | words[..., 1])


def tensor_of(x: Operand) -> Tensor:
    if isinstance(x, Tensor):
        return x
    # Folding spreads a number over a whole array. As one number again, it becomes part of the code.
    if 1 < x.size <= _MOST_FOLDED_ELEMENTS and x.tobytes() == x.flat[:1].tobytes() * x.size:
        return broadcast_to(constant(x.flat[:1].reshape(())), x.shape)
    return constant(x)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        if equation.primitive.name not in rules:  # which have no use for the jaxprs that they hold
            for inner in jaxprs_in_params(equation.params):
                yield from _equations(inner)


def checked(closed: ClosedJaxpr) -> ClosedJaxpr:
    equations = list(_equations(closed.jaxpr))
    missing = {x.primitive.name for x in equations} - rules.keys() - equation_rules.keys()
    keys = (x.aval.dtype for equation in equations for x in equation.invars if hasattr(x.aval, "dtype"))
    missing |= {str(dtype) for dtype in set(keys) if is_key(dtype) and str(dtype) != "key<fry>"}
    if missing:
        raise NotImplementedError(
            f"from_jax: there is no rule for {', '.join(sorted(missing))}; write that part with other "
            "operations, or put it in jax.pure_callback"
        )
    return closed


def _fitted(result: Operand, aval: Any) -> Operand:
    if isinstance(result, np.ndarray):
        return result
    result = as_tensor(result, dtype_of(aval))
    return result if result.shape == aval.shape else broadcast_to(result, aval.shape)


def _apply(equation: Any, operands: Sequence[Operand]) -> list[Operand]:
    name = equation.primitive.name
    if name in equation_rules:
        found = equation_rules[name](equation, *operands)
    else:
        found = rules[name](*map(tensor_of, operands), **equation.params)
    results = found if equation.primitive.multiple_results else [found]
    return [_fitted(x, variable.aval) for x, variable in zip(results, equation.outvars, strict=True)]


def _folded(equation: Any, operands: Sequence[Operand]) -> list[Operand]:
    outer, state.trace = state.trace, None
    try:
        return [np.array(x) for x in _apply(equation, operands)]
    finally:
        state.trace = outer


def run(closed: ClosedJaxpr, *inputs: Operand) -> list[Operand]:
    jaxpr = closed.jaxpr
    values: dict[Any, Operand] = dict(zip(jaxpr.invars, inputs, strict=True))
    values |= {own: array_of(x, own.aval) for own, x in zip(jaxpr.constvars, closed.consts, strict=True)}

    def read(atom: Any) -> Operand:
        return array_of(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    for equation in jaxpr.eqns:
        operands = list(map(read, equation.invars))
        is_constant = equation.primitive.name in rules and all(isinstance(x, np.ndarray) for x in operands)
        is_small = all(math.prod(x.aval.shape) <= _MOST_FOLDED_ELEMENTS for x in equation.outvars)
        results = (_folded if is_constant and is_small else _apply)(equation, operands)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def run_on_tensors(closed: ClosedJaxpr, *inputs: Operand) -> list[Tensor]:
    return list(map(tensor_of, run(closed, *inputs)))
