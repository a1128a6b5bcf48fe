"""What `test_from_jax.py` checks, each time against JAX itself."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, special

import gradloom as gl

sys.path.append(str(Path(__file__).parent.parent))
X = np.random.default_rng(0).normal(size=(4, 4))


def places(x):
    """Integers from -3 to 6 that are not constants."""
    return (jnp.argsort(x[0]) * 3 - 3).astype(jnp.int32)


def key_of(x):
    return jax.random.key(jnp.argmax(x) + 2**40)


def definite(x):
    return x @ x.T + jnp.eye(4)


def settled(x):
    return lax.scan(lambda c, row: (jnp.tanh(c @ x + row), c.sum()), x[0], x, reverse=True)


def convolved(x):
    image, weight = jnp.stack([x, x.T], -1)[None], x.reshape(2, 2, 1, 4)
    names = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 2}
    return [
        lax.conv_general_dilated(image, weight, (2, 1), "SAME", **names),
        lax.conv_general_dilated(image, weight, (1, 1), [(-1, 2), (0, 1)], (2, 1), (1, 2), **names),
        lax.reduce_window(image, -jnp.inf, lax.max, (1, 3, 2, 1), (1, 2, 1, 1), "SAME"),
        lax.reduce_window(image, jnp.inf, lax.min, (1, 2, 1, 1), (1, 1, 1, 1), "VALID"),
        lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 2), "SAME"),
    ]


FUNCTIONS = {
    "elementwise": lambda x: [
        *(f(x) for f in (jnp.cbrt, jnp.exp2, jnp.round, jnp.sinc, jax.nn.gelu, jax.nn.softplus, jax.nn.relu)),
        *(x**-3, abs(x) ** x, x % 0.7, x // -0.3, lax.rem(x, -0.4), lax.round(x * 2), jnp.clip(x, -1, x.T)),
    ],
    "integers": lambda x: [
        *(f(places(x), jnp.int32(2)) for f in (lax.div, lax.rem, lax.shift_right_logical, jnp.right_shift)),
        *(lax.population_count(places(x)), ~places(x) ^ 5, (x > 0).any(0), x.view(jnp.int64)),
    ],
    "special": lambda x: [
        *(f(abs(x)) for f in (special.gammaln, special.digamma, special.i0e, special.i1e, special.log_ndtr)),
        *(special.polygamma(1, abs(x)), special.gammainc(2.5, abs(x)), special.erfinv(x / 9)),
    ],
    "reductions": lambda x: [
        *(x.max(0), x.prod(1), x.var(), x.argmin(1), jax.nn.softmax(x), special.logsumexp(x, 0)),
        *(f(x, 1, True) for f in (lax.cumsum, lax.cumprod, lax.cummax, lax.cumlogsumexp)),
    ],
    "shapes": lambda x: [
        *(x[::-1, 1::2].T.reshape(-1), jnp.tile(x, 2), *jnp.split(x, [1]), jnp.pad(x, 2, "reflect")),
        *(lax.pad(x, x[0, 0], [(-1, 2, 1), (1, -1, 0)]), jnp.tril(x), jnp.roll(x, 1, 0), *jnp.unstack(x)),
    ],
    "gathers": lambda x: [
        *(
            x.at[places(x)].get(mode="clip"),
            x[:, places(x) // 2],
            x[places(x) // 2, places(x.T) // 2],
            x.at[places(x)].get(mode="fill", fill_value=7),
        ),
        *(jnp.take_along_axis(x, x.argsort(1), 1), lax.dynamic_slice(x, places(x)[:2], (2, 3))),
        jax.vmap(lambda row, place: lax.dynamic_slice(row, (place,), (2,)))(x, places(x)),
    ],
    "scatters": lambda x: [
        *(
            x.at[places(x)].add(x),
            x.at[:, places(x)].set(x * 2),
            x.at[1, 2].set(5),
            x.at[places(x)[0]].set(1),
        ),
        *(lax.dynamic_update_slice(x, x[:2, :1] * 3, places(x)[2:]), x.at[places(x), 1].subtract(x[0])),
        *(
            x.at[places(x) // 2].max(x.T),
            x.at[:, places(x)].min(x * 2),
            x.at[places(x)].min(0.1, mode="clip"),
        ),
        x.at[places(x) + 3].multiply(x, unique_indices=True),
        lax.stop_gradient(x).at[places(x) // 4].multiply(2.5),
    ],
    "sorts": lambda x: [
        *(jnp.sort(x, 0), *lax.top_k(x, 2), jnp.lexsort([x[0], x[1] > 0])),
        jnp.searchsorted(jnp.sort(x[0]), x[1]),
    ],
    "products": lambda x: [jnp.einsum("ab,ca,cb->bc", x, x, x), jnp.outer(x[0], x[1]), *convolved(x)],
    "linear algebra": lambda x: [
        *(jnp.linalg.solve(x, x[0]), jnp.linalg.inv(x), jnp.linalg.det(x), *jnp.linalg.slogdet(x)),
        *(linalg.cho_solve(linalg.cho_factor(definite(x)), x), jnp.linalg.eigvalsh(definite(x))),
        *(jnp.linalg.svdvals(x), abs(jnp.linalg.qr(x)[1]), linalg.lu(x)[2]),
        linalg.lu_solve(linalg.lu_factor(x), x[1]),
        lax.linalg.triangular_solve(definite(x), x, transpose_a=True),
        jax.scipy.sparse.linalg.cg(lambda v: definite(x) @ v, x[0], tol=1e-14)[0],
    ],
    "fourier": lambda x: [jnp.fft.irfft(jnp.fft.rfft(x) ** 2), abs(jnp.fft.ifft2(x * 1j + 1))],
    "control": lambda x: [
        *(
            *settled(x),
            lax.switch(x.argmax() % 3, [jnp.sin, jnp.cos, jnp.exp], x),
            jax.checkpoint(jnp.tan)(x),
        ),
        lax.fori_loop(0, 3, lambda i, y: y * x[i], x),
        jax.vmap(lambda y: lax.while_loop(lambda z: z < 9, lambda z: z + 1.5, y))(lax.stop_gradient(x[0])),
    ],
    "random": lambda x: [
        *(jax.random.bits(key_of(x), (2, 3), dtype) for dtype in ("uint8", "uint32", "uint64")),
        *(jax.random.uniform(key, (5,)) for key in jax.random.split(jax.random.fold_in(key_of(x), 7))),
        *(jax.random.randint(key_of(x), (9,), -3, 50), jax.random.permutation(key_of(x), 11)),
        *(jax.random.categorical(jax.random.PRNGKey(x.argmin()), x), jax.random.normal(key_of(x), (4,)) * x),
    ],
    "gamma": lambda x: [
        jax.random.gamma(key_of(x), abs(x)),
        jax.random.dirichlet(key_of(x), abs(x[0]), (2,)),
    ],
}


def agree(ours, theirs, tolerance=1e-9):
    for x, y in zip(gl.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        if y.dtype.kind == "f":
            np.testing.assert_allclose(x, y, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(x, y, strict=True)


def check_functions(transform):
    for name, function in FUNCTIONS.items():

        def total(x, function=function):
            results = function(x)
            return sum(jnp.sin(y).sum() for y in results if y.dtype.kind == "f") + x[0, 0], results

        print(name, file=sys.stderr)
        expected = jax.jit(jax.grad(total, has_aux=True))(X)
        agree(transform(gl.grad(gl.from_jax(total), has_aux=True))(gl.asarray(X)), expected)


def check_rules():
    """Neither rule is the function's true derivative."""
    rounded, clipped = jax.custom_jvp(lambda x: jnp.round(x)), jax.custom_vjp(lambda x, limit: x * limit)
    rounded.defjvp(lambda primals, tangents: (rounded(*primals), tangents[0] * primals[0] ** 2))
    clipped.defvjp(lambda x, limit: (x * limit, limit), lambda limit, y: (jnp.clip(y, -limit, limit), None))

    def loss(parameters, scale, repeats):
        x = parameters["x"] * scale
        return sum((rounded(x * 3) * clipped(x, 0.5)).sum() for _ in range(repeats))

    ours, batch = gl.from_jax(loss), {"x": X.astype(np.float32)}
    found = gl.jit(gl.vmap(gl.grad(ours), (0, None, None)))(batch, 0.5, 2)
    agree(found, jax.vmap(jax.grad(loss), (0, None, None))(batch, 0.5, 2), 1e-5)
    agree(
        gl.hessian(gl.from_jax(lambda x: rounded(x).sum()))(X[0]),
        jax.hessian(lambda x: rounded(x).sum())(X[0]),
    )
    sampled = gl.jit(gl.from_jax(lambda key: (jax.random.uniform(key, (3,)), jax.random.split(key))))
    key = jax.random.PRNGKey(3)
    agree(sampled(np.asarray(key)), (jax.random.uniform(key, (3,)), jax.random.split(key)), 0)


