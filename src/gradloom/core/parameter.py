"""The tensors that are a module's state."""

from __future__ import annotations

import weakref
from typing import Any, ClassVar, Self

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import write
from gradloom.core.errors import TracingError, user_line
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import state
from gradloom.core.watched import clock
from gradloom.ir import Type
from gradloom.ir.types import is_inexact


def check_untraced() -> None:
    if state.trace is not None:
        raise TracingError(f"a change of structure cannot be traced; make it between calls.{user_line()}")


class Buffer(Tensor):
    """A tensor that is part of a module's state. It starts as a copy, and assigning to it writes it in place.

    It is in the state dict unless `persistent` is false.
    """

    __slots__ = ()
    persistent: ClassVar[bool] = True

    def __new__(cls, data: Any = None, dtype: Any = None, *, persistent: bool = True) -> Any:
        return super().__new__(cls if persistent else _UnsavedBuffer)

    def __init__(self, data: TensorLike, dtype: Any = None, *, persistent: bool = True) -> None:
        super().__init__(data, dtype)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(self)

    def rearrange(self, contents: TensorLike, sources: TensorLike | None = None) -> None:
        """Take contents of any shape. `sources` has the former place of each row, or -1 for a new one."""
        check_untraced()
        self._become(as_tensor(contents, self.dtype).to_device(self.device).copy())
        clock.tick()


class _UnsavedBuffer(Buffer):
    """A class of its own, so that copies and pickles stay unsaved."""

    __slots__ = ()
    persistent = False


class Parameter(Buffer):
    """A tensor that is trained. It starts as a copy of `data`."""

    __slots__ = ("_requires_grad", "followers", "gradient_keys", "name_in_model")

    def __new__(cls, data: Any = None, requires_grad: bool = True) -> Any:
        if hasattr(type(data), "__as_parameter__"):  # a sparse matrix gives a module around its values
            return data.__as_parameter__(requires_grad)
        return super().__new__(cls)

    def __init__(self, data: TensorLike, requires_grad: bool = True) -> None:
        super().__init__(data)
        if not is_inexact(self.dtype):
            raise TypeError(
                f"Parameter: expected floating-point data, got {self.dtype}; "
                "convert it with astype(), or keep it with register_buffer()"
            )
        self._requires_grad = requires_grad
        # The keys that its gradient has had, the latest last, for optimisers to go by.
        self.gradient_keys: dict[str, None] = {}
        # Its dotted name in the outermost module that it was put in, to find its saved optimiser state by.
        self.name_in_model: str | None = None
        # Optimisers' state for it, which must move with its elements.
        self.followers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def rearrange(self, contents: TensorLike, sources: TensorLike | None = None) -> None:
        super().rearrange(contents)
        for follower in self.followers.values():
            follower.rearrange(np.full(len(self), -1) if sources is None else np.asarray(sources))

    @property
    def requires_grad(self) -> bool:
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, flag: bool) -> None:
        self._requires_grad = bool(flag)
        clock.tick()

    def record_gradient_key(self, key: str) -> None:
        self.gradient_keys = {**{known: None for known in self.gradient_keys if known != key}, key: None}

    def record_name(self, name: str) -> None:
        if self.name_in_model is None or name.count(".") > self.name_in_model.count("."):
            self.name_in_model = name

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        self.requires_grad = requires_grad
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._contents("pickling"), self.requires_grad), self.device

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = type(self)(self, self.requires_grad)
        twin.name_in_model = self.name_in_model
        return twin


def assign(name: str, target: Buffer, value: Any) -> None:
    if value is not target:
        write(target, fitted(name, target, value))


def fitted(name: str, target: Tensor | Type, value: Any) -> Tensor:
    """`value` ready to be written into `target`."""
    foreign = hasattr(value, "__array__") and not isinstance(value, Tensor | np.ndarray)
    source = as_tensor(np.asarray(value) if foreign else value, target.dtype)
    if source.shape != target.shape:
        raise ValueError(
            f"{name}: expected shape {target.shape}, got {source.shape}; "
            "the tensor is written in place, so its shape cannot change"
        )
    return source
