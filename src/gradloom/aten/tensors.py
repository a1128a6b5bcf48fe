"""PyTorch's dtypes and tensors as NumPy's, and back. Nothing is copied."""

from typing import Any

import torch

from gradloom.ir import Array, DType
from gradloom.ir.types import as_dtype, bfloat16, int16

_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
DTYPES: dict[Any, DType] = {getattr(torch, name): as_dtype(name) for name in _NAMES}
DTYPES[torch.bfloat16] = bfloat16
TORCH_DTYPES = {dtype: own for own, dtype in DTYPES.items()}


def array_of(tensor: Any) -> Array:
    # NumPy's exchange is quicker than DLPack's, but has no bfloat16.
    is_bfloat16 = tensor.dtype is torch.bfloat16
    array: Array = (tensor.view(torch.int16) if is_bfloat16 else tensor).numpy(force=True)
    return array.view(bfloat16) if is_bfloat16 else array


def torch_tensor(array: Array) -> Any:
    if array.dtype == bfloat16:
        return torch.from_numpy(array.view(int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def obstacle(tensor: Any) -> str:
    """Why no tensor of Gradloom's can stand for it, if none can."""
    if tensor.device.type != "cpu":
        return f"a tensor on {tensor.device}"
    if tensor.layout is not torch.strided or tensor.is_nested:
        return "a sparse or nested tensor"
    return "" if tensor.dtype in DTYPES else f"a tensor of {tensor.dtype}"
