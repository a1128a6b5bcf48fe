"""Random numbers. Each is a function of the seed and a counter, so eager and compiled draws agree."""

from gradloom.core.namespaces import showing
from gradloom.ops.generator import get_state, seed, set_state
from gradloom.random.basic import bernoulli, categorical, normal, permutation, randint, uniform
from gradloom.random.basic import numpy_generator as numpy_generator
from gradloom.random.distributions import (
    beta,
    binomial,
    dirichlet,
    exponential,
    gamma,
    multivariate_normal,
    poisson,
    student_t,
    truncated_normal,
)

__all__ = [
    "bernoulli",
    "beta",
    "binomial",
    "categorical",
    "dirichlet",
    "exponential",
    "gamma",
    "get_state",
    "multivariate_normal",
    "normal",
    "permutation",
    "poisson",
    "randint",
    "seed",
    "set_state",
    "student_t",
    "truncated_normal",
    "uniform",
]
__dir__ = showing(__all__)
