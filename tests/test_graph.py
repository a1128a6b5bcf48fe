"""`gl.trace`, and what all graphs do as modules."""

import copy

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn, optim
from harness import assert_close, slow
from random_programs import Program


def _network():
    return nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))


@pytest.fixture
def x(rng):
    return rng.normal(size=(5, 3)).astype(np.float32)


def test_a_traced_module_shares_its_parameters_by_name(x, mode):
    model = _network()
    graph = gl.trace(model, x)
    assert isinstance(graph, gl.Graph) and (graph.inputs, graph.outputs) == (("input",), ("output",))
    assert list(graph.parameters()) == list(model.parameters())
    compiled = mode(graph)
    assert_close(compiled(x), model(x))
    graph.variables["2.bias"] = [10, 20]
    assert model[2].bias.tolist() == [10, 20]
    assert_close(compiled(x), model(x))


def test_a_function_may_name_what_is_not_yet_defined(x):
    def function(x):
        return 2 * x if x.ndim else later(x)

    graph, later = gl.trace(function, x), abs
    assert_close(graph(x), 2 * x)


def test_tensors_are_named_as_the_function_knows_them(x):
    model, scale, offset = _network(), nn.Parameter(gl.ones(2)), gl.ones(2)
    graph = gl.trace(lambda x: model(x) * scale + offset + np.float32([1, 2]), x)
    assert list(graph.variables) == [*(f"model.{name}" for name in model.parameters()), "scale", "offset"]
    assert "offset" not in graph.parameters()


def test_nestings_floats_and_fixed_arguments(x, mode):
    def function(model, batch, rate, times):
        return {"y": model(batch["x"]) * rate * times, "rest": (batch["n"] + 1, None)}

    model, batch = _network(), {"x": x, "n": np.arange(3)}
    graph = gl.trace(function, model, batch, 0.5, times=3)
    assert graph.inputs == ("batch.x", "batch.n", "rate")
    for found in (mode(graph)(model, batch, 2.0, times=3), mode(graph)(*batch.values(), 2.0)):
        assert_close(found["y"], model(x) * 6)
        assert found["rest"][0].tolist() == [1, 2, 3] and found["rest"][1] is None
    assert_close(graph(model, dict(reversed(batch.items())), 2)["y"], model(x) * 6)
    with pytest.raises(TypeError, match="'times' was fixed at 3 by the trace, got 4"):
        graph(model, batch, 2.0, 4)
    with pytest.raises(TypeError, match=r"expected the inputs .* got 'batch\.z'"):
        graph(model, {"z": x, "n": batch["n"]}, 2.0)


def test_a_float_beside_float64_keeps_its_digits():
    assert gl.trace(lambda x, s: x * s, np.ones(()), 0.5)(np.ones(()), 0.1).item() == 0.1


def test_evaluating_a_graph_that_was_traced_in_training_warns(x):
    with pytest.warns(UserWarning, match="traced in training mode"):
        gl.predict(gl.trace(nn.Dropout(), x), x)
    assert_close(gl.predict(gl.trace(nn.Dropout().eval(), x), x), x)


def test_any_value_can_be_read_fed_or_extracted(x, mode):
    model = _network()
    graph, hidden = gl.trace(model, x), gl.tanh(model[0](x))
    assert_close(mode(graph.run)({"input": x}, ["tanh"])[0], hidden)
    assert_close(mode(graph.run)({"tanh": hidden * 2})[0], model[2](hidden * 2))
    first = graph.extract(["tanh"])
    assert list(first.parameters()) == ["0.weight", "0.bias"] and first.variables["0.bias"] is model[0].bias
    assert_close(mode(first)(x), hidden)


