"""Loops whose rows never mix run side by side, and give what one loop would."""

import os

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from gradloom.compiler import planning, splitting
from harness import assert_close, run_python

ROWS, WIDTH, STEPS = 24, 24, 5


@pytest.fixture
def any_size(tune):
    tune(splitting, "_LEAST_LOOP_WORK", 0)
    tune(planning, "MOST_LOCAL_BYTES", 0)
    gl.set_num_threads(3)


def check(function, *arrays):
    """Gives the number of loops that were cut."""
    compiled = gl.jit(function)
    for ours, expected in zip(*(gl.tree.leaves(run(*arrays)) for run in (compiled, function)), strict=True):
        assert_close(ours, expected, 1e-11)
    return gl.explain(compiled, *arrays).count("side by side")


APART = {
    "product": lambda h, x, w: h @ w + x,
    "turned product": lambda h, x, w: (w @ h.T).T + x,
    "sums along a row": lambda h, x, w: nn.softmax(h + x, -1) - h.mean(1, keepdims=True) * w[0],
    "slices": lambda h, x, w: gl.concat([h[:, 5:] * x[:, :-5], h[:, 4::-1]], axis=1),
    "reshapes": lambda h, x, w: (h.reshape(ROWS * 2, 12) @ w[:12, :12]).reshape(ROWS, WIDTH) + x,
    "turned slice of the input": lambda h, x, w: h @ w + x.T,
}
MIXED = {
    "sum over rows": lambda h, x, w: h - h.mean(0) + x,
    "product over rows": lambda h, x, w: w @ h + x,
    "transpose": lambda h, x, w: h.T + x,
    "both ways": lambda h, x, w: h @ h + x,
    "reversed rows": lambda h, x, w: h[::-1] + x,
    "one row for all": lambda h, x, w: h[0] + x,
    "shifted rows": lambda h, x, w: gl.concat([h[1:], x[:1]]),
    "reshape across rows": lambda h, x, w: (
        h.reshape(2, 12, WIDTH).transpose(1, 0, 2).reshape(ROWS, WIDTH) + x
    ),
    "row numbers": lambda h, x, w: h + x * gl.arange(ROWS)[:, None] @ w + h[gl.argmax(x, 1)],
}


@pytest.mark.parametrize("name", [*APART, *MIXED])
def test_only_loops_whose_rows_stay_apart_are_cut(name, any_size, rng):
    cell, backwards = (APART | MIXED)[name], len(name) % 2 == 0

    def run(h, xs, w):
        return gl.scan(lambda h, x: (new := gl.tanh(cell(h, x, w)), new.sum(1)), h, xs, reverse=backwards)

    arrays = [rng.normal(size=shape) / 3 for shape in [(ROWS, WIDTH), (STEPS, ROWS, WIDTH), (WIDTH, WIDTH)]]
    assert check(run, *arrays) == (name in APART)
    check(gl.grad(lambda *arrays: sum((x**2).sum() for x in run(*arrays)), (0, 1, 2)), *arrays)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_both_passes_of_a_recurrent_layer_are_cut(layer, any_size, rng):
    model = layer(3, 10, dtype=gl.float64)
    packed = gl.sequence.pack([rng.normal(size=(n, 3)) for n in rng.integers(0, 6, 20)], streams=12)
    gradients = gl.grad(lambda model, packed: (model(packed)[0].data ** 2).sum())
    assert check(gradients, model, packed) == 2


@pytest.mark.parametrize("rows", [2, 24])
def test_a_weight_is_read_in_place_from_padded_rows(rows, target, any_size, rng):
    def loss(w, h):
        return gl.scan(lambda h, _: (gl.tanh(h @ w.T), None), h, length=3)[0].sum()

    check(gl.grad(loss, (0, 1)), rng.normal(size=(192, 192)) / 14, rng.normal(size=(rows, 192)))


def test_a_cut_loop_inside_another_loop(any_size, rng):
    def run(h, w):
        def inner(h, _):
            return gl.scan(lambda h, _: (gl.tanh(h @ w), None), h - h.mean(0), length=3)[0], h.sum()

        return gl.scan(inner, h, length=4)

    assert check(run, rng.normal(size=(ROWS, WIDTH)), rng.normal(size=(WIDTH, WIDTH)) / 5) == 1


def test_a_profile_counts_the_work_of_every_part(any_size):
    def run(h, w):
        return gl.scan(lambda h, _: (h @ w, None), h, length=STEPS)[0]

    arrays = np.ones((ROWS, WIDTH)), np.eye(WIDTH)
    assert check(run, *arrays) == 1
    assert sum(kernel.flops for kernel in gl.profile(run, *arrays).kernels) == 2 * STEPS * ROWS * WIDTH**2


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
@pytest.mark.parametrize("width", [32, 256])  # inlined, and kernel by kernel
def test_ctrl_c_ends_every_part(width):
    script = f"""
        import os, signal, threading
        import gradloom as gl

        signal.signal(signal.SIGINT, signal.default_int_handler)
        gl.set_num_threads(2)
        count = gl.jit(lambda h, n: gl.scan(lambda h, _: (h + 1, None), h, length=n)[0])
        start = gl.zeros((8, {width}))
        print(gl.explain(count, start, 10**13).count("side by side"))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            count(start, 10**13)
        except KeyboardInterrupt:
            print(count(start, 10**5).mean().item())
    """
    assert run_python(script, timeout=60).split() == ["1", "100000.0"]
