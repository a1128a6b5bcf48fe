"""Branches and loops, against the same code as plain Python."""

import itertools
import os
import tracemalloc

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from gradloom.ir import Kind, types
from gradloom.transforms.jit.arguments import Arguments
from gradloom.transforms.jit.variant import Variant
from harness import assert_close, plan_of, run_python


class Plain:
    """The same four functions, with nothing but Python's own control flow."""

    @staticmethod
    def cond(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)

    @staticmethod
    def switch(index, branches, *operands):
        return branches[min(max(int(index), 0), len(branches) - 1)](*operands)

    @staticmethod
    def while_loop(test, body, state):
        while test(state):
            state = body(state)
        return state

    @staticmethod
    def scan(step, state, xs, reverse=False):
        ys = {}
        for place in range(len(xs))[:: -1 if reverse else 1]:
            state, ys[place] = step(state, xs[place])
        return state, gl.stack([ys[place] for place in range(len(xs))])


def recurrent(flow, x, w, trips):
    def step(h, row):
        h = gl.tanh(h @ w + row[None] @ w.T)
        return h, nn.sigmoid(h @ w + 1)

    last, ys = flow.scan(step, x[:2], x * trips, reverse=True)
    return last.sum() + (ys**2).sum()


def counted(flow, x, w, trips):
    def body(state):
        return {
            "h": gl.tanh(state["h"] @ w + x),
            "i": state["i"] + 1,
            "total": state["total"] + state["h"][0, 0],
        }

    state = flow.while_loop(lambda state: state["i"] < trips, body, {"i": 0, "total": 0.0, "h": x})
    return (state["h"] ** 3).sum() * (1 + state["total"])


def nested(flow, x, w, trips):
    def outer(state):
        count, h = state

        def step(h, row):
            inner = flow.while_loop(
                lambda s: s[0] < count, lambda s: (s[0] + 1, gl.sin(s[1] @ w) * row), (0, h)
            )
            return flow.cond(row[0] > 0, lambda v: v * row, lambda v: gl.cos(v @ w), inner[1]), h

        h, ys = flow.scan(step, h, x)
        return count + 1, h + ys.mean(0)

    return (flow.while_loop(lambda state: state[0] < trips, outer, (0, x[0]))[1] ** 2).sum()


def written(flow, x, w, trips):
    table = x.copy()

    def add_row(i):
        table[i] += gl.sin(table[i - 1] @ w)

    def halve(i):
        table[:, 0] *= w[0, 0]

    def body(i):
        flow.switch(i - 1, [add_row, halve, add_row], i)
        return i + 1

    flow.while_loop(lambda i: i < trips, body, 0)
    return (table**2).sum()


PROGRAMS = [recurrent, counted, nested, written]


@pytest.fixture
def point(rng):
    return gl.asarray(rng.normal(size=(5, 3))), gl.asarray(rng.normal(size=(3, 3)) * 0.7)