def test_errors_name_what_is_there(x):
    graph = gl.trace(lambda x: gl.cond(x.sum() > 0, gl.sin, gl.cos, gl.tanh(x)), x)
    with pytest.raises(KeyError, match=r"no value 'tan'; it has \['tanh'"):
        graph.run({"x": x}, ["tan"])
    with pytest.raises(KeyError, match="inside a branch"):
        graph.extract(["sin"])
    with pytest.raises(ValueError, match=r"no value for x: float32\[5, 3\]"):
        graph()
    with pytest.raises(ValueError, match=r"expected 'x' as float32\[5, 3\], got shape \(2, 3\)"):
        graph(x[:2])
    with pytest.raises(TypeError, match="expected 'n' as int64, got float32"):
        gl.trace(lambda n: n + 1, np.arange(2))(x[0, :2])
    with pytest.raises(gl.TracingError, match=r"gl\.trace does not know"):
        gl.trace(lambda x: x if x.sum() > 0 else -x, x)


def test_the_listing_nests_scopes():
    def function(x):
        return gl.while_loop(lambda y: y < 9, lambda y: gl.cond(y > 1, gl.exp, gl.sqrt, y), x)

    lines = str(gl.trace(function, gl.ones(()))).splitlines()
    depths = [
        next(len(line) - len(line.lstrip()) for line in lines if f"= {op}(" in line)
        for op in ("while", "cond", "exp")
    ]
    assert lines[0] == "graph(x: float32[]):" and lines[-1] == "  return output" and depths == [2, 6, 10]


def test_writes_happen_at_each_call_and_not_while_tracing(x, mode):
    model, twin = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    graph = mode(gl.trace(model, x))
    for _ in range(3):
        assert_close(graph(x), twin(x))
    assert_close(model.running_var, twin.running_var)
    assert model.num_batches_tracked.item() == 3


def test_random_draws_are_fresh_and_follow_the_seed(mode):
    x = gl.ones(50)
    graph = mode(gl.trace(nn.dropout, x, 0.5).extract(["output"]))
    gl.seed(3)
    expected = [nn.dropout(x, 0.5).tolist() for _ in range(2)]
    gl.seed(3)
    assert [graph(x, 0.5).tolist() for _ in range(2)] == expected


def test_a_custom_rule_survives(mode):
    rounded = gl.custom_vjp(lambda x: gl.round(x))
    rounded.defvjp(lambda x: (gl.round(x), None), lambda _, cotangent: (3 * cotangent,))
    assert mode(gl.grad(gl.trace(rounded, gl.ones(()))))(gl.asarray(0.4)).item() == 3


@pytest.mark.parametrize("seed", [*range(12), *slow(*range(12, 100))])
def test_random_programs_and_their_gradients(seed, mode):
    program = Program(seed)

    def outcome(function):
        gl.seed(seed)
        inputs = program.inputs()
        if program.differentiated:
            return gl.tree.leaves([function(*inputs), inputs])
        total = gl.value_and_grad(lambda *x: sum(gl.sin(y).sum() for y in function(*x)), (0, 1, 2))
        return gl.tree.leaves([total(*inputs), inputs])

    dense = [gl.asarray(np.array(x, order="C")) for x in program.inputs()]
    program.inputs = lambda: [x.copy() for x in dense]  # strides decide which reshapes are views
    for found, expected in zip(outcome(mode(gl.trace(program, *dense))), outcome(program), strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-7)


def test_inside_a_larger_model_it_trains_saves_copies_and_batches(x):
    plain = nn.Sequential(_network(), nn.Linear(2, 1))
    model = copy.deepcopy(nn.Sequential(gl.trace(plain[0], x), plain[1]))
    assert list(model.state_dict()) == list(plain.state_dict())
    for each in (plain, model):
        gl.fit(
            each,
            nn.mse_loss,
            optim.Adam(each, 0.1),
            (x, x[:, :1]),
            epochs=3,
            batch_size=5,
            shuffle=False,
            progress=False,
        )
    assert_close(model(x), plain(x))
    assert_close(gl.vmap(model)(np.stack([x, -x]))[1], plain(-x))
    assert "input -> output" in repr(model)


def test_results_share_no_memory_with_inputs_or_variables():
    weight, x = nn.Parameter(gl.ones(2)), gl.ones(2)
    for result in gl.trace(lambda x: x * weight, x).run({"x": x}, ["x", "weight"]):
        result[...] = 0
    assert x.tolist() == weight.tolist() == [1, 1]
