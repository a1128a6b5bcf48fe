"""Checking and broadcasting stacks of matrices."""

from gradloom.core.convert import promote
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.types import refuse_narrow
from gradloom.ops.arguments import common_shape
from gradloom.ops.manipulation import broadcast_to


def as_matrices(name: str, x: TensorLike, square: bool = False) -> Tensor:
    (a,) = promote(x, floating=True)
    refuse_narrow(name, a.dtype)
    if a.ndim < 2 or (square and a.shape[-1] != a.shape[-2]):
        raise ValueError(
            f"{name}: expected {'square ' * square}matrices along the last two axes, got shape {a.shape}"
        )
    return a


def as_system(name: str, x1: TensorLike, x2: TensorLike, square: bool = True) -> tuple[Tensor, Tensor, bool]:
    """The matrices, the right-hand sides as columns, and whether those were one vector."""
    a, b = promote(x1, x2, floating=True)
    a, columns = as_matrices(name, a, square), b[:, None] if b.ndim == 1 else b
    if columns.ndim < 2 or columns.shape[-2] != a.shape[-2]:
        raise ValueError(
            f"{name}: expected a vector or matrices of {a.shape[-2]} rows beside the shape {a.shape}, got "
            f"{b.shape}; for a stack of vectors, pass b[..., None]"
        )
    stack = common_shape(name, a.shape[:-2], columns.shape[:-2])
    return a, broadcast_to(columns, (*stack, *columns.shape[-2:])), b.ndim == 1


def for_each(x: Tensor, b: Tensor, rank: int = 2) -> Tensor:
    """`x`, whose items have that rank, once for each of the matrices `b`."""
    return broadcast_to(x, (*b.shape[:-2], *x.shape[x.ndim - rank :]))
