"""What the passes achieve: fusion, layouts, updates in place and the reuse of memory."""

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.compiler.simplify import simplify
from gradloom.ir import Kind, Layout
from gradloom.transforms.jit.arguments import Arguments
from gradloom.transforms.jit.variant import Variant
from harness import assert_close, plan_of


def names(kernel):
    return [node.primitive.name for node in kernel.nodes]


def test_reshape_is_a_view_exactly_where_numpys_is(rng):
    for _ in range(300):
        base = np.arange(120).reshape(2, 3, 4, 5)
        view = base[tuple(slice(None, None, rng.choice([1, 1, 1, 2, -1, 9])) for _ in range(4))]
        view = view.transpose(rng.permutation(4)) if rng.random() < 0.4 else view
        first = rng.choice([n for n in range(1, view.size + 1) if view.size % n == 0])
        reshaped = view.reshape(first, 1, -1)
        expected = Layout.of(reshaped) if np.shares_memory(reshaped, base) else None
        assert Layout.of(view).reshape(reshaped.shape) == expected


def test_simplifying_removes_repeated_dead_and_empty_work():
    def function(x):
        gl.exp(x)
        return gl.tanh(x.T.T * 1) + gl.tanh(x.reshape(-1).reshape(x.shape).copy())

    x = np.arange(6.0).reshape(2, 3)
    graph = simplify(Variant(function, Arguments((x,), {})).graph)
    assert str(graph).splitlines() == [
        "graph(%0: float64[2, 3]):",
        "  %1: float64[2, 3] = tanh(%0)",
        "  %2: float64[2, 3] = add(%1, %1)",
        "  return %2",
    ]
    assert_close(graph.evaluate(x)[0], 2 * np.tanh(x))


def test_an_elementwise_chain_and_its_reduction_are_one_kernel():
    (kernel,) = plan_of(lambda x, y: (gl.exp(x.T) * y[::2] + 1).sum(0), gl.ones((5, 7)), gl.ones(10)).kernels
    assert names(kernel) == ["exp", "multiply", "add", "sum"]


@pytest.mark.parametrize("axis", [0, 1, None])
def test_sums_of_related_terms_share_one_kernel(axis, rng):
    def sums(x):
        y = gl.tanh(x)
        return y.sum(axis), (y * x).sum(axis) + (y * y).sum(axis)

    x = rng.normal(size=(1300, 1100))
    assert len(plan_of(sums, x).kernels) == 1
    for ours, expected in zip(gl.jit(sums)(x), sums(x), strict=True):
        assert_close(ours, expected, 1e-12)


def test_bias_and_activation_fuse_onto_a_product():
    model = nn.Sequential(nn.Linear(9, 7), nn.ReLU())
    (kernel,) = plan_of(model, gl.ones((5, 9))).kernels
    assert names(kernel) == ["contract", "add", "less_equal", "where"]


def test_images_stay_channels_last_between_layers():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 3), nn.MaxPool2d(2))
    plan = plan_of(model, gl.ones((2, 3, 14, 14)))
    stored = [
        a for k in plan.kernels for a in k.writes.values() if a.buffer.slot is None and a.layout.shape[0] == 2
    ]
    assert [access.layout.strides[1] for access in stored] == [1] * 4


def test_the_update_is_fused_and_in_place_so_no_weight_gradient_is_stored():
    model = nn.Sequential(nn.Linear(200, 300), nn.ReLU(), nn.Linear(300, 200))
    optimizer = optim.Adam(model)
    plan = plan_of(lambda x: optimizer.step(gl.grad(lambda m: (m(x) ** 2).sum())(model)), gl.ones((4, 200)))
    assert (
        sum(bool(kernel.node_of(Kind.CONTRACT)) and "sqrt" in names(kernel) for kernel in plan.kernels) == 2
    )
    assert plan.arena_bytes < 200 * 300


