"""Jacobians, custom forward rules, callbacks, L-BFGS, the default dtype and strict gradients."""

import math

import numpy as np
import pytest
import scipy.optimize
import scipy.special
import torch

import gradloom as gl
from gradloom import nn, optim
from harness import assert_close


def test_jacobians_and_hessians_are_pytorchs(mode, rng):
    def both(xp, a, b):
        return xp.tanh(a @ b), (a * a).sum() * b[0]

    arrays = rng.normal(size=(2, 3)), rng.normal(size=3)
    tensors = tuple(map(torch.tensor, arrays))
    for ours, theirs in (
        (gl.jacobian, torch.func.jacrev),
        (gl.hessian, lambda f, argnums: torch.func.jacrev(torch.func.jacrev(f, argnums), argnums)),
    ):
        found = mode(ours(lambda *x: both(gl, *x), (0, 1)))(*arrays)
        expected = gl.tree.leaves(theirs(lambda *x: both(torch, *x), (0, 1))(*tensors))
        for x, y in zip(gl.tree.leaves(found), expected, strict=True):
            assert x.shape == y.shape
            assert_close(x, y.numpy(), 1e-12)


def test_a_jacobian_of_a_module_and_a_hessian_through_a_loop(mode):
    layer, x = nn.Linear(3, 2), gl.asarray([1.0, 2, 3])
    found, aux = mode(gl.jacobian(lambda layer: (layer(x), 7), has_aux=True))(layer)
    assert aux == 7 and found["bias"].tolist() == np.eye(2).tolist()
    assert_close(found["weight"], np.eye(2)[..., None] * np.array([1, 2, 3]))
    power = gl.hessian(lambda x: gl.while_loop(lambda y: y < 20, lambda y: y * x, x))
    assert mode(power)(2.0).item() == 20 * 2**3


@gl.custom_jvp
def bessel(x):
    return gl.pure_callback(scipy.special.j0, x, x, vmap_method="expand_dims")


@bessel.defjvp
def _(primals, tangents):
    (x,) = primals
    return bessel(x), -gl.pure_callback(scipy.special.j1, x, x) * tangents[0]


def test_a_callback_with_a_rule_works_under_every_transform(mode):
    x = np.linspace(0, 5, 7)

    def everything(x):
        looped = gl.grad(lambda x: gl.scan(lambda total, own: (total + bessel(own), None), x[0] * 0, x)[0])
        summed = gl.grad(lambda x: gl.vmap(bessel)(x).sum())
        return (
            bessel(x),
            gl.jvp(bessel, (x,), (x * 0 + 1,))[1],
            gl.vmap(gl.grad(bessel))(x),
            summed(x),
            looped(x),
        )

    values, *slopes = mode(everything)(gl.asarray(x))
    assert_close(values, scipy.special.j0(x), 1e-14)
    for found in slopes:
        assert_close(found, -scipy.special.j1(x), 1e-14)


def test_a_rule_serves_higher_derivatives_and_other_arguments(mode):
    grown = gl.custom_jvp(lambda name, pair, rate=2.0: gl.exp(pair["x"] * rate).detach(), nondiff_argnums=0)

    @grown.defjvp
    def _(name, primals, tangents):
        result = grown(name, *primals)
        return result, result * (tangents[0]["x"] * primals[1] + primals[0]["x"] * tangents[1])

    third = gl.grad(gl.grad(gl.grad(lambda x: grown("any", {"x": x}))))
    assert mode(third)(np.array(0.1)).item() == pytest.approx(8 * math.exp(0.2), rel=1e-14)


