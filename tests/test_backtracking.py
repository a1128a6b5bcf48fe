"""Armijo's rule, against the same search in NumPy."""

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.optim.backtracking import Armijo


def valley(x):
    return (1 - x[0]) ** 2 + 10 * (x[1] - x[0] ** 2) ** 2


def step_in_numpy(x, rate, factor, slope):
    gradient = np.array([2 * (x[0] - 1) - 40 * x[0] * (x[1] - x[0] ** 2), 20 * (x[1] - x[0] ** 2)])
    while valley(x - rate * gradient) > valley(x) - slope * rate * gradient @ gradient:
        rate *= factor
    return x - rate * gradient


@pytest.mark.parametrize("settings", [{}, {"lr": 0.3, "factor": 0.8, "slope": 0.6}])
def test_each_step_is_the_longest_that_lowers_the_loss_enough(settings, mode):
    expected, both = np.array([-1.2, 1]), mode(gl.value_and_grad(valley))
    x = nn.Parameter(expected.copy())
    optimizer, loss = Armijo(x, **settings), (lambda: valley(x)) if settings else None
    for _ in range(10):
        reached = optimizer.step(lambda: both(x), loss)
        expected = step_in_numpy(expected, *(settings.values() or (1, 0.5, 0.1)))
        np.testing.assert_allclose([*x.tolist(), reached], [*expected, valley(expected)], rtol=1e-10)


def test_it_backs_away_from_a_loss_that_is_not_finite_and_follows_a_schedule():
    x = nn.Parameter(np.array([2.0]))
    optimizer = Armijo(x, optim.StepDecay(14.0, 1, 1 / 140))
    # At first 14 and 7 lead to negative numbers, 3.5 to a higher loss, and 1.75 will do.
    for expected in (1.125, 1.125 - 0.1 * (1 - 1 / 1.125)):
        optimizer.step(lambda: gl.value_and_grad(lambda x: (x - gl.log(x)).sum())(x))
        assert x.item() == pytest.approx(expected)


def test_nothing_moves_if_no_trial_will_do_or_one_raises():
    x = nn.Parameter(np.array([3.0]))
    optimizer = Armijo(x, max_trials=3)
    assert optimizer.step(lambda: ((x * x).sum(), -x)) == 9
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: ((x * x).sum(), 2 * x), lambda: 1 / 0)
    assert x.tolist() == [3]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: Armijo(x, factor=1), ValueError, "between 0 and 1"),
        (lambda x: Armijo(x, max_trials=0), ValueError, "max_trials of 1 or more"),
        (lambda x: Armijo([{"params": [x]}, {"params": [nn.Parameter(1.0)]}]), ValueError, "one group"),
        (lambda x: Armijo(x).step(x.sum), TypeError, "a loss and its gradients"),
        (lambda x: Armijo(x).step(lambda: (1.0, x), x), TypeError, "loss as a function"),
        (lambda x: Armijo(x).step(x), TypeError, "Armijo.step: expected a function"),
        (lambda x: Armijo(x).step(lambda: (np.nan, x)), FloatingPointError, "finite loss"),
    ],
)
def test_mistakes_are_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(nn.Parameter(np.ones(2)))
