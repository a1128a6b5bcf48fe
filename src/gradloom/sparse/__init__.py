"""Sparse matrices that train like any other parameter, and are never made dense."""

from gradloom.core.namespaces import showing
from gradloom.ops.row_gradients import RowGradient
from gradloom.sparse.matrix import CSR, SparseParameter, csr

__all__ = ["CSR", "RowGradient", "SparseParameter", "csr"]
__dir__ = showing(__all__)
