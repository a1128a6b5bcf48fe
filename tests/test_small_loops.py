"""Loops and branches that are compiled as one function, and the work that leaves them."""

from functools import partial

import numpy as np
import pytest

import gradloom as gl
from benchmarks.recurrences import LOSSES, recurrence_inputs
from gradloom.backends import cpu, llvm
from harness import assert_close, plan_of


def python_scan(step, state, xs):
    ys = []
    for x in xs:
        state, y = step(state, x)
        ys.append(y)
    return state, np.array(ys)


def loops_of(function, *args):
    return [kernel for kernel in plan_of(function, *args).kernels if kernel.plans]


def names_in(loop):
    return {node.primitive.name for kernel in loop.plans[0].kernels for node in kernel.nodes}


@pytest.mark.parametrize("name", LOSSES)
def test_recurrences_and_their_gradients(name, target, rng):
    parameters, data = recurrence_inputs(name)
    data, step = data[:100], 1e-6 * rng.normal(size=parameters.shape)
    both, oracle = (
        gl.value_and_grad(partial(LOSSES[name], gl, gl.scan)),
        partial(LOSSES[name], np, python_scan),
    )
    value, gradient = gl.jit(both)(parameters, data)
    assert_close(value, oracle(parameters, data), 1e-12)
    slope = (oracle(parameters + step, data) - oracle(parameters - step, data)) / 2
    assert_close((gradient * step).sum(), slope, 1e-6)
    assert [loop.inlined is not None for loop in loops_of(both, parameters, data)] == [True, True]


@pytest.mark.parametrize("name", LOSSES)
def test_carries_and_temporaries_live_in_registers(name, target):
    # Rows of three overlap the narrower vectors in which the 3×3 carry is also read.
    most_in_memory = 1 if name == "covariance" and target.vector_bytes < 64 else 0
    backend = cpu.CpuBackend(target, 1)
    for loop in loops_of(gl.grad(partial(LOSSES[name], gl, gl.scan)), *recurrence_inputs(name)):
        binding, source = llvm.bindings(), backend.generate(loop).source
        machine = binding.Target.from_default_triple().create_target_machine()
        with binding.create_context() as context, binding.parse_assembly(source, context) as module:
            module.data_layout = str(machine.target_data)
            llvm._optimise(module, machine, level=1)
            assert source.count("alloca") > 1 and str(module).count("alloca") <= most_in_memory


def test_expensive_work_that_no_carry_needs_leaves_the_loop(rng):
    def total(xs):
        def step(state, x):
            v = 0.5 * state[0] + gl.exp(x)
            return (v, state[1] - gl.log(v) + 0.5), gl.sin(v)

        return gl.scan(step, (xs[0] * 0, xs[0] * 0), xs)

    xs = rng.normal(size=100)
    (loop,) = loops_of(total, xs)
    assert not names_in(loop) & {"exp", "log", "sin"}
    v = np.array([np.sum(np.exp(xs[: n + 1]) * 0.5 ** np.arange(n, -1, -1)) for n in range(100)])
    for ours, expected in zip(
        gl.tree.leaves(gl.jit(total)(xs)), [v[-1], 50 - np.log(v).sum(), np.sin(v)], strict=True
    ):
        assert_close(ours, expected, 1e-12)


def test_a_very_long_loop_keeps_its_small_footprint():
    def total(x):
        return gl.scan(lambda s, _: ((s[0] + 1, s[1] + gl.log(s[0])), None), (x, x), length=10**8)[0][1]

    assert plan_of(total, gl.ones(())).arena_bytes < 1000


def test_a_large_body_or_a_call_back_is_not_inlined():
    for body, size in ((gl.sin, 5000), (lambda h: h + abs(gl.prod(h * 1j)), 3)):
        (loop,) = loops_of(
            lambda x, f=body: gl.scan(lambda h, _: (f(h), None), x, length=3)[0], gl.zeros(size)
        )
        assert loop.inlined is None


