"""A GRU learns to predict each next character of lines of Python, which are packed so that none is padded."""

import argparse
import inspect
import tarfile

import numpy as np

import gradloom as gl
from gradloom import nn, optim

source = (inspect.getsource(argparse) + inspect.getsource(tarfile)).encode("ascii", "replace")
lines = [
    np.frombuffer(b"\n" + line.strip() + b"\n", np.uint8) for line in source.splitlines() if line.strip()
]
inputs, targets = [line[:-1] for line in lines], [line[1:] for line in lines]


class NextCharacter(nn.Module):
    def __init__(self):
        self.embedding, self.gru, self.head = nn.Embedding(128, 32), nn.GRU(32, 128), nn.Linear(128, 128)

    def forward(self, characters):
        return self.head(self.gru(self.embedding(characters))[0])


gl.seed(0)
model = NextCharacter()
training = [[x for number, x in enumerate(part) if number % 10] for part in (inputs, targets)]
history = gl.fit(
    model,
    nn.cross_entropy,
    optim.Adam(model, lr=1e-2),
    tuple(training),
    validation=(inputs[::10], targets[::10]),
    epochs=3,
    metrics=[gl.accuracy],
)
print(f"held-out accuracy {history['val_accuracy'][-1]:.1%}")

line = np.frombuffer(b"\nraise ValueErr", np.uint8)
(logits,) = gl.predict(model, [line])
print(line.tobytes().decode().strip(), "->", repr(chr(logits[-1].argmax())))
