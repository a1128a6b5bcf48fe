"""Attention by blocks, against PyTorch in float64."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn
from harness import assert_close, check_batching, check_op, plan_of


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def operands(heads, queries, keys, depth, width, groups=None):
    shared = heads if groups is None else groups
    return [
        normal(*heads, queries, depth),
        normal(*shared, keys, depth, seed=1),
        normal(*shared, keys, width, seed=2),
    ]


def compare(ours, theirs, arrays, dtype=np.float32, jit=gl.jit):
    """The result and all gradients."""
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    result = theirs(*inputs)
    cotangent = normal(*result.shape, seed=3)
    expected = [result.detach(), *torch.autograd.grad(result, inputs, torch.tensor(cotangent))]
    found = jit(with_gradients(ours))(*(gl.asarray(x, dtype) for x in (cotangent, *arrays)))
    for x, y in zip(found, expected, strict=True):
        assert_close(x, y.numpy(), 2e-5 if dtype == np.float32 else 1e-11)


def with_gradients(function):
    def both(cotangent, *inputs):
        result, pullback = gl.vjp(function, *inputs)
        return result, *pullback(cotangent)

    return both


def both_libraries(mask=None, **options):
    def ours(q, k, v, bias=mask):
        return nn.scaled_dot_product_attention(q, k, v, bias, **options)

    their_mask = None if mask is None else torch.tensor(mask)

    def theirs(q, k, v, bias=their_mask):
        return F.scaled_dot_product_attention(q, k, v, bias, **options)

    return ours, theirs


def kernels(function, *args):
    return [node.primitive.name for kernel in plan_of(function, *args).kernels for node in kernel.nodes]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "sizes", [((2, 3), 64, 64, 32, 32), ((1,), 300, 333, 20, 7), ((2,), 277, 50, 5, 70), ((), 9, 1, 1, 1)]
)
def test_any_lengths_and_widths(sizes, causal, target):
    compare(*both_libraries(is_causal=causal), operands(*sizes), np.float64 if sizes[1] % 2 else np.float32)


def test_the_widest_heads_fit_and_wider_ones_are_products():
    for width, has_kernel in ((256, True), (260, False)):
        arrays = operands((1,), 300, 70, width, width)
        compare(*both_libraries(), arrays, np.float64)
        assert ("attention" in kernels(nn.scaled_dot_product_attention, *arrays)) == has_kernel


@pytest.mark.parametrize("shape", [(70,), (2, 1, 1, 70), (41, 70), (2, 3, 41, 70), (41, 1)])
def test_masks_and_biases_broadcast(shape, target):
    arrays, padded = operands((2, 3), 41, 70, 16, 24), (1,) * (2 - len(shape)) + shape
    flags = normal(*shape) > -0.5
    compare(both_libraries(flags)[0], both_libraries(flags.reshape(padded))[1], arrays)
    if shape[-1] > 1:  # or else its gradient is only rounding
        compare(*both_libraries(), [*arrays, normal(*padded)])


def test_a_learnt_bias_under_a_causal_mask():
    hidden = torch.triu(torch.full((90, 90), -math.inf), 1)
    compare(
        both_libraries(is_causal=True)[0],
        lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias + hidden),
        [*operands((2,), 90, 90, 8, 8), normal(90, 90)],
    )


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_groups_of_heads_share_keys(groups, mode):
    arrays = operands((1, 6), 140, 140, 16, 16, (1, groups))
    compare(*both_libraries(is_causal=True, enable_gqa=True), arrays, jit=mode)
    compare(*both_libraries(enable_gqa=True, scale=0.3), [*arrays, normal(6, 1, 140)], jit=mode)
    with pytest.raises(ValueError, match="divides the query's"):
        nn.scaled_dot_product_attention(*operands((6,), 9, 9, 4, 4, (4,)), enable_gqa=True)


def test_scores_far_from_zero_and_rows_that_see_nothing():
    q, k, v = operands((), 40, 200, 8, 8)
    bias = np.zeros((40, 200))
    bias[0], bias[1, :150], bias[2, :150], bias[3, 150:], bias[4] = -np.inf, -np.inf, -1e4, -1e4, -1e5
    bias[1, 150:] = -1e4
    compare(*both_libraries(bias), [q * 30, k, v], np.float64)


def test_nan_reaches_only_the_queries_that_see_it():
    q, k, v = operands((), 40, 40, 8, 8)
    k[30] = np.nan
    found = gl.jit(lambda *x: nn.scaled_dot_product_attention(*x, is_causal=True))(q, k, v)
    assert np.isnan(found.numpy()).any(1).tolist() == [False] * 30 + [True] * 10


def test_dropout_draws_what_the_function_would(target):
    def spelled(q, k, v):
        return nn.dropout(nn.softmax(q @ k.mT / 4), 0.3) @ v

    outcomes, arrays = [], [normal(2, 3, 45, 9), *operands((2, 3), 45, 70, 16, 9)]
    for run in (with_gradients(spelled), gl.jit(with_gradients(both_libraries(dropout_p=0.3)[0]))):
        gl.seed(1)
        outcomes.append([*run(*map(gl.asarray, arrays)), gl.random.get_state()])
    for expected, found in zip(*outcomes, strict=True):
        assert_close(found, expected, 1e-11)


def test_one_compilation_serves_all_lengths(target):
    ours, theirs = both_libraries(is_causal=True)
    compiled = gl.jit(with_gradients(ours), dynamic=True)
    for batch, queries, keys in ((3, 40, 70), (2, 5, 9), (5, 300, 33), (2, 64, 260)):
        arrays = [
            x.transpose(0, 2, 1).reshape(batch, -1, 16) for x in operands((batch,), queries, keys, 16, 16)
        ]
        compare(ours, theirs, arrays, jit=lambda _: compiled)
    assert compiled.compilations == 1


def test_forward_mode_batching_and_second_derivatives():
    def slope(cotangent, *x):
        return sum(part.sum(-2) for part in with_gradients(ours)(cotangent, *x)[1:4])

    def expected_slope(cotangent, *x):
        inputs = [torch.tensor(array, requires_grad=True) for array in x]
        return sum(
            p.sum(-2) for p in torch.autograd.grad(theirs(*inputs), inputs[:3], torch.tensor(cotangent))
        ).numpy()

    (ours, theirs), arrays = both_libraries(), [*operands((2,), 11, 13, 4, 4), normal(11, 13)]
    check_op(slope, expected_slope, [normal(2, 11, 4, seed=4), *arrays])
    check_batching(ours, lambda *x: theirs(*map(torch.tensor, x)).numpy(), arrays)
    tangents = [normal(*x.shape, seed=5) for x in arrays]
    found = gl.jit(lambda x, t: gl.jvp(ours, x, t)[1])(tuple(arrays), tuple(tangents))
    assert_close(found, gl.jvp(ours, tuple(arrays), tuple(tangents))[1], 1e-11)


SHOWN = np.tril(np.ones((33, 33), bool), -1)  # the first query sees nothing
SPELLINGS = {
    "plain": lambda m, softmax, q, k, v, b: softmax(q @ k.swapaxes(-1, -2), -1) @ v + b.sum(),
    "scaled": lambda m, softmax, q, k, v, b: softmax(b + 0.5 * (q @ k.swapaxes(-1, -2)) / 3, -1) @ v,
    "learnt scale": lambda m, softmax, q, k, v, b: softmax(q @ k.swapaxes(-1, -2) * b[0, 0], -1) @ v,
    "filled": lambda m, softmax, q, k, v, b: (
        softmax(m.where(m.asarray(SHOWN), q @ k.swapaxes(-1, -2) / 3, -1e4) + b, -1) @ v
    ),
    "hidden": lambda m, softmax, q, k, v, b: (
        softmax(m.where(m.asarray(SHOWN), -math.inf, q @ k.swapaxes(-1, -2)) + b, -1) @ v
    ),
    "einsum": lambda m, softmax, q, k, v, b: m.einsum(
        "bqk,kbd->qbd", softmax(m.einsum("bqd,kd->bqk", q, k[0]) + b, -1), v.swapaxes(0, 1)
    ),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_attention_that_is_spelled_out(name):
    def ours(*x):
        return SPELLINGS[name](gl, nn.softmax, *x)

    arrays = [*operands((2,), 33, 33, 8, 6), normal(33, 33)]
    compare(ours, lambda *x: SPELLINGS[name](torch, F.softmax, *x), arrays, np.float64)
    names = kernels(gl.grad(lambda *x: ours(*x).sum(), (0, 1, 2)), *arrays)
    assert {"attention", "attention_gradient"} <= set(names) and "exp" not in names


def test_a_gradient_in_the_weights_alone_is_not_lost():
    def slope(q, k, v):
        weights = nn.softmax(q @ k.mT)
        return gl.grad(lambda weights: (weights @ v).sum())(weights)

    q, k, v = operands((), 20, 20, 4, 4)
    assert_close(gl.jit(slope)(q, k, v), np.tile(v.sum(1), (20, 1)))


def test_softmax_of_nothing_stays_nan():
    q, k, v = operands((), 33, 33, 4, 4)
    found = gl.jit(lambda q, k, v: nn.softmax(gl.where(SHOWN, q @ k.mT, -math.inf)) @ v)(q, k, v)
    assert np.isnan(found.numpy()).any(1).tolist() == [True] + [False] * 32


def test_memory_is_linear_in_the_length():
    layer = nn.TransformerEncoderLayer(32, 2, 32, batch_first=True)
    gradient = gl.grad(lambda layer, x: layer(x, is_causal=True).sum())
    short, long = (plan_of(gradient, layer, gl.zeros((1, n, 32))).arena_bytes for n in (1024, 4096))
    assert long <= 4.1 * short
