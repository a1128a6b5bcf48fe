"""Train a small network on the bundled digits with a hand-written, compiled step."""

import numpy as np

import gradloom as gl
from gradloom import nn, optim

BATCH_SIZE = 50

gl.seed(0)
(images, labels), held_out = gl.datasets.load_mnist()
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = optim.Adam(model, lr=3e-3)


def loss(model, x, y):
    return nn.cross_entropy(model(x), y)


@gl.jit
def step(x, y):
    value, grads = gl.value_and_grad(loss)(model, x, y)
    optimizer.step(grads)
    return value


print(gl.explain(step, images[:BATCH_SIZE], labels[:BATCH_SIZE]))

for epoch in range(1, 6):
    batches = np.asarray(gl.random.permutation(len(images))).reshape(-1, BATCH_SIZE)
    losses = [step(images[rows], labels[rows]).item() for rows in batches]
    optimizer.lr *= 0.7  # a run-time value, so this compiles nothing
    print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

scores = gl.evaluate(model, nn.cross_entropy, held_out, metrics=[gl.accuracy])
print(f"held-out accuracy {scores['accuracy']:.1%}, compiled {step.compilations} time")
