import functools
import itertools
from types import SimpleNamespace

import gradloom as gl
from benchmarks import layers as shared_layers
from benchmarks import scientific as models
from benchmarks.recurrences import LOSSES, recurrence_inputs
from benchmarks.workloads import (
    CONTEXT,
    EMBEDDING_RATE,
    HEADS,
    LAYERS,
    LONGEST_TEXT,
    NEURONS,
    RESNET_SETTINGS,
    STATESPACE_STEPS,
    THREADS,
    VOCABULARY,
    WHILE_TOLERANCE,
    WIDTH,
    columns_inputs,
    decoded,
    decoder_path,
    embedding_inputs,
    gru_cell,
    gru_inputs,
    lenet_inputs,
    lenet_settings,
    lstm_inputs,
    minilm_inputs,
    mlp_inputs,
    normal,
    random_texts,
    reset_inputs,
    resnet_inputs,
    statespace_inputs,
    topk_inputs,
    transformer_inputs,
    while_inputs,
)
from gradloom import nn, optim

VERSION = gl.__version__
gl.set_num_threads(THREADS)


def _training(model, optimizer, weights, inputs, labels, device="cpu", eager=False, narrow=False):
    assert not model.load_state_dict(weights, strict=False).unexpected_keys
    x, *ys = (gl.asarray(array, device=device) for array in (inputs, *labels))
    ys = itertools.cycle(ys)

    def step(x, y):
        with gl.autocast(gl.bfloat16, enabled=narrow):
            value, grads = gl.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(model)
        optimizer.step(grads)
        return value

    run = step if eager else gl.jit(step)
    return lambda: run(x, next(ys)).item()


def lenet(dropout=0.5, batch=64, device="cpu"):
    model = gl.models.LeNet(dropout=dropout).to_device(device)
    return _training(model, model.optimizer(**lenet_settings(batch)), *lenet_inputs(batch), device)


def mlp(eager=False):
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    return _training(model, optim.Adam(model), *mlp_inputs(), eager=eager)


def embedding():
    weight, batches, targets = embedding_inputs()
    table = nn.Embedding(*weight.shape, sparse=True)
    table.load_state_dict({"weight": weight})
    optimizer, targets = optim.SGD(table, EMBEDDING_RATE), gl.asarray(targets)
    batches = itertools.cycle(map(gl.asarray, batches))

    @gl.jit
    def step(indices):
        value, grads = gl.value_and_grad(lambda table: nn.mse_loss(table(indices), targets))(table)
        optimizer.step(grads)
        return value

    return lambda: step(next(batches)).item()


def resnet(narrow=False):
    from examples.resnet18 import ResNet18

    model = ResNet18()
    return _training(model, optim.SGD(model, **RESNET_SETTINGS), *resnet_inputs(), narrow=narrow)


class _LanguageModel(nn.Module):
    def __init__(self, layers, context=CONTEXT, width=WIDTH):
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Parameter(gl.zeros((context, width)))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = [nn.TransformerEncoderLayer(width, HEADS, 4 * width, **options) for _ in range(layers)]
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, texts):
        x = self.tokens(texts) + self.places[: texts.shape[1]]
        for layer in self.layers:
            x = layer(x, is_causal=True)
        return self.head(x).reshape(-1, VOCABULARY)


def transformer(variant="", layers=LAYERS, optimizer="Adam", width=WIDTH, narrow=False):
    model, inputs = _LanguageModel(layers, width=width), transformer_inputs(layers, width=width)
    narrow = narrow and variant != "float32"
    return _training(model, getattr(optim, optimizer)(model, 1e-4), *inputs, narrow=narrow)


def lengths():
    model = _LanguageModel(3, LONGEST_TEXT)
    model.load_state_dict(transformer_inputs(3, LONGEST_TEXT)[0], strict=False)
    optimizer = optim.AdamW(model, 1e-4)

    @gl.jit
    def step(texts, labels):
        value, grads = gl.value_and_grad(lambda model: nn.cross_entropy(model(texts), labels.ravel()))(model)
        optimizer.step(grads)
        return value

    return lambda: [step(*batch).item() for batch in random_texts()][-1]


def gru():
    def total(weights, xs, cotangent):
        def step(h, x):
            return (gru_cell(weights, h, x, nn.sigmoid, gl.tanh),) * 2

        return (gl.scan(step, gl.zeros(cotangent.shape[1:]), xs)[1] * cotangent).sum()

    inputs, gradients = gl.tree.map(gl.asarray, gru_inputs()), gl.jit(gl.grad(total))
    return lambda: gradients(*inputs)


