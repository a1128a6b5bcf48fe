"""Making tensors, copying them and converting their dtype."""

import array
import math
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor, common_dtype, is_number_list, is_scalar
from gradloom.core.dispatch import bind
from gradloom.core.dlpack import borrowed
from gradloom.core.tensor import DLPACK_CPU, Tensor, TensorLike, behind_method
from gradloom.core.tracing import making_on, state
from gradloom.ir import Array, DType, Kind, Primitive, Type
from gradloom.ir.devices import as_device, gpu
from gradloom.ir.polynomials import Size, as_index
from gradloom.ir.primitive import registry
from gradloom.ir.settings import Settings
from gradloom.ir.sizes import ceil_div, maximum
from gradloom.ir.types import (
    as_dtype,
    bfloat16,
    check_fits,
    computed_dtype,
    float32,
    float64,
    int64,
    is_inexact,
    kind_of,
    promote_types,
    rounded_to_bfloat16,
    uint64,
)
from gradloom.ops.arguments import ShapeLike, as_integer, as_shape
from gradloom.ops.manipulation import broadcast_arrays, broadcast_to, reshape
from gradloom.ops.rules import no_slope

_DLPACK_HOST = DLPACK_CPU, 3  # and memory that CUDA has pinned

copy_p = Primitive(
    "copy",
    Kind.POINTWISE,
    shape=lambda x: x,
    reference=lambda x: x,
    expand=lambda x: x,
    derivative=lambda tangents, *_: tangents[0],
    transpose=lambda cotangent, x: [cotangent],
    takes_narrow=True,
)

stop_gradient_p = Primitive(
    "stop_gradient",
    Kind.POINTWISE,
    shape=lambda x: x,
    reference=lambda x: x,
    expand=lambda x: x,
    derivative=no_slope,
    takes_narrow=True,
)


def _cast(x: Array, *, dtype: DType) -> Array:
    if dtype == bfloat16:
        return rounded_to_bfloat16(x)
    if kind_of(x.dtype) != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    # NumPy leaves floats out of range to the processor. Here they saturate, and NaN gives 0.
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = x.astype(computed_dtype(x.dtype), copy=False)
    inside = np.where(np.isnan(x), 0, x).astype(dtype)
    return np.where(x >= float(high + 1), dtype.type(high), np.where(x <= low, dtype.type(low), inside))


def _cast_type(x: Type, *, dtype: DType) -> Type:
    if x.dtype.kind == "c" and dtype.kind not in "bc":
        raise TypeError(
            f"converting {x.dtype} to {dtype} would drop the imaginary part; take gl.real or gl.abs first"
        )
    return Type(x.shape, dtype)


def _transpose_cast(cotangent: Tensor, x: Type, *, dtype: DType) -> list[Tensor]:
    return [bind(cast_p, cotangent if x.dtype.kind == "c" else cotangent.real, dtype=x.dtype)]


class Cast(Settings):
    dtype: DType


cast_p: Primitive = Primitive(
    "cast",
    Kind.POINTWISE,
    settings=Cast,
    shape=_cast_type,
    reference=_cast,
    scalar=lambda x, dtype: x.astype(dtype),
    derivative=lambda tangents, result, x, dtype: bind(cast_p, tangents[0], dtype=dtype),
    transpose=_transpose_cast,
    takes_narrow=True,
)


class Iota(Settings):
    size: int


# 0, 1, 2, ... Compiled code reads it as a view whose elements are their own positions.
iota_p = Primitive(
    "iota",
    Kind.VIEW,
    settings=Iota,
    shape=lambda size: Type((size,), int64),
    reference=lambda size: np.arange(size, dtype=int64),
    derivative=no_slope,
)


# A run-time size as a scalar. To compiled code it is one element of an iota.
size_p = Primitive(
    "size",
    Kind.VIEW,
    settings=Iota,
    shape=lambda size: Type((), int64),
    reference=lambda size: np.array(size, int64),
    derivative=no_slope,
)


def device_for(x: Tensor) -> str | None:
    """The `device` for a new tensor that is to meet `x`."""
    return None if state.trace is not None else x._storage.pinned_device


def on_device(tensor: Tensor, device: str | None) -> Tensor:
    """A new tensor on `device`. The default is the CPU, or the device of the module or the trace at work."""
    if state.trace is not None:
        return tensor if device is None else tensor.to_device(device)
    there = tensor.to_device(device or state.device or tensor.device)
    return Tensor.of_array(there._array()) if there._storage.portable else there


