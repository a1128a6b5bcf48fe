"""Training what ONNX files hold: weights in Constant nodes, and dropout and batch norm in training mode."""

import io
import warnings

import numpy as np
import onnx
import pytest
import torch

import gradloom as gl
from gradloom import nn, optim
from harness import assert_close
from onnx_models import model_of, runtime, saved


def _normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def _in_constants(model):
    for tensor in model.graph.initializer:
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor))
    del model.graph.initializer[:]
    return model


IMAGES = _normal(5, 2, 3, 3)
WEIGHTS = {
    "kernel": _normal(4, 2, 3, 3), "kernel_bias": _normal(4), "scale": _normal(4) + 1, "shift": -_normal(4),
    "gain": _normal(4) + 2, "offset": _normal(4) / 3, "dense": _normal(3, 4), "dense_bias": _normal(3),
}  # fmt: skip
OTHERS = {
    "centre": _normal(2, 1, 1), "mean": _normal(4), "variance": _normal(4) ** 2, "channels": [1, 4, 1, 1],
    "epsilon": np.float32([0.1]), "mask": _normal(3) / 2, "temperature": _normal(3) + 3,
}  # fmt: skip
NETWORK = """g (float[N, 2, 3, 3] x) => (float[N, 3] y) {
    centred = Sub(x, centre)
    a = Conv(centred, kernel)
    spread = Reshape(kernel_bias, channels)
    b = Add(a, spread)
    c = BatchNormalization(b, scale, shift, mean, variance)
    flat = Flatten(c)
    average = ReduceMean<axes = [1]>(flat)
    deviation = Sub(flat, average)
    squares = Mul(deviation, deviation)
    square = ReduceMean<axes = [1]>(squares)
    padded = Add(square, epsilon)
    root = Sqrt(padded)
    standard = Div(deviation, root)
    d = Mul(standard, gain)
    e = Add(d, offset)
    transposed = Transpose(dense)
    f = MatMul(e, transposed)
    logits = Add(dense_bias, f)
    masked = Add(logits, mask)
    y = Mul(masked, temperature)
}"""


@pytest.fixture
def model():
    return _in_constants(model_of(NETWORK, 13, **WEIGHTS, **OTHERS))


def test_weights_in_constant_nodes_are_trained_and_saved(model, mode, tmp_path):
    graph = gl.onnx.load(model)
    assert list(graph.parameters()) == list(graph.variables) == list(WEIGHTS)
    assert_close(mode(graph)(IMAGES), runtime(model, IMAGES)[0], 1e-4)
    gl.fit(graph, nn.cross_entropy, optim.SGD(graph, 0.1), (IMAGES, np.arange(5) % 3))
    trained = {name: np.asarray(x) for name, x in graph.parameters().items()}
    assert not any(np.array_equal(x, WEIGHTS[name]) for name, x in trained.items())
    expected = runtime(model_of(NETWORK, 13, **trained, **OTHERS), IMAGES)[0]
    assert_close(runtime(saved(graph, tmp_path), IMAGES)[0], expected)


def test_a_state_dict_may_lack_all_of_them_but_not_some(model):
    tuned, head = nn.Sequential(gl.onnx.load(model), nn.Linear(3, 2)), nn.Linear(3, 2)
    earlier = {f"1.{name}": x for name, x in head.state_dict().items()}
    assert tuned.load_state_dict(earlier) == ([], [])
    assert_close(tuned(IMAGES), head(runtime(model, IMAGES)[0]), 1e-4)
    with pytest.raises(ValueError, match=r"missing \['0\.kernel_bias'"):
        tuned.load_state_dict({**earlier, "0.kernel": WEIGHTS["kernel"]})


def test_constant_weights_of_embeddings_and_branches_are_found():
    text = """g (int64[2] tokens, bool flag) => (float[2, 2] y) {
        table = Constant<value = float[3, 2] {1, 2, 3, 4, 5, 6}>()
        x = Gather(table, tokens)
        y = If(flag) <then_branch = a () => (float[2, 2] z) {
            w = Constant<value = float[2, 2] {0, 1, 1, 0}>()
            z = MatMul(x, w)
        }, else_branch = b () => (float[2, 2] z) {
            w = Constant<value_floats = [2.0, 3.0]>()
            z = PRelu(x, w)
        }>
    }"""
    graph = gl.onnx.load(model_of(text))
    assert sorted(x.shape for x in graph.parameters().values()) == [(2,), (2, 2), (3, 2)]
    assert graph([2, 0], True).tolist() == [[6, 5], [2, 1]]