def test_mistakes_with_rules_and_callbacks(mode):
    def capturing(x):
        inner = gl.custom_jvp(lambda y: y * x)
        inner.defjvp(lambda primals, tangents: (inner(*primals), tangents[0]))
        return inner(x)

    wrong = gl.custom_jvp(lambda x: x)
    wrong.defjvp(lambda primals, tangents: tangents[0])
    for function, error, message in (
        (gl.grad(capturing), NotImplementedError, "reads a differentiated tensor"),
        (gl.grad(wrong), TypeError, r"\(result, tangent\)"),
        (gl.grad(lambda x: gl.pure_callback(np.sin, x, x)), NotImplementedError, "gl.custom_jvp"),
        (
            lambda x: gl.pure_callback(np.atleast_1d, x, x),
            ValueError,
            r"return float32\[\], got float32\[1\]",
        ),
        (lambda x: gl.pure_callback(lambda _: 1 / 0, x, x), ZeroDivisionError, "division"),
    ):
        with pytest.raises(error, match=message):
            mode(function)(gl.ones(()))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def test_lbfgs_needs_about_as_many_calls_as_scipys_and_resumes(tmp_path):
    start, slopes, calls = np.linspace(-1.2, 0.5, 10), gl.jit(gl.value_and_grad(rosenbrock)), []

    def run(pause):
        x = gl.asarray(start, copy=True)
        optimizer = optim.LBFGS(x, max_iter=10, tolerance_change=0)
        for step in range(15):
            loss = optimizer.step(lambda: calls.append(0) or slopes(x))
            if step == pause:
                gl.save(optimizer.state_dict(), tmp_path / "state")
                optimizer = optim.LBFGS(x)
                optimizer.load_state_dict(gl.load(tmp_path / "state"))
        return x, loss

    x, loss = run(None)
    theirs = scipy.optimize.minimize(scipy.optimize.rosen, start, (), "L-BFGS-B", scipy.optimize.rosen_der)
    assert_close(x, theirs.x, 1e-4)
    assert loss == pytest.approx(rosenbrock(x).item()) and len(calls) < 2 * theirs.nfev
    assert run(2)[0].tolist() == x.tolist()


def test_lbfgs_backs_away_from_nan_and_refuses_gradients():
    x = gl.asarray([0.3], gl.float64)
    optimizer = optim.LBFGS(x, lr=50)
    optimizer.step(lambda: gl.value_and_grad(lambda x: (10 * x - gl.log(x)).sum())(x))
    assert x.item() == pytest.approx(0.1, abs=1e-5)
    with pytest.raises(TypeError, match="expected a function"):
        optimizer.step(x)


@pytest.fixture
def in_float64():
    gl.set_default_dtype(gl.float64)
    yield
    gl.set_default_dtype(gl.float32)


def test_the_default_dtype_reaches_everything(mode, request):
    @mode
    def made(rate):
        clock = gl.scan(lambda t, _: (t + 0.01, None), 0.0, length=1000)[0]
        others = gl.linspace(0, 1, 3), gl.where(gl.ones(2) > 0, 0.1, 0.2), gl.arange(2) / 3, gl.arange(0.5)
        drawn = gl.random.normal(2), gl.random.gamma(2, 1), gl.zeros(1), gl.eye(1), gl.full(1, 0.5)
        return (
            gl.log(2 * gl.pi),
            clock,
            gl.asarray(rate),
            gl.asarray([0.1]),
            gl.asarray(1j).real,
            *others,
            *drawn,
        )

    assert {x.dtype for x in made(0.1)} == {gl.float32}
    request.getfixturevalue("in_float64")
    found = made(0.1)
    assert (
        {x.dtype for x in found} == {nn.Linear(1, 1).weight.dtype, nn.LayerNorm(1).bias.dtype} == {gl.float64}
    )
    assert [x.item() for x in found[:4]] == pytest.approx([math.log(math.tau), 10, 0.1, 0.1], rel=1e-13)
    assert (gl.ones(1, gl.float32) * 0.5).dtype == gl.float32
    with pytest.raises(TypeError, match=r"expected gl\.float32 or gl\.float64"):
        gl.set_default_dtype(gl.int32)


def test_a_draw_takes_its_parameters_dtype():
    mean = gl.zeros(2, gl.float64)
    assert gl.random.normal(2, mean).dtype == gl.random.uniform(2, mean, 1).dtype == gl.float64
    assert (
        gl.random.normal(2, mean, dtype=gl.float32).dtype == gl.random.normal(2, [0, 1]).dtype == gl.float32
    )


def test_strict_gradients_show_a_singular_point(mode):
    slope = mode(gl.grad(lambda x: gl.cos(gl.sqrt(x)).sum()))
    x = gl.asarray([0.0, 4.0])
    with gl.debug.strict_gradients():
        np.testing.assert_allclose(slope(x), [np.nan, -math.sin(2) / 4], rtol=1e-6)
    assert slope(x)[0].item() == 0
