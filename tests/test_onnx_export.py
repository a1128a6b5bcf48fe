"""Exported graphs pass ONNX's checker, and give the right results in ONNX Runtime and when loaded again."""

import copy

import numpy as np
import onnx
import pytest
import scipy.sparse
import scipy.special

import gradloom as gl
import random_programs
import test_primitives
from gradloom import nn
from gradloom.onnx.decompositions import DECOMPOSITIONS
from gradloom.onnx.translation import rules
from harness import assert_close, slow
from onnx_models import model_of, runtime, saved

UNEXPORTABLE = {"real", "imag", "complex", "nextafter", "pause", "print", "pure_callback", "bitcast"}
UNEXPORTABLE |= {"cholesky", "lu", "triangular_solve", "eigh", "svd", "qr", "fourier_transform"}
UNEXPORTABLE |= {"gammaln", "polygamma", "erfcx", "ndtri", "scaled_bessel"}


def _single(array):
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def _check(path, inputs, expected, tolerance=2e-5):
    for found in (runtime(path, *inputs), gl.tree.leaves(gl.onnx.load(path)(*inputs))):
        for result, wanted in zip(found, gl.tree.leaves(expected), strict=True):
            assert result.dtype == wanted.dtype
            assert_close(result, wanted, tolerance)


def test_every_primitive_has_a_translation():
    expanded = {
        name for name, primitive in gl.ops.registry.items() if primitive.expand or primitive.definition
    }
    assert set(gl.ops.registry) - {*rules, *DECOMPOSITIONS, *expanded} == UNEXPORTABLE


@pytest.mark.parametrize("case", [case for case in test_primitives.CASES if case != "threefry"])
def test_each_primitive_and_its_gradient(case, tmp_path):
    function, _, arrays = test_primitives.CASES[case]
    arrays, floats = list(map(_single, arrays)), [n for n, x in enumerate(arrays) if x.dtype.kind == "f"]

    def both(*inputs):
        result = function(*inputs)
        slopes = floats and result.dtype.kind == "f"
        return result, gl.grad(lambda *x: gl.sin(function(*x)).sum(), floats)(*inputs) if slopes else ()

    graph = gl.trace(both, *arrays)
    if case in test_primitives.SCIENTIFIC or any(
        name in str(graph) for name in ("bitcast", "complex", "nextafter")
    ):
        with pytest.raises(NotImplementedError, match="ONNX has nothing for"):
            saved(graph, tmp_path)
    else:
        _check(saved(graph, tmp_path), arrays, both(*map(gl.asarray, arrays)), 1e-4)


@pytest.mark.parametrize("name", ["atan2", "hypot", "floor_divide", "remainder"])
def test_zeros_infinities_and_nan_give_what_numpy_does(name, tmp_path):
    numbers = np.float32([-np.inf, -3, -1, -0.0, 0, 0.1, 2, 6, np.inf, np.nan])
    a, b = (x.ravel() for x in np.meshgrid(numbers, numbers))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a, b)
    path = saved(gl.trace(lambda a, b: getattr(gl, name)(a, b), a, b), tmp_path)
    for found in (runtime(path, a, b)[0], gl.onnx.load(path)(a, b)):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_erfc_keeps_its_tail(tmp_path):
    x = np.float32([-np.inf, *np.arange(-3, 9, 0.125), np.inf, np.nan])
    path = saved(gl.trace(gl.erfc, x), tmp_path)
    for found in (runtime(path, x)[0], gl.onnx.load(path)(x)):
        np.testing.assert_allclose(found, scipy.special.erfc(x.astype(float)), rtol=1e-4)


@pytest.mark.parametrize("seed", [*range(24), *slow(*range(24, 200))])
def test_random_programs(seed, tmp_path):
    program = random_programs.Program(seed)
    program.menu = [step for step in program.menu if step is not random_programs.draw]
    inputs = [np.array(x, np.float32) for x in program.inputs()]
    expected = program(*(gl.asarray(x, copy=True) for x in inputs))
    _check(saved(gl.trace(program, *inputs), tmp_path), inputs, expected, 1e-3)


class Recurrent(nn.Module):
    def __init__(self, kind):
        self.embedding, self.layers = nn.Embedding(9, 4), kind(4, 5, 2, batch_first=True, bidirectional=True)

    def forward(self, tokens):
        output, state = self.layers(self.embedding(tokens))
        return output[:, -1], state


