"""`vmap`, `custom_vjp` and `checkpoint`, alone and in any order with the others."""

import copy
import itertools
import tracemalloc

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom import nn
from harness import assert_close, plan_of


def test_vmap_takes_axes_nested_like_its_arguments_and_results(mode, rng):
    def function(tree, shared, *, extra):
        return {"sum": tree["a"] + tree["b"][0] * shared + extra, "shared": shared * 2, "name": "x"}, 1.5

    a, b, extra = rng.normal(size=(3, 4)), rng.normal(size=(4, 3)), rng.normal(size=4)
    mapped = gl.vmap(function, ({"a": -1, "b": 0}, None), ({"sum": 1, "shared": None, "name": None}, 0))
    found, number = mode(mapped)({"a": a, "b": [b]}, gl.asarray(2.0), extra=extra)
    assert_close(found["sum"], a + 2 * b.T + extra, 1e-14)
    assert (found["shared"].item(), found["name"], number.tolist()) == (4, "x", [1.5] * 4)


def test_vmap_nests_and_takes_an_empty_batch(mode, rng):
    a, b = rng.normal(size=(3, 5)), rng.normal(size=(4, 5))
    table = mode(gl.vmap(lambda row: gl.vmap(lambda other: gl.sort(row - other)[1])(b)))
    assert_close(table(a), np.sort(a[:, None] - b)[..., 1], 0)
    assert table(a[:0]).shape == (0, 4)


def test_per_sample_gradients_match_pytorch(mode, rng):
    def build(lib):
        return lib.Sequential(
            lib.Conv2d(2, 4, 3, 2, 1), lib.GroupNorm(2, 4), lib.MaxPool2d(2), lib.Flatten(), lib.Linear(16, 3)
        )

    ours, theirs = build(nn).astype(gl.float64), build(torch.nn).double()
    ours.load_state_dict(theirs.state_dict())
    x, y = rng.normal(size=(5, 1, 2, 8, 8)), rng.integers(3, size=(5, 1))
    found = mode(gl.vmap(gl.grad(lambda m, x, y: nn.cross_entropy(m(x), y)), (None, 0, 0)))(ours, x, y)
    for row in range(5):
        loss = torch.nn.functional.cross_entropy(theirs(torch.tensor(x[row])), torch.tensor(y[row]))
        for name, expected in zip(found, torch.autograd.grad(loss, theirs.parameters()), strict=True):
            np.testing.assert_allclose(found[name][row], expected, atol=1e-12)


def test_vmap_runs_an_ensemble_of_modules(mode):
    members, x = [nn.Linear(3, 2) for _ in range(4)], gl.random.normal(3)
    ensemble = nn.stack_modules(members)
    value, gradient = mode(gl.value_and_grad(lambda m: gl.vmap(lambda one: one(x))(m).sum()))(ensemble)
    assert_close(value, sum(member(x).sum() for member in members))
    assert_close(gradient["weight"], np.broadcast_to(x, (4, 2, 3)))


def test_each_member_of_an_ensemble_has_its_own_buffers(mode):
    members = [nn.BatchNorm1d(1, momentum=0.5) for _ in range(2)]
    members[1].running_mean, x = [10.0], gl.asarray([[1.0], [3]])
    ensemble = nn.stack_modules(members)
    mode(gl.vmap(lambda one: one(x)))(ensemble)
    assert ensemble.running_mean.tolist() == [[1], [6]]
    with pytest.raises(ValueError, match="stack_modules"):
        gl.vmap(lambda one: one(x))(gl.tree.map(lambda *weights: gl.stack(weights), *members))


@pytest.mark.parametrize("transform", [gl.checkpoint, gl.vmap, gl.jit])
def test_a_transformed_module_is_still_a_member(transform, mode):
    model = nn.Sequential(transform(nn.Sequential(nn.Linear(2, 1), nn.Dropout()))).eval()
    twin = copy.deepcopy(model)
    twin.parameters()["0.0.bias"][...] += 1
    assert_close(twin(gl.ones((3, 2))) - model(gl.ones((3, 2))), np.ones((3, 1)))
    assert mode(gl.grad(lambda m: m(gl.ones((3, 2))).sum()))(model)["0.0.weight"].tolist() == [[3, 3]]


