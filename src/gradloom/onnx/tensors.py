"""ONNX's element types and stored tensors, those in files beside the model among them."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from gradloom.graphs.program import UnsupportedError
from gradloom.ir import Array, DType
from gradloom.ir.types import DTYPES, check_fits, computed_dtype

NOT_TRAINED = "not trained"  # the doc string of a saved buffer, such as a running mean, or of a constant
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)

_DTYPES: dict[int, DType] = {
    helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in DTYPES if dtype.kind != "c"
}
_widens = ContextVar("widens", default=True)


@contextmanager
def widening(widen: bool) -> Iterator[None]:
    """Whether the half precision of what is read in the block becomes float32."""
    token = _widens.set(widen)
    try:
        yield
    finally:
        _widens.reset(token)


def dtype_of(code: int) -> DType:
    if code not in _DTYPES:
        if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
            raise ValueError(f"expected one of ONNX's element types, got the code {code}")
        raise UnsupportedError(f"the element type {TensorProto.DataType.Name(code).lower()}")
    return computed_dtype(_DTYPES[code]) if _widens.get() else _DTYPES[code]


def code_of(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def stored_dtype(code: int) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def array_of(tensor: TensorProto) -> Array:
    dtype = dtype_of(tensor.data_type)
    if tensor.data_location == TensorProto.EXTERNAL:
        raise ValueError(f"the tensor {tensor.name!r} lies in another file; load the model by its path")
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError("a size is negative")
        return np.asarray(numpy_helper.to_array(tensor), dtype)
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"the tensor {tensor.name!r} does not hold {list(tensor.dims)} elements: "
            f"{str(error).splitlines()[0][:100]}"
        ) from None


def take_in(tensors: list[TensorProto], model: Path) -> None:
    """Move the contents of external tensors into them, from the model's folder and nowhere else."""
    external = [tensor for tensor in tensors if tensor.data_location == TensorProto.EXTERNAL]
    places = [_place(tensor, model) for tensor in external]
    check_fits(3 * sum(size for _, _, size in places), f"the external data of {model.name}")
    for tensor, (path, offset, size) in zip(external, places, strict=True):
        with open(path, "rb") as file:
            file.seek(offset)
            tensor.raw_data = file.read(size)
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _place(tensor: TensorProto, model: Path) -> tuple[Path, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, what = str(entries.get("location", "")), f"the tensor {tensor.name!r}"
    path = Path(os.path.realpath(model.parent / location))
    # A download cache links the model and its data alike to one folder of blobs.
    inside = path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
    if not inside or Path(location).is_absolute() or ".." in Path(location).parts:
        raise ValueError(f"{what} is said to lie in {location!r}, outside the model's folder; move it there")
    if not path.is_file():
        raise ValueError(f"{what} is said to lie in {location!r}, but the model's folder has no such file")
    dtype_of(tensor.data_type)
    size = math.prod(tensor.dims) * stored_dtype(tensor.data_type).itemsize
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    if min(offset, *tensor.dims, 0) < 0 or length != size or offset + size > path.stat().st_size:
        raise ValueError(
            f"{what} of shape {list(tensor.dims)} needs {size:,} bytes, but is given {length:,} from byte "
            f"{offset:,} of {location!r}, which has {path.stat().st_size:,}; the files may be truncated"
        )
    return path, offset, size
