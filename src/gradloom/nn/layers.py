"""Layers. Their parameters have PyTorch's names, shapes and default initialisation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from gradloom import random
from gradloom.core.convert import as_tensor
from gradloom.core.module import Module, Parameter
from gradloom.core.tensor import Tensor, TensorLike, check_device
from gradloom.ir import Shape
from gradloom.nn.functional import check_probability, dropout, linear, relu
from gradloom.ops.arguments import as_axis, as_shape
from gradloom.ops.convolution import conv2d, conv_window
from gradloom.ops.pooling import max_pool2d
from gradloom.ops.window import pair


class _Affine(Module):
    """A weight of shape (outputs, ...) and a bias, both uniform within ±1/√fan-in."""

    weight: Parameter
    bias: Parameter | None

    def __init__(self, shape: Shape, bias: bool, device: str | None, dtype: Any) -> None:
        check_device(device)
        fan_in = math.prod(as_shape(type(self).__name__, shape)[1:])
        bound = fan_in**-0.5 if fan_in else 0.0
        self.weight = Parameter(random.uniform(shape, -bound, bound, dtype))
        self.bias = Parameter(random.uniform(shape[:1], -bound, bound, dtype)) if bias else None


class Linear(_Affine):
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
        return f"{self.in_features}, {self.out_features}" + ", bias=False" * (self.bias is None)


class Conv2d(_Affine):
    """A convolution from (batch, in_channels, height, width) to (batch, out_channels, rows, columns)."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: int | Sequence[int] | str = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"Conv2d: expected groups that divide {in_channels} and {out_channels} channels, got {groups}"
            )
        if padding_mode != "zeros":
            raise ValueError(
                f"Conv2d: expected padding_mode='zeros', got {padding_mode!r}; pad the input yourself"
            )
        rows, columns = conv_window(kernel_size, stride, padding, dilation)
        super().__init__((out_channels, in_channels // groups, rows.size, columns.size), bias, device, dtype)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride = (rows.size, columns.size), (rows.stride, columns.stride)
        self.padding = padding if isinstance(padding, str) else pair("Conv2d", "padding", padding, 0)
        self.dilation = rows.dilation, columns.dilation

    def forward(self, input: TensorLike) -> Tensor:
        return conv2d(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        defaults = {"kernel_size": None, "stride": (1, 1), "padding": (0, 0), "dilation": (1, 1), "groups": 1}
        given = [
            f"{key}={getattr(self, key)!r}" for key, usual in defaults.items() if getattr(self, key) != usual
        ]
        return f"{self.in_channels}, {self.out_channels}, {', '.join(given)}" + ", bias=False" * (
            self.bias is None
        )


class MaxPool2d(Module):
    """The maximum of each window. The stride defaults to the kernel's size."""

    def __init__(
        self,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] | None = None,
        padding: int | Sequence[int] = 0,
        dilation: int | Sequence[int] = 1,
        *,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.ceil_mode = padding, dilation, ceil_mode

    def forward(self, input: TensorLike) -> Tensor:
        return max_pool2d(input, self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode)

    def extra_repr(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class ReLU(Module):
    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: TensorLike) -> Tensor:
        return relu(input, self.inplace)


class Dropout(Module):
    """In training, zeroes each element with probability `p` and divides the others by 1 - p."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        check_probability("Dropout", "a probability p", p)
        self.p, self.inplace = p, inplace

    def forward(self, input: TensorLike) -> Tensor:
        return dropout(input, self.p, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"p={self.p}"


class Flatten(Module):
    """Joins the axes from `start_dim` to `end_dim` into one."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: TensorLike) -> Tensor:
        x = as_tensor(input)
        start, stop = as_axis("Flatten", self.start_dim, x.ndim), as_axis("Flatten", self.end_dim, x.ndim) + 1
        if start >= stop:
            raise ValueError(
                f"Flatten: expected start_dim before end_dim, got {self.start_dim} and {self.end_dim}"
            )
        return x.reshape((*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:]))


class Sequential(Module):
    """Calls its layers in order. They are named by position, or by the keys of one dict."""

    def __init__(self, *layers: Any) -> None:
        self._names: tuple[str, ...] = ()
        named = len(layers) == 1 and isinstance(layers[0], Mapping)
        for name, layer in layers[0].items() if named else enumerate(layers):
            self._put(str(name), layer)

    def _put(self, name: str, layer: Any) -> None:
        if not callable(layer):
            raise TypeError(
                f"Sequential: expected modules or functions, got {type(layer).__name__}; "
                "unpack a list with Sequential(*layers)"
            )
        setattr(self, name, layer)
        if name not in self._names:
            self._names += (name,)

    def append(self, layer: Any) -> Self:
        self._put(str(max([len(self), *(int(name) + 1 for name in self._names if name.isdecimal())])), layer)
        return self

    def forward(self, input: Any) -> Any:
        for layer in self:
            input = layer(input)
        return input

    def __iter__(self) -> Iterator[Any]:
        return (getattr(self, name) for name in self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential({name: getattr(self, name) for name in self._names[index]})
        return getattr(self, self._names[index])

    def __setitem__(self, index: int, layer: Any) -> None:
        self._put(self._names[index], layer)