def test_jit_can_return_a_new_module():
    model, double = nn.Linear(2, 1), gl.jit(lambda m: gl.tree.map(lambda p: p * 2, m))
    first, second = double(model), double(model)
    first.weight[...] = 0
    assert_close(second.weight, model.weight * 2)


def test_vmap_writes_its_mapped_arguments_and_what_all_examples_agree_on(mode):
    x, calls = gl.zeros((2, 3)), gl.zeros(())

    def change(column, value):
        column[1] = value
        calls[...] += 1

    mode(gl.vmap(change, (1, 0)))(x, gl.arange(3))
    assert (x.tolist(), calls.item()) == ([[0, 0, 0], [0, 1, 2]], 1)


def test_each_example_draws_its_own_numbers_alike_in_both_modes():
    draw, runs = gl.vmap(gl.vmap(lambda x: x + gl.random.uniform(5))), []
    for run in (draw, gl.jit(draw)):
        gl.seed(1)
        runs.append([run(gl.zeros((2, 3))).tolist() for _ in range(2)])
    assert runs[0] == runs[1]
    assert len(np.unique(runs[0])) == 60


def test_python_may_look_at_what_vmap_does_not_map():
    flag = gl.asarray(2.0)
    assert gl.vmap(lambda x: x if flag * 2 > 3 else -x)(gl.ones(2)).tolist() == [1, 1]
    with pytest.raises(gl.TracingError, match="differs between the examples"):
        gl.vmap(lambda x: x if x > 3 else -x)(gl.ones(2))


@gl.custom_vjp
def scaled_sine(x, scale):
    return gl.sin(x) * scale


scaled_sine.defvjp(
    lambda x, scale: (scaled_sine(x, scale), {"x": x, "scale": scale, "text": "kept"}),
    lambda kept, c: (c * gl.cos(kept["x"]) * kept["scale"], (c * gl.sin(kept["x"])).sum()),
)


def reverse_jacobian(function):
    def jacobian(x):
        y, pullback = gl.vjp(function, x)
        rows = gl.vmap(pullback)(gl.eye(y.size, dtype=y.dtype).reshape(-1, *y.shape))[0]
        return rows.reshape(*y.shape, len(x))

    return jacobian


def forward_jacobian(function):
    return lambda x: gl.vmap(lambda v: gl.jvp(function, (x,), (v,))[1], out_axes=-1)(
        gl.eye(len(x), dtype=x.dtype)
    )


