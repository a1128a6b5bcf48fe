"""The LAPACK and BLAS that SciPy ships, as C functions that kernels link against."""

import importlib
import re

from gradloom.core.dlpack import capsule_contents
from gradloom.ir import DType

_SYMBOL = re.compile(rb"scipy_(blas|lapack)_([sd](?:potrf|getrf|trsm|syevd|gesdd|geqrf|orgqr))")


def symbol_for(library: str, routine: str, dtype: DType) -> str:
    return f"scipy_{library}_{'s' if dtype.itemsize == 4 else 'd'}{routine}"


def imports_of(binary: bytes) -> dict[str, int]:
    """The addresses of those that an object file names. SciPy is loaded only if there is one."""
    found = {}
    for match in _SYMBOL.finditer(binary):
        module = importlib.import_module(f"scipy.linalg.cython_{match[1].decode()}")
        found[match[0].decode()] = capsule_contents(module.__pyx_capi__[match[2].decode()])
    return found
