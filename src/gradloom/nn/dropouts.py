"""Dropout."""

from __future__ import annotations

from gradloom import random
from gradloom.core.checks import check_probability
from gradloom.core.convert import as_tensor
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.nn.activations import deliver
from gradloom.ops.creation import device_for, ones
from gradloom.ops.elementwise import where


@per_frame
def dropout(input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by 1 - p."""
    check_probability("dropout", "a probability p", p)
    x = as_tensor(input)
    if not training:
        return x
    dropped = random.bernoulli(x.shape, p, device=device_for(x))
    if isinstance(p, int | float) and p == 0:
        # Unused, the draw costs nothing when compiled, and later ones still do not depend on `p`.
        return deliver(x / 1, x, inplace)
    return deliver(where(dropped, 0, x / (1 - p)), x, inplace)


@per_frame
def dropout2d(input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`dropout` of whole channels of (batch, channels, ...)."""
    x = as_tensor(input)
    kept = dropout(ones((*x.shape[:2], *[1] * (x.ndim - 2)), x.dtype, device=device_for(x)), p, training)
    return deliver(x * kept, x, inplace)


class Dropout(Module):
    """In training, zeroes each element with probability `p` and divides the others by 1 - p."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability("Dropout", "a probability p", p)
        self.p, self.inplace = p, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Dropout2d(Dropout):
    def forward(self, input: TensorLike) -> Tensor:
        return dropout2d(input, self.p, self.training, self.inplace)
