"""The layers that ports from PyTorch need, against PyTorch: eager, compiled, mapped and on the GPU."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn

VOLUME, IMAGE, SIGNAL = (4, 5, 4, 6), (4, 7, 6), (4, 9)


def normal(*shape):
    return lambda rng, batch: rng.normal(size=(batch, *shape))


def tied(*shape):
    return lambda rng, batch: rng.integers(0, 3, (batch, *shape)).astype(float)


def shared(*shape):
    return lambda rng, batch: rng.normal(size=shape)


def call(name, *settings, **options):
    return lambda f, *x: getattr(f, name)(*x, *settings, **options)


# A function of either library's `functional`, and what makes each of its operands for a size of batch.
CASES = {
    "conv3d": (
        call("conv3d", (2, 1, 2), (1, 0, 1), (2, 1, 1), 2),
        [normal(*VOLUME), shared(6, 2, 2, 3, 2), shared(6)],
    ),
    "conv3d same": (call("conv3d", padding="same"), [normal(*VOLUME), shared(2, 4, 3, 1, 3)]),
    "conv_transpose1d": (call("conv_transpose1d", None, 1, 1, 2, 2, 3), [normal(*SIGNAL), shared(4, 3, 2)]),
    "conv_transpose3d": (
        call("conv_transpose3d", (2, 1, 2), (1, 0, 1), (1, 0, 0), 2, (1, 2, 1)),
        [normal(*VOLUME), shared(4, 1, 3, 2, 2), shared(2)],
    ),
    "max_pool1d": (call("max_pool1d", 3, 2, 1, 2, return_indices=True), [tied(*SIGNAL)]),
    "max_pool2d": (call("max_pool2d", (3, 2), 2, 1, 1, True, True), [tied(*IMAGE)]),
    "max_pool3d": (call("max_pool3d", (2, 3, 2), 2, 1, (2, 1, 1), True), [tied(*VOLUME)]),
    "max_pool3d indices": (call("max_pool3d", 2, (2, 1, 2), 1, return_indices=True), [tied(*VOLUME)]),
    "avg_pool3d": (call("avg_pool3d", (3, 2, 3), 2, 1, True, False), [normal(*VOLUME)]),
    "adaptive_avg_pool3d": (call("adaptive_avg_pool3d", (2, None, 3)), [normal(*VOLUME)]),
    "adaptive_max_pool1d": (call("adaptive_max_pool1d", 12), [tied(*SIGNAL)]),
    "adaptive_max_pool3d": (call("adaptive_max_pool3d", (3, 1, 2), True), [tied(*VOLUME)]),
}


def operands(case, batch):
    rng = np.random.default_rng(batch)
    return [make(rng, batch) for make in CASES[case][1]]


def is_float(x):
    return np.asarray(x).dtype.kind == "f"


def expected_of(function, arrays):
    """PyTorch's results, then the gradients of the first under a random cotangent, and that cotangent."""
    tensors = [torch.tensor(x, requires_grad=is_float(x)) for x in arrays]
    results = gl.tree.leaves(function(F, *tensors))
    cotangent = np.random.default_rng(0).normal(size=results[0].shape)
    wanted = [x for x in tensors if x.requires_grad]
    gradients = torch.autograd.grad(results[0], wanted, torch.tensor(cotangent), materialize_grads=True)
    return [x.detach().numpy() for x in (*results, *gradients)], cotangent


def with_gradients(function):
    def run(cotangent, *arrays):
        def weighted(*x):
            results = gl.tree.leaves(function(nn, *x))
            return (results[0] * cotangent).sum(), results

        floats = [place for place, x in enumerate(arrays) if x.dtype.kind == "f"]
        gradients, results = gl.grad(weighted, floats, has_aux=True)(*arrays)
        return [*results, *gradients]

    return run


def assert_same(found, expected):
    for actual, reference in zip(found, expected, strict=True):
        actual = np.asarray(actual.to_device("cpu"))
        np.testing.assert_allclose(actual, reference, rtol=1e-9, atol=1e-10, strict=True)


@pytest.mark.parametrize("case", CASES)
def test_eager_and_mapped(case):
    function, arrays = CASES[case][0], operands(case, 2)
    expected, cotangent = expected_of(function, arrays)
    assert_same(with_gradients(function)(cotangent, *arrays), expected)
    others = [x * 0.9 if is_float(x) else x for x in arrays]
    both = [np.stack(pair) for pair in zip(arrays, others, strict=True)]
    mapped = gl.vmap(with_gradients(function))(np.stack([cotangent] * 2), *both)
    assert_same(mapped, map(np.stack, zip(expected, expected_of(function, others)[0], strict=True)))


@pytest.mark.parametrize("case", CASES)
def test_compiled_once_for_any_batch(case):
    function = CASES[case][0]
    run = gl.jit(with_gradients(function))
    for batch in (2, 3, 11):
        expected, cotangent = expected_of(function, operands(case, batch))
        assert_same(run(cotangent, *operands(case, batch)), expected)
    assert run.compilations == 2


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_on_the_gpu(case, mode):
    function, arrays = CASES[case][0], operands(case, 2)
    expected, cotangent = expected_of(function, arrays)
    moved = [gl.asarray(x, device="cuda") for x in (cotangent, *arrays)]
    assert_same(mode(with_gradients(function))(*moved), expected)