def same(ours, expected):
    for actual, reference in zip(gl.tree.leaves(ours), gl.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(actual, reference, rtol=1e-9, atol=1e-11, strict=True)


def bound(program, flow):
    return lambda x, w, trips: program(flow, x, w, trips)


@pytest.mark.parametrize("program", PROGRAMS)
def test_gradients_through_zero_one_and_many_trips(program, point, mode):
    run = mode(gl.value_and_grad(bound(program, gl), (0, 1)))
    for trips in map(gl.asarray, (0, 1, 5)):
        same(run(*point, trips), gl.value_and_grad(bound(program, Plain), (0, 1))(*point, trips))
    assert getattr(run, "compilations", 1) == 1


def forward(function):
    return lambda x, w, trips: gl.jvp(lambda x, w: function(x, w, trips), (x, w), (x * 0.5, w * w))[1]


def backward(function):
    return lambda *args: sum(
        (g * gl.sin(x)).sum() for g, x in zip(gl.grad(function, (0, 1))(*args), args, strict=False)
    )


def mapped(function):
    def run(x, w, trips):
        return gl.vmap(function, (0, None, 0))(gl.stack([x, -x]), w, gl.stack([trips, trips - 2])).prod()

    return run


def looped(function):
    return lambda x, w, trips: function(x, w, trips) * function(-x, w, trips - 2)


TRANSFORMS = {"jvp": (forward, forward), "grad": (backward, backward), "vmap": (mapped, looped)}
ORDERS = [order for depth in (1, 2, 3) for order in itertools.product(TRANSFORMS, repeat=depth)]


@pytest.mark.parametrize(
    ("program", "order"),
    [
        pytest.param(
            p,
            order,
            id=f"{p.__name__}-{'-'.join(order)}",
            marks=[pytest.mark.slow] * (len(order) > 1 + (p is counted)),
        )
        for p in PROGRAMS
        for order in ORDERS
        if len(order) < 3 or p is counted
    ],
)
def test_transforms_in_any_order(program, order, point):
    ours, plain = bound(program, gl), bound(program, Plain)
    for name in order:
        ours, plain = TRANSFORMS[name][0](ours), TRANSFORMS[name][1](plain)
    for run in (ours, gl.jit(ours)):
        same(run(*point, gl.asarray(3)), plain(*point, gl.asarray(3)))


def test_the_graph_shows_both_branches_as_scopes_of_one_node(mode):
    def function(x):
        return gl.cond(x.sum() == 1, lambda x: x - 5, lambda x: x + 5, x)

    x = gl.ones((2, 2))
    assert mode(function)(x).tolist() == [[6, 6], [6, 6]]
    lines = str(Variant(function, Arguments((x,), {})).graph).splitlines()
    (place,) = [number for number, line in enumerate(lines) if "= cond(" in line]
    assert [line.split("(")[0] for line in lines if "branches" in line] == [
        "    branches[0]",
        "    branches[1]",
    ]
    scopes = "\n".join(lines[place + 1 : -1]).split("branches[1]")
    assert (
        ["add(" in scope for scope in scopes]
        == [True, False]
        == ["subtract(" not in scope for scope in scopes]
    )
    assert "cond\n      branch 0:" in gl.explain(function, x)


def test_only_the_chosen_branch_runs(mode, capsys):
    table, visits = gl.arange(3), gl.zeros(2, gl.int64)

    def look_up(i):
        gl.debug.print("at {}", i)
        visits[0] += 1
        return table[i]

    def give_up(i):
        visits[1] += 1
        return -1

    run = mode(lambda i: gl.cond(i < 3, look_up, give_up, i))
    assert [run(gl.asarray(i)).item() for i in (2, 9, 7)] == [2, -1, -1]
    assert (visits.tolist(), capsys.readouterr().out) == ([1, 2], "at 2\n")


def test_under_vmap_an_example_meets_no_error_of_a_branch_that_it_does_not_take(mode):
    table = gl.arange(3.0)
    guarded = gl.vmap(lambda i: gl.cond(i < 3, lambda: table[i], lambda: -1))
    assert [mode(guarded)(gl.asarray(i)).tolist() for i in ([9, 1], [9, 9])] == [[-1, 1], [-1, -1]]
    total = gl.vmap(
        lambda i: gl.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + table[s[0]]), (i, 0), 3)[1]
    )
    assert mode(total)(gl.asarray([0, 2, 3])).tolist() == [3, 2, 0]


def test_draws_are_fresh_on_each_trip_and_the_gradient_sees_the_same():
    def noisy(w):
        def body(state):
            return state[0] + 1, state[1] + nn.dropout(w * gl.random.normal(4))

        drawn = gl.scan(
            lambda _, x: (None, gl.while_loop(lambda s: s[0] < 2, body, (0, x))[1]), None, gl.zeros((3, 4))
        )[1]
        return drawn.sum(), drawn

    runs = []
    for run in (gl.grad(noisy, has_aux=True), gl.jit(gl.grad(noisy, has_aux=True))):
        gl.seed(5)
        gradient, drawn = run(gl.ones(4))
        assert_close(gradient, drawn.sum(0))
        runs.append([drawn, gl.random.get_state()])
    assert len({tuple(row) for row in runs[0][0].tolist()}) == 3
    for eager, compiled in zip(*runs, strict=True):
        assert_close(compiled, eager)