def _settle(x):
    y = gl.while_loop(lambda y: abs(y).max() > 0.1, lambda y: gl.tanh(y) * 0.7, x)
    return gl.switch((x[0, 0] * 2).astype(int), [gl.sin, lambda y: y - y.mean(0), lambda y: y[::-1]], y)


def _normal(*shape):
    return lambda rng, n: rng.normal(size=(n, *shape)).astype(np.float32)


def _tokens(rng, n):
    return rng.integers(9, size=(n, 6))


def _sparse_network():
    weight = gl.sparse.csr(scipy.sparse.random(12, 12, 0.4, dtype=np.float32, rng=0))
    return nn.SparseStateSpace(weight, 3, 2, steps=3)


MODELS = {
    "lenet": (gl.models.LeNet, _normal(1, 28, 28)),
    "images": (
        lambda: nn.Sequential(
            nn.Conv2d(2, 4, 3, 2, 1, groups=2), nn.BatchNorm2d(4), nn.GELU(), nn.ConvTranspose2d(4, 3, 3, 2),
            nn.AvgPool2d(2), nn.GroupNorm(1, 3), nn.Flatten(), nn.Softmax(1),
        ),
        _normal(2, 7, 6),
    ),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), _normal(5, 8)),
    "lstm": (lambda: Recurrent(nn.LSTM), _tokens),
    "gru": (lambda: Recurrent(nn.GRU), _tokens),
    "state space": (_sparse_network, _normal(3)),
    "control": (lambda: _settle, _normal(3)),
    "gradient of control": (lambda: gl.grad(lambda x: _settle(x).var()), _normal(3)),
    "along the batch": (lambda: lambda x: gl.concat([x, x[1:] * x.shape[0], x**0]).cumsum(0), _normal(2)),
}  # fmt: skip


@pytest.mark.parametrize("example", [1, 4])
@pytest.mark.parametrize("name", MODELS)
def test_a_symbolic_batch(name, example, rng, tmp_path):
    make, draw = MODELS[name]
    model = make().eval() if isinstance(make(), nn.Module) else make()
    path = saved(gl.trace(model, draw(rng, example)), tmp_path, dynamic_batch=True)
    assert onnx.load(path).graph.input[0].type.tensor_type.shape.dim[0].dim_param == "batch"
    for size in (1, 2, 9):
        x = draw(rng, size)
        _check(path, [x], model(gl.asarray(x)), 1e-4)


def test_several_symbolic_sizes(rng, tmp_path):
    model = Recurrent(nn.LSTM)
    path = saved(
        gl.trace(model, _tokens(rng, 2)), tmp_path, dynamic_axes={"tokens": {0: "batch", 1: "steps"}}
    )
    tokens = rng.integers(9, size=(3, 11))
    _check(path, [tokens], model(tokens))


def test_a_loaded_graph_of_fixed_sizes_can_be_made_symbolic(rng, tmp_path):
    graph = gl.onnx.load(model_of("g (float[1, 3] x) => (float[1, 3] y) { y = Softmax(x) }"))
    x = _normal(3)(rng, 5)
    _check(saved(graph, tmp_path, dynamic_batch=True), [x], nn.softmax(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.shape[0] < 2000 else -x,
        lambda x: x if x.shape[0] % 2 else -x,
        lambda x: x if x.shape[0] != 7 else -x,
        lambda x: x if x.shape[0] != 1 else -x,
        lambda x: x[::8] * (2 if x.shape[0] < 8 else 1),
        lambda x: x[x.shape[0] - 12 :],
        lambda x: gl.cond(x.shape[0] > 20, lambda: x, lambda: -x),
        lambda x: x * len(x) ** 0.5,
        lambda x: sum(row for row in x),
        lambda x: x if len(x) < 100 else -x,
        lambda x: x.reshape(2, 6),
        lambda x: x + np.random.default_rng(0).random(x.shape, np.float32),
    ],
)
def test_code_that_does_not_hold_for_every_size_is_refused(function, tmp_path):
    with pytest.raises(ValueError, match="cannot be saved for every size"):
        saved(gl.trace(function, gl.ones((4, 3))), tmp_path, dynamic_batch=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:2048].sum(0),
        lambda x: x[-8:],
        lambda x: x[:8].mean(),
        lambda x: x[::2].ravel(),
        lambda x: x[-2::-3],
        lambda x: gl.roll(x, -5),
        lambda x: x / x.shape[0] ** 0.5,
        lambda x: gl.linspace(0, 1, x.shape[0]),
        lambda x: x[: x.shape[0] // 2] * (x.shape[0] % 3),
        lambda x: gl.pad(x, [(0, -x.shape[0] % 4), (0, 0)]).reshape(-1, 4, 3).sum(1),
    ],
)
def test_sizes_are_written_as_expressions(function, rng, tmp_path):
    path = saved(gl.trace(function, gl.ones((17, 3))), tmp_path, dynamic_batch=True)
    for size in (1, 2, 3, 8, 9, 2048, 3000):
        x = _normal(3)(rng, size)
        _check(path, [x], function(gl.asarray(x)), 1e-4)


