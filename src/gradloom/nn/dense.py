"""Layers that map features to features, with PyTorch's parameter names, shapes and initialisation."""

from __future__ import annotations

import math
from typing import Any

from gradloom import random
from gradloom.core.convert import as_tensor
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import narrowed, promote_factors
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Shape
from gradloom.nn.embeddings import Embedding as Embedding
from gradloom.nn.embeddings import embedding as embedding
from gradloom.ops.arguments import as_axis, as_shape


@per_frame
def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape (outputs, inputs)."""
    x, weight = promote_factors(input, weight)
    if weight.ndim not in (1, 2):
        raise ValueError(f"linear: expected a weight of shape (outputs, inputs), got {weight.shape}")
    if x.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear: a weight of shape {weight.shape} expects an input whose last size is "
            f"{weight.shape[-1]}, got shape {x.shape}; flatten the input or change in_features"
        )
    return x @ weight.T if bias is None else x @ weight.T + narrowed(bias)


class Affine(Module):
    """A weight and a bias, both uniform within ±1/√n, for n weights behind each index of the first axis."""

    weight: Parameter
    bias: Parameter | None

    def __init__(
        self, shape: Shape, bias: bool, device: str | None, dtype: Any, outputs: int | None = None
    ) -> None:
        fan_in = math.prod(as_shape(type(self).__name__, shape)[1:])
        bound = fan_in**-0.5 if fan_in else 0.0
        self.weight = Parameter(random.uniform(shape, -bound, bound, dtype))
        self.bias = (
            Parameter(random.uniform(shape[0] if outputs is None else outputs, -bound, bound, dtype))
            if bias
            else None
        )
        self._start_on(device)


class Linear(Affine):
    """y = x @ weight.T + bias, from (..., in_features) to (..., out_features)."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__((out_features, in_features), bias, device, dtype)
        self.in_features, self.out_features = in_features, out_features

    def forward(self, input: TensorLike) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        sizes = f"{self.in_features}, {self.out_features}"
        return f"{sizes}, bias=False" if self.bias is None else sizes


class Identity(Module):
    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim` into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: TensorLike) -> Tensor:
        return per_frame(self._flattened)(input)

    def _flattened(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        start, stop = as_axis("Flatten", self.start_dim, x.ndim), as_axis("Flatten", self.end_dim, x.ndim) + 1
        if start >= stop:
            raise ValueError(
                f"Flatten: expected start_dim before end_dim, got {self.start_dim} and {self.end_dim}"
            )
        return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))