def statespace():
    weight, by_neuron, x, y = statespace_inputs()
    model = nn.SparseStateSpace(gl.sparse.CSR(*weight, (NEURONS, NEURONS)), 100, 10, STATESPACE_STEPS)
    for parameter, contents in zip(list(model.parameters().values())[1:], by_neuron, strict=True):
        parameter[...] = contents
    gradients = gl.jit(gl.grad(lambda model, x, y: nn.mse_loss(model(x), y)))
    return lambda: tuple(gradients(model, x, y).values())


def lstm():
    (weights, *sequences), model = lstm_inputs(), nn.LSTM(64, 128)
    model.load_state_dict(weights)
    x, cotangent = map(gl.sequence.pack, sequences)
    gradients = gl.jit(gl.grad(lambda model, x, cotangent: (model(x)[0].data * cotangent.data).sum(), (0, 1)))
    return lambda: tuple(gradients(model, x, cotangent)[0].values())


def while_():
    def settled(w, u):
        def body(state):
            h = 0.9 * state[0] + 0.1 * gl.tanh(state[0] @ w + u)
            return h, abs(h - state[0]).max()

        return gl.while_loop(lambda state: state[1] >= WHILE_TOLERANCE, body, (gl.zeros_like(u), 1.0))[
            0
        ].sum()

    inputs, gradient = [*map(gl.asarray, while_inputs())], gl.jit(gl.grad(settled))
    return lambda: gradient(*inputs)


def recurrence(name):
    gradient = gl.jit(gl.grad(functools.partial(LOSSES[name], gl, gl.scan)))
    inputs = [*map(gl.asarray, recurrence_inputs(name))]
    return lambda: gradient(*inputs)


def reset():
    frames, lengths = reset_inputs()
    packed = gl.sequence.pack([gl.zeros(length) for length in lengths], streams=10, steps=100).with_data(
        frames
    )
    delayed = gl.jit(lambda packed: gl.sequence.past_value(packed).data)
    return lambda: delayed(packed)


def topk():
    @gl.jit
    def both(x, cotangent):
        values, pullback = gl.vjp(lambda x: gl.topk(x, 32).values, x)
        return values, *pullback(cotangent)

    inputs = [*map(gl.asarray, topk_inputs())]
    return lambda: both(*inputs)


def columns():
    @gl.jit
    def by_columns(a, b, c):
        for j in range(c.shape[1]):
            column = c[:, j : j + 1]
            column += a @ b[:, j : j + 1]

    a, b, c = map(gl.asarray, columns_inputs())
    return lambda: by_columns(a, b, c) or c


def reduce():
    x, total = gl.asarray(normal(2048, 1024)), gl.jit(lambda x: x.sum(0))
    return lambda: total(x)


def matmul(sizes):
    a, b, product = gl.asarray(normal(*sizes[:2])), gl.asarray(normal(*sizes[1:], seed=1)), gl.jit(gl.matmul)
    return lambda: product(a, b)


FUNCTIONS = SimpleNamespace(
    **{name: getattr(nn, name) for name in dir(nn)}, flip=lambda x, a: gl.flip(x, axis=a)
)


def gradients(name, **options):
    function, arrays = getattr(shared_layers, name)(**options)
    floats = [gl.asarray(array) for array in arrays if array.dtype.kind == "f"]
    others = [gl.asarray(array) for array in arrays[len(floats) :]]
    cotangent = gl.asarray(shared_layers.cotangent_for(gl.jit(function)(FUNCTIONS, *floats, *others).shape))

    @gl.jit
    def both(floats, others, cotangent):
        result, pullback = gl.vjp(lambda *floats: function(FUNCTIONS, *floats, *others), *floats)
        return result, *pullback(cotangent)

    return lambda: both(floats, others, cotangent)


def minilm():
    path, feeds = minilm_inputs()
    graph, inputs = gl.jit(gl.onnx.load(path)), list(feeds.values())
    return lambda: graph(*inputs)


def decoding():
    graph = gl.jit(gl.onnx.load(decoder_path()))
    return lambda: decoded(graph)


def scientific(name):
    loss, arrays = getattr(models, name)()
    gradient = gl.jit(gl.grad(functools.partial(loss, gl, gl.scan, gl.linalg.cholesky_solve), (0, 1)))
    inputs = [*map(gl.asarray, arrays)]
    return lambda: gradient(*inputs)


def diffrax():
    loss, parameters = models.predators()
    gradient = gl.jit(gl.grad(gl.from_jax(loss)))
    return lambda: gradient(parameters)


def blackjax():
    chain, seed = models.sampler()
    compiled = gl.jit(gl.from_jax(chain))
    return lambda: compiled(seed)