def test_a_whole_training_loop_compiles_with_its_buffers_and_optimiser(rng):
    x, runs = gl.asarray(rng.normal(size=(6, 8, 3))), []
    for wrap in (lambda function: function, gl.jit):
        gl.seed(0)
        model = nn.Sequential(
            nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1)
        ).astype(gl.float64)
        optimizer = optim.Adam(model)

        def step(_, batch, model=model, optimizer=optimizer):
            value, grads = gl.value_and_grad(lambda m: (m(batch) ** 2).mean())(model)
            optimizer.step(grads)
            return None, value

        runs.append([wrap(lambda step=step: gl.scan(step, None, x)[1])(), model.state_dict()])
    same(*runs)


def test_a_module_can_be_the_carry(mode):
    def step(model, x):
        model(x)
        return gl.tree.map(lambda p: p * 2, model), None

    model = nn.BatchNorm1d(1)
    last, _ = mode(lambda: gl.scan(step, model, gl.ones((3, 2, 1))))()
    assert (last.weight.item(), last.num_batches_tracked.item(), model.num_batches_tracked.item()) == (
        8,
        3,
        0,
    )


def test_the_carry_is_the_loops_own_and_python_numbers_take_its_dtype(mode):
    start, one = gl.zeros(2), gl.ones((), gl.float64)

    def step(state, _):
        vector, total = state
        vector += 1
        return (vector, total + one), vector

    (_, total), ys = mode(lambda: gl.scan(step, (start, 0), length=2))()
    assert (start.tolist(), ys.tolist(), total.dtype) == ([0, 0], [[1, 1], [2, 2]], gl.float64)
    (_, total), ys = mode(lambda: gl.scan(step, (start, 0), length=0))()
    assert (ys.shape, total.dtype) == ((0, 2), gl.float64)
    assert mode(lambda: gl.while_loop(lambda x: x < 0, lambda x: x + one, 0.1))().item() == 0.1
    assert mode(lambda: gl.cond(True, lambda: 0, lambda: one))().dtype == gl.float64


@pytest.mark.parametrize("start", [0, 0.0, 0.1, -1e300])
@pytest.mark.parametrize("steps", [1, 3])
def test_a_python_number_loses_nothing_before_it_meets_its_dtype(start, steps, mode):
    last, ys = mode(lambda xs: gl.scan(lambda c, x: (c + x, c), start, xs))(np.zeros(steps))
    assert (last.item(), ys.tolist(), ys.dtype) == (start, [start] * steps, gl.float64)
    assert mode(lambda x: gl.while_loop(lambda c: c < 1, lambda c: abs(c) + x, start))(
        np.ones(())
    ).item() == 1 + abs(start)


def test_under_vmap_a_branch_that_is_not_taken_brings_no_nan_into_a_product(mode):
    def total(w, rows):
        return gl.vmap(lambda a: gl.cond(a[0] > 0, lambda: gl.log(a) @ w, lambda: a @ w))(rows).sum()

    assert_close(mode(gl.grad(total))(gl.ones((1, 1)), gl.asarray([[2.0], [-1]])), [[np.log(2) - 1]])


def test_forward_mode_goes_through_a_solver_in_a_custom_rule_and_refuses_a_clip(mode):
    def slope(rule):
        half = gl.custom_vjp(lambda a: a / 2)
        half.defvjp(lambda a: (half(a), None), lambda _, g: (rule(g),))
        return mode(lambda a: gl.jvp(half, (a,), (a,))[1])(gl.ones(2))

    def solve(g):
        return gl.while_loop(lambda u: abs(2 * u - g).max() > 1e-6, lambda u: u + (g - 2 * u) / 4, g * 0)

    assert_close(slope(solve), [0.5, 0.5])
    with pytest.raises(ValueError, match="linear in the cotangent"):
        slope(lambda g: g.clip(-0.1, 0.1))


