"""Where an array lies. One on the CPU is NumPy's, and one on the GPU is CuPy's."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from gradloom.ir.layout import Layout
from gradloom.ir.types import Array, DType, Shape

CPU, CUDA = "cpu", "cuda"
_ON_HOST = np.ndarray, np.generic


class DeviceError(RuntimeError):
    """There is no GPU to use."""


class Gpu(Protocol):
    """What arrays and primitives need of the GPU. A back end, in a layer above, provides it."""

    def empty(self, shape: Shape, dtype: DType) -> Any: ...
    def zeros(self, shape: Shape, dtype: DType) -> Any: ...
    def upload(self, array: Array) -> Any: ...
    def download(self, array: Any) -> Array: ...
    def array_at(self, first: int, shape: Shape, dtype: DType) -> Any: ...
    def borrow(self, other: Any) -> Any: ...
    def evaluate(
        self, primitive: Any, operands: Sequence[Array], settings: dict[str, Any]
    ) -> list[Array]: ...


# Back ends register here how to start their device. That raises where there is none.
starters: dict[str, Callable[[], Gpu]] = {}
_started: dict[str, Gpu] = {}


def gpu() -> Gpu:
    if CUDA not in _started:
        _started[CUDA] = starters[CUDA]()
    return _started[CUDA]


def gpu_is_in_use() -> bool:
    return CUDA in _started


def as_device(device: Any) -> str:
    """The name of a device that can be used."""
    if str(device) == CPU:
        return CPU
    if str(device) not in (CUDA, "cuda:0"):
        raise ValueError(
            f"expected the device 'cpu' or 'cuda', got {device!r}; "
            "choose among several GPUs with CUDA_VISIBLE_DEVICES"
        )
    gpu()
    return CUDA


def on_gpu(array: Array) -> bool:
    return not isinstance(array, _ON_HOST)


def device_of(array: Array) -> str:
    return CPU if isinstance(array, _ON_HOST) else CUDA


def moved(array: Array, device: str) -> Array:
    """The array itself if it is on `device`, or else a copy there. A broadcast stays one."""
    if device_of(array) == device:
        return array
    result: Array = gpu().upload(array) if device == CUDA else gpu().download(array)
    return result


def dense_copy(array: Array, dtype: DType, device: str) -> Array:
    there = moved(array, device)
    if device == CPU:
        return np.array(there, dtype, order="C")
    return there.astype(dtype, order="C", copy=there is array)


def zeros(shape: Shape, dtype: DType, device: str) -> Array:
    array: Array = (np if device == CPU else gpu()).zeros(shape, dtype)
    return array


def is_writable(array: Array) -> bool:
    """CuPy has no flag for it, so there a broadcast is known by its strides."""
    if on_gpu(array):
        return not array.size or not Layout.of(array).repeats
    return array.flags.writeable


def address_proxy(array: Array) -> Array:
    """A NumPy array at the same addresses, for questions about overlap. Its elements must not be read."""
    if not on_gpu(array):
        return array
    first = array.data.ptr or 1  # type: ignore[attr-defined]  # an empty one has none
    interface = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str, "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__={**interface, "data": (first, True)}))


def may_share_memory(first: Array, second: Array) -> bool:
    if type(first) is type(second) is np.ndarray:
        return np.may_share_memory(first, second)
    return np.may_share_memory(address_proxy(first), address_proxy(second))


def fill(target: Array, contents: Array) -> None:
    # NumPy's own guard against overlap misses vectors of unequal strides, as in x[::2] = x[:3].
    contents = moved(contents, device_of(target))
    target[...] = contents.copy() if may_share_memory(target, contents) else contents


def mixed(operation: str) -> ValueError:
    return ValueError(
        f"{operation}: expected tensors on one device, got some on 'cpu' and some on 'cuda'; "
        "move them with to_device(), or make them with device="
    )
