"""MNN's gradient cases, which are read where they lie, and CNTK's cases of broadcasting and of views."""

import json

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from harness import assert_close, plan_of, reference_data

MNN_OPS = {
    "squared_difference": lambda a, b: (a - b) ** 2,
    "relu6": lambda x, min, max: nn.hardtanh(x, min, max),
    "prelu": lambda x, slopes, channel_axis: nn.prelu(x, slopes),
    "channel_scale_bias": lambda x, scale, bias, channel_axis: (
        x * gl.reshape(scale, (-1, 1, 1)) + gl.reshape(bias, (-1, 1, 1))
    ),
    "selu": lambda x, scale, alpha: nn.selu(x),
    "matrix_band_part": lambda x, lower, upper: gl.triu(gl.tril(x, upper), -lower),
    **{
        f"reduce_{name}": lambda x, axes, name=name: getattr(gl, name)(x)
        for name in ("sum", "mean", "max", "min", "prod")
    },
}


def test_mnn_gradients(mode):
    cases = json.loads(reference_data("mnn/gradients.json").read_text())["cases"]
    assert len(cases) > 40
    for case in cases:
        op = MNN_OPS.get(case["op"]) or getattr(gl, case["op"], None) or getattr(nn, case["op"])

        def gradients(cotangent, *inputs, op=op, settings=case["attrs"]):
            return gl.vjp(lambda *x: op(*x, **settings), *inputs)[1](cotangent)

        inputs = [gl.asarray(values, gl.float32).reshape(case["shape"]) for values in case["inputs"]]
        found = mode(gradients)(gl.reshape(case["output_grad"], case["output_shape"]), *inputs)
        for ours, listed in zip(found, case["expected_input_grads"], strict=True):
            expected = np.array(listed, float)
            compared = ~np.isnan(expected)
            np.testing.assert_allclose(
                np.asarray(ours).ravel()[compared],
                expected[compared],
                0,
                case["tolerance"],
                err_msg=case["op"],
            )


@pytest.mark.parametrize("axis", range(4))
def test_mnn_topk_on_any_axis(axis, mode):
    case = json.loads(reference_data("mnn/topk.json").read_text())
    k = gl.asarray(case["k"])

    def laid_out(values, shape):
        return gl.moveaxis(gl.reshape(values, shape), -1, axis)

    def run(x, cotangent):
        values, pullback, indices = gl.vjp(lambda x: gl.topk(x, k, axis), x, has_aux=True)
        return values, indices, *pullback(cotangent)

    shapes = [case["output_shape"]] * 2 + [case["shape"]]
    found = mode(run)(laid_out(case["input"], case["shape"]), laid_out(case["output_grad"], shapes[0]))
    expected = *case["derived_with_torch"].values(), case["expected_input_grad"]
    for ours, listed, shape in zip(found, expected, shapes, strict=True):
        np.testing.assert_allclose(ours, laid_out(listed, shape), 0, case["tolerance"])


def uniform(rng, shape):
    x = rng.random(shape, np.float32)
    x *= 2
    x -= 1
    return x


LARGEST = (32, 64, 256, 256)


@pytest.mark.parametrize(
    ("large", "other"),
    [
        ((256, 512), (256, 512)),
        ((2, 3), (1, 3)),
        ((32, 128, 28, 28), (128, 1, 1)),
        pytest.param(LARGEST, (64, 1, 1), marks=pytest.mark.slow),
    ],
)
def test_a_broadcast_sum_overwrites_a_tensor_exactly(large, other, mode, rng):
    def add(a, b, out):
        out[...] = a + b

    a, b, out = uniform(rng, large), uniform(rng, other), gl.ones(large)
    mode(add)(a, b, out)
    assert np.array_equal(out, a + b)
    assert plan_of(add, a, b, out).arena_bytes == 0


@pytest.mark.parametrize(
    ("large", "other", "axes", "tolerance"),
    [
        ((1024, 2048), (2048,), (0,), 1e-4),
        pytest.param(LARGEST, (64, 1, 1), (0, 2, 3), 0.1, marks=pytest.mark.slow),
    ],
)
def test_a_reduction_accumulates_into_a_bias_with_no_temporary(large, other, axes, tolerance, mode, rng):
    def accumulate(x, bias):
        bias += x.sum(axes, keepdims=True).reshape(bias.shape)

    x, bias = gl.asarray(uniform(rng, large)), gl.asarray(uniform(rng, other))
    expected = np.asarray(bias) + np.asarray(x).sum(axes, np.float64).reshape(other)
    mode(accumulate)(x, bias)
    np.testing.assert_allclose(bias, expected, 0, tolerance)
    assert plan_of(accumulate, x, bias).arena_bytes == 0


@pytest.mark.parametrize(
    ("size", "columns"),
    [
        (150, 9),
        pytest.param(2048, 256, marks=pytest.mark.slow),
        pytest.param(2048, 2048, marks=pytest.mark.slow),
    ],
)
def test_a_multiply_add_by_columns_equals_the_whole_and_copies_no_parent(size, columns, mode, rng):
    def by_columns(a, b, c):
        for j in range(columns):
            gl.gemm(a, b[:, j : j + 1], c[:, j : j + 1], beta=1)

    a, b, c = (gl.asarray(uniform(rng, (size, n))) for n in (size, columns, columns))
    expected, whole = np.asarray(a, np.float64) @ np.asarray(b) + np.asarray(c), c.copy()
    mode(gl.gemm)(a, b, whole, beta=1)
    mode(by_columns)(a, b, c)
    assert_close(whole, expected)
    assert_close(c, whole)
    plan = plan_of(by_columns, a, b, c)
    assert plan.arena_bytes <= 4 * size + 64
    assert {np.prod(access.layout.shape) for kernel in plan.kernels for access in kernel.writes.values()} == {
        size
    }


def test_a_function_from_view_to_view_copies_no_parent(mode, rng):
    def squash(a, c):
        c[:, 1:2] = nn.sigmoid(a[:, 2:3])
        c[:, 3] = nn.sigmoid(c[:, 0])
        c[:2] = c[-2:]

    a, c = (uniform(rng, (50, 4)) for _ in range(2))
    expected = c.copy()
    expected[:, [1, 3]] = 1 / (1 + np.exp(-np.stack([a[:, 2], c[:, 0]], 1)))
    expected[:2] = expected[-2:]
    mode(squash)(gl.asarray(a), gl.asarray(c))
    assert_close(c, expected)
    assert plan_of(squash, a, c).arena_bytes < c.nbytes / 2


@pytest.mark.parametrize("beta", [0, 0.0, -1.5])
def test_gemm_scales_transposes_and_needs_no_temporary(beta, mode, rng):
    a, b, out = rng.normal(size=(70, 30)), rng.normal(size=(50, 70)), rng.normal(size=(30, 50))
    expected = 2 * a.T @ b.T + beta * out
    out[...] = out if beta else np.nan

    def run(a, b, out, beta):
        gl.gemm(a.T, b.T, out, alpha=2, beta=beta)

    mode(run)(a, b, out, beta)
    assert_close(out, expected, 1e-13)
    assert plan_of(run, a, b, out, beta).arena_bytes <= 64