def test_an_eager_gradient_keeps_no_partial_cotangents():
    weight = gl.ones((256, 256)) / 256
    tracemalloc.start()
    try:
        gl.grad(lambda w: gl.scan(lambda h, _: (gl.tanh(h @ w), None), w[0], length=50)[0].sum())(weight)
        assert tracemalloc.get_traced_memory()[1] < 12 * weight.size * 4
    finally:
        tracemalloc.stop()


def test_filling_a_carried_buffer_costs_a_row_on_each_trip_and_so_does_its_gradient():
    def filled(h):
        def put(table, i, h):
            table[i] = h
            return table

        def body(state):
            i, h, table = state
            return i + 1, gl.sin(h), gl.cond(i % 2 == 0, put, lambda table, *_: table, table, i, h)

        return gl.while_loop(lambda state: state[0] < 1000, body, (0, h, gl.zeros((1000, 4))))[2].sum()

    _, *inner = plan_of(gl.value_and_grad(filled), gl.ones(4)).with_nested()
    assert max(np.prod(kernel.domain) for plan in inner for kernel in plan.kernels) <= 4


def test_branches_may_write_overlapping_views(mode):
    whole = gl.zeros(3)
    left, right = whole[:2], whole[1:]
    run = mode(lambda flag: gl.cond(flag, lambda: left.__iadd__(1).sum(), lambda: right.__iadd__(10).sum()))
    assert [run(gl.asarray(flag)).item() for flag in (True, False)] == [2, 21]
    assert whole.tolist() == [1, 11, 10]


def test_custom_rules_and_checkpoints_work_in_loops(mode, point):
    x, w = point
    doubled = gl.custom_vjp(lambda h: h)
    doubled.defvjp(lambda h: (h, None), lambda _, c: (2 * c * x[0],))

    def run(flow, w):
        layer = gl.checkpoint(lambda h: gl.tanh(doubled(h) @ w))
        h = flow.scan(lambda h, row: (layer(h + row), h), x[0], x)[0]
        return flow.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, layer(s[1])), (0, h))[1].sum()

    same(mode(gl.grad(run, 1))(gl, w), gl.grad(run, 1)(Plain, w))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (
            lambda x: gl.scan(lambda c, _: ({"h": (x, x[:1])}, None), {"h": (x, x)}, length=2),
            TypeError,
            r"scan: the initial carry is float32\[2\] at component 'h.1', but .* is float32\[1\]",
        ),
        (
            lambda x: gl.while_loop(lambda c: c[0] < 0, lambda c: c.astype(gl.int8), x),
            TypeError,
            r"while_loop: .* is float32\[2\], but .* is int8\[2\]",
        ),
        (
            lambda x: gl.cond(x[0] > 0, lambda: (x, x), lambda: (x, x > 0)),
            TypeError,
            r"if_false is bool\[2\] at component '1', but the result of if_true is float32\[2\]",
        ),
        (lambda x: gl.switch(0, [lambda: x, lambda: [x]]), TypeError, "nested alike"),
        (lambda x: gl.cond(x > 0, abs, abs, x), TypeError, r"one element, got bool\[2\]"),
        (lambda x: gl.switch(x[0], [abs], x), TypeError, "an integer index"),
        (lambda x: gl.scan(lambda c, y: c + y, 0.0, x), TypeError, r"a pair \(carry, y\)"),
        (lambda x: gl.scan(lambda c, y: (c, y), 0.0, x, length=3), ValueError, "share their first axis"),
        (lambda x: gl.scan(lambda c, y: (c, y), 0.0), ValueError, "or a length"),
        (lambda x: gl.scan(lambda c, y: (c, y), "text", x), TypeError, "got str"),
        (lambda x: gl.scan(lambda c, i: (c, x[i]), 0.0, gl.arange(3)), IndexError, "index 2"),
        (lambda x: gl.while_loop(lambda c: c < 5, lambda c: c + 1, x[0], 3), RuntimeError, "max_steps=3"),
    ],
)
def test_mistakes_are_explained(mistake, error, message, mode):
    with pytest.raises(error, match=message):
        mode(mistake)(gl.ones(2))


def test_a_loop_may_end_exactly_at_max_steps(mode):
    assert mode(lambda x: gl.while_loop(lambda c: c < 4, lambda c: c + 1, x, max_steps=3))(1.0).item() == 4


