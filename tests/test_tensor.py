"""Tensors: dtypes, views, indexing, NumPy interplay, trees and random numbers."""

import copy
import pickle

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom import nn
from harness import assert_close, run_python


@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: gl.asarray([1.0, 2]), "float32"),
        (lambda: gl.asarray([1, 2]), "int64"),
        (lambda: gl.asarray(np.ones(2)), "float64"),
        (lambda: gl.asarray([gl.ones(2, gl.float64), [1, 2]]), "float64"),
        (lambda: gl.zeros(2) * np.float64(2), "float32"),
        (lambda: np.float64(2) * gl.zeros(2), "float32"),
        (lambda: gl.zeros(2, gl.int8) + np.int64(2), "int8"),
        (lambda: gl.zeros(2, gl.int64) * 0.5, "float32"),
        (lambda: gl.zeros(2, gl.int64) + gl.zeros(2), "float32"),
        (lambda: gl.arange(gl.asarray([1, 2]).max()), "int64"),
        (lambda: gl.arange(2) / 2, "float32"),
        (lambda: np.zeros(2) + gl.zeros(2), "float64"),
        (lambda: gl.zeros(2, gl.uint8) + gl.zeros(2, gl.int8), "int16"),
        (lambda: (gl.zeros(2) > 0).sum(), "int64"),
        (lambda: (gl.zeros(2) > 0).mean(), "float32"),
    ],
)
def test_result_dtypes(make, dtype, mode):
    result = mode(make)()
    assert isinstance(result, gl.Tensor)
    assert result.dtype == np.asarray(result).dtype == dtype


def test_python_floats_keep_their_precision_beside_float64(mode):
    assert mode(lambda x: x * 0.1)(gl.ones((), gl.float64)).item() == 0.1


S = np.s_


def test_an_assignment_reads_its_source_before_it_writes(mode):
    x = gl.arange(5)
    mode(lambda x: x.__setitem__(S[::2], x[:3]))(x)
    assert x.tolist() == [0, 1, 1, 3, 2]


def test_views_share_storage_and_other_results_do_not(mode):
    def change(x):
        for view in (x[0], x.T[1], x.reshape(-1)[::5], x[None].squeeze()[1, 2:]):
            view += 1
        for other in (x.T.reshape(-1), x + 0, x.copy(), x.flatten(), x.astype(x.dtype), x[[0]], x.sum(())):
            other += 100

    expected, tensor = np.zeros((2, 3)), gl.zeros((2, 3))
    change(expected), mode(change)(tensor)
    assert tensor.tolist() == expected.tolist()


def test_numpy_interplay():
    array = np.arange(3.0)
    shared, copied = gl.asarray(array), gl.Tensor(array)
    array[0] = 5
    np.asarray(shared)[1] = 6
    assert (list(map(float, shared)), copied.tolist(), array[1]) == ([5, 6, 2], [0, 1, 2], 6)
    assert (np.sum(shared).item(), np.mean(copied, axis=0).item(), np.allclose(shared, array)) == (
        13,
        1,
        True,
    )
    assert (repr(copied), f"{copied[1]:.2f}", range(9)[gl.asarray(2)]) == (
        "Tensor([0., 1., 2.], dtype=float64)",
        "1.00",
        2,
    )
    for clone in (copy.deepcopy(shared), pickle.loads(pickle.dumps(shared))):
        clone += 1
        assert (clone - shared).tolist() == [1, 1, 1]


def test_dlpack_shares_memory_both_ways():
    ours, theirs = gl.zeros((2, 3)), torch.zeros(2, 3)
    torch.from_dlpack(ours.T)[2] = 1
    gl.from_dlpack(theirs.T)[2] = 1
    gl.from_dlpack(theirs, copy=True)[...] = 5
    assert ours.tolist() == theirs.tolist() == [[0, 0, 1]] * 2


