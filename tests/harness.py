"""The checks that every op goes through, and helpers that several test files share."""

import dataclasses
import itertools
import os
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import gradloom as gl
from benchmarks import loopback
from gradloom.backends.cpu.target import host_target
from gradloom.transforms.jit.arguments import Arguments
from gradloom.transforms.jit.variant import Variant

# For a longer hunt among random programs, set this to a multiple of the usual number.
LENGTH = int(os.environ.get("GRADLOOM_TEST_LENGTH", "1"))
TOLERANCES = {np.float32: 2e-5, np.float64: 1e-11}


def _avx2_alone():
    try:
        return host_target("avx2")
    except ValueError:
        pytest.skip("this processor has no AVX2")


# LLVM splits or joins vectors as needed, so any host can run the schedules meant for other widths.
TARGETS = {
    "host": host_target,
    "avx2": _avx2_alone,
    "512-bit": lambda: dataclasses.replace(host_target(), vector_bytes=64, registers=32, level2_bytes=2**20),
    "128-bit": lambda: dataclasses.replace(host_target(), vector_bytes=16, registers=32, level2_bytes=2**18),
}


def assert_close(actual, expected, tolerance=1e-5):
    """Equal in shape, and within `tolerance` of the largest finite magnitude. Integers must be equal."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind != "f":
        np.testing.assert_array_equal(actual, expected)
        return
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def _as(dtype, arrays, device):
    return [gl.asarray(a.astype(dtype) if a.dtype.kind == "f" else a, device=device) for a in arrays]


def _with_others(function, before, after, x):
    return function(*_as(np.float64, before, x.device), x, *_as(np.float64, after, x.device))


def check_op(function, oracle, arrays, differentiable=True, device="cpu"):
    """Check `function` eager and compiled, in float32 and float64, against `oracle` in float64.

    Gradients are checked, under a random cotangent, against central differences of the oracle, and
    forward mode against them.
    """
    rng = np.random.default_rng(1)
    arrays = [a.astype(np.float32).astype(np.float64) if a.dtype.kind == "f" else a for a in arrays]
    expected = np.asarray(oracle(*arrays))
    floats = [place for place, array in enumerate(arrays) if array.dtype.kind == "f"]
    argnums = floats if differentiable and expected.dtype.kind == "f" else []
    cotangent = rng.normal(size=expected.shape)

    def with_gradients(weights, *operands):
        def weighted(*inputs):
            result = function(*inputs)
            return (result * weights).sum(), result

        return gl.grad(weighted, argnums, has_aux=True)(*operands) if argnums else ((), function(*operands))

    exact = None
    for dtype in (np.float64, np.float32) if floats else (np.float64,):
        for run in (with_gradients, gl.jit(with_gradients)):
            gradients, result = run(*_as(dtype, [cotangent, *arrays], device))
            assert result.device == device
            assert result.dtype == (dtype if floats and expected.dtype.kind == "f" else expected.dtype)
            assert_close(result, expected, TOLERANCES[dtype])
            exact = exact or gradients
            for gradient, reference in zip(gradients, exact, strict=True):
                assert (gradient.dtype, gradient.device) == (dtype, device)
                assert_close(gradient, reference, TOLERANCES[dtype])
    for place, gradient in zip(argnums, exact, strict=True):
        before, (x, *after), along = arrays[:place], arrays[place:], rng.normal(size=gradient.shape)
        _, slope = gl.jvp(
            partial(_with_others, function, before, after), _as(np.float64, [x], device), (along,)
        )
        assert (slope * cotangent).sum().item() == pytest.approx((gradient * along).sum().item(), rel=1e-9)
        assert gradient.shape == arrays[place].shape
        for _ in range(3):
            step = 1e-7 * rng.normal(size=gradient.shape)
            up, down = (
                oracle(*arrays[:place], arrays[place] + s, *arrays[place + 1 :]) for s in (step, -step)
            )
            terms = np.asarray(gradient) * step
            assert (
                abs(((up - down) * cotangent).sum() / 2 - terms.sum()) <= 1e-6 * np.abs(terms).sum() + 1e-13
            )


def check_batching(function, oracle, arrays):
    """Check `vmap` of `function`, and the gradient of that, with each choice of operands mapped."""
    rng = np.random.default_rng(1)
    floats = [place for place, array in enumerate(arrays) if array.dtype.kind == "f"]
    for axes in itertools.product((None, -1), repeat=len(arrays)):
        if set(axes) == {None}:
            continue
        second = [
            a if axis is None else a * 0.9 if a.dtype.kind == "f" else np.flip(a)
            for a, axis in zip(arrays, axes, strict=True)
        ]
        pairs = zip(arrays, second, axes, strict=True)
        batches = [gl.asarray(a if axis is None else np.stack([a, b], -1)) for a, b, axis in pairs]
        mapped, expected = gl.vmap(function, axes), np.stack([oracle(*arrays), oracle(*second)])
        assert_close(mapped(*batches), expected, 1e-11)

        def looped(*x, axes=axes):
            return gl.stack(
                [
                    function(*(t if a is None else t[..., i] for t, a in zip(x, axes, strict=True)))
                    for i in range(2)
                ]
            )

        if floats and expected.dtype.kind == "f":
            weights = rng.normal(size=expected.shape)
            ours, theirs = (
                gl.grad(lambda *x, f=f, w=weights: (f(*x) * w).sum(), floats)(*batches)
                for f in (mapped, looped)
            )
            for gradient, reference in zip(ours, theirs, strict=True):
                assert_close(gradient, reference, 1e-11)


def slow(*values):
    """Parameters that `make test` leaves out."""
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def plan_of(function, *args):
    return Variant(function, Arguments(args, {})).plan()


def run_python(script, *arguments, timeout=300, prefix=(), **environment):
    """Run a script in a new process, which must succeed, and return what it prints."""
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    done = subprocess.run(
        [*prefix, sys.executable, "-c", textwrap.dedent(script), *arguments],
        env={**os.environ, "PYTHONPATH": paths, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def without_network():
    """The `prefix` for a script that starts Ray, which would otherwise contact outside addresses."""
    if reason := loopback.obstacle():
        pytest.skip(f"Ray needs a network of loopback alone: {reason}")
    return loopback.PREFIX


def reference_data(name):
    """The path of a file of reference results. They lie beside the project, so a test may have to skip."""
    path = Path(__file__).resolve().parents[2] / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the reference data ../shared/data/{name} is absent")
    return path
