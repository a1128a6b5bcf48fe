"""A small transformer learns to predict the next character of Python's own `argparse` module."""

import argparse
import inspect

import numpy as np

import gradloom as gl
from gradloom import nn, optim

CONTEXT, WIDTH, BATCH_SIZE, STEPS = 32, 64, 32, 600

alphabet, codes = np.unique(list(inspect.getsource(argparse)), return_inverse=True)
text = gl.asarray(codes)


class Transformer(nn.Module):
    def __init__(self):
        self.characters, self.places = nn.Embedding(len(alphabet), WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(alphabet)))

    def forward(self, tokens):
        x = self.characters(tokens) + self.places.weight
        for layer in self.layers:
            x = layer(x, is_causal=True)
        return self.head(x)


gl.seed(0)
model = Transformer()
optimizer = optim.AdamW(model, lr=optim.Warmup(optim.CosineDecay(1e-2, STEPS), 30))


def loss(model, windows):
    return nn.cross_entropy(model(windows[:, :-1]).swapaxes(1, 2), windows[:, 1:])


@gl.jit
def step():
    """Even choosing the batch is part of the compiled call."""
    starts = gl.random.randint((BATCH_SIZE, 1), len(text) - CONTEXT)
    value, grads = gl.value_and_grad(loss)(model, text[starts + gl.arange(CONTEXT + 1)])
    optimizer.step(optim.clip_grad_norm(grads, 1.0)[0])
    return value


@gl.jit
def sample_next(window):
    return gl.random.categorical((), model(window[None])[0, -1] / 0.7)


print(gl.explain(step).splitlines()[0])
for number in range(STEPS + 1):
    value = step()
    if number % 100 == 0:
        print(f"step {number}: loss {value:.3f}")

written = list(codes[len(codes) // 2 :][:CONTEXT])
for _ in range(300):
    written.append(sample_next(np.array(written[-CONTEXT:])).item())
print("".join(alphabet[written]))