def test_a_failure_ends_the_loop_at_its_own_trip():
    table, seen = gl.arange(5000.0), gl.zeros((), gl.int64)

    def walk(place):
        seen[...] += 1
        return (table[place] * 10).astype(gl.int64)

    run = gl.jit(lambda start: gl.while_loop(lambda place: place > 0, walk, start))
    assert "inlined" in gl.explain(run, gl.asarray(1))
    with pytest.raises(IndexError, match="10000"):
        run(gl.asarray(1))
    assert seen.item() <= 5 and run(gl.asarray(0)).item() == 0


def test_a_profile_shows_an_inlined_loop_as_one_kernel():
    found = gl.profile(lambda w: gl.scan(lambda h, _: (h @ w, None), w, length=7)[0], gl.eye(3))
    (loop,) = (kernel for kernel in found.kernels if kernel.flops)
    assert (loop.runs, loop.flops, loop.description) == (1, 7 * 2 * 27, "scan, 7 steps  (inlined)")


def _projected(w, x, trips):
    def body(state):
        return state[0] + 1, state[1] + (x / gl.sqrt(x @ x)) @ w

    return gl.while_loop(lambda state: state[0] < trips, body, (0, gl.zeros_like(x)))[1].sum()


def test_work_in_a_loop_of_no_trips_brings_no_nan(mode):
    w, x, none = gl.ones((2, 2)), gl.zeros(2), gl.asarray(0)
    for trips in (0, none):
        assert [g.tolist() for g in mode(gl.grad(_projected, (0, 1)))(w, x, trips)] == [[[0, 0]] * 2, [0, 0]]
    assert not mode(gl.grad(_projected, 1))(w * np.inf, x + 1, none).any()

    def scanned(w):
        return gl.scan(lambda h, _: (h + (x / (x @ x)) @ w, None), x, length=0)[0].sum()

    assert not mode(gl.grad(scanned))(w).any()


def test_nor_does_an_example_that_takes_none(mode):
    w, xs, trips = gl.ones((2, 2)), gl.asarray([[0.0, 0.0], [3.0, 4.0]]), gl.asarray([0, 2])
    expected = np.array([[1.2, 1.2], [1.6, 1.6]])
    assert_close(mode(gl.grad(lambda w: gl.vmap(_projected, (None, 0, 0))(w, xs, trips).sum()))(w), expected)
    assert_close(mode(gl.vmap(gl.grad(_projected), (None, 0, 0)))(w, xs, trips), [expected * 0, expected])


def test_a_long_loop_of_float16(rng):
    xs, h = rng.normal(size=70).astype(np.float16), np.float16(0)
    for x in xs:
        h = np.tanh(np.float32(h / 2 + x)).astype(np.float16)
    found = gl.jit(lambda xs: gl.scan(lambda h, x: (gl.tanh(h / 2 + x), gl.exp(h)), xs[0] * 0, xs)[0])(xs)
    assert_close(found, h, 2e-3)


@pytest.mark.parametrize(("shape", "dtype"), [((100, 5), np.float64), ((7, 13, 3), np.float32)])
def test_many_short_sums_with_work_on_their_results(shape, dtype, rng):
    def descend(xp, features, weights):
        errors = xp.tanh((features * weights).sum(-1)) - 0.5
        return weights - (features * errors[..., None]).reshape(-1, shape[-1]).mean(0)

    features, start = rng.normal(size=shape).astype(dtype), rng.normal(size=shape[-1]).astype(dtype)
    fit = gl.jit(lambda x, w: gl.scan(lambda w, _: (descend(gl, x, w), None), w, length=3)[0])
    assert "inlined" in str(gl.explain(fit, features, start))
    expected = start
    for _ in range(3):
        expected = descend(np, features, expected)
    np.testing.assert_allclose(fit(features, start), expected, atol=100 * np.finfo(dtype).eps, strict=True)
