"""Lists and scalars that meet tensors, edge arguments against NumPy, and arguments with no meaning."""

import math

import numpy as np
import pytest

import gradloom as gl

HUGE = 2**63


def written(x, index, value):
    x = x.copy()
    x[index] = value
    return x


# Each takes the library, a float64 vector and a list of Python floats.
WITH_LISTS = {
    "multiply": lambda xp, t, numbers: t * numbers,
    "reflected": lambda xp, t, numbers: tuple(numbers) - t,
    "nested": lambda xp, t, numbers: t + [numbers, [1, True]],  # noqa: RUF005
    "equal": lambda xp, t, numbers: t / 10 == numbers,
    "where": lambda xp, t, numbers: xp.where(t > 1, t, numbers),
    "clip": lambda xp, t, numbers: xp.clip(numbers, t / 99, t),
    "clip a scalar": lambda xp, t, numbers: xp.clip(numbers[0], t / 99, t),
    "isclose": lambda xp, t, numbers: xp.isclose(t / 10, numbers, 0, 1e-12),
    "matmul": lambda xp, t, numbers: t @ numbers,
    "outer": lambda xp, t, numbers: xp.outer(numbers, t),
    "concat": lambda xp, t, numbers: xp.concat([t, numbers]),
    "asarray": lambda xp, t, numbers: xp.asarray([t, numbers]),
    "asarray as float64": lambda xp, t, numbers: xp.asarray(numbers, "float64"),
    "diff": lambda xp, t, numbers: xp.diff(numbers, prepend=t),
    "searchsorted": lambda xp, t, numbers: xp.searchsorted(t / 10, numbers),
    "assignment": lambda xp, t, numbers: written(t, ..., numbers),
    "sum": lambda xp, t, numbers: xp.sum(numbers, dtype="float64"),
    "cumsum": lambda xp, t, numbers: xp.cumsum(numbers, dtype="float64"),
}


@pytest.mark.parametrize("name", WITH_LISTS)
def test_a_list_meets_float64_unrounded(name, mode):
    t, numbers, function = np.array([1.0, 3.0]), [0.1, 0.3], WITH_LISTS[name]
    as_argument = mode(lambda t, numbers: function(gl, t, numbers))(gl.asarray(t), numbers)
    as_constant = mode(lambda t: function(gl, t, [0.1, 0.3]))(gl.asarray(t))
    for found in (as_argument, as_constant):
        np.testing.assert_allclose(np.asarray(found), function(np, t, numbers), rtol=1e-15, strict=True)


def test_a_list_meets_sparse_and_packed_float64_unrounded(mode):
    matrix, t = gl.sparse.csr(np.eye(2)), np.ones(2)
    assert mode(lambda m: (m @ [0.1, 0.3], [0.1, 0.3] @ m))(matrix)[1].tolist() == [0.1, 0.3]
    assert (matrix @ [0.1, 0.3]).tolist() == matrix.with_values([0.1, 0.3]).values.tolist() == [0.1, 0.3]
    assert gl.sequence.pack([t, [0.1]]).unpack()[1].tolist() == [0.1]
    assert (gl.sequence.pack([t[None]]) * [0.1, 0.3]).data.ravel().tolist() == [0.1, 0.3]
    assert gl.nn.conv2d(t[None, None], [[[[0.1]]]], [0.3]).ravel().tolist() == [0.1 + 0.3] * 2


@pytest.mark.parametrize(
    ("own", "numbers", "expected"),
    [
        ("float32", [0.1], "float32"),
        ("int8", [1], "int8"),
        ("uint64", [1], "uint64"),
        ("uint8", [300], "int64"),  # it does not fit, so it keeps its own
        ("uint8", [-1], "int64"),
        ("int32", [1, 0.5], "float32"),
        ("bool", [True], "bool"),
        ("bool", [2], "int64"),
        ("float64", [1j], "complex128"),
        ("int16", [], "int16"),
        ("float32", [np.float64(1)], "float64"),
    ],
)
def test_a_list_takes_the_dtype_of_the_tensor_as_a_scalar_does(own, numbers, expected):
    found = gl.ones(1, own) * numbers
    assert (found.dtype, found.tolist()) == (expected, np.array(numbers, expected).tolist())


