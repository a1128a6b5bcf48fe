"""Functions of matrices and vectors that are made of products."""

import math
import operator
from collections.abc import Callable
from typing import Any

from gradloom.core.convert import as_tensor, promote
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.linalg.operands import as_matrices
from gradloom.linalg.spectra import matrix_norm
from gradloom.linalg.systems import inv, solve
from gradloom.ops import patterns
from gradloom.ops.arguments import as_axis
from gradloom.ops.arithmetic import ceil
from gradloom.ops.elementary import log2
from gradloom.ops.elementwise import where
from gradloom.ops.logic import isfinite
from gradloom.ops.manipulation import moveaxis, stack, unstack
from gradloom.ops.orthogonal import product
from gradloom.ops.solving import identity_like
from gradloom.transforms.control import while_loop

# By the bytes of a real number: the degree of Padé's approximant, and the norm up to which it is exact.
# Higham, "The scaling and squaring method for the matrix exponential revisited", 2005.
_PADE = {4: (7, 3.925724783138660), 8: (13, 5.371920351148152)}


def diagonal(x: TensorLike, /, *, offset: int = 0) -> Tensor:
    """That of the last two axes."""
    return patterns.diagonal(x, offset, -2, -1)


def trace(x: TensorLike, /, *, offset: int = 0, dtype: Any = None) -> Tensor:
    return diagonal(x, offset=offset).sum(-1, dtype=dtype)


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    a, b = promote(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(
            f"outer: expected two vectors, got {a.shape} and {b.shape}; gl.outer flattens others"
        )
    return a[:, None] * b


def cross(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    a, b = (moveaxis(x, as_axis("cross", axis, x.ndim), -1) for x in promote(x1, x2))
    if a.shape[-1] != 3 or b.shape[-1] != 3:
        raise ValueError(
            f"cross: expected vectors of 3 along axis {axis}, got {a.shape[-1]} and {b.shape[-1]}"
        )
    u, v = unstack(a, axis=-1), unstack(b, axis=-1)
    return stack([u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)], axis=axis)


def power_by_squaring(x: Tensor, n: int, multiply: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The product of `n` factors, which must be one or more."""
    result = x
    for digit in f"{n:b}"[1:]:
        result = multiply(result, result)
        if digit == "1":
            result = multiply(result, x)
    return result


def matrix_power(x: TensorLike, n: int, /) -> Tensor:
    a, n = as_tensor(x), operator.index(n)
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(
            f"matrix_power: expected square matrices along the last two axes, got shape {a.shape}"
        )
    if n == 0:
        return identity_like(a).copy()
    return power_by_squaring(inv(a) if n < 0 else a.copy(), abs(n), product)


def matrix_exp(x: TensorLike, /) -> Tensor:
    """By scaling and squaring, with as many squarings as each matrix needs."""
    a = as_matrices("matrix_exp", x, square=True)
    if a.size == 0:
        return a.copy()
    norm = matrix_norm(a.detach(), ord=1, keepdims=True)
    degree, reach = _PADE[norm.dtype.itemsize]
    squarings = where(isfinite(norm) & (norm > reach), ceil(log2(norm / reach)), 0)
    a = a * 2.0**-squarings
    weights = [math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree + 1)]
    powers = [identity_like(a), product(a, a)]
    while 2 * len(powers) < degree:
        powers.append(product(powers[-1], powers[1]))
    even, odd = (as_tensor(sum(w * p for w, p in zip(weights[n::2], powers, strict=True))) for n in (0, 1))
    odd = product(a, odd)

    def square(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        left, power = state
        is_done = left <= 0
        operand = where(is_done, 0, power)  # a square that is dropped must not overflow
        return left - 1, where(is_done, power, product(operand, operand))

    start = squarings, solve(even - odd, even + odd, check=False)
    result: Tensor = while_loop(lambda state: (state[0] > 0).any(), square, start)[1]
    return result
