"""Values and slopes at huge and tiny magnitudes, against wider arithmetic."""

import itertools

import numpy as np
import pytest
import torch

import gradloom as gl

SIZES = np.float32([1e-44, 1e-38, 1e-30, 3e-23, 1e-19, 0.5, 2, 1e10, 3e19, 1e20, 1e30, 3e38])
SIGNED = np.concat([SIZES, -SIZES])
PAIRS = np.float32([(a, b) for a, b in itertools.product(SIGNED, repeat=2) if a != b])


def check(mode, ours, theirs, x):
    """Wherever float64's result fits float32, it is the result."""
    wide = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    value = theirs(wide)
    expected = [torch.autograd.grad(value.sum(), wide)[0].numpy(), value.detach().numpy()]
    found = mode(gl.grad(lambda x: ((y := ours(x)).sum(), y), has_aux=True))(gl.asarray(x))
    fits = abs(expected[1]) < 3.3e38
    for actual, reference in zip(found, expected, strict=True):
        assert actual.dtype == gl.float32
        wanted = abs(reference) < 3.3e38
        wanted[np.isnan(expected[1]) if reference.shape == fits.shape else []] = False
        assert wanted.any()
        np.testing.assert_allclose(np.asarray(actual)[wanted], reference[wanted], rtol=2e-5, atol=2e-38)


UNARY = "sqrt rsqrt exp log log1p log2 log10 asin acos atan sinh cosh asinh acosh atanh erf reciprocal"


@pytest.mark.parametrize("name", UNARY.split())
def test_elementary_functions(name, mode):
    check(mode, getattr(gl, name), getattr(torch, name), SIGNED)


@pytest.mark.parametrize("name", ["asinh", "acosh", "asin", "acos", "atan", "atanh"])
def test_complex_slopes_stay_finite(name):
    def size(function):
        return lambda x: abs(function(x * (0.6 + 0.3j)) * (1 + 1j) + 9)

    x = np.float32([0.5, 3e19, 1e25, -1e30])
    check(lambda f: f, size(getattr(gl, name)), size(getattr(torch, name)), x)


@pytest.mark.parametrize("name", ["hypot", "atan2", "divide"])
def test_functions_of_two_operands(name, mode):
    def by_columns(function):
        return lambda x: function(x[:, 0], x[:, 1])

    check(mode, by_columns(getattr(gl, name)), by_columns(getattr(torch, name)), PAIRS)


REDUCTIONS = {
    "std": (lambda x: x.std(1), lambda x: x.std(1, correction=0)),
    "var": (lambda x: x.var(1, ddof=1), lambda x: x.var(1)),
    "prod": (lambda x: x.prod(1), lambda x: x.prod(1)),
    "cumprod": (lambda x: x.cumprod(1)[:, -1], lambda x: x.cumprod(1)[:, -1]),
    **{
        f"norm {order}": (
            lambda x, order=order: gl.linalg.vector_norm(x, axis=1, ord=order),
            lambda x, order=order: torch.linalg.vector_norm(x, order, 1),
        )
        for order in (2, 3, 0.5, -1, -2)
    },
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions(name, mode):
    check(mode, *REDUCTIONS[name], PAIRS[:, [0, 0, 1, 1]])


def test_the_deviation_of_huge_numbers_and_the_slope_of_acosh(mode):
    assert mode(gl.std)(gl.asarray([3e19, -3e19])).item() == np.float32(3e19)
    assert mode(gl.grad(gl.acosh))(gl.asarray(1e20)).item() == pytest.approx(1e-20, rel=1e-6, abs=0)


@pytest.mark.parametrize("scale", [2.0**-1060, 2.0**-600, 2.0**-299, 2.0**301, 2.0**600, 2.0**1021])
@pytest.mark.parametrize("name", ["std", "norm 2", "norm 3", "norm -2"])
def test_float64_norms_follow_the_scale_of_their_operand(name, scale, mode):
    (ours, theirs), x = REDUCTIONS[name], torch.tensor([[3.0, 4, -4, 4]], dtype=torch.float64)
    scaled = gl.asarray(x.numpy() * scale)
    np.testing.assert_allclose(mode(ours)(scaled), theirs(x).numpy() * scale, rtol=1e-13, atol=1e-323)
    if scale > 1e-300:
        slope = mode(gl.grad(lambda x: ours(x).sum()))(scaled)
        np.testing.assert_allclose(slope, torch.func.grad(lambda x: theirs(x).sum())(x), rtol=1e-12)


def test_rounding_to_decimals_leaves_huge_numbers_as_they_are(mode):
    x = np.float32([3e38, -1e37, 1.25, 1.26e-40, np.inf])
    for decimals in (1, 41, 400, -400):
        expected = np.float32([round(float(number), decimals) for number in x])
        assert mode(lambda x, d=decimals: gl.round(x, d))(x).tolist() == expected.tolist()


def test_spans_wider_than_the_largest_float(mode):
    assert mode(lambda: gl.linspace(-1e308, 1e308, 3, dtype=gl.float64))().tolist() == [-1e308, 0, 1e308]
    assert mode(lambda: gl.arange(-1e308, 1e308, 1e308, gl.float64))().tolist() == [-1e308, 0]
    draws = np.asarray(mode(lambda: gl.random.uniform(1000, -3e38, 3e38))(), float)
    assert (abs(draws).max() <= 3e38, np.std(draws)) == (True, pytest.approx(3e38 / 3**0.5, rel=0.1))


def test_the_sign_of_a_tiny_complex_number():
    assert gl.sign(gl.asarray(np.complex64(1e-45))).item() == 1
