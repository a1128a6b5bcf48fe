"""The schedules for rows, windows and few rows, against PyTorch and NumPy at sizes that leave every tail."""

import random

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom import nn
from harness import assert_close, slow

F = torch.nn.functional


def check_with_gradients(ours, theirs, arrays, note, dynamic=None, tolerance=1e-5):
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    result = theirs(*leaves)
    cotangent = np.random.default_rng(1).normal(size=result.shape).astype(arrays[0].dtype)
    expected = result.detach(), *torch.autograd.grad(result, leaves, torch.tensor(cotangent).double())

    def both(cotangent, *xs):
        result, pullback = gl.vjp(ours, *xs)
        return result, *pullback(cotangent)

    compiled = gl.jit(both, dynamic=dynamic)
    assert note in str(gl.explain(compiled, cotangent, *arrays))
    for found, wanted in zip(compiled(cotangent, *arrays), expected, strict=True):
        assert_close(np.asarray(found, np.float64), wanted.numpy(), tolerance)


def normals(rng, *shapes):
    return [rng.normal(size=shape).astype(np.float32) for shape in shapes]


def _own_norm(F, x, gain):
    return x / abs(x).sum(-1)[..., None] * gain - x.mean(-1)[..., None]


ROWS = {
    "softmax": (lambda F, x: F.softmax(x, -1), [(70, 203)]),
    "long rows": (lambda F, x: F.log_softmax(x, -1), [(9, 5003)]),
    "layer norm": (lambda F, x, *affine: F.layer_norm(x, (75,), *affine), [(3, 301, 75), (75,), (75,)]),
    "rms norm": (lambda F, x, gain: F.rms_norm(x, (48,), gain, 1e-5), [(130, 48), (48,)]),
    "group norm": (lambda F, x, *affine: F.group_norm(x, 3, *affine), [(4, 6, 5, 9), (6,), (6,)]),
    "batch norm": (lambda F, x, *a: F.batch_norm(x, None, None, *a, True), [(5, 9, 7, 11), (9,), (9,)]),
    "cross-entropy": (lambda F, x, y: F.cross_entropy(x, F.softmax(y, -1)), [(67, 50), (67, 50)]),
    "a user's own": (_own_norm, [(200, 37), (37,)]),
}


@pytest.mark.parametrize("dynamic", [None, *slow(True)])
@pytest.mark.parametrize("name", ROWS)
def test_rows_go_through_stages(name, dynamic, target, rng):
    function, shapes = ROWS[name]
    arrays = normals(rng, *shapes)
    check_with_gradients(lambda *x: function(nn, *x), lambda *x: function(F, *x), arrays, "stages", dynamic)


def test_stages_that_overwrite_their_operand(rng):
    def normalise(x, totals):
        x -= x.max(1, keepdims=True)
        totals += x.sum(0)
        x[...] = x[::-1] / x.sum(1, keepdims=True)

    expected = normals(rng, (100, 40), (40,))
    found = [gl.asarray(x, copy=True) for x in expected]
    gl.jit(normalise)(*found)
    normalise(*expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("seed", [*range(2), *slow(*range(2, 12))])
def test_depthwise_convolutions(seed, target, rng):
    pick = random.Random(seed + target.vector_bytes).choice
    channels, taps = pick([16, 21, 40, 270]), pick([(3, 3), (5, 5), (7, 7), (3, 17), (13, 13)])
    options = pick([1, 1, 2, (2, 1)]), (taps[0] // 2, taps[1] // 2), pick([1, 1, 2]), channels
    arrays = normals(rng, (pick([1, 3]), channels, pick([15, 20]), pick([19, 31, 150])), (channels, 1, *taps))
    check_with_gradients(
        lambda x, w: nn.conv2d(x, w, None, *options),
        lambda x, w: F.conv2d(x, w, None, *options),
        arrays,
        "windows, tile",
        dynamic=pick([None, None, True]),
    )


def test_a_large_image_has_only_its_borders_cleared(rng):
    arrays = normals(rng, (2, 32, 90, 101), (32, 1, 3, 5))
    options = None, 1, (1, 3), 1, 32
    check_with_gradients(
        lambda x, w: nn.conv2d(x, w, *options), lambda x, w: F.conv2d(x, w, *options), arrays, "2×32×1×107"
    )


@pytest.mark.parametrize("dtype", [gl.float32, gl.bfloat16, *slow(gl.float64, gl.float16)])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "order"),
    [(1, 515, 701, "F"), (1, 515, 701, "C"), (3, 130, 7, "F"), (8, 141, 2101, "C"), (7, 300, 4500, "F")],
)
def test_few_rows_are_streamed(rows, depth, columns, order, dtype, target, rng):
    x, weight = (rng.integers(-2, 3, shape) for shape in ((depth, rows), (depth, columns)))
    operands = x.astype(dtype).T, weight.astype(dtype, order=order)
    product = gl.jit(lambda x, weight: nn.relu(x @ weight))
    assert "streamed" in str(gl.explain(product, *operands))
    np.testing.assert_array_equal(product(*operands), np.maximum(x.T @ weight, 0).astype(dtype), strict=True)