WRAPPERS = {
    "plain": lambda f: f,
    "checkpoint": gl.checkpoint,
    "vmap": lambda f: lambda x: gl.vmap(f)(gl.stack([x, x * 2]))[0],
    "vmap of checkpoint": lambda f: WRAPPERS["vmap"](gl.checkpoint(f)),
    "checkpoint of vmap": lambda f: gl.checkpoint(WRAPPERS["vmap"](gl.checkpoint(f))),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_hessians_in_every_order(wrapper, mode, rng):
    x, matrix = rng.normal(size=3), rng.normal(size=(4, 3))
    function = WRAPPERS[wrapper](lambda x: (scaled_sine(matrix @ x, x[0]) ** 2).sum())
    expected = torch.autograd.functional.hessian(
        lambda x: ((torch.sin(torch.tensor(matrix) @ x) * x[0]) ** 2).sum(), torch.tensor(x)
    )
    orders = itertools.product((reverse_jacobian, forward_jacobian), repeat=2)
    for hessian in mode(lambda x, orders: [outer(inner(function))(x) for outer, inner in orders])(
        x, list(orders)
    ):
        assert_close(hessian, expected.numpy(), 1e-12)


def test_a_custom_rule_replaces_the_true_gradient(mode):
    limit = gl.custom_vjp(lambda bound, x, label=None: x, nondiff_argnums=0)
    limit.defvjp(lambda bound, x, label: (x, None), lambda bound, _, c: (c.clip(-bound, bound), None))
    slope = gl.grad(lambda x: (limit(3, x=x) ** 2).sum())
    mapped = gl.grad(lambda x: (gl.vmap(limit, (None, 0))(3, x) ** 2).sum())
    for run in (slope, gl.vmap(slope), mapped):
        assert mode(run)(gl.asarray([1.0, 5])).tolist() == [2, 3]


def test_outside_jit_a_custom_rule_may_use_numpy_and_python_loops():
    @gl.custom_vjp
    def root(x):
        return gl.asarray(np.cbrt(x))

    root.defvjp(lambda x: (root(x), np.cbrt(x)), lambda y, c: (c / (3 * y * y) if c > 0 else c,))
    assert gl.grad(root)(gl.asarray(8.0)).item() == pytest.approx(1 / 12)


def test_a_custom_rule_takes_a_module(mode):
    apply = gl.custom_vjp(lambda model, x: model(x))
    apply.defvjp(
        lambda model, x: (model(x), x), lambda x, c: ({"bias": None, "weight": 7 * c[:, None] * x}, None)
    )
    gradient = mode(gl.grad(lambda model: apply(model, gl.ones(2)).sum()))(nn.Linear(2, 1))
    assert gl.tree.map(gl.Tensor.tolist, gradient) == {"weight": [[7, 7]], "bias": [0]}


def with_rule(function, backward):
    wrapped = gl.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), backward)
    return wrapped


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: gl.vmap(gl.add)(x, x[0]), ValueError, r"one size, got \[2, 3\]"),
        (lambda x: gl.vmap(gl.add)(x, 1), ValueError, "in_axes=None"),
        (lambda x: gl.vmap(gl.add, (0, 0, 0))(x, x), ValueError, "in_axes: expected"),
        (lambda x: gl.vmap(gl.sin, 2)(x), IndexError, "vmap: expected an axis"),
        (lambda x: gl.vmap(gl.sin, out_axes=None)(x), ValueError, "same for all"),
        (lambda x: gl.vmap(nn.BatchNorm1d(1))(x[..., None]), ValueError, r"eval\(\)"),
        (lambda x: gl.vmap(lambda row, i: row[i])(x, gl.asarray([0, 3])), IndexError, "index 3"),
        (lambda x: gl.vjp(gl.custom_vjp(gl.sin), x), NotImplementedError, "defvjp"),
        (lambda x: gl.vjp(with_rule(gl.sin, lambda _, c: c), x)[1](x), TypeError, "a tuple of 1"),
        (lambda x: gl.vjp(with_rule(gl.sin, lambda _, c: (c[0],)), x)[1](x), ValueError, r"shape \(2, 3\)"),
        (
            lambda x: gl.vjp(lambda w: with_rule(lambda y: y * w, lambda _, c: (c,))(w), x)[1](x),
            NotImplementedError,
            "reads a differentiated tensor",
        ),
    ],
)
def test_mistakes_are_explained(mistake, error, message, mode):
    with pytest.raises(error, match=message):
        mode(mistake)(gl.ones((2, 3)))


def test_checkpoint_draws_the_same_numbers_writes_once_and_prints_once(mode, capsys):
    def run(wrap):
        gl.seed(3)
        model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Tanh()).astype(gl.float64)

        def forward(x):
            gl.debug.print("once")
            x += 1
            return model(x)

        x = gl.random.normal((5, 4))
        result = mode(gl.value_and_grad(lambda _, x: (wrap(wrap(forward))(x) ** 3).sum()))(model, x)
        return gl.tree.leaves([result, model.state_dict(), x, gl.random.get_state()])

    for ours, expected in zip(run(gl.checkpoint), run(lambda function: function), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-12)
    assert capsys.readouterr().out == "once\n" * 2


def test_outside_jit_checkpoint_follows_python_control_flow():
    halve = gl.checkpoint(lambda x: halve(x / 2) if x > 1 else x)
    assert gl.grad(halve)(5.0).item() == 1 / 8


def test_checkpoint_saves_memory_in_both_modes():
    weight, x = gl.random.normal((32, 32)) / 6, gl.random.normal((2000, 32))

    def gradient(wrap):
        def block(x):
            for _ in range(8):
                x = gl.tanh(x @ weight)
            return x

        def deep(x):
            for _ in range(8):
                x = wrap(block)(x)
            return x.sum()

        return gl.grad(deep)

    def eager_peak(function):
        tracemalloc.start()
        try:
            function(x)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    for measure in (eager_peak, lambda function: plan_of(function, x).arena_bytes):
        assert measure(gradient(gl.checkpoint)) < measure(gradient(lambda function: function)) / 3
