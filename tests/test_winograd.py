"""Convolutions that are large enough to take fewer multiplications."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn
from gradloom.backends.cpu.kernels import generate
from harness import assert_close, plan_of


def with_gradients(**settings):
    def work(x, weight, cotangent):
        y, pullback = gl.vjp(lambda x, weight: nn.conv2d(x, weight, **settings), x, weight)
        return y, *pullback(cotangent)

    return gl.jit(work)


def in_torch(x, weight, cotangent, **settings):
    inputs = [torch.tensor(array, dtype=torch.float64, requires_grad=True) for array in (x, weight)]
    y = F.conv2d(*inputs, **settings)
    return [
        t.detach().numpy() for t in (y, *torch.autograd.grad(y, inputs, torch.tensor(cotangent).double()))
    ]


def operands(rng, size, dtype=np.float32):
    shapes = (3, 32, 8, 9), (40, 32, size, size), (3, 40, 8, 9)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("size", [3, 5])
def test_float32_errs_by_a_millionth_of_the_magnitudes(size, target, rng):
    arrays, work = operands(rng, size), with_gradients(padding=size // 2)
    arrays[0] += 10
    assert gl.explain(work, *arrays).count("Winograd") == 3
    exact, magnitudes = (in_torch(*own, padding=size // 2) for own in (arrays, map(abs, arrays)))
    for ours, expected, magnitude in zip(work(*arrays), exact, magnitudes, strict=True):
        assert (abs(np.asarray(ours) - expected) <= 1e-6 * magnitude).all()


@pytest.mark.parametrize("place", range(3))
def test_infinities_and_nans_reach_what_they_would_in_a_direct_sum(place, rng):
    arrays = operands(rng, 5)
    arrays[place][0, 3, 2, 2], arrays[place][1, 5, 0, 4], arrays[place][2, 9, 4, 0] = np.inf, np.nan, -np.inf
    work = with_gradients()
    arrays[0] = np.pad(arrays[0], [(0, 0), (0, 0), (2, 2), (2, 2)], constant_values=1)
    assert gl.explain(work, *arrays).count("Winograd") == 3
    found = [np.asarray(x) for x in work(*arrays)]
    # Whether an infinite weight meets the zeros around the cotangent is left open.
    for ours, expected in list(zip(found, in_torch(*arrays), strict=True))[:: 2 if place == 1 else 1]:
        np.testing.assert_allclose(ours, expected, atol=1e-3)


def test_large_values_do_not_overflow_and_a_window_of_zeros_stays_zero(rng):
    x, weight, _ = operands(rng, 5)
    x[:, :, :5], weight = 0, weight * 1e-6
    x[0, 0, 5:] = 3e38
    ours = np.asarray(gl.jit(lambda x, weight: nn.conv2d(x, weight, padding=2))(x, weight))
    expected = F.conv2d(torch.tensor(x).double(), torch.tensor(weight).double(), padding=2).numpy()
    assert not ours[:, :, :3].any()
    for image, reference in zip(ours, expected, strict=True):
        assert_close(image, reference)


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 20))]
)
def test_random_geometry(seed, target, rng):
    pick = random.Random(seed * target.vector_bytes).choice
    gl.set_num_threads(pick([1, 2, 5]))
    size = pick([(3, 3), (5, 5), (3, 1), (1, 5), (5, 2), (4, 3)])
    settings = {"groups": pick([1, 1, 2]), "padding": (pick([0, 1, 2]), pick([0, 2]))}
    batch, channels, filters = pick([2, 9]), pick([64, 67, 130]), pick([32, 35, 80, 150])
    result = (pick([6, 14]), pick([8, 11] if size[0] in (3, 5) else [8, 12]))
    image = [n + k - 1 - 2 * pad for n, k, pad in zip(result, size, settings["padding"], strict=True)]
    channels, filters = (count * settings["groups"] for count in (channels, filters))
    shapes = (
        (batch, channels, *image),
        (filters, channels // settings["groups"], *size),
        (batch, filters, *result),
    )
    arrays, work = [rng.normal(size=shape) for shape in shapes], with_gradients(**settings)
    for ours, expected in zip(work(*arrays), in_torch(*arrays, **settings), strict=True):
        assert_close(ours, expected, 1e-12)


def test_a_depth_of_several_blocks_that_are_no_whole_vectors(target, rng):
    x, weight = rng.normal(size=(4, 230, 8, 10)), rng.normal(size=(32, 230, 3, 3))
    expected = F.conv2d(torch.tensor(x), torch.tensor(weight)).numpy()
    for dtype in (np.float32, np.float64):
        assert_close(
            gl.jit(nn.conv2d)(x.astype(dtype), weight.astype(dtype)), expected, 50 * np.finfo(dtype).eps
        )


def test_every_tiling_fits_its_scratch_memory(target, rng):
    """Generating a product asserts that. Nothing is compiled or run."""
    for _ in range(8):
        channels, filters = (int(count) for count in 2 ** rng.uniform(5, 11, size=2))
        size, image, dtype = int(rng.choice([3, 5])), int(rng.choice([8, 28, 112])), rng.choice(["f4", "f8"])
        shapes = (2, channels, image, image), (filters, channels, size, size), (2, filters, image, image)
        plan = plan_of(with_gradients(padding=size // 2), *(np.empty(shape, dtype) for shape in shapes))
        codes = [generate(kernel, target, int(rng.choice([1, 2, 5, 64]))) for kernel in plan.kernels]
        assert sum("Winograd" in code.note for code in codes) == 3
