"""Turning what users pass into tensors, and choosing the dtype in which operands meet."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gradloom.core.dispatch import bind, constant
from gradloom.core.dlpack import borrowed, holds_bfloat16
from gradloom.core.frames import Framed
from gradloom.core.tensor import Number, Tensor, TensorLike
from gradloom.core.tracing import native, state
from gradloom.ir import Array, DType, Type
from gradloom.ir.polynomials import Size
from gradloom.ir.primitive import registry, without_warnings
from gradloom.ir.types import (
    as_dtype,
    bfloat16,
    bool_,
    complex64,
    complex128,
    default_complex,
    default_float,
    float64,
    int64,
    is_inexact,
    kind_of,
    promote_types,
    rounded_to_bfloat16,
)

_SCALARS = (int, float, complex, np.number, np.bool_, Number, Size)
_DEFAULTS = {float64: default_float, complex128: default_complex}
_SAMPLES: dict[type, Any] = {bool: False, int: 0, float: 0.0, Number: 0.0, complex: 0j}


def as_tensor(data: TensorLike, dtype: DType | None = None) -> Tensor:
    """`data` as a tensor, copied only where that cannot be avoided."""
    if isinstance(data, Tensor):
        if isinstance(data, Number):
            return bind(registry["cast"], data, dtype=dtype or default_float())
        tensor = data
    elif isinstance(data, np.ndarray):
        if isinstance(data, np.ma.MaskedArray):
            raise TypeError("a tensor has no mask, got a masked array; call its filled() first")
        type = Type(data.shape, as_dtype(data.dtype))
        if state.trace is None:
            tensor = Tensor.of_array(native(np.asarray(data)), portable=True)
        else:
            tensor = Tensor.of_storage(state.trace.adopt(data), type)
    elif hasattr(data, "__cuda_array_interface__"):
        raise TypeError(
            f"expected a tensor, got {data.__class__.__name__} on a GPU; share it with gl.from_dlpack"
        )
    elif hasattr(data, "to_scipy") or hasattr(data, "tocsr"):
        raise TypeError(
            f"expected a dense tensor, got {data.__class__.__name__}; multiply a gl.sparse.csr with @, "
            "work on its values, or save it in a module as nn.Parameter(matrix, requires_grad=False)"
        )
    elif isinstance(data, Framed):
        raise TypeError(
            f"expected a tensor, got {data}; apply a function to its frames with packed.map(function), "
            "or get a row for each sequence from gl.sequence.last, mean or sum. "
            "gl.fit packs every list of arrays, so stack those that are not sequences"
        )
    elif isinstance(data, list | tuple) and any(
        issubclass(kind, Tensor | Size) for kind in _element_types(data)
    ):
        return _stacked(data, dtype)
    elif isinstance(data, Size):
        return _from_size(data, dtype or int64)
    else:
        return _from_python(data, dtype)
    return tensor if dtype is None or dtype == tensor.dtype else bind(registry["cast"], tensor, dtype=dtype)


def _from_size(size: Size, dtype: DType) -> Tensor:
    limits = np.iinfo(dtype if dtype.kind in "iu" else int64)
    if not (size.symbols.is_open and limits.min <= size <= min(limits.max, 2**63 - 1)):
        return _from_python(int(size), dtype)
    return as_tensor(bind(registry["size"], size=size), dtype)


def _element_types(items: Sequence[Any]) -> set[type]:
    """The types of what nested lists and tuples hold."""
    types = set(map(type, items))
    nested = {kind for kind in types if issubclass(kind, list | tuple)}
    if nested:
        inner = itertools.chain.from_iterable(item for item in items if type(item) in nested)
        return (types - nested) | _element_types(list(inner))
    return types


def _stacked(items: Sequence[Any], dtype: DType | None) -> Tensor:
    """A list that holds tensors, joined by ops so that traces and gradients see them."""
    parts = [as_tensor(item, dtype) for item in items] if dtype and is_inexact(dtype) else promote(*items)
    if any(part.shape != parts[0].shape for part in parts):
        raise ValueError(
            f"expected a list of tensors of one shape, got {[part.shape for part in parts]}. "
            "Sequences of unequal length go in gl.sequence.pack."
        )
    rows = [bind(registry["reshape"], part, shape=(1, *part.shape)) for part in parts]
    return as_tensor(bind(registry["concat"], *rows, axis=0), dtype)


def _from_python(data: Any, dtype: DType | None) -> Tensor:
    if isinstance(data, tuple) and data and isinstance(data[0], Framed):
        raise TypeError(
            "expected a tensor, got a tuple; a recurrent layer gives (output, state), so take its [0]"
        )
    if isinstance(data, np.generic) and state.trace is not None:
        state.trace.notice_scalar(data)
    if holds_bfloat16(data):  # which PyTorch cannot hand to NumPy
        data = borrowed(data)
    with np.errstate(over="ignore"):
        try:
            array = _array_of(data.item() if isinstance(data, np.generic) and dtype else data, dtype)
        except ValueError as error:
            if not isinstance(data, list | tuple):
                raise
            raise ValueError(f"{error} Sequences of unequal length go in gl.sequence.pack.") from None
        except OverflowError as error:
            raise OverflowError(f"{error}; convert the tensor to a wider dtype with astype()") from None
        if data is None or array.dtype.kind in "OSU":
            raise TypeError(f"expected a tensor, a NumPy array or numbers, got {type(data).__name__}")
        if dtype is None and array.dtype in _DEFAULTS and _python_numbers(data):
            return constant(array.astype(_DEFAULTS[array.dtype]()))
    return constant(np.asarray(array, as_dtype(array.dtype)))


def _array_of(data: Any, dtype: DType | None) -> Array:
    if dtype is not None and dtype == bfloat16:
        return rounded_to_bfloat16(np.array(data, float64))
    return np.array(data, dtype)


def _python_numbers(data: Any) -> bool:
    """Whether `data` brings no dtype of its own, going by its first element."""
    while isinstance(data, list | tuple) and data:
        data = data[0]
    return not hasattr(data, "dtype")


def common_dtype(dtypes: Iterable[DType], scalars: Sequence[Any]) -> DType:
    """The dtype in which tensors and scalars meet. Scalars count only if they are of a higher kind."""
    dtypes = list(dtypes) or [as_dtype(x.dtype) for x in scalars if isinstance(x, np.generic)]
    dtype = functools.reduce(promote_types, dtypes, bool_)
    if any(isinstance(x, complex | np.complexfloating) for x in scalars):
        return promote_types(dtype, complex64 if is_inexact(dtype) else default_complex())
    if any(isinstance(x, float | np.floating | Number) for x in scalars):
        return dtype if is_inexact(dtype) else default_float()
    return int64 if dtype == bool_ and not all(isinstance(x, bool | np.bool_) for x in scalars) else dtype


def is_scalar(x: Any) -> bool:
    return isinstance(x, _SCALARS)


def is_number_list(x: Any) -> bool:
    """Whether `x` is a list, or nested lists, of Python numbers. Like one of them, it has no dtype."""
    return isinstance(x, list | tuple) and _element_types(x) <= _SAMPLES.keys()


def as_tensor_beside(data: TensorLike, partner: Tensor) -> Tensor:
    """Python's floats take the partner's precision. Masks and labels keep their own dtypes."""
    tensor = as_tensor(data)
    if kind_of(tensor.dtype) == kind_of(partner.dtype) == "f" and (is_scalar(data) or is_number_list(data)):
        return as_tensor(data, partner.dtype)
    return tensor


def _one_float_dtype(operands: Sequence[TensorLike]) -> DType | None:
    """That of the usual operands: tensors which agree in it, and Python's own numbers."""
    dtype = None
    for x in operands:
        if isinstance(x, Tensor) and type(x) is not Number and (dtype is None or x.dtype is dtype):
            dtype = x.dtype
        elif type(x) is not float and type(x) is not int:
            return None
    # Bfloat16 is of another kind to NumPy, and its numbers must be rounded by `_array_of`.
    return dtype if dtype is not None and dtype.kind == "f" else None


