"""Random programs that are compiled once, with run-time sizes, agree with eager mode at other sizes."""

import numpy as np
import pytest

import gradloom as gl
from harness import LENGTH, assert_close, slow
from numpy_backend import interpret
from onnx_models import runtime, saved
from random_programs import ExportableProgram, ResizableProgram

_ATTEMPTS, _CALLS = 60, 4


def check(seed, device="cpu"):
    """How many calls ran at other sizes than the variant was traced at."""
    program, calls = ResizableProgram(seed), 0
    jitted = gl.jit(program, dynamic=True)

    def inputs(attempt):
        return [x.to_device(device) for x in program.inputs(attempt)]

    variant = jitted.prepare(tuple(inputs(0)), {})[0]
    assert variant.symbols or "pinned" in variant.stays_static, f"seed {seed}: {variant.stays_static}"
    for attempt in range(_ATTEMPTS):
        if attempt and not (variant.symbols and variant.fits([x._array() for x in inputs(attempt)])):
            continue
        outcomes = []
        for run, operands in ((program, program.inputs(attempt)), (jitted, inputs(attempt))):
            gl.seed(seed)
            outcomes.append(gl.tree.leaves([run(*operands), operands, gl.random.get_state()]))
        for eager, compiled in zip(*outcomes, strict=True):
            assert eager.type == compiled.type
            np.testing.assert_allclose(compiled, eager, rtol=1e-9, atol=1e-9, err_msg=f"seed {seed}")
        if (calls := calls + 1) == _CALLS:
            break
    assert jitted.compilations == 1
    return calls - 1


def test_a_few_on_each_target(target):
    assert sum(check(seed + target.vector_bytes) for seed in range(4)) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("first", range(1000, 1000 + 20 * LENGTH, 20))
def test_many_on_each_target(first, target):
    assert sum(check(seed + 100_000 * target.vector_bytes) for seed in range(first, first + 20)) >= 20


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(30, 240 * LENGTH, 30))]
)
def test_the_passes_alone_on_many_more(first, monkeypatch):
    interpret(monkeypatch)
    assert sum(map(check, range(first, first + 30))) >= 30


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24 * LENGTH, 4))]
)
def test_on_the_gpu(first, cuda):
    assert sum(check(seed, cuda) for seed in range(first, first + 4)) >= 2


@pytest.mark.parametrize("seed", [1, 3, 4, 6, *slow(*range(10, 10 + 40 * LENGTH))])
def test_exports_run_at_other_sizes(seed, tmp_path):
    program = ExportableProgram(seed)

    def inputs(attempt):
        return [x.astype(gl.float32) for x in program.inputs(attempt)]

    def pure(a, b, c):
        return program(a.copy(), b.copy(), c.copy())

    named = zip("abc", "nmn", inputs(0), strict=True)
    axes = {name: {axis: f"{letter}{axis}" for axis in range(x.ndim)} for name, letter, x in named}
    path = saved(gl.trace(pure, *inputs(0)), tmp_path, dynamic_axes=axes)
    for attempt in range(_CALLS):
        expected = gl.tree.leaves(pure(*inputs(attempt)))
        for ours, theirs in zip(runtime(path, *inputs(attempt)), expected, strict=True):
            assert_close(ours, theirs, 2e-3)
