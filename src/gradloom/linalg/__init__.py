"""The Array API's `linalg` extension, and a few of PyTorch's additions. All take stacks of matrices."""

from gradloom.core.namespaces import showing
from gradloom.linalg.functions import cross, diagonal, matrix_exp, matrix_power, outer, trace
from gradloom.linalg.norms import vector_norm
from gradloom.linalg.spectra import eigh, eigvalsh, lstsq, matrix_norm, matrix_rank, pinv, qr, svd, svdvals
from gradloom.linalg.systems import cholesky, cholesky_solve, det, inv, slogdet, solve, solve_triangular
from gradloom.ops.manipulation import matrix_transpose
from gradloom.ops.products import matmul, tensordot, vecdot

__all__ = [
    "cholesky",
    "cholesky_solve",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_exp",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]
__dir__ = showing(__all__)
