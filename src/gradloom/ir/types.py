"""Element types, their promotion, and the type of a whole value."""

import ctypes
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from gradloom.ir import cgroups
from gradloom.ir.formulas import shown

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]
DType: TypeAlias = np.dtype[Any]
Shape: TypeAlias = tuple[int, ...]  # under jit, any of them may be a `Size`

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float16: DType = np.dtype("float16")
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")
complex64: DType = np.dtype("complex64")
complex128: DType = np.dtype("complex128")


class _Facts(NamedTuple):
    real: DType
    accumulator: DType
    computed: DType


_EXACT = (bool_, int8, int16, int32, int64, uint8, uint16, uint32, uint64)
_FACTS = {
    **{dtype: _Facts(real=dtype, accumulator=dtype, computed=dtype) for dtype in _EXACT},
    bfloat16: _Facts(real=bfloat16, accumulator=float64, computed=float32),
    float16: _Facts(real=float16, accumulator=float64, computed=float32),
    float32: _Facts(real=float32, accumulator=float64, computed=float32),
    float64: _Facts(real=float64, accumulator=float64, computed=float64),
    complex64: _Facts(real=float32, accumulator=complex128, computed=complex64),
    complex128: _Facts(real=float64, accumulator=complex128, computed=complex128),
}
DTYPES = tuple(_FACTS)
# Floats that are only stored. Arithmetic widens them, and rounds its result to nearest even.
NARROW = frozenset(dtype for dtype, facts in _FACTS.items() if facts.computed != dtype)
_SUPPORTED = {dtype: dtype for dtype in DTYPES}


class _DefaultDtype:
    float = float32


def default_float() -> DType:
    return _DefaultDtype.float


def default_complex() -> DType:
    return complex64 if _DefaultDtype.float == float32 else complex128


def set_default_dtype(dtype: Any) -> None:
    """Choose float32 or float64 for Python's floats and for new tensors, draws and layers, everywhere."""
    if (found := as_dtype(dtype)) not in (float32, float64):
        raise TypeError(f"set_default_dtype: expected gl.float32 or gl.float64, got {found}")
    _DefaultDtype.float = found


class Type(NamedTuple):
    """A shape and an element type."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(shown, self.shape))}]"


def as_dtype(spec: Any) -> DType:
    """The supported, native-endian dtype that `spec` names. Python's own types name the defaults."""
    if isinstance(spec, int):
        raise TypeError(f"expected a dtype, got {spec}; a shape is one tuple, as in gl.zeros((2, 3))")
    dtype = default_float() if spec is float else default_complex() if spec is complex else np.dtype(spec)
    found = _SUPPORTED.get(dtype if dtype.isnative else dtype.newbyteorder("="))
    if found is None:
        raise TypeError(
            f"expected a dtype among {', '.join(map(str, DTYPES))}, got {dtype}; "
            "convert the data first, for example with array.astype('float32')"
        )
    return found


def kind_of(dtype: DType) -> str:
    """NumPy's letter for it, but "f" for bfloat16 too, which NumPy does not know as a float."""
    kind = dtype.kind
    return "f" if kind == "V" and dtype == bfloat16 else kind


# As `np.finfo`, which does not know bfloat16.
float_limits: Callable[[DType], Any] = ml_dtypes.finfo


def is_inexact(dtype: DType) -> bool:
    """Whether it is floating-point, real or complex, and so can carry a derivative."""
    return kind_of(dtype) in "fc"


def real_dtype(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other is its own."""
    return _FACTS[dtype].real


def computed_dtype(dtype: DType) -> DType:
    """The dtype in which arithmetic on it is done: its own, unless it is narrow."""
    return _FACTS[dtype].computed


def rounded_to_bfloat16(x: Array) -> Array:
    """In one rounding. ml_dtypes goes through float32, which can make a tie of what was not one."""
    if x.dtype.itemsize <= 2 or x.dtype == float32:
        return x.astype(bfloat16)
    exact = x.astype(float64, copy=False)
    near = exact.astype(float32)
    # Cut off, with the last bit set if anything was lost, it still lies on its own side of every tie.
    cut = near.view(uint32) - (np.abs(near) > np.abs(exact))
    return np.asarray(cut | (near != exact)).view(float32).astype(bfloat16)


def refuse_narrow(name: str, dtype: DType, advice: str = "") -> None:
    if dtype in NARROW:
        raise TypeError(
            f"{name}: {dtype} is not supported here; convert with astype(gl.{computed_dtype(dtype)}){advice}"
        )


def total_dtype(dtype: DType, asked: Any = None) -> DType:
    """The dtype of a sum or product: the one asked for, or else `dtype` with integers widened."""
    if asked is not None:
        return as_dtype(asked)
    return dtype if is_inexact(dtype) else uint64 if dtype.kind == "u" else int64


def accumulator_dtype(dtype: DType) -> DType:
    """The dtype in which a long sum keeps its accuracy."""
    return _FACTS[dtype].accumulator


def promote_types(first: DType, second: DType) -> DType:
    """NumPy's promotion, except that an integer never widens a float."""
    if first == second:
        return first
    if is_inexact(first) != is_inexact(second):
        return first if is_inexact(first) else second
    common = np.promote_types(computed_dtype(first), computed_dtype(second))
    if is_inexact(common) and not is_inexact(first):
        raise TypeError(f"no integer dtype holds both {first} and {second}; convert one with astype()")
    return common


@functools.cache
def machine_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX, which starts with its own size
        if not ctypes.windll.kernel32.GlobalMemoryStatusEx(status):
            raise ctypes.WinError()
        return int(status[1])  # ullTotalPhys
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(installed, cgroups.memory_bytes() or installed)


def check_fits(nbytes: int, what: str) -> None:
    """Refuse up front, since an overcommitting system grants the memory and kills the process later."""
    if nbytes > machine_memory():
        raise MemoryError(
            f"{what} needs {nbytes / 2**30:,.1f} GiB, but this machine has "
            f"{machine_memory() / 2**30:,.1f} GiB; use smaller shapes or batches"
        )
