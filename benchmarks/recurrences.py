"""Losses over long recurrences of a few numbers, written once for Gradloom (`gl`, `gl.scan`) and for JAX."""

import numpy as np

STEPS = 100_000


def variance(xp, scan, p, returns):
    """The sum of a GARCH(1, 1) model's variances. Each step is two multiplications and an addition deep."""

    def step(v, r):
        v = p[0] + p[1] * r * r + p[2] * v
        return v, v

    return scan(step, p[0], returns)[1].sum()


def likelihood(xp, scan, p, returns):
    """The same model's negative log-likelihood, as a running total."""

    def step(state, r):
        v, total = state
        return (p[0] + p[1] * r * r + p[2] * v, total + xp.log(v) + r * r / v), None

    return scan(step, (p[0], p[0] * 0), returns)[0][1]


def pendulum(xp, scan, p, forces):
    """A damped pendulum that is pushed at random, by Euler's method."""

    def step(state, force):
        angle, speed = state
        speed = speed + 0.05 * (p[0] * force - p[1] * xp.sin(angle) - p[2] * speed)
        return (angle + 0.05 * speed, speed), angle

    return (scan(step, (p[0], p[0] * 0), forces)[1] ** 2).sum()


def markov(xp, scan, transitions, emissions):
    """The forward algorithm of a hidden Markov model with three states."""

    def step(belief, emission):
        joint = (belief @ transitions) * emission
        evidence = joint.sum()
        return joint / evidence, xp.log(evidence)

    return scan(step, transitions[0], emissions)[1].sum()


def covariance(xp, scan, dynamics, noises):
    """A 3×3 covariance that linear dynamics carry on, and to which each step adds an outer product."""

    def step(spread, noise):
        spread = dynamics @ spread @ dynamics.T + noise[:, None] * noise
        return spread, spread[0, 0]

    return scan(step, dynamics @ dynamics.T, noises)[1].sum()


LOSSES = {loss.__name__: loss for loss in (variance, likelihood, pendulum, markov, covariance)}


def recurrence_inputs(name):
    """The parameters and the data. In float32, two orders of adding so many terms would not agree."""
    rng = np.random.default_rng(0)
    if name == "markov":
        return rng.dirichlet(np.ones(3), 3), rng.uniform(0.1, 1, (STEPS, 3))
    if name == "covariance":
        return 0.8 * np.linalg.qr(rng.normal(size=(3, 3)))[0], rng.normal(size=(STEPS, 3))
    return np.array([0.2, 0.1, 0.8]), rng.normal(size=STEPS)
