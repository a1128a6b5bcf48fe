"""Sparse matrices that train like any other parameter, and are never made dense."""

from gradloom.core.namespaces import showing
from gradloom.sparse.matrix import CSR, SparseParameter, csr

__all__ = ["CSR", "SparseParameter", "csr"]
__dir__ = showing(__all__)
