"""Questions about dtypes and devices, as the Array API asks them."""

from typing import Any, NamedTuple

import numpy as np

from gradloom.core.convert import common_dtype, is_scalar
from gradloom.core.tensor import Tensor
from gradloom.ir import DType
from gradloom.ir.devices import CPU, CUDA, DeviceError, as_device
from gradloom.ir.types import (
    DTYPES,
    NARROW,
    as_dtype,
    computed_dtype,
    default_complex,
    default_float,
    float_limits,
    int64,
    is_inexact,
    kind_of,
    promote_types,
    real_dtype,
)


def _dtype_of(x: Any) -> DType:
    return as_dtype(x.dtype if isinstance(x, Tensor | np.ndarray) else x)


def result_type(*operands: Any) -> DType:
    """The dtype in which these tensors, dtypes and scalars meet."""
    if not operands:
        raise ValueError("result_type: expected at least one tensor or dtype, got none")
    return common_dtype((_dtype_of(x) for x in operands if not is_scalar(x)), [*filter(is_scalar, operands)])


def can_cast(from_: Any, to: Any, /) -> bool:
    """Whether promotion alone leads from one dtype to the other."""
    source, target = _dtype_of(from_), as_dtype(to)
    if is_inexact(source) or is_inexact(target):
        return promote_types(source, target) == target
    return np.can_cast(source, target)


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether `dtype` is of a kind such as "real floating", is a given dtype, or fits a tuple of these."""
    dtype = as_dtype(dtype)
    if isinstance(kind, tuple):
        return any(isdtype(dtype, own) for own in kind)
    return np.isdtype(computed_dtype(dtype), kind) if isinstance(kind, str) else dtype == as_dtype(kind)


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatInfo:
    dtype = real_dtype(_dtype_of(type))
    if kind_of(dtype) != "f":
        raise TypeError(f"finfo: expected a floating-point dtype, got {dtype}; for integers, use iinfo")
    info = float_limits(dtype)
    return FloatInfo(
        info.bits, float(info.eps), float(info.max), float(info.min), float(info.smallest_normal), dtype
    )


def iinfo(type: Any, /) -> IntegerInfo:
    dtype = _dtype_of(type)
    if dtype.kind not in "iu":
        raise TypeError(f"iinfo: expected an integer dtype, got {dtype}; for floats, use finfo")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


class Inspection:
    """What `gl.__array_namespace_info__()` gives."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> str:
        return CPU

    def devices(self) -> list[str]:
        try:
            return [CPU, as_device(CUDA)]
        except (ImportError, DeviceError):
            return [CPU]

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        as_device(device or CPU)
        return {
            "real floating": default_float(),
            "complex floating": default_complex(),
            "integral": int64,
            "indexing": int64,
        }

    def dtypes(self, *, device: str | None = None, kind: Any = None) -> dict[str, DType]:
        as_device(device or CPU)
        standard = [dtype for dtype in DTYPES if dtype not in NARROW]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