def check_nestings():
    import equinox

    model = equinox.nn.MLP(4, 2, 5, 1, key=jax.random.key(0))

    def loss(model, x):
        return jax.vmap(model)(x).sum()

    ours = gl.from_jax(loss)
    found = gl.jit(gl.grad(ours))(model, X)
    assert found.activation is model.activation
    agree(found, equinox.filter_grad(loss)(model, X))
    scaled = gl.from_jax(lambda k: equinox.tree_at(lambda m: m.layers[0].bias, model, jnp.ones(5) * k))
    assert gl.jit(gl.vmap(scaled))(X[0]).layers[0].bias[:, 0].tolist() == X[0].tolist()


def check_errors():
    import equinox

    with pytest.raises(NotImplementedError, match="no rule for eig, hessenberg; "):
        gl.from_jax(lambda x: jax.jit(jnp.linalg.eigvals)(linalg.hessenberg(x)))(X)
    guarded = gl.jit(gl.from_jax(lambda x: equinox.error_if(x, x.min() < 0, "below zero") * 2))
    agree(guarded(abs(X)), 2 * abs(X))
    with pytest.raises(RuntimeError, match="below zero"):
        guarded(X)


def check_diffrax():
    from benchmarks.scientific import predators

    loss, parameters = predators()
    agree(
        gl.jit(gl.value_and_grad(gl.from_jax(loss)))(parameters), jax.value_and_grad(loss)(parameters), 1e-7
    )


def check_implicit_solver():
    import diffrax

    def decayed(rate):
        term, control = diffrax.ODETerm(lambda t, y, k: -k * y**2), diffrax.PIDController(1e-6, 1e-8)
        options = {"stepsize_controller": control}
        return diffrax.diffeqsolve(term, diffrax.Kvaerno3(), 0, 1, 0.1, jnp.ones(2), rate, **options).ys.sum()

    rate = np.array([1.0, 30.0])
    agree(gl.jit(gl.value_and_grad(gl.from_jax(decayed)))(rate), jax.value_and_grad(decayed)(rate), 1e-6)


def check_blackjax():
    from benchmarks.scientific import sampler

    chain, seed = sampler(draws=20)
    agree(gl.jit(gl.from_jax(chain))(seed), jax.jit(chain)(seed), 1e-7)


CHECKS = {
    "eager": functools.partial(check_functions, lambda function: function),
    "compiled": functools.partial(check_functions, gl.jit),
    "rules": check_rules,
    "nestings": check_nestings,
    "errors": check_errors,
    "diffrax": check_diffrax,
    "implicit solver": check_implicit_solver,
    "blackjax": check_blackjax,
}
