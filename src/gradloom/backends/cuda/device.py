"""The card, as CuPy reaches it: memory, launches and cuBLAS. All work goes to CuPy's current stream.

Importing this raises where there is no GPU to use.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.backends.cuda import ptx
from gradloom.backends.cuda.code import BLOCK_THREADS, Gemm, Launch, check_product_sizes
from gradloom.core.memory import address
from gradloom.ir import Array, DType, Shape
from gradloom.ir.devices import DeviceError
from gradloom.ir.types import as_dtype, computed_dtype, float32, float64

try:
    import cupy
except ImportError as error:
    raise ModuleNotFoundError(
        f"the device 'cuda' needs CuPy ({error}); install the cuda extra with: pip install 'gradloom[cuda]'",
        name="cupy",
    ) from None

_INSUFFICIENT_DRIVER, _NO_DEVICE = 35, 100  # CUDA's error codes
_MOST_MODULES = 4096
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # CUDA's cudaDataType
_ONE_AND_ZERO = {dtype: np.array([1, 0], dtype) for dtype in (float32, float64)}


def _missing() -> str:
    """Why there is no GPU to use, if there is none."""
    runtime = cupy.cuda.runtime
    no_card = "the driver finds no NVIDIA card; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    try:
        return "" if runtime.getDeviceCount() else no_card
    except runtime.CUDARuntimeError as error:
        if error.status != _INSUFFICIENT_DRIVER:
            return no_card if error.status == _NO_DEVICE else f"CUDA does not start ({error})"
    if not (version := runtime.driverGetVersion()):
        return "no NVIDIA driver is installed; install one, and check it with nvidia-smi"
    return (
        f"the NVIDIA driver is for CUDA {version // 1000}, which is too old for this CuPy; "
        f"update it, or replace CuPy by cupy-cuda{version // 1000}x"
    )


def _architecture() -> int:
    if reason := _missing():
        raise DeviceError(f"the device 'cuda' cannot be used: {reason}")
    capability = int(cupy.cuda.Device().compute_capability)
    least = 75 if cupy.cuda.runtime.runtimeGetVersion() >= 13_000 else ptx.ARCHITECTURES[0]
    if capability < least:
        raise DeviceError(
            f"the device 'cuda' needs a card of compute capability {least / 10}, got {capability / 10}; "
            "with cupy-cuda12x, 7.0 is enough"
        )
    return max(known for known in ptx.ARCHITECTURES if known <= capability)


architecture = _architecture()


def empty(shape: Shape, dtype: DType) -> Any:
    return cupy.empty(shape, dtype)  # its OutOfMemoryError is a MemoryError


def zeros(shape: Shape, dtype: DType) -> Any:
    return cupy.zeros(shape, dtype)


def upload(array: Array) -> Any:
    distinct = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    # As a vector, since CuPy would lose the sign of a 0-d zero.
    vector = np.asarray(distinct, as_dtype(array.dtype)).ravel()
    # Unless it blocks, CuPy reads pinned memory after it has returned, when the caller may have changed it.
    there = cupy.asarray(vector, blocking=True).reshape(distinct.shape)
    return there if there.shape == array.shape else cupy.broadcast_to(there, array.shape)


def download(array: Any) -> Array:
    return np.asarray(array.get())


def borrow(other: Any) -> Any:
    """An array over the memory of another library's."""
    array = cupy.from_dlpack(other)
    if array.device.id != cupy.cuda.Device().id:
        raise ValueError(
            f"from_dlpack: expected memory on GPU {cupy.cuda.Device().id}, got GPU {array.device.id}"
        )
    as_dtype(array.dtype)
    return array


def array_at(first: int, shape: Shape, dtype: DType, strides: Shape | None = None) -> Any:
    """An array over memory that something else keeps alive. `strides` count bytes."""
    memory = cupy.cuda.UnownedMemory(first, dtype.itemsize, None, cupy.cuda.Device().id)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0), strides)


@functools.lru_cache(_MOST_MODULES)
def _module(text: bytes) -> Any:
    module = cupy.cuda.Module()
    module.load(text)
    return module


def launcher(text: bytes, name: str) -> Callable[[Launch, list[int]], None]:
    """A function that launches a kernel of this PTX with some addresses. CuPy passes an int as 64 bits."""
    function = _module(text).get_function(name)
    return lambda launch, addresses: function((launch.blocks,), (BLOCK_THREADS,), addresses)


def captured(launches: Sequence[Callable[[], None]]) -> Callable[[], None]:
    """A function that queues them all as one CUDA graph. They do not run now."""
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            for launch in launches:
                launch()
        finally:
            graph = stream.end_capture()
    replay: Callable[[], None] = graph.launch
    return replay


def multiply(gemm: Gemm, addresses: list[int]) -> None:
    check_product_sizes([*gemm[1:5], gemm.a.pitch, gemm.b.pitch, gemm.result.pitch])
    cublas, summed = cupy.cuda.cublas, computed_dtype(as_dtype(gemm.dtype))
    one = address(_ONE_AND_ZERO[summed])
    a, b, result = (
        (addresses[x.argument] + x.offset, _DATA_TYPES[dtype], x.pitch, x.stride)
        for x, dtype in ((gemm.a, gemm.dtype), (gemm.b, gemm.dtype), (gemm.result, summed.name))
    )
    cublas.gemmStridedBatchedEx(
        cupy.cuda.get_cublas_handle(),
        *(cublas.CUBLAS_OP_T if x.is_transposed else cublas.CUBLAS_OP_N for x in (gemm.a, gemm.b)),
        *(gemm.rows, gemm.columns, gemm.depth, one, *a, *b, one + summed.itemsize, *result, gemm.batch),
        cublas.CUBLAS_COMPUTE_64F if summed == float64 else cublas.CUBLAS_COMPUTE_32F,
        cublas.CUBLAS_GEMM_DEFAULT,
    )
