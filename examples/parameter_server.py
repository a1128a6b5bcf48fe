"""Trains LeNet on two workers with its own functions. The model is a list of weights, then velocities."""

import numpy as np

import gradloom as gl
from gradloom import nn

SHAPES = [(32, 1, 5, 5), (32,), (64, 32, 5, 5), (64,), (512, 3136), (512,), (10, 512), (10,)]


def logits(weights, images, training):
    x = nn.max_pool2d(nn.relu(nn.conv2d(images, *weights[0:2], padding=2)), 2)
    x = nn.max_pool2d(nn.relu(nn.conv2d(x, *weights[2:4], padding=2)), 2)
    x = nn.relu(nn.linear(x.reshape(len(x), -1), *weights[4:6]))
    return nn.linear(nn.dropout(x, 0.5, training), *weights[6:8])


@gl.jit
def gradients(model, hyperparams, images, labels):
    def loss(weights):
        penalty = sum((weight**2).sum() for weight in weights[::2]) * hyperparams["l2"] / 2
        return nn.cross_entropy(logits(weights, images, training=True), labels) + penalty

    return gl.grad(loss)(model[:8])


@gl.jit
def aggregate(model, hyperparams, gradients):
    """Nesterov's momentum."""
    rate, momentum = hyperparams["lr"], hyperparams["momentum"]
    velocities = [momentum * velocity - rate * g for velocity, g in zip(model[8:], gradients, strict=True)]
    moves = [momentum * velocity - rate * g for velocity, g in zip(velocities, gradients, strict=True)]
    return [weight + move for weight, move in zip(model[:8], moves, strict=True)] + velocities


@gl.jit
def validate(model, hyperparams, images, labels):
    scores = logits(model[:8], images, training=False)
    return nn.cross_entropy(scores, labels), gl.accuracy(scores, labels)


gl.seed(0)
training, held_out = gl.datasets.load_mnist()
weights = [
    gl.random.normal(shape, std=np.sqrt(2 / np.prod(shape[1:])) * (len(shape) > 1)) for shape in SHAPES
]
server = gl.distributed.ParameterServer(workers=2, partition="random")
model = server.train(
    weights + [gl.zeros(shape) for shape in SHAPES],
    training,
    gradients=gradients,
    aggregate=aggregate,
    hyperparams={"lr": 0.02, "momentum": 0.9, "l2": 5e-4},
    epochs=6,
    batch_size=32,
    shuffle=True,
    validation=held_out,
    validate=validate,
    progress=True,
)
print(f"held-out accuracy {server.history['val_accuracy'][-1]:.1%}")