def test_a_comparison_that_only_guards_against_misuse_is_no_obstacle(rng, tmp_path):
    table = gl.asarray(_normal(3)(rng, 50))

    def positioned(x):
        if x.shape[0] > 50:
            raise ValueError("too long")
        return x + table[: x.shape[0]]

    path, x = saved(gl.trace(positioned, gl.ones((4, 3))), tmp_path, dynamic_batch=True), _normal(3)(rng, 50)
    _check(path, [x], positioned(gl.asarray(x)))


def test_a_refusal_names_the_comparison_and_its_line(tmp_path):
    graph = gl.trace(lambda x: x if x.shape[0] < 2000 else -x, gl.ones(4))
    with pytest.raises(ValueError, match=r"'batch' is 2000.*test_onnx_export.py, line \d+: graph = "):
        saved(graph, tmp_path, dynamic_batch=True)


def test_a_comparison_of_several_sizes_together_is_refused(tmp_path):
    graph = gl.trace(lambda x: x * (2 if x.size > 500 else 1), gl.ones((4, 10)))
    with pytest.raises(ValueError, match="cannot be saved for every size"):
        saved(graph, tmp_path, dynamic_axes={"x": {0: "batch", 1: "length"}})


def test_a_pinned_size_is_fitted_with_a_warning_that_names_the_line(rng, tmp_path):
    graph, x = gl.trace(lambda x: x.reshape(len(x), -1), gl.ones((4, 3, 2))), _normal(3, 2)(rng, 9)
    with pytest.warns(UserWarning, match=r"fitted.*test_onnx_export.py, line \d+: graph, x = "):
        path = saved(graph, tmp_path, dynamic_batch=True)
    _check(path, [x], gl.asarray(x.reshape(9, 6)))


def test_a_copy_is_saved_with_its_own_weights(rng, tmp_path):
    x = _normal(3)(rng, 2)
    graph = copy.deepcopy(gl.trace(nn.Linear(3, 2), x))
    graph.variables["bias"] = [5, 6]
    _check(saved(graph, tmp_path, dynamic_batch=True), [x], graph(x))


def test_a_function_that_changed_since_its_trace_is_refused(tmp_path):
    model = nn.Dropout().eval()
    graph = gl.trace(model, gl.ones((4, 3)))
    model.train()
    with pytest.raises(ValueError, match="changed since it was traced"):
        saved(graph, tmp_path, dynamic_batch=True)


def test_state_is_refused_and_statistics_stay_untrained(tmp_path):
    model, x = nn.BatchNorm1d(3), gl.ones((4, 3))
    with pytest.raises(ValueError, match=r"writes its variable .* eval\(\)"):
        saved(gl.trace(model, x), tmp_path)
    assert list(gl.onnx.load(saved(gl.trace(model.eval(), x), tmp_path)).parameters()) == ["weight", "bias"]


def test_random_draws_keep_their_distribution(tmp_path):
    def draw(x):
        return nn.dropout(x, 0.25), gl.random.normal(x.shape), gl.random.randint(x.shape, 3, 7)

    x = np.ones(20_000, np.float32)
    kept, normal, whole = runtime(saved(gl.trace(draw, x), tmp_path), x)
    assert_close([(kept > 0).mean(), normal.mean(), normal.std(), whole.mean()], [0.75, 0, 1, 4.5], 0.012)


def test_checks_of_indices_are_kept(tmp_path):
    path = saved(gl.trace(nn.Embedding(4, 2), np.array([0])), tmp_path)
    with pytest.raises(Exception, match="expected indices from 0 to 3"):
        runtime(path, [4])


def test_large_weights_go_beside_the_file(rng, tmp_path, monkeypatch):
    model, x = nn.Sequential(nn.Linear(30, 50), nn.Linear(50, 30)), _normal(30)(rng, 2)
    monkeypatch.setattr(gl.onnx.loading, "LARGEST_MESSAGE", 8000)
    _check(saved(gl.trace(model, x), tmp_path), [x], model(x))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]


