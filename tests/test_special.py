"""`gl.special` and the draws that are built on it, against SciPy and PyTorch."""

import numpy as np
import pytest
import scipy.special
import scipy.stats
import torch

import gradloom as gl
from gradloom import random, special
from harness import assert_close

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
SIZES = np.concat([np.geomspace(1e-30, 1e30, 301), np.linspace(0.001, 30, 2003)])
LINE = np.concat([SIZES, -SIZES[SIZES < 1e5], [0, 1, 2, -3, np.inf, np.nan]])
UNIT = np.concat([np.geomspace(1e-300, 0.5, 301), np.linspace(0, 1, 1001), [1 - 1e-15, -1, 2, np.nan]])
# Each function's arguments, and the size below which its error is absolute, since it has zeros there.
DOMAINS = {
    "gammaln": (LINE, 1),
    "digamma": (
        np.array([x for x in LINE if not x < 0 or abs(x % 1 - 0.5) < 0.49 or x == -3]),
        100,
    ),  # SciPy's errs near its poles
    "erfcx": (LINE[~(LINE < -5)], 0),
    "ndtr": (LINE, 1e-9),
    "log_ndtr": (LINE, 1e-9),
    "i0e": (LINE, 0),
    "i1e": (LINE, 0),
    "ndtri": (UNIT, 0),
    "logit": (UNIT, 0),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 3e-14), (np.float32, 4e-6)])
@pytest.mark.parametrize("name", DOMAINS)
def test_values(name, dtype, tolerance, mode):
    x, floor = DOMAINS[name][0].astype(dtype), DOMAINS[name][1]
    expected = getattr(scipy.special, name)(x.astype(np.float64)).astype(dtype)
    found = mode(getattr(special, name))(x)
    np.testing.assert_allclose(found, expected, tolerance, tolerance * floor, strict=True)


@pytest.mark.parametrize("name", DOMAINS)
def test_two_derivatives(name, mode):
    x = np.linspace(0.01, 0.99, 41) if DOMAINS[name][0] is UNIT else np.linspace(-4.93, 25.1, 41)
    leaf = torch.tensor(x, requires_grad=True)
    (first,) = torch.autograd.grad(getattr(torch.special, name)(leaf).sum(), leaf, create_graph=True)
    (second,) = torch.autograd.grad(first.sum(), leaf)
    if name == "ndtr":  # PyTorch's is only as accurate as 1 + erf
        first = torch.tensor(scipy.stats.norm.pdf(x))
    slope = gl.grad(getattr(special, name))
    found = mode(gl.vmap(lambda x: (slope(x), gl.grad(slope)(x))))(x)
    for ours, theirs in zip(found, (first.detach(), second), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=1e-12)


def test_far_tails_and_poles(mode):
    curvatures = mode(gl.vmap(gl.hessian(special.log_ndtr)))(np.float32([-300, -1e4, -1e6]))
    np.testing.assert_allclose(curvatures, -1, rtol=2e-5)
    zeros, a, b = np.array([[0.0, -0.0], [0, np.inf], [0, 0.5]])
    np.testing.assert_array_equal(mode(special.digamma)(zeros), scipy.special.digamma(zeros))
    np.testing.assert_array_equal(mode(special.betaln)(a, b), scipy.special.betaln(a, b))
    assert stats.kstest(random.student_t(1000, np.inf), "norm").pvalue > 1e-3


def test_functions_of_two_arguments(mode):
    a, x = np.meshgrid(*[np.array([1e-8, 0.3, 1, 2, 7.5, 99, 100.5, 1000, 1040, 1e5])] * 2)
    np.testing.assert_allclose(mode(special.betaln)(a, x), scipy.special.betaln(a, x), rtol=1e-9, atol=1e-13)
    np.testing.assert_allclose(mode(special.gammainc)(a, x), scipy.special.gammainc(a, x), rtol=1e-11)
    a = np.array([[1.1e5], [3e5]])
    x = a + np.sqrt(a) * np.array([-300, -20, -3, 0, 0.1, 4, 1e4])
    np.testing.assert_allclose(mode(special.gammainc)(a, x), scipy.special.gammainc(a, x), rtol=1e-10)
    assert mode(special.gammainc)(np.array(1e30), 1e30).item() == pytest.approx(0.5, rel=1e-14)
    a, x = np.array([[0, 0, 0, 2, 2, 2, -1, np.nan], [0, np.nan, -1, 0, np.inf, -1, 1, 1]])
    np.testing.assert_array_equal(mode(special.xlogy)(a, x), scipy.special.xlogy(a, x))
    np.testing.assert_array_equal(mode(special.gammainc)(a, x), scipy.special.gammainc(a, x))
    assert mode(special.betaln)(np.float64([2]), 1e18).item() == pytest.approx(-2 * np.log(1e18), rel=1e-14)


