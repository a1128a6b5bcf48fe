"""Running a kernel that has no code on NumPy, in the midst of a program."""

import ctypes

import numpy as np

from gradloom.compiler import Kernel
from gradloom.ir import Array, DType, Layout


def array_at(address: int, layout: Layout, dtype: DType) -> Array:
    first = np.frombuffer(memoryview((ctypes.c_char * dtype.itemsize).from_address(address)), dtype)
    return np.lib.stride_tricks.as_strided(first, layout.shape, [s * dtype.itemsize for s in layout.strides])


def evaluate(kernel: Kernel, arguments: int) -> None:
    """`arguments` is the address of the kernel's pointers and sizes."""
    words = (ctypes.c_size_t * (kernel.arity + len(kernel.symbols))).from_address(arguments)
    kernel.evaluate(list(words), array_at)