def test_python_floats_become_integers_unrounded():
    assert gl.astype([16777217.0], gl.int64).tolist() == [16777217]


def test_a_list_of_tensors_carries_gradients_in_any_op(mode):
    slopes = mode(gl.grad(lambda x: gl.sum(x * [x[1], 2.0]) + gl.max([x[0], x[1]])))(gl.asarray([3.0, 5.0]))
    assert slopes.tolist() == [5, 3 + 2 + 1]


# Each takes the library and a matrix of 2×3.
EDGES = {
    "diff of order 0": lambda xp, m: xp.diff(m[0], n=0, prepend=m[1, :1], append=0),
    "empty mask": lambda xp, m: m[xp.zeros(0, "bool")],
    "empty mask of a later axis": lambda xp, m: m[:, xp.zeros(0, "bool")],
    "empty mask of two axes": lambda xp, m: m[xp.zeros((2, 0), "bool")],
    "empty mask and integer": lambda xp, m: m[xp.zeros(0, "bool"), 1],
    "write through an empty mask": lambda xp, m: written(m, xp.zeros(0, "bool"), 5),
    "eye far above": lambda xp, m: xp.eye(2, k=HUGE),
    "eye far below": lambda xp, m: xp.eye(2, 3, k=-4 * HUGE),
    "eye at the edge": lambda xp, m: xp.eye(2, 3, k=2),
    "diag at an unsigned offset": lambda xp, m: xp.diag(m[0], np.uint8(1)),
    "roll twice": lambda xp, m: xp.roll(m, (2, 2), 1),
    "arange by a huge step": lambda xp, m: xp.arange(0, 5, HUGE),
    "arange by an infinite step": lambda xp, m: xp.arange(0, 1, math.inf),
    "arange beyond int64": lambda xp, m: xp.arange(HUGE, HUGE + 2, dtype="uint64"),
    "arange across int64": lambda xp, m: xp.arange(-HUGE, HUGE - 1, HUGE // 2),
    "linspace of integers": lambda xp, m: xp.linspace(-3, 0, 3, dtype="int64"),
    "repeat nothing": lambda xp, m: xp.repeat(m[0, :0], []),
    "sort all": lambda xp, m: xp.sort(-m, None),
    "argsort all": lambda xp, m: xp.argsort(-m, None),
    "take nothing": lambda xp, m: xp.take(m, [[]]),
    "take along all": lambda xp, m: xp.take_along_axis(m, xp.asarray([4, 1]), None),
    "search beyond the dtype": lambda xp, m: xp.searchsorted(m[0].astype("int8"), 300),
    "clip beyond the dtype": lambda xp, m: xp.clip(m.astype("uint8"), np.int64(-1), np.int64(300)),
    "compare beyond the dtype": lambda xp, m: m.astype("uint8") < np.int64(300),
    "tensordot by an array": lambda xp, m: xp.tensordot(m, m, np.array([[0], [0]])),
    "abs of bools": lambda xp, m: xp.abs(m > 2),
    "complex nan_to_num": lambda xp, m: xp.nan_to_num(xp.asarray([complex(math.nan, 2)])),
}


@pytest.mark.parametrize("name", EDGES)
def test_edge_arguments_give_what_numpy_does(name, mode):
    m = np.float32([[1, 2, 4], [8, 16, 32]])
    found, expected = mode(lambda m: EDGES[name](gl, m))(gl.asarray(m)), EDGES[name](np, m)
    assert (found.shape, found.tolist()) == (np.shape(expected), expected.tolist())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda v, minus: v[gl.zeros((0, 2), gl.bool)], "at most 1 indices"),
        (lambda v, minus: v[None][gl.zeros((0, 2), gl.bool)], "a mask of shape"),
        (lambda v, minus: gl.eye(2, k=0.5), "eye: expected an integer as k"),
        (lambda v, minus: gl.tril(v[None], 0.5), "tril: expected an integer as k"),
        (lambda v, minus: gl.round(v, 1.5), "round: expected an integer as decimals"),
        (lambda v, minus: gl.diff(v, -1), "order n of zero or more"),
        (lambda v, minus: gl.zeros(2.5), "expected sizes as integers"),
        (lambda v, minus: gl.arange(0, math.inf, 2), "arange: expected a finite range"),
        (lambda v, minus: gl.arange(math.nan), "arange: expected a finite range"),
        (lambda v, minus: gl.arange(HUGE, HUGE + 2), "integers that fit int64"),
        (lambda v, minus: gl.isclose(v, v, rtol=minus), "isclose: expected rtol of zero or more"),
        (lambda v, minus: gl.isclose(v, v, atol=minus), "isclose: expected atol of zero or more"),
        (lambda v, minus: gl.var(v, ddof=1, correction=2), "correction or its other name"),
        (lambda v, minus: gl.searchsorted(v, 1, sorter=[0, 1]), "a position for each of 3"),
        (lambda v, minus: gl.tensordot(v, v, -1), "a count of zero or more"),
        (lambda v, minus: gl.linalg.vector_norm(v, ord="fro"), "a number as ord"),
        (lambda v, minus: gl.random.normal(3, 0, minus), "standard deviation of zero or more"),
        (lambda v, minus: gl.random.normal(3, 0, -v), "standard deviation of zero or more"),
        (lambda v, minus: gl.random.uniform(3, 0, math.inf), "finite bounds"),
        (lambda v, minus: gl.random.bernoulli(3, minus), "a probability from 0 to 1"),
        (lambda v, minus: gl.random.bernoulli(3, v * 2), "a probability from 0 to 1"),
        (lambda v, minus: gl.random.categorical((), v * math.nan), "no NaN"),
        (lambda v, minus: gl.random.categorical((), v - math.inf), "some class above -inf"),
    ],
)
def test_meaningless_arguments_are_refused(mistake, message, mode):
    with pytest.raises((ValueError, TypeError, IndexError, OverflowError), match=message):
        mode(mistake)(gl.ones(3), -0.4)


