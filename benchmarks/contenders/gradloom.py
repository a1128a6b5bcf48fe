import itertools

import gradloom as gl
from benchmarks.workloads import (
    LENET_SETTINGS,
    THREADS,
    columns_inputs,
    lenet_inputs,
    mlp_inputs,
    normal,
    topk_inputs,
)
from gradloom import nn, optim

VERSION = gl.__version__
gl.set_num_threads(THREADS)


def _training(model, optimizer, weights, inputs, labels):
    model.load_state_dict(weights)
    x, ys = gl.asarray(inputs), itertools.cycle(map(gl.asarray, labels))

    @gl.jit
    def step(x, y):
        value, grads = gl.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(model)
        optimizer.step(grads)
        return value

    return lambda: step(x, next(ys)).item()


def lenet(dropout=0.5):
    model = gl.models.LeNet(dropout=dropout)
    return _training(model, model.optimizer(**LENET_SETTINGS), *lenet_inputs())


def mlp():
    model = nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    return _training(model, optim.Adam(model), *mlp_inputs())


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


def matmul():
    a, b, product = gl.asarray(normal(1024, 1024)), gl.asarray(normal(1024, 1024, seed=1)), gl.jit(gl.matmul)
    return lambda: product(a, b)