def test_outputs_that_are_inputs_constants_or_repeats(tmp_path):
    def function(x):
        y = x + 1
        return {"same": x, "first": y, "second": y, "fixed": gl.arange(3)}

    x = np.float32([1, 2])
    graph = gl.trace(function, x)
    assert graph.outputs == ("same", "first", "second", "fixed")
    _check(saved(graph, tmp_path), [x], function(gl.asarray(x)))
    _check(saved(graph.extract(["x"]), tmp_path), [x], x)


def test_wrong_arguments(tmp_path):
    with pytest.raises(TypeError, match=r"gl\.trace"):
        saved(nn.ReLU(), tmp_path)
    graph = gl.trace(lambda x, w: x @ w, gl.ones((2, 3)), gl.ones((3, 4)))
    with pytest.raises(ValueError, match="name the axes that vary"):
        saved(graph, tmp_path, dynamic_batch=True)
    with pytest.raises(ValueError, match=r"x: float32\[2, 3\]"):
        saved(graph, tmp_path, dynamic_axes={"y": {0: "n"}})


def _extremes(dtype):
    """All pairs of the numbers at which a sign, a width or float64's precision gives out."""
    if dtype == "bool":
        numbers = [False, True]
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        wide = [-(2**53) - 1, -(2**31) - 1, 2**24 + 1, 2**31, 2**32 + 2**31, 2**53 + 1]
        ends = [low, low + 1, high // 2, high // 2 + 1, high - 1, high]
        numbers = sorted(
            {n for n in [*ends, *wide, -3, -2, -1, 0, 1, 2, 3, 7, 31, 32, 64] if low <= n <= high}
        )
    return [x.ravel() for x in np.meshgrid(np.array(numbers, dtype), np.array(numbers, dtype))]


def _integer_results(xp, a, b):
    pair = xp.stack([a, b])
    binary = "add multiply maximum minimum equal less less_equal bitwise_and bitwise_or bitwise_xor"
    results = {name: getattr(xp, name)(a, b) for name in binary.split()}
    for name in ("sum", "prod", "max", "min", "argmax", "argmin", "any", "all", "count_nonzero"):
        results[name] = getattr(xp, name)(pair, axis=0)
        results[f"whole {name}"] = getattr(xp, name)(pair)
    for name in ("cumsum", "cumprod", "sort"):
        results[name] = getattr(xp, name)(pair, axis=0)
    results |= {"argsort": xp.argsort(a, stable=True), "where": xp.where(a < b, b, a), "invert": ~a}
    results |= {f"as {dtype}": a.astype(dtype) for dtype in ("bool", "int8", "uint32", "int64", "uint64")}
    if a.dtype == bool:
        return results
    results |= {"-": a - b, "negative": -a, "abs": abs(a), "sign": xp.sign(a), "<<": a << b, ">>": a >> b}
    results |= {"//": a // b, "%": a % b, "// 3": a // 3, "**": a ** xp.maximum(b, 0), "@": pair @ pair.T}
    return results | {"narrow sum": xp.sum(pair, axis=1, dtype=a.dtype), "odd prod": xp.prod(pair | 1)}


@pytest.mark.parametrize("dtype", ["bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64))])
def test_integers_give_what_numpy_does_at_their_extremes(dtype, tmp_path):
    a, b = _extremes(dtype)
    with np.errstate(all="ignore"):
        expected = _integer_results(np, a, b)
    path = saved(gl.trace(lambda a, b: list(_integer_results(gl, a, b).values()), a, b), tmp_path)
    for found in (runtime(path, a, b), gl.onnx.load(path)(a, b)):
        for (name, wanted), result in zip(expected.items(), found, strict=True):
            np.testing.assert_array_equal(np.asarray(result), wanted, name, strict=True)


def test_integer_sums_and_powers_hold_for_any_batch(tmp_path):
    def function(x):
        return x.sum(0), x.sum(), x.prod(0), x ** x[:, ::-1]

    path = saved(gl.trace(function, np.ones((2, 2), np.int64)), tmp_path, dynamic_batch=True)
    total, whole, product, powers = runtime(path, np.array([[2**53, 1], [1, -3], [-1, -3], [1, 0]]))
    assert (total.tolist(), whole, product.tolist()) == ([2**53 + 1, -5], 2**53 - 4, [-(2**53), 0])
    assert powers.tolist() == [[2**53, 1], [1, -3], [-1, 0], [1, 0]]