def test_what_pytorch_refuses_but_has_a_meaning_still_works(mode):
    assert mode(lambda: gl.arange(0, -3, 2))().shape == (0,)
    assert mode(lambda: gl.clip(gl.ones(1), 3, 2))().tolist() == np.clip([1.0], 3, 2).tolist()
    assert mode(lambda: gl.tril(gl.ones((2, 2)), -1.0))().tolist() == [[0, 0], [1, 0]]
    draws = mode(lambda: gl.random.uniform(50, 3, -1))()
    assert -1 <= draws.min().item() < 0 < 2 < draws.max().item() <= 3
    assert mode(lambda: gl.random.categorical((), [-math.inf, math.inf, 0]))().item() == 1


def test_a_list_meets_a_float64_layer_unrounded(mode):
    x, numbers = np.array([[0.3, 0.9]]), [0.1, 0.7]
    layers = [
        lambda x, given: gl.nn.layer_norm(x, 2, given, given),
        lambda x, given: gl.nn.batch_norm(x, given, given),
        lambda x, given: gl.nn.cross_entropy(x[0], given),
        lambda x, given: gl.nn.scaled_dot_product_attention(x.T, x.T, x.T, given),
    ]
    for layer in layers:
        found = mode(lambda x, layer=layer: layer(x, numbers))(x)
        np.testing.assert_allclose(found, layer(x, np.array(numbers)), rtol=1e-13)