def names(plan):
    return [node.primitive.name for kernel in plan.kernels for node in kernel.nodes]


def test_products_over_all_steps_leave_the_loops_and_the_forward_loop_runs_once():
    def loss(weights, xs):
        into, across, out = weights
        step = lambda h, x: (h := gl.tanh(x @ into + h @ gl.exp(across)), h @ out + 1)  # noqa: E731
        return (gl.scan(step, gl.zeros((4, 6)), xs)[1] ** 2).sum()

    def plan(steps):
        weights = gl.ones((5, 6)), gl.ones((6, 6)), gl.ones((6, 7))
        return plan_of(gl.value_and_grad(loss, (0, 1)), weights, gl.ones((steps, 4, 5)))

    bodies = [names(body) for kernel in plan(9).kernels for body in kernel.plans]
    assert [(body.count("contract"), body.count("tanh"), body.count("exp")) for body in bodies] == [
        (1, 1, 0),
        (1, 0, 0),
    ]
    assert names(plan(9)) == names(plan(9000))


def test_a_large_state_is_saved_sparingly_and_its_gradient_stays_right(rng):
    def total(flow, x):
        return flow.scan(lambda h, s: (gl.sin(h) * gl.tanh(h * s) + gl.exp(-h * h), s), x, gl.arange(6.0))[
            0
        ].sum()

    x = gl.asarray(rng.normal(size=2**17))
    same(gl.jit(gl.grad(total, 1))(gl, x), gl.grad(total, 1)(Plain, x))
    assert plan_of(lambda x: gl.grad(total, 1)(gl, x), x).arena_bytes < 12 * x.size * 8


def test_nested_loops_and_branches_write_a_large_tensor_in_place():
    def fill(table):
        def inner(i):
            gl.cond(i % 2 == 0, lambda: table.__setitem__(i, table[i - 2] + 1), lambda: None)
            return i + 1

        gl.scan(lambda i, _: (gl.while_loop(lambda j: j < i + 5, inner, i), None), 0, length=2)

    table = gl.zeros((10_000, 2))
    gl.jit(fill)(table)
    assert table[:11, 0].tolist() == [1, 0, 2, 0, 3, 0, 4, 0, 5, 0, 0]
    plans = plan_of(fill, table).with_nested()
    assert max(np.prod(k.domain) for plan in plans for k in plan.kernels if not k.node_of(Kind.CONTROL)) == 2


def decay(x, trips):
    return gl.while_loop(lambda s: s[0] != trips, lambda s: (s[0] + 1, gl.sin(s[1])), (0, x))[1].sum()


def test_the_tape_grows_as_it_must_and_is_reused():
    slope = gl.jit(gl.grad(decay))
    for trips in (3, 100_000, 0, 20):
        x, expected = 1.0, 1.0
        for _ in range(trips):
            x, expected = np.sin(x), expected * np.cos(x)
        assert_close(slope(np.ones(50), gl.asarray(trips)), [expected] * 50, 1e-9)


def test_a_tape_that_outgrows_memory_raises_and_the_function_still_works(monkeypatch):
    monkeypatch.setattr(types, "machine_memory", lambda: 2**26)
    slope = gl.jit(gl.grad(decay))
    with pytest.raises(MemoryError, match="trips, the gradient of a while_loop needs"):
        slope(gl.ones(100), gl.asarray(-1))
    assert slope(gl.ones(100), gl.asarray(0)).tolist() == [1] * 100


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_ctrl_c_ends_an_endless_compiled_loop():
    script = """
        import os, signal, threading
        import gradloom as gl

        signal.signal(signal.SIGINT, signal.default_int_handler)
        spin = gl.jit(lambda n: gl.while_loop(lambda i: i != n, lambda i: (i + 1) % 9, 0))
        spin(gl.asarray(3))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            spin(gl.asarray(-1))
        except KeyboardInterrupt:
            print("interrupted", spin(gl.asarray(4)).item())
    """
    assert run_python(script, timeout=60) == "interrupted 4\n"