def test_creation_and_manipulation_match_numpy(mode):
    def build(xp, x):
        return [
            xp.arange(1, 2, 0.25), xp.arange(9, 2, -3), xp.eye(2, 3, k=1), xp.full_like(x, 2.5),
            xp.flip(x, axis=1), xp.moveaxis(x, 0, -1), xp.stack([x, x + 1], axis=2),
            xp.expand_dims(x, axis=-1),
            xp.concat([x, x], axis=None), x.mT, xp.argmax(x), xp.isfinite(x), xp.logical_xor(x, x > 3),
        ]  # fmt: skip

    x = np.arange(24.0).reshape(2, 3, 4)
    for ours, theirs in zip(mode(lambda x: build(gl, x))(gl.asarray(x)), build(np, x), strict=True):
        assert_close(ours, theirs, 0)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: x.sum(dim=0, keepdim=True), TypeError, "axis= and keepdims="),
        (lambda x: x + gl.ones(2), ValueError, r"add: cannot broadcast the shapes \(2, 3\) and \(2,\)"),
        (lambda x: x @ x, ValueError, r"matmul: expected .* got \(2, 3\) and \(2, 3\); transpose"),
        (lambda x: x.mean(2), IndexError, "mean: expected an axis from -2 to 1"),
        (lambda x: x.reshape(-1, 4), ValueError, "holds the 6 elements"),
        (lambda x: x.T.reshape(6, copy=False), ValueError, "cannot be viewed"),
        (lambda x: x[0].__iadd__(x), ValueError, "in-place add"),
        (lambda x: x[x[0] > 0], IndexError, r"mask of shape \(2,\) from axis 0, got \(3,\)"),
        (lambda x: x[x[0]], IndexError, "expected integer indices, got float32"),
        (lambda x: x[[0, 2]], IndexError, "index 2 is out of range for axis 0"),
        (lambda x: x.__setitem__(S[:, [-4]], 1), IndexError, "index -4 is out of range for axis 1"),
        (lambda x: x.__setitem__(0, x.T), ValueError, r"assignment: .* shape \(3,\), got \(3, 2\)"),
        (lambda x: x.__setitem__(x > 0, x[0]), ValueError, "3 values for a mask that selects 6"),
        (lambda x: gl.broadcast_to(x, (2, 2, 3)).__setitem__([0], 1), ValueError, "read-only"),
        (lambda x: gl.topk(x, 4), ValueError, "topk: expected k from 0 to 3"),
        (lambda x: gl.sort(x, axis=2), IndexError, "sort: expected an axis"),
        (lambda x: gl.max(x * 1j), TypeError, "max: expected real numbers"),
        (lambda x: gl.astype(x * 1j, gl.float32), TypeError, "drop the imaginary part"),
        (lambda x: gl.cumulative_sum(x), ValueError, "expected an axis"),
        (lambda x: gl.einsum("ij,ij,k", x, x), ValueError, "for 2 operand"),
        (lambda x: gl.einsum("ij,jk->ik", x, x), ValueError, "one size for 'j'"),
        (lambda x: gl.einsum("ij->k", x), ValueError, "distinct labels from the operands"),
        (lambda x: gl.tensordot(x, x, 1), ValueError, "equal sizes"),
        (lambda x: gl.pad(x, (1, 1, 1, 1)), ValueError, "nn.pad"),
        (lambda x: gl.split(x, 2, 1), ValueError, "divides 3"),
        (lambda x: gl.gemm(x, x.T, x), ValueError, r"product's shape \(2, 2\)"),
        (lambda x: gl.scatter_add(x, [0, 5], x), IndexError, "scatter_add: index 5"),
        (lambda x: x.unsqueeze, AttributeError, "use gl.expand_dims"),
        (lambda x: nn.FocalLoss, AttributeError, "a plain function"),
        (lambda x: gl.random.randint(0, 9, (3,)), TypeError, "the shape comes first"),
        (lambda x: gl.concatenate, AttributeError, "use gl.concat"),
        (lambda x: x.astype(gl.uint8) + 300, OverflowError, "wider dtype"),
        (lambda x: x[0, 0, 0], IndexError, "at most 2 indices"),
        (lambda x: x & x, TypeError, "integer or bool"),
        (bool, ValueError, "one element"),
        (lambda x: gl.asarray("text"), TypeError, "got str"),
        (lambda x: gl.asarray(np.ones(2, "m8[s]")), TypeError, "got timedelta64"),
        (lambda x: gl.jit(gl.sum)(np.ma.masked_array([1.0], [True])), TypeError, "masked"),
        (lambda x: gl.zeros(-1), ValueError, "zero or more"),
        (lambda x: x.to_device("tpu"), ValueError, "'cpu'"),
    ],
)
def test_mistakes_are_explained_alike_eager_and_compiled(mistake, error, message):
    said = set()
    for run in (mistake, gl.jit(mistake)):
        with pytest.raises(error, match=message) as caught:
            run(gl.ones((2, 3)))
        said.add(str(caught.value))
    assert len(said) == 1


