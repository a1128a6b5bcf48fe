"""Turning what users pass into tensors, and choosing the dtype in which operands meet."""

import functools
from typing import Any

import numpy as np

from gradloom.core.dispatch import bind, constant
from gradloom.core.tensor import Number, Tensor, TensorLike
from gradloom.core.tracing import native, state
from gradloom.ir import DType, Type
from gradloom.ir.primitive import registry
from gradloom.ir.types import as_dtype, bool_, float32, float64, int64, promote_types

_SCALARS = (int, float, np.number, np.bool_, Number)


def as_tensor(data: TensorLike, dtype: DType | None = None) -> Tensor:
    """`data` as a tensor, copied only where that cannot be avoided."""
    if isinstance(data, Number):
        return bind(registry["cast"], data, dtype=dtype or float32)
    if isinstance(data, Tensor):
        tensor = data
    elif isinstance(data, np.ndarray):
        if isinstance(data, np.ma.MaskedArray):
            raise TypeError("a tensor has no mask, got a masked array; call its filled() first")
        type = Type(data.shape, as_dtype(data.dtype))
        if state.trace is None:
            tensor = Tensor.of_array(native(np.asarray(data)))
        else:
            tensor = Tensor.of_storage(state.trace.adopt(data), type)
    else:
        return _from_python(data, dtype)
    return tensor if dtype is None or dtype == tensor.dtype else bind(registry["cast"], tensor, dtype=dtype)


def _from_python(data: Any, dtype: DType | None) -> Tensor:
    if isinstance(data, np.generic) and state.trace is not None:
        state.trace.notice_scalar(data)
    with np.errstate(over="ignore"):
        array = np.array(data.item() if isinstance(data, np.generic) and dtype else data, dtype)
        if data is None or array.dtype.kind in "OSU":
            raise TypeError(f"expected a tensor, a NumPy array or numbers, got {type(data).__name__}")
        if dtype is None and array.dtype == float64 and _python_numbers(data):
            return constant(array.astype(float32))
    return constant(np.asarray(array, as_dtype(array.dtype)))


def _python_numbers(data: Any) -> bool:
    """Whether `data` brings no dtype of its own, going by its first element."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not hasattr(data, "dtype")


def promote(*operands: TensorLike, floating: bool = False) -> list[Tensor]:
    """The operands in one dtype. Scalars take that of the tensors, unless they are of a higher kind."""
    converted = [x if isinstance(x, _SCALARS) else as_tensor(x) for x in operands]
    dtypes = [x.dtype for x in converted if isinstance(x, Tensor) and not isinstance(x, Number)]
    scalars = [x for x in converted if isinstance(x, _SCALARS)]
    if not dtypes:
        dtypes = [as_dtype(x.dtype) for x in scalars if isinstance(x, np.generic)]
    dtype = functools.reduce(promote_types, dtypes, bool_)
    if any(isinstance(x, np.complexfloating) for x in scalars):
        as_dtype(complex)
    if floating or any(isinstance(x, float | np.floating | Number) for x in scalars):
        dtype = dtype if dtype.kind == "f" else float32
    elif dtype == bool_ and not all(isinstance(x, bool | np.bool_) for x in scalars):
        dtype = int64
    return [as_tensor(x, dtype) for x in converted]
