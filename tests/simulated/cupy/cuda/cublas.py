"""cuBLAS's products, from its manual: matrices lie column by column, and strides count elements."""

import ctypes

import ml_dtypes
import numpy as np

from cupy.cuda import memory, streams

CUBLAS_OP_N, CUBLAS_OP_T, CUBLAS_COMPUTE_32F, CUBLAS_COMPUTE_64F, CUBLAS_GEMM_DEFAULT = 0, 1, 68, 70, -1
_DTYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}


def gemmStridedBatchedEx(handle, transa, transb, m, n, k, alpha, *rest):
    (
        A,
        Atype,
        lda,
        strideA,
        B,
        Btype,
        ldb,
        strideB,
        beta,
        C,
        Ctype,
        ldc,
        strideC,
        batchCount,
        computeType,
        _,
    ) = rest
    scalar = ctypes.c_double if computeType == CUBLAS_COMPUTE_64F else ctypes.c_float
    assert Atype == Btype and np.dtype(_DTYPES[Ctype]) == scalar and (Atype == 1) == (Ctype == 1)
    assert not streams.capturing(), "CuPy refuses to capture cuBLAS"

    def stack(first, kind, rows, columns, pitch, stride, is_turned=False):
        dtype = np.dtype(_DTYPES[kind])
        rows, columns = (columns, rows) if is_turned else (rows, columns)
        assert max(1, rows) <= pitch < 2**31 and stride >= 0
        flat = memory.elements(first, (batchCount - 1) * stride + (columns - 1) * pitch + rows, dtype)
        steps = [step * dtype.itemsize for step in (stride, 1, pitch)]
        found = np.ndarray((batchCount, rows, columns), dtype, flat.view(np.uint8), 0, steps)
        return found.mT if is_turned else found

    a, b = stack(A, Atype, m, k, lda, strideA, transa), stack(B, Btype, k, n, ldb, strideB, transb)
    c = stack(C, Ctype, m, n, ldc, strideC)
    assert not np.shares_memory(a, c) and not np.shares_memory(b, c)
    assert scalar.from_address(beta).value == 0
    with np.errstate(all="ignore"):
        c[...] = scalar.from_address(alpha).value * (a.astype(c.dtype) @ b.astype(c.dtype))