@pytest.mark.parametrize("a", [0.4, 1.0, 3.0, 150.0])
def test_gammainc_has_slopes_in_both_arguments(a, mode):
    slopes = mode(gl.grad(special.gammainc, (0, 1)))
    for x in (a * 0.9, a * 1.1 + 1.5):
        by_a, by_x = slopes(np.array(a), np.array(x))
        difference = scipy.special.gammainc(a + 1e-5, x) - scipy.special.gammainc(a - 1e-5, x)
        assert by_a.item() == pytest.approx(difference / 2e-5, rel=1e-6)
        assert by_x.item() == pytest.approx(scipy.stats.gamma.pdf(x, a), rel=1e-10)


COUNT = 20_000
stats = scipy.stats
# Each is drawn for a parameter, and has SciPy's distribution for it.
CONTINUOUS = {
    "exponential": (lambda t: random.exponential(COUNT, t), lambda t: stats.expon(scale=1 / t)),
    "gamma": (lambda t: random.gamma(COUNT, t, 2), lambda t: stats.gamma(t, scale=0.5)),
    "small gamma": (lambda t: random.gamma(COUNT, t / 10), lambda t: stats.gamma(t / 10)),
    "beta": (lambda t: random.beta(COUNT, t, 0.7), lambda t: stats.beta(t, 0.7)),
    "dirichlet": (lambda t: random.dirichlet(COUNT, [1.0, t, 3.0])[:, 1], lambda t: stats.beta(t, 4)),
    "student_t": (lambda t: random.student_t(COUNT, t), stats.t),
    "truncated": (lambda t: random.truncated_normal(COUNT, -1, t), lambda t: stats.truncnorm(-1, t)),
    "far tail": (
        lambda t: random.truncated_normal(COUNT, 20, np.inf, std=t),
        lambda t: stats.truncnorm(20 / t, np.inf, scale=t),
    ),
    "multivariate": (
        lambda t: random.multivariate_normal(COUNT, [1, 2], gl.asarray([[t, 1], [1, 3]])).sum(-1),
        lambda t: stats.norm(3, np.sqrt(t + 5)),
    ),
}


@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_draws_and_their_gradients(name):
    draw, distribution = CONTINUOUS[name]
    t = gl.asarray(2.0, gl.float64)
    x, slopes = gl.jit(lambda t: gl.jvp(draw, (t,), (1.0,)))(t)
    assert x.dtype == gl.float64 and stats.kstest(x, distribution(2).cdf).pvalue > 1e-3
    gl.seed(0)
    assert_close(draw(t), x, 1e-9)
    # Whatever the path, its slopes must move the mean of any function as the distribution does.
    terms = np.asarray(slopes * 2 * x / (1 + x * x))
    up, down = (distribution(2 + step).expect(lambda x: np.log1p(x * x)) for step in (1e-3, -1e-3))
    assert terms.mean() == pytest.approx((up - down) / 2e-3, abs=4 * terms.std() / COUNT**0.5 + 1e-5)


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("poisson", (0.3,)),
        ("poisson", (45.0,)),
        ("poisson", (1e9,)),
        ("binomial", (7, 0.2)),
        ("binomial", (10**6, 0.999)),
    ],
)
def test_counts(name, parameters, mode):
    x = np.asarray(mode(lambda: getattr(random, name)(COUNT, *parameters))())
    exact = {"poisson": stats.poisson, "binomial": stats.binom}[name](*parameters)
    smoothed = exact.cdf(x - 1) + exact.pmf(x) * np.random.default_rng(0).random(COUNT)
    assert x.dtype == np.int64 and stats.kstest(smoothed, "uniform").pvalue > 1e-3


def test_edges_of_parameters(mode):
    found = mode(
        lambda: [random.poisson(2, 0), random.binomial((), [0, 5, 5], [0.5, 0, 1]), random.gamma(0, 1)]
    )()
    assert [x.tolist() for x in found] == [[0, 0], [0, 0, 5], []]
    assert abs(random.dirichlet(50, [1e-4] * 3).sum(-1) - 1).max() < 1e-6
    for call in (
        lambda x: random.gamma(2, x),
        lambda x: random.beta(2, 1, x),
        lambda x: random.poisson(2, x),
        lambda x: random.binomial(2, -x / 2, 0.5),
        lambda x: random.truncated_normal(2, 0, x),
        lambda x: random.truncated_normal(2, -50 * x, 60),
    ):
        with pytest.raises(ValueError, match="expected"):
            mode(call)(gl.asarray(-1.0))
