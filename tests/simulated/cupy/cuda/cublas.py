"""cuBLAS's products, from its manual: matrices lie column by column, and strides count elements."""

import ctypes
from functools import partial

import numpy as np

from cupy.cuda import memory

CUBLAS_OP_N, CUBLAS_OP_T = 0, 1


def _gemm(
    scalar,
    handle,
    transa,
    transb,
    m,
    n,
    k,
    alpha,
    A,
    lda,
    strideA,
    B,
    ldb,
    strideB,
    beta,
    C,
    ldc,
    strideC,
    batchCount,
):
    dtype = np.dtype(scalar)

    def stack(first, rows, columns, pitch, stride, is_turned=False):
        rows, columns = (columns, rows) if is_turned else (rows, columns)
        assert max(1, rows) <= pitch < 2**31 and stride >= 0
        flat = memory.elements(first, (batchCount - 1) * stride + (columns - 1) * pitch + rows, dtype)
        steps = [step * dtype.itemsize for step in (stride, 1, pitch)]
        found = np.lib.stride_tricks.as_strided(flat, (batchCount, rows, columns), steps)
        return found.mT if is_turned else found

    a, b = stack(A, m, k, lda, strideA, transa), stack(B, k, n, ldb, strideB, transb)
    c = stack(C, m, n, ldc, strideC)
    assert not np.shares_memory(a, c) and not np.shares_memory(b, c)
    assert scalar.from_address(beta).value == 0
    with np.errstate(all="ignore"):
        c[...] = scalar.from_address(alpha).value * (a @ b)


sgemmStridedBatched, dgemmStridedBatched = partial(_gemm, ctypes.c_float), partial(_gemm, ctypes.c_double)