def operand(data: TensorLike, dtype: DType | None = None) -> Tensor:
    """Like `asarray`, but what was no tensor goes to any device that needs it."""
    if _lends_memory(data):
        data = np.asarray(data)
    return as_tensor(data, dtype)


@behind_method
def asarray(
    data: TensorLike, /, dtype: Any = None, *, device: str | None = None, copy: bool | None = None
) -> Tensor:
    """`data` as a tensor. A NumPy array keeps its dtype and shares its memory; Python floats are float32."""
    dtype = None if dtype is None else as_dtype(dtype)
    if _lends_memory(data):
        data = np.asarray(data)
    if copy is False and not (isinstance(data, Tensor | np.ndarray) and data.dtype == (dtype or data.dtype)):
        raise ValueError("asarray: this conversion needs a copy, got copy=False")
    tensor = operand(data, dtype)
    if device is not None or not isinstance(data, Tensor):
        there = on_device(tensor, device)
        if copy is False and there.device != tensor.device:
            raise ValueError(
                f"asarray: moving from {tensor.device!r} to {there.device!r} needs a copy, got copy=False"
            )
        tensor = there
    return bind(copy_p, tensor) if copy else tensor


def from_dlpack(x: Any, /, *, device: str | None = None, copy: bool | None = None) -> Tensor:
    """A tensor over the memory of another library's array."""
    if not isinstance(x, Tensor):
        on_host = not hasattr(x, "__dlpack_device__") or x.__dlpack_device__()[0] in _DLPACK_HOST
        x = borrowed(x) if on_host else Tensor.of_array(gpu().borrow(x))
    return asarray(x, device=device, copy=copy)


def _lends_memory(data: Any) -> bool:
    return isinstance(data, memoryview | bytearray | array.array)


@behind_method
def copy(x: TensorLike, /) -> Tensor:
    return asarray(x, copy=True)


@behind_method
def astype(x: TensorLike, dtype: Any, /, *, copy: bool = True, device: str | None = None) -> Tensor:
    """Convert. Floats saturate on the way to an integer dtype, and NaN becomes 0."""
    dtype = as_dtype(dtype)
    tensor = as_tensor(x, dtype if is_inexact(dtype) else None)
    if tensor.dtype == float32 and not is_inexact(dtype) and (is_scalar(x) or is_number_list(x)):
        tensor = as_tensor(x, float64)  # float32 would round them first
    tensor = tensor if device is None else tensor.to_device(device)
    if tensor.dtype != dtype:
        return bind(cast_p, tensor, dtype=dtype)
    return bind(copy_p, tensor) if copy and getattr(x, "dtype", None) == dtype else tensor


@behind_method
def stop_gradient(x: Any, /) -> Any:
    """A copy of `x`, which may be any nesting, that gradients do not pass through."""
    return tree.map(lambda leaf: bind(stop_gradient_p, as_tensor(leaf)), x)


def full(shape: ShapeLike, fill_value: TensorLike, dtype: Any = None, *, device: str | None = None) -> Tensor:
    return on_device(
        copy(broadcast_to(asarray(fill_value, dtype, device=device), as_shape("full", shape))), device
    )


def zeros(shape: ShapeLike, dtype: Any = None, *, device: str | None = None) -> Tensor:
    return full(shape, 0.0, dtype, device=device)


def ones(shape: ShapeLike, dtype: Any = None, *, device: str | None = None) -> Tensor:
    return full(shape, 1.0, dtype, device=device)


def empty(shape: ShapeLike, dtype: Any = None, *, device: str | None = None) -> Tensor:
    """Zeros, so that no result is left to chance."""
    return zeros(shape, dtype, device=device)


def full_like(
    x: TensorLike, /, fill_value: TensorLike, dtype: Any = None, *, device: str | None = None
) -> Tensor:
    x = as_tensor(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=device or device_for(x))


def zeros_like(x: TensorLike, /, dtype: Any = None, *, device: str | None = None) -> Tensor:
    return full_like(x, 0, dtype, device=device)


def ones_like(x: TensorLike, /, dtype: Any = None, *, device: str | None = None) -> Tensor:
    return full_like(x, 1, dtype, device=device)


def empty_like(x: TensorLike, /, dtype: Any = None, *, device: str | None = None) -> Tensor:
    return zeros_like(x, dtype, device=device)


def iota(size: int) -> Tensor:
    return bind(iota_p, size=size)