def promote(*operands: TensorLike, floating: bool = False) -> list[Tensor]:
    """The operands in one dtype, which with `floating` is no integer."""
    if (dtype := _one_float_dtype(operands)) is not None:
        tensors = []
        for x in operands:
            tensors.append(
                x if isinstance(x, Tensor) else constant(without_warnings.copy().run(np.array, x, dtype))
            )
        return tensors
    converted: list[Any] = [x if is_scalar(x) or is_number_list(x) else as_tensor(x) for x in operands]
    dtypes, scalars, lists = [], [], []
    for x in converted:
        if is_scalar(x):
            scalars.append(x)
        elif isinstance(x, Tensor):
            dtypes.append(x.dtype)
        else:
            lists.append(x)
    if lists and not dtypes:
        dtypes = [as_tensor(x).dtype for x in lists]
    elif lists:
        scalars += [_SAMPLES[kind] for kind in _element_types(lists)]
    dtype = common_dtype(dtypes, scalars)
    if floating and not is_inexact(dtype):
        dtype = default_float()
    if lists and dtype.kind in "iu":
        dtype = _wide_enough(dtype, lists)
    return [as_tensor(x, dtype) for x in converted]


def _wide_enough(dtype: DType, lists: Iterable[list[Any]]) -> DType:
    """A list of integers that `dtype` cannot hold counts with its own."""
    for integers in lists:
        own, limits = as_tensor(integers).dtype, np.iinfo(dtype)
        found = np.array(integers, object)
        if found.min(initial=0) < limits.min or found.max(initial=0) > limits.max:
            dtype = promote_types(dtype, own)
    return dtype
