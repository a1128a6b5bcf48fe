"""Random programs that are compiled once, with run-time sizes, agree with eager mode at other sizes."""

import random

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


def _with_sizes_as_numbers(seed):
    """A chain of ops whose bounds, shifts and widths Python works out from the shape."""

    def function(x):
        choice = random.Random(seed)
        for _ in range(choice.randint(2, 4)):
            n, m = x.shape
            k, j = choice.sample([1, 3, -2, n // 2, -(n // 3), (n + 1) // 2, n - 1, n % 3, m, n - m], 2)
            x = choice.choice(_STEPS_ON_SIZES)(x, n, m, k, j)
        return x

    return function if seed % 3 else gl.grad(lambda x: gl.sin(function(x)).sum())


_STEPS_ON_SIZES = [
    lambda x, n, m, k, j: x[k:j],
    lambda x, n, m, k, j: x[k::-2],
    lambda x, n, m, k, j: x.T * k,
    lambda x, n, m, k, j: gl.roll(x, k, 0) + gl.tril(x, j),
    lambda x, n, m, k, j: gl.pad(x, [(abs(k), 1), (0, 0)]).cumsum(0),
    lambda x, n, m, k, j: gl.pad(x, [(0, -n % 4), (0, 0)]).reshape((n + 3) // 4, 4, m).sum(1),
    lambda x, n, m, k, j: x[: n // 2] * x[n - n // 2 :],
    lambda x, n, m, k, j: x[: n // 2 * 2].reshape(n // 2, 2 * m),
    lambda x, n, m, k, j: gl.concat([x[k:], x[:k]]) + x[j],
    lambda x, n, m, k, j: gl.nn.conv1d(x[:, None], np.ones((1, 1, 3)), stride=2, padding=1)[:, 0],
    lambda x, n, m, k, j: gl.tanh(x @ x.T / (m + 1)),
]


def _outcome(function, x):
    try:
        return np.asarray(function(gl.asarray(x)))
    except (ValueError, IndexError) as error:
        return repr(error)


@pytest.mark.filterwarnings("ignore::gradloom.RecompileWarning")
@pytest.mark.parametrize("first", [0, *slow(*range(5, 40 * LENGTH, 5))])
def test_arithmetic_on_small_sizes_gives_the_eager_result_or_error(first):
    for seed in range(first, first + 5):
        function, rng = _with_sizes_as_numbers(seed), np.random.default_rng(seed)
        jitted = gl.jit(function, dynamic=[None, True][seed % 2])
        for shape in rng.choice([0, 1, 2, 3, 4, 5, 7, 8, 12, 17, 37], (7, 2)):
            x = rng.normal(size=shape)
            ours, expected = _outcome(jitted, x), _outcome(function, x)
            if isinstance(expected, str):
                assert ours == expected, seed
            else:
                assert_close(ours, expected, 1e-9)


@pytest.mark.parametrize("seed", [4, *slow(1, 3, 6, *range(10, 10 + 40 * LENGTH))])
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
            # A result that is all zeros but for rounding is held to float32's resolution at the inputs' size.
            assert_close(np.append(ours, 1e-4), np.append(theirs, 1e-4), 2e-3)
            assert ours.shape == theirs.shape