def test_a_write_through_a_view_copies_no_parent(mode, rng):
    def by_columns(a, b, c):
        for j in range(4):
            column = c[:, j : j + 1]
            column += a @ b[:, j : j + 1]
        c[:, 5] += 1

    a, b, c = (gl.asarray(rng.normal(size=(50, 50))) for _ in range(3))
    expected = np.array(c)
    by_columns(np.asarray(a), np.asarray(b), expected)
    mode(by_columns)(a, b, c)
    assert_close(c, expected, 1e-12)
    assert plan_of(by_columns, a, b, c).arena_bytes <= 4 * 512


def test_a_snapshot_between_two_writes_keeps_its_contents(mode):
    def function(x):
        x[0] = 1
        snapshot = x.copy()
        x[1] = 2
        return snapshot

    x = gl.full(3, 7)
    assert (mode(function)(x).tolist(), x.tolist()) == ([1, 7, 7], [1, 2, 7])


def test_a_large_gradient_of_filters_is_stored_as_computed_and_then_transposed(rng):
    gradient = gl.grad(lambda w, x: (nn.conv2d(x, w, stride=2, padding=1) ** 2).sum())
    w, x = (gl.asarray(rng.random(shape, np.float32)) for shape in ((128, 128, 3, 3), (2, 128, 4, 4)))
    *_, product, transpose = map(names, plan_of(gradient, w, x).kernels)
    assert product[0] == "contract" and transpose == ["arrange"]
    assert_close(gl.jit(gradient)(w, x), gradient(w, x))


@pytest.mark.parametrize("subscripts", ["abk,kc->abc", "ak,kbc->abc", "abk,abkc->abc", "akb,ck->abc"])
@pytest.mark.parametrize("indexed_axes", [1, 2])
@pytest.mark.parametrize("sizes", [(8, 5, 3, 5), (2, 3, 40, 200)])
def test_a_lookup_that_is_fused_onto_a_product_reads_its_own_rows(subscripts, indexed_axes, sizes, rng):
    extents, shape = dict(zip("abck", sizes, strict=True)), sizes[:3]
    a, b = (rng.normal(size=[extents[x] for x in own]) for own in subscripts[:-5].split(","))
    table, indices = rng.normal(size=(7, *shape[indexed_axes:])), rng.integers(7, size=shape[:indexed_axes])

    def biased(a, b, table, indices, xp=gl):
        return xp.einsum(subscripts, a, b) + table[indices]

    assert_close(gl.jit(biased)(a, b, table, indices), biased(a, b, table, indices, np), 1e-12)


@pytest.mark.parametrize("rows", [1, 8, 30])
def test_a_deep_product_keeps_small_terms_that_follow_a_large_one(rows):
    """As in the gradient of a softmax over a vocabulary."""
    x, weight = np.full((rows, 50_000), 5e-8, np.float32), np.ones((50_000, 128), np.float32)
    x[:, 0] = 1
    np.testing.assert_allclose(gl.jit(gl.matmul)(x, weight), 1 + 49_999 * 5e-8, rtol=1e-4)


def test_dead_buffers_are_reused():
    def layers(x, weight):
        for _ in range(20):
            x = gl.tanh(x @ weight)
        return x

    assert plan_of(layers, gl.ones((64, 32)), gl.ones((32, 32))).arena_bytes == 2 * 64 * 32 * 4


def test_a_very_long_chain_is_cut_into_kernels():
    def chain(x):
        for _ in range(1500):
            x = x + 1
        return x

    assert gl.jit(chain)(gl.zeros(3)).tolist() == [1500] * 3
    assert 10 < len(plan_of(chain, gl.zeros(3)).kernels) < 20


def test_explain_lists_kernels_and_runs_nothing():
    state = gl.zeros((6, 6))
    text = gl.explain(lambda x: state.__iadd__(gl.tanh(x @ x)).sum(), gl.ones((6, 6)))
    assert "contract tanh add" in text
    assert "2 kernels in one native call" in text
    assert not state.any()