def test_tree_map_matches_dicts_by_key_and_modules_by_parameter():
    assert gl.tree.map(lambda a, b: a - b, {"x": [5], "y": 7}, {"y": 1, "x": (2,)}) == {"x": [3], "y": 6}
    model = nn.Linear(2, 1)
    moved = gl.tree.map(lambda p, g: p + g, model, {"bias": 1, "weight": 2})
    assert_close(moved(gl.ones(2)) - model(gl.ones(2)), [5])
    assert [leaf.shape for leaf in gl.tree.leaves((model, None))] == [(1, 2), (1,)]
    with pytest.raises(ValueError, match="same structure"):
        gl.tree.map(max, [1, 2], [1])


@pytest.mark.parametrize("dtype", [gl.float32, gl.float64])
def test_random_numbers_have_their_distributions(dtype, mode):
    count = 200_000

    def draw():
        random = gl.random
        return (
            random.uniform(count, 1, 3, dtype),
            random.normal(count, 1, 2, dtype),
            random.bernoulli(count, 0.2),
            random.randint(count, -2, 3),
        )

    uniform, normal, coins, dice = map(np.asarray, mode(draw)())
    assert (uniform.dtype, normal.dtype, coins.dtype, dice.dtype) == (dtype, dtype, bool, np.int64)
    shares = [
        (uniform < 1.5).mean(),
        (normal < 1).mean(),
        (abs(normal - 1) < 2).mean(),
        (normal > 5).mean(),
        coins.mean(),
    ]
    np.testing.assert_allclose(
        [*shares, *np.bincount(dice + 2) / count], [0.25, 0.5, 0.6827, 0.0228, *[0.2] * 6], atol=0.004
    )
    assert abs(np.corrcoef(uniform[1:], uniform[:-1])[0, 1]) < 0.01


def test_elements_with_parameters_of_their_own_are_drawn_apart(mode):
    def draw(half):
        random = gl.random
        return random.bernoulli(p=half), random.normal((), half), random.uniform(2, half[:, None], 1.5)

    coins, normal, uniform = map(np.asarray, mode(draw)(gl.full(50_000, 0.5)))
    assert (coins.shape, normal.shape, uniform.shape) == ((50_000,), (50_000,), (50_000, 2))
    np.testing.assert_allclose([coins.std(), normal.std(), uniform.std()], [0.5, 1, 12**-0.5], rtol=0.02)


def test_categorical_draws_follow_the_softmax(mode):
    logits = np.array([[0, np.log(3), -np.inf], [5, 5, 5]], np.float32)
    draws = np.asarray(mode(gl.random.categorical)((60_000, 2), logits))
    shares = [np.bincount(column, minlength=3) / len(column) for column in draws.T]
    np.testing.assert_allclose(shares, [[0.25, 0.75, 0], [1 / 3] * 3], rtol=0.03)


def test_the_random_state_can_be_saved_and_restored():
    state, order = gl.random.get_state(), gl.random.permutation(50).tolist()
    assert sorted(order) == list(range(50)) != order
    gl.random.set_state(state)
    assert gl.random.permutation(gl.arange(50)).tolist() == order


def test_importing_loads_neither_the_compiler_nor_the_terminal_libraries():
    script = "import sys, gradloom; print({'llvmlite', 'rich', 'typer', 'torch'} & set(sys.modules))"
    assert run_python(script) == "set()\n"
