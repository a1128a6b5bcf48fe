"""Reading and writing by index, against NumPy."""

import random

import numpy as np
import pytest

import gradloom as gl
from harness import assert_close, plan_of

S = np.s_
MASK = np.arange(12).reshape(3, 4) % 5 < 2
INDICES = [
    S[1], S[-1, ::-2], S[..., None, 1:3], S[5:], S[:, 3:0:-1, -1], (), S[0, 1, 2], S[-9::-1],
    S[[1, 0]], S[:, [[0], [2]], [1, -1]], S[0, :, [1, 2]], S[None, [1], 1:], S[..., np.array(2)],
    S[:, [1], ..., [2]], S[[1, 1, 0, 1]], S[[]], S[:, range(2)],
    S[:, MASK], S[1, MASK], S[0, :, MASK[0]], S[[True, False]], S[[1, 0], :, MASK[0]], True, S[0, False],
]  # fmt: skip


def random_index(seed, shape):
    pick, rng, items, axis = random.Random(seed).choice, np.random.default_rng(seed), [], 0
    while axis < len(shape):
        extent, masked = shape[axis], shape[axis : axis + pick([1, 2])]
        arrays = rng.random(masked) < 0.5, rng.integers(-extent, extent, pick([(), (1,), (2,), (3, 1)]))
        item = pick([*S[:, 1::2, ::-1, None], *arrays, pick([0, -1]), pick([None, ..., True])])
        items.append(item)
        axis += (
            item.ndim
            if getattr(item, "dtype", None) == np.bool_
            else not any(item is x for x in (None, True))
        )
    return tuple(items[: pick([1, 2, 9, 9])])


def check(index, mode, shape=(2, 3, 4)):
    x = np.arange(float(np.prod(shape))).reshape(shape)
    try:
        selected = x[index]
    except IndexError:
        with pytest.raises((IndexError, ValueError), match="indexing"):
            gl.asarray(x)[index]
        return
    assert_close(mode(lambda t: t[index])(gl.asarray(x)), selected, 0)
    distinct = -1 - np.arange(float(selected.size)).reshape(selected.shape)

    def change(x, y, z):
        x[index] = 7
        y[index] = distinct
        z[index] += 100

    expected, tensors = [x.copy() for _ in range(3)], [gl.Tensor(x) for _ in range(3)]
    change(*expected), mode(change)(*tensors)
    assert [tensor.tolist() for tensor in tensors] == [array.tolist() for array in expected]


@pytest.mark.parametrize("index", INDICES, ids=str)
def test_reading_and_writing(index, mode):
    check(index, mode)


def test_random_indices():
    for seed in range(600):
        check(random_index(seed, (2, 3, 2, 4)), lambda function: function, (2, 3, 2, 4))


@pytest.mark.slow
def test_random_indices_compiled():
    for seed in range(150):
        check(random_index(seed, (2, 3, 2, 4)), gl.jit, (2, 3, 2, 4))


def test_writing_through_a_traced_mask_compiles_once_and_reading_is_refused():
    @gl.jit
    def change(x, values):
        x[:, x[0] < 0] = values
        x[x > 8] = 0

    for first, expected in (([-1, 9, -1], [[1, 0, 2], [3, 5, 4]]), ([7, -1, -1], [[7, 1, 2], [5, 3, 4]])):
        x = gl.asarray([first, [5, 5, 5]])
        change(x, gl.asarray([[1, 2], [3, 4]]))
        assert (x.tolist(), change.compilations) == (expected, 1)
    with pytest.raises(gl.TracingError, match=r"(?s)mask, whose result's shape depends.*gl.where"):
        gl.jit(lambda x: x[x > 0])(x)


def test_a_captured_numpy_mask_is_read_afresh():
    mask = np.array([True, False, False])
    select = gl.jit(lambda x: x[mask])
    assert select(gl.arange(3)).tolist() == [0]
    mask[2] = True
    assert select(gl.arange(3)).tolist() == [0, 2]
    assert gl.jit(lambda x, flags: x * flags)(gl.arange(3), mask).tolist() == [0, 0, 2]


def test_gradients_pass_through_masks():
    def function(x, values):
        y = x.copy()
        y[x < 0] = values
        return (y[y > 1] ** 2).sum()

    gradients = gl.grad(function, (0, 1))(gl.asarray([-1.0, 2, -3, 0.5]), gl.asarray([1.0, 5]))
    assert [gradient.tolist() for gradient in gradients] == [[0, 4, 0, 0], [0, 10]]


def test_a_compiled_write_by_indices_is_in_place():
    plan = plan_of(lambda x, i, j: x.__setitem__((i, j), 1), gl.zeros((300, 300)), gl.arange(3), gl.arange(3))
    assert plan.arena_bytes < 1000
    assert max(np.prod(kernel.domain) for kernel in plan.kernels) == 3


def test_scatter_add_of_slices_and_of_elements(mode, rng):
    x, values, indices = rng.normal(size=(3, 4)), rng.normal(size=(2, 5)), rng.integers(-4, 4, (2, 5))
    by_element, by_slice = x.copy(), x.copy()
    np.add.at(by_element, (np.arange(2)[:, None], indices), values)
    np.add.at(by_slice, S[:, indices[0]], values[0])
    assert_close(mode(gl.scatter_add)(x, indices, values, axis=1), by_element, 1e-14)
    assert_close(mode(gl.scatter_add)(x, indices[0], values[0], axis=1), by_slice, 1e-14)
