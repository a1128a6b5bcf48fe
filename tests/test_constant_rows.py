"""Normalising equal numbers gives zeros, however large they are. A mean that is one ulp off would not."""

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from harness import assert_close

NORMS = {
    "layer": lambda x: nn.layer_norm(x, x.shape[-1]),
    "group": lambda x: nn.group_norm(x, 1),
    "batch": lambda x: nn.batch_norm(x, None, None, training=True),
    "packed batch": lambda x: (
        nn.batch_norm(
            gl.sequence.pack([np.zeros((5, 1)), np.zeros((2, 1))]).map(
                lambda rows: rows.astype(x.dtype) + x[0, 0, 0]
            ),
            None,
            None,
            training=True,
        ).data
    ),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("count", [7, 100, 3001])
def test_equal_numbers_become_zeros(name, count, mode):
    normalise = mode(NORMS[name])
    for value in (50000.7, 1234.567, -7.77e9, 0.1):
        assert not normalise(gl.full((1, 1, count), value)).any()


def test_a_small_spread_around_a_large_mean(mode):
    x = np.float32(50000) + np.arange(7, dtype=np.float32)[None] / 256
    exact = x.astype(np.float64)
    assert_close(mode(NORMS["layer"])(x), (exact - exact.mean()) / np.sqrt(exact.var() + 1e-5))