def test_an_array_that_was_exported_as_a_constant_stays_one(tmp_path):
    matrix = _normal(3, 2)
    graph = gl.onnx.load(saved(gl.trace(lambda x: x @ matrix.copy(), _normal(1, 3)), tmp_path))
    assert not graph.variables


@pytest.mark.parametrize("stored", [lambda model: model, _in_constants])
@pytest.mark.parametrize("raw", [False, True])
def test_bfloat16_weights_load_as_their_values(stored, raw):
    model = model_of("g (bfloat16[1, 2] x) => (bfloat16[1] y) { y = MatMul(x, w) }")
    weight = model.graph.initializer.add(name="w", data_type=onnx.TensorProto.BFLOAT16, dims=[2])
    bits = np.array([0x3F80, 0xC020], "<u2")  # the upper halves of 1 and -2.5 in float32
    if raw:
        weight.raw_data = bits.tobytes()
    else:
        weight.int32_data.extend(bits.tolist())
    graph = gl.onnx.load(stored(model))
    assert (graph.parameters()["w"].tolist(), graph([[2.0, 2.0]]).tolist()) == ([1, -2.5], [-3])


@pytest.mark.parametrize("opset", [12, 17])
def test_a_file_exported_in_training_mode_follows_eval(opset, mode, tmp_path):
    torch.manual_seed(0)
    layers = torch.nn.Linear(3, 16), torch.nn.BatchNorm1d(16), torch.nn.Dropout()
    theirs, x, file = torch.nn.Sequential(*layers), _normal(8, 3), io.BytesIO()
    theirs(torch.tensor(x) + 5)
    with warnings.catch_warnings(action="ignore"):
        options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
        torch.onnx.export(theirs, (torch.tensor(x),), file, dynamo=False, opset_version=opset, **options)
    graph = gl.onnx.load(onnx.load_from_string(file.getvalue()))
    theirs.load_state_dict({name: torch.tensor(np.asarray(x)) for name, x in graph.variables.items()}, False)
    evaluated = theirs.eval()(torch.tensor(x)).detach().numpy()
    by_batch = theirs.train()[:2](torch.tensor(x)).detach().numpy()

    call = mode(graph)
    for _ in range(2):
        dropped = np.asarray(call(x))
        assert 0.25 < (dropped == 0).mean() < 0.75
        assert_close(dropped, np.where(dropped == 0, 0, 2 * by_batch), 1e-4)
        assert_close(gl.predict(graph, x), evaluated)
        graph.eval()
        assert_close(call(x), evaluated)
        assert_close(graph.extract(graph.outputs)(x), evaluated)
        assert_close(runtime(saved(graph, tmp_path), x)[0], evaluated)
        assert_close(runtime(saved(graph, tmp_path, dynamic_batch=True), x[:3])[0], evaluated[:3])
        graph.train()


def test_eval_reaches_functions_and_branches_but_not_a_mode_that_is_fed(mode):
    text = """g (float[4] x, bool flag) => (float[4] called, float[4] branched, float[4] steered) {
        called = local.drop(x, most, on)
        branched = If(flag) <then_branch = a () => (float[4] z) { z = Dropout(x, most, on) },
                             else_branch = b () => (float[4] z) { z = Neg(x) }>
        fed = Identity(flag)
        steered = Dropout(x, most, fed)
    }
    <domain: "local", opset_import: ["" : 18]>
    drop (x, ratio, training) => (y) { y = Dropout(x, ratio, training) }"""
    graph = gl.onnx.load(model_of(text, domains=', "local" : 1', most=np.float32(0.99999), on=True))
    call = mode(graph)
    assert [x.sum().item() for x in call(np.ones(4, np.float32), True)] == [0, 0, 0]
    graph.eval()
    assert [x.sum().item() for x in call(np.ones(4, np.float32), True)] == [4, 4, 0]


def test_a_file_of_our_own_from_training_mode_says_that_eval_cannot_undo_it(tmp_path):
    graph = gl.onnx.load(saved(gl.trace(nn.Dropout(), _normal(4)), tmp_path))
    with pytest.warns(UserWarning, match="traced in training mode"):
        gl.predict(graph, _normal(4))