def positions(size: int, device: str | None) -> Tensor:
    with making_on(device and as_device(device)):
        return on_device(iota(size), device)


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: str | None = None,
) -> Tensor:
    """Evenly spaced values from `start` up to, but not including, `stop`."""
    if stop is None:
        start, stop = 0, start
    start, stop, step = (x.item() if isinstance(x, Tensor | np.ndarray) else x for x in (start, stop, step))
    if step == 0:
        raise ValueError("arange: expected a step other than zero")
    if all(isinstance(x, int | np.integer) for x in (start, stop, step)):
        dtype = as_dtype(int64 if dtype is None else dtype)
        return astype(
            _integer_range(as_index(start), as_index(stop), int(step), dtype, device), dtype, copy=False
        )
    count, start, step = _float_steps(start, stop, step)
    values = astype(positions(count, device), float64) * step + start
    return astype(values, float if dtype is None else dtype, copy=False)


def _float_steps(start: Any, stop: Any, step: Any) -> tuple[int, float, float]:
    """The count, the start and the step."""
    start, step = float(start), float(step)
    if isinstance(stop, Size) and start.is_integer() and step.is_integer() and step > 0:
        return max(0, ceil_div(stop - int(start), int(step))), start, step
    stop = float(stop)
    steps = (stop / 2 - start / 2) / step * 2  # halved, so that the span cannot overflow
    if not math.isfinite(steps):
        raise ValueError(f"arange: expected a finite range, got start={start}, stop={stop} and step={step}")
    count = max(0, math.ceil(steps))
    if steps == 0 and start != stop and (start < stop) == (step > 0):  # the step dwarfs the span
        count, step = 1, 0.0
    return count, start, step


def _integer_range(start: int, stop: int, step: int, dtype: DType, device: str | None) -> Tensor:
    count = max(0, ceil_div(stop - start if step > 0 else start - stop, abs(step)))
    own = uint64 if dtype == uint64 and start >= 0 else int64
    check_fits(8 * count, "arange")
    if not count:
        return positions(0, device)
    limits, last = np.iinfo(own), start + (count - 1) * step
    if max(start, last) > limits.max or (own == int64 and min(start, last) < limits.min):
        raise OverflowError(f"arange: expected integers that fit {own}, got {start} to {last}; pass floats")
    wrapped = (step + 2**63) % 2**64 - 2**63  # the values fit, though the step may not
    return as_tensor(positions(count, device) * wrapped, own) + start


def linspace(
    start: TensorLike,
    stop: TensorLike,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced values from `start` to `stop`, along a new first axis."""
    (num,), ends = as_shape("linspace", num), (start, stop)
    own = common_dtype(
        (as_tensor(x).dtype for x in ends if not is_scalar(x)), [1.0, *filter(is_scalar, ends)]
    )
    first, last = broadcast_arrays(*(as_tensor(x, promote_types(own, float64)) for x in ends))
    counts, gaps = reshape(iota(num), (num, *[1] * first.ndim)), maximum(1, num - 1 if endpoint else num)
    values = (counts * ((last / 2 - first / 2) / gaps) + first / 2) * 2  # halved, lest the span overflow
    if endpoint:
        values = bind(registry["where"], *broadcast_arrays(counts == gaps, last, values))
    if dtype is not None and as_dtype(dtype).kind in "iu":
        values = values // 1  # rounded down, as in NumPy
    return on_device(astype(values, own if dtype is None else dtype, copy=False), device)


def eye(
    rows: int, columns: int | None = None, /, *, k: int = 0, dtype: Any = None, device: str | None = None
) -> Tensor:
    rows, columns = as_shape("eye", (rows, rows if columns is None else columns))
    if not isinstance(k, Tensor):
        k = max(-rows, min(as_integer("eye", "k", k), columns))  # any diagonal further out is as empty
    diagonal = positions(rows, device)[:, None] + k == iota(columns)
    return astype(diagonal, float if dtype is None else dtype)


def meshgrid(*arrays: TensorLike, indexing: str = "xy") -> list[Tensor]:
    """Each vector spread over the grid of all. With "xy", the first two axes are exchanged."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: expected indexing='xy' or 'ij', got {indexing!r}")
    axes = list(range(len(arrays)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    vectors = [reshape(x, -1) for x in arrays]
    lines = [
        reshape(x, (x.size, *[1] * (len(axes) - 1 - axis))) for x, axis in zip(vectors, axes, strict=True)
    ]
    return [copy(grid) for grid in broadcast_arrays(*lines)]


# The same bits as another dtype of that size.
bitcast_p = Primitive(
    "bitcast",
    Kind.POINTWISE,
    settings=Cast,
    shape=lambda x, dtype: Type(x.shape, dtype),
    reference=lambda x, dtype: x.view(dtype),
    scalar=lambda x, dtype: x.reinterpret(dtype),
    derivative=no_slope,
    takes_narrow=True,
)
