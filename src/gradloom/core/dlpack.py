"""Exchanging bfloat16 through DLPack. NumPy cannot, so it handles the bits, and the capsule is relabelled."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from gradloom.ir import Array
from gradloom.ir.types import bfloat16, uint16

_UNSIGNED, _BRAIN_FLOAT = 1, 4  # DLPack's codes for kinds of element
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # by the capsule's name

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_contents_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_contents(capsule: Any) -> int:
    return int(_contents_of(capsule, _name_of(capsule)))


def _code_in(capsule: Any) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(capsule_contents(capsule) + _CODE_OFFSETS[_name_of(capsule)])


def capsule_of(array: Array, **options: Any) -> Any:
    if array.dtype != bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(uint16).__dlpack__(**options)
    _code_in(capsule).value = _BRAIN_FLOAT
    return capsule


class _AsBits(NamedTuple):
    source: Any

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        _code_in(capsule).value = _UNSIGNED
        return capsule


def holds_bfloat16(x: Any) -> bool:
    """Whether it is another library's array of that dtype."""
    return hasattr(x, "__dlpack__") and str(getattr(x, "dtype", "")).endswith("bfloat16")


def borrowed(x: Any) -> Array:
    """A NumPy array over the memory of another library's, on the host."""
    if not holds_bfloat16(x):
        return np.from_dlpack(x)
    return x if isinstance(x, np.ndarray) else np.from_dlpack(_AsBits(x)).view(bfloat16)
