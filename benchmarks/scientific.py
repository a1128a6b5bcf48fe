"""Scientific models: three for any library's namespace, and two in JAX as people write them."""

import numpy as np


def _series(*shape):
    return np.random.default_rng(0).standard_normal(shape)


def kalman_filter():
    """The likelihood of 10,000 observations of two numbers, from a state of four."""
    observed = np.eye(4)[:2]

    def loss(xp, scan, cholesky_solve, dynamics, scales, observations):
        def step(state, observation):
            mean, covariance = dynamics @ state[0], dynamics @ state[1] @ dynamics.T + scales[0] * np.eye(4)
            error, seen = observation - mean[:2], covariance[:2]
            factor = xp.linalg.cholesky(seen @ observed.T + scales[1] * np.eye(2))
            gain = cholesky_solve(seen, factor).T
            surprise = error @ cholesky_solve(error, factor) / 2 + xp.log(xp.linalg.diagonal(factor)).sum()
            return (mean + gain @ error, covariance - gain @ seen), surprise

        return scan(step, (xp.asarray(np.zeros(4)), xp.asarray(np.eye(4))), observations)[1].sum()

    return loss, [np.eye(4) * 0.9 + np.eye(4, k=2) * 0.1, np.array([0.1, 0.5]), _series(10_000, 2)]


def gaussian_process():
    """The likelihood of 1,000 points in three dimensions."""

    def loss(xp, scan, cholesky_solve, lengths, scales, data):
        x, y = data[:, :3] / lengths, data[:, 3]
        distances = sum((x[:, None, axis] - x[:, axis]) ** 2 for axis in range(3))
        factor = xp.linalg.cholesky(scales[0] * xp.exp(-distances / 2) + scales[1] * xp.eye(1000))
        return y @ cholesky_solve(y, factor) / 2 + xp.log(xp.linalg.diagonal(factor)).sum()

    return loss, [np.ones(3), np.array([1.0, 0.1]), _series(1000, 4)]


def spectral_layer():
    """A Fourier layer in float32: 64 signals of 32 channels and 1,024 samples, mixed in 64 modes."""

    def loss(xp, scan, cholesky_solve, weights, x):
        mixed = xp.einsum("bim,iom->bom", xp.fft.rfft(x)[..., :64], weights[0] + 1j * weights[1])
        return (xp.fft.irfft(mixed, 1024) ** 2).mean()

    return loss, [_series(*shape).astype(np.float32) for shape in ((2, 32, 32, 64), (64, 32, 1024))]


def predators():
    """The fit of Lotka and Volterra's equations to 50 counts, by an adaptive solver of Diffrax."""
    import diffrax
    import jax.numpy as jnp

    def rates(t, y, p):
        return jnp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    def loss(parameters):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(rates),
            diffrax.Tsit5(),
            0,
            20.0,
            0.1,
            jnp.array([1.0, 0.5]),
            parameters,
            saveat=diffrax.SaveAt(ts=jnp.linspace(0, 20, 50)),
            stepsize_controller=diffrax.PIDController(1e-6, 1e-8),
        )
        return ((solution.ys - 1) ** 2).mean()

    return loss, np.array([1.5, 1.0, 1.0, 3.0])


def sampler(draws=200):
    """BlackJAX's NUTS on a NumPyro model: a hierarchical logistic regression of 100 points."""
    import blackjax
    import jax
    import numpyro
    from numpyro import distributions

    features = _series(100, 5)
    labels = (features[:, 0] + np.sin(np.arange(100)) * 2 > 0).astype(int)

    def model():
        scale = numpyro.sample("scale", distributions.HalfCauchy(1.0))
        weights = numpyro.sample("weights", distributions.Normal(0, scale).expand([5]))
        numpyro.sample("labels", distributions.Bernoulli(logits=features @ weights), obs=labels)

    start, potential, *_ = numpyro.infer.util.initialize_model(jax.random.key(0), model)
    kernel = blackjax.nuts(lambda position: -potential(position), 0.1, np.ones(6))

    def step(state, key):
        state, _ = kernel.step(key, state)
        return state, state.position["weights"]

    def chain(seed):
        return jax.lax.scan(step, kernel.init(start.z), jax.random.split(jax.random.key(seed), draws))[1]

    return chain, np.array(1)
