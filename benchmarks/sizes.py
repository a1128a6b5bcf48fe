"""What run-time sizes cost: compilations over 200 random shapes, and a step's time beside a static one's."""

import sys
import time
from statistics import median

import numpy as np

import gradloom as gl
from benchmarks.workloads import HEADS, THREADS, VOCABULARY, WIDTH, random_texts
from gradloom import nn, optim

COMPARED, ROUNDS = 12, 15  # shapes that are also compiled as constants, and timed pairs of steps on each


class Tagger(nn.Module):
    def __init__(self, body):
        self.tokens, self.body, self.head = (
            nn.Embedding(VOCABULARY, WIDTH),
            body,
            nn.Linear(WIDTH, VOCABULARY),
        )

    def forward(self, texts):
        return self.head(self.body(self.tokens(texts))).reshape(-1, VOCABULARY)


class Recurrent(nn.Module):
    def __init__(self):
        self.lstm = nn.LSTM(WIDTH, WIDTH, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Convolutional(nn.Module):
    def __init__(self):
        self.layers = [nn.Conv1d(WIDTH, WIDTH, size, padding=size // 2) for size in (5, 3, 3)]

    def forward(self, x):
        x = x.mT
        for layer in self.layers:
            x = nn.relu(layer(x))
        return x.mT


def transformer():
    options = {"dropout": 0.0, "batch_first": True}
    return nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **options) for _ in range(3)))


BODIES = {"transformer": transformer, "LSTM": Recurrent, "convolutions": Convolutional}


def training_step(body):
    model = Tagger(body)
    optimizer = optim.Adam(model, 1e-4)

    def step(texts, labels):
        optimizer.step(gl.grad(lambda model: nn.cross_entropy(model(texts), labels.reshape(-1)))(model))

    return step


def seconds(step, batch):
    started = time.perf_counter()
    step(*batch)
    return time.perf_counter() - started


def main():
    gl.set_num_threads(THREADS)
    batches = random_texts()
    print(
        "\n| Model | Compilations | Time over static, in all | On the best shape | On the worst |",
        "|---" * 5 + "|",
        sep="\n",
    )
    for name in sys.argv[1:] or BODIES:
        step = training_step(BODIES[name]())
        automatic, times = gl.jit(step), []
        for batch in batches:
            automatic(*batch)
        for batch in batches[-COMPARED:]:
            static = gl.jit(step, dynamic=False)
            pairs = [(seconds(automatic, batch), seconds(static, batch)) for _ in range(ROUNDS)]
            times.append(list(map(median, zip(*pairs, strict=True))))
        dynamic, fixed = np.array(times).T
        ratios = dynamic.sum() / fixed.sum(), min(dynamic / fixed), max(dynamic / fixed)
        print(f"| {name} | {automatic.compilations} |", *(f"{ratio:.2f} |" for ratio in ratios), flush=True)


if __name__ == "__main__":
    main()
