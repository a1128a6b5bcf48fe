"""The tensor: a storage, and the chain of views that leads from it."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeVar

import numpy as np

from gradloom.core.dlpack import capsule_of
from gradloom.core.errors import TracingError, missing_name, user_line
from gradloom.core.tracing import Storage, escaped, native, state
from gradloom.ir import Array, DType, Layout, Primitive, Shape, Type, Value
from gradloom.ir.devices import CPU, CUDA, as_device, dense_copy, device_of, moved
from gradloom.ir.polynomials import Size
from gradloom.ir.types import float64

Function = TypeVar("Function", bound=Callable[..., Any])
ViewStep: TypeAlias = tuple[Primitive, dict[str, Any]]

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")
DLPACK_CPU = 1

# The ops layer sits above this one, so operators and methods find their functions here by name.
_functions: dict[str, Callable[..., Any]] = {}


def behind_method(function: Function) -> Function:
    """Make `function` the one that tensor methods and operators reach by its name."""
    _functions[function.__name__] = function
    return function


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if kwargs.get("out", self) is None:  # np.sum(t) and its kin call t.sum(out=None)
            kwargs = {key: value for key, value in kwargs.items() if value is not None}
        result: Tensor = _functions[name](self, *args, **kwargs)
        return result

    method.__name__, method.__doc__ = name, f"See `gl.{name}`."
    return method


def _operator(name: str, reflected: bool = False) -> Callable[..., Tensor]:
    def apply(self: Tensor, *others: Any) -> Any:
        if others and not isinstance(others[0], _OPERANDS):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        if isinstance(self, Number) and all(isinstance(other, Number | int | float) for other in others):
            result = _functions[name](*(_functions["astype"](x, float64) for x in operands))
            return Number.of_value(result._value()) if result.dtype == float64 else result
        return _functions[name](*operands)

    return apply


def _operators(name: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor], Callable[..., Any]]:
    """A binary operator in its plain, reflected and in-place forms."""

    def in_place(self: Tensor, other: Any) -> Any:
        if isinstance(self, Number):  # like the float it stands for, it is rebound and never written
            return NotImplemented
        _functions["write_result"](self, _functions[name](self, other), name)
        return self

    return _operator(name), _operator(name, reflected=True), in_place


class Tensor:
    """An n-dimensional array. Basic slices, transposes and contiguous reshapes share its storage.

    `Tensor(data)` copies `data`; `gl.asarray` shares a NumPy array's memory where it can.
    """

    __slots__ = ("__weakref__", "_steps", "_storage", "dtype", "shape")
    __array_priority__ = 100  # so that `array + tensor` comes here

    shape: Shape
    dtype: DType
    _storage: Storage
    # Empty outside traces, where NumPy's own views do the work.
    _steps: tuple[ViewStep, ...]

    def __init__(self, data: TensorLike, dtype: Any = None) -> None:
        self._become(_functions["asarray"](data, dtype=dtype, copy=True))
        self._storage.portable = False

    def _become(self, other: Tensor) -> None:
        self._storage, self._steps = other._storage, other._steps
        self.shape, self.dtype = other.shape, other.dtype

    @classmethod
    def of_storage(cls, storage: Storage, type: Type | Array, steps: tuple[ViewStep, ...] = ()) -> Self:
        self = object.__new__(cls)
        self._storage, self._steps, self.shape, self.dtype = storage, steps, type.shape, type.dtype
        return self

    @classmethod
    def of_array(cls, array: Array, portable: bool = False) -> Self:
        """A tensor over a native array's memory. It outlives any trace that it is made in."""
        self = object.__new__(cls)
        self._storage, self._steps = Storage(array, None, None, portable), ()
        self.shape, self.dtype = array.shape, array.dtype
        return self

    @classmethod
    def of_value(cls, value: Value) -> Self:
        self, trace = object.__new__(cls), state.trace
        assert trace is not None
        self._storage, self._steps = trace.hold(value), ()
        self.shape, self.dtype = value.type
        return self

    def _array(self) -> Array:
        """The memory behind the tensor, outside traces."""
        array = self._storage.array
        if array is None:
            raise escaped()
        for primitive, settings in self._steps:
            array = primitive.reference(array, **settings)
        return array

    def _value(self) -> Value:
        """The current contents, in the active trace."""
        trace = state.trace
        if trace is None:
            raise escaped()
        value = trace.read(self._storage)
        for primitive, settings in self._steps:
            (value,) = trace.apply(primitive, (value,), settings)
        return value

    def _layout(self) -> Layout:
        layout = self._storage.layout
        for primitive, settings in self._steps:
            assert primitive.view is not None
            layout = primitive.view(layout, **settings)
        return layout

    def _contents(self, purpose: str) -> Array:
        if state.trace is None:
            return native(moved(self._array(), CPU))
        return state.trace.contents(self._value(), purpose)

    def _scalar(self, purpose: str) -> Any:
        if self.size != 1:
            raise ValueError(
                f"{purpose} expects a tensor of one element, got shape {self.shape}; "
                "reduce it first, with any(), all() or sum()"
            )
        return self._contents(purpose).item()

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        storage = self._storage
        if storage.trace is not None:
            return storage.trace.root.device or CPU
        return storage.pinned_device or CPU

    @property
    def real(self) -> Tensor:
        return _method("real")(self)

    @property
    def imag(self) -> Tensor:
        return _method("imag")(self)

    def to_device(self, device: str, /, *, stream: None = None) -> Tensor:
        """The tensor itself if it is on `device`, "cpu" or "cuda", or else a copy there."""
        device = as_device(device)
        if state.trace is None:
            array = self._array()
            return (
                self if device_of(array) == device else Tensor.of_array(dense_copy(array, self.dtype, device))
            )
        if (self._storage.pinned_device or state.trace.root.device or device) != device:
            raise TracingError(
                "to_device: a function under jit or grad runs on one device, so it cannot move a tensor "
                f"between 'cpu' and 'cuda'; move it before the call.{user_line()}"
            )
        state.trace.settle_on(CUDA if device == CUDA else None)
        return self

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return _method("matrix_transpose")(self)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Tensor:
        if order != "C":
            raise ValueError(f"reshape: expected order='C', got {order!r}; transpose first instead")
        result: Tensor = _functions["reshape"](self, shape[0] if len(shape) == 1 else shape, copy=copy)
        return result

    def transpose(self, *axes: Any) -> Tensor:
        """The axes in the given order, reversed by default, as in NumPy."""
        order = axes[0] if len(axes) == 1 else axes or None
        result: Tensor = _functions["permute_dims"](self, range(self.ndim)[::-1] if order is None else order)
        return result

    permute = transpose

    def item(self) -> Any:
        return self._scalar("item()")

    def tolist(self) -> Any:
        return self._contents("tolist()").tolist()

    def numpy(self) -> Array:
        return self.__array__()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if state.trace is None and self.device == CPU:
            return np.array(self._array(), dtype, copy=copy)
        if copy is False and self.device == CUDA:
            raise ValueError("a tensor on 'cuda' must be copied to become a NumPy array, got copy=False")
        snapshot = np.array(self._contents("conversion to a NumPy array"), dtype)
        if state.trace is not None:
            state.trace.check_export(self._value())
        snapshot.flags.writeable = bool(copy)  # a write could not reach the tensor, so refuse it
        return snapshot

    def __array_namespace__(self, /, *, api_version: str | None = None) -> Any:
        if api_version not in (None, *API_VERSIONS):
            raise ValueError(f"expected an Array API version among {API_VERSIONS}, got {api_version!r}")
        return sys.modules["gradloom"]

    def __dlpack__(self, **options: Any) -> Any:
        array = self._array() if state.trace is None else self.__array__()
        axes = zip(array.shape, array.strides, strict=True)
        # PyTorch aborts the process on a tensor that steps backwards through its memory.
        if array.size and any(length > 1 and stride < 0 for length, stride in axes):
            if options.get("copy") is False:
                raise BufferError(
                    "__dlpack__: a reversed view, such as flip gives, must be copied to be exported, "
                    "got copy=False; leave that out, or export the tensor before reversing it"
                )
            array = array.copy()
        return capsule_of(array, **options)

    def __dlpack_device__(self) -> tuple[int, int]:
        if state.trace is None:
            return self._array().__dlpack_device__()
        return DLPACK_CPU, 0

    def __bool__(self) -> bool:
        return bool(self._scalar("a Python `if`, `while` or bool()"))

    def __float__(self) -> float:
        return float(self._scalar("float()"))

    def __complex__(self) -> complex:
        return complex(self._scalar("complex()"))

    def __int__(self) -> int:
        return int(self._scalar("int()"))

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"expected an integer or a 0-d integer tensor, got {self.type}")
        return operator.index(self._scalar("use as a Python integer"))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no length and cannot be iterated; use item()")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __setitem__(self, index: Any, value: TensorLike) -> None:
        _functions["setitem"](self, index, value)

    def __copy__(self) -> Tensor:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._contents("copying or pickling"),), self.device

    def __setstate__(self, device: str) -> None:
        self._become(self.to_device(device))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.copy()

    def _shown(self) -> Array | None:
        """The contents, where showing them changes nothing."""
        if state.trace is None:
            return None if self._storage.array is None else self._array()
        made_in = self._storage.trace
        return self._value().array if made_in is None or state.trace.lies_within(made_in) else None

    def __repr__(self) -> str:
        name, array = type(self).__name__, self._shown()
        if array is None:
            return f"{name}(traced {self.type})"
        details = f"dtype={self.dtype}, device='cuda'" if self.device == CUDA else f"dtype={self.dtype}"
        return f"{name}({np.array2string(moved(array, CPU), separator=', ', prefix=name + '(')}, {details})"

    def __format__(self, spec: str) -> str:
        return format(self._scalar("formatting"), spec) if spec else repr(self)

    if not TYPE_CHECKING:  # type checkers should still catch a wrong name

        def __getattr__(self, name):
            raise missing_name("a tensor", name)

    __hash__ = object.__hash__
    __getitem__ = _method("getitem")
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _operators("bitwise_left_shift")
    __rshift__, __rrshift__, __irshift__ = _operators("bitwise_right_shift")
    __eq__ = _operator("equal")  # type: ignore[assignment]
    __ne__ = _operator("not_equal")  # type: ignore[assignment]
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __neg__, __pos__ = _operator("negative"), _operator("positive")
    __abs__, __invert__ = _operator("abs"), _operator("bitwise_invert")
    all, any = _method("all"), _method("any")
    argmax, argmin = _method("argmax"), _method("argmin")
    max, min = _method("max"), _method("min")
    sum, mean, std, var = _method("sum"), _method("mean"), _method("std"), _method("var")
    prod, cumsum, cumprod = _method("prod"), _method("cumsum"), _method("cumprod")
    argsort, nonzero, take = _method("argsort"), _method("nonzero"), _method("take")
    conj, round, dot = _method("conj"), _method("round"), _method("dot")
    diagonal, ravel, repeat = _method("diagonal"), _method("ravel"), _method("repeat")
    astype, clip, copy = _method("astype"), _method("clip"), _method("copy")
    detach = _method("stop_gradient")
    flatten, squeeze, swapaxes = _method("flatten"), _method("squeeze"), _method("swapaxes")


class Number(Tensor):
    """A Python float that `jit` passes at run time. Like one, it takes the dtype of the tensor it meets."""

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(float, name):
            raise AttributeError(f"'float' object has no attribute {name!r}")
        return getattr(float(self), name)

    @property
    def imag(self) -> Any:
        return 0.0

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)


TensorLike: TypeAlias = (
    Tensor | Array | np.generic | bool | int | float | complex | list[Any] | tuple[Any, ...]
)
_OPERANDS = (Tensor, int, Size, float, complex, np.ndarray, np.generic, list, tuple)
