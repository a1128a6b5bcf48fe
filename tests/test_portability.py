"""What generated code asks of the system's linker and C library. `make test-windows` runs these too."""

import struct

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from gradloom.backends.cpu import Target, linker, runtime
from gradloom.backends.cpu.kernels import generate
from harness import assert_close, plan_of

IMAGE_REL_AMD64_ADDR64 = 1


def relocation_types(coff):
    """Those of all sections, by Microsoft's specification of the PE format."""
    (sections,) = struct.unpack_from("<H", coff, 2)
    types = set()
    for section in range(sections):
        first, count = struct.unpack_from("<24xI4xH", coff, 20 + 40 * section)
        types.update(struct.unpack_from("<8xH", coff, first + 10 * entry)[0] for entry in range(count))
    return types


@pytest.mark.parametrize(("cpu", "vector_bytes"), [("x86-64", 16), ("x86-64-v3", 32), ("x86-64-v4", 64)])
def test_code_for_windows_has_only_absolute_addresses(cpu, vector_bytes):
    """Its linker aborts on a relative one before an immediate, as in a comparison, or 2 GiB away."""
    target = Target("x86_64-pc-windows-msvc", cpu, "", vector_bytes, 16)
    plan = plan_of(lambda x: (gl.where(x > 0.3, gl.exp(x), gl.tan(x)), nn.relu(x @ x)), gl.ones((40, 40)))
    sources = [runtime.source(target.triple), *(generate(x, target, 2).source for x in plan.kernels)]
    found = set().union(*(relocation_types(linker.compile_object(source, target)) for source in sources))
    assert found == {IMAGE_REL_AMD64_ADDR64}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_c_library_has_each_function_that_kernels_call(dtype, target):
    """On older processors, LLVM also calls it to round."""
    unary = ["acos", "asin", "atan", "ceil", "floor", "log10", "round", "sin", "tan", "trunc"]
    binary = ["atan2", "hypot", "nextafter", "pow", "remainder"]

    def work(xp, a, b):
        return [getattr(xp, name)(a) for name in unary] + [getattr(xp, name)(a, b) for name in binary]

    a, b = np.linspace(0.1, 0.9, 19, dtype=dtype), np.linspace(2.5, 0.3, 19, dtype=dtype)
    for ours, expected in zip(gl.jit(lambda a, b: work(gl, a, b))(a, b), work(np, a, b), strict=True):
        assert_close(ours, expected, 8 * np.finfo(dtype).eps)
