"""Seeded random cells in a scan. Most keep their rows apart, and many add to running totals."""

import random

import numpy as np

import gradloom as gl
from gradloom import nn


def _reversal(values):
    count = len(values)
    return gl.sparse.CSR(values, np.arange(count)[::-1], np.arange(count + 1), (count, count))


APART = [
    lambda a, b, w, places: a * b + w[0],
    lambda a, b, w, places: a @ w,
    lambda a, b, w, places: (w @ a.T).T - b,
    lambda a, b, w, places: nn.softmax(a, -1) + b.mean(1, keepdims=True),
    lambda a, b, w, places: gl.concat([a[:, 1:], b[:, :1]], axis=1)[:, ::-1],
    lambda a, b, w, places: gl.where(a > 0.1, b, w[places]),
    lambda a, b, w, places: gl.tanh(a.reshape(-1, 1) * w[1, :2]).sum(1).reshape(b.shape),
    lambda a, b, w, places: (a[:, :, None] * b[:, None] * w).sum(1),
]
MIXING = [
    lambda a, b, w, places: a - b.mean(0),
    lambda a, b, w, places: a[::-1] + b,
    lambda a, b, w, places: a.T.reshape(b.shape),
    lambda a, b, w, places: a[places % len(a)],
    lambda a, b, w, places: a @ (b.T @ b),
    lambda a, b, w, places: _reversal(b[:, 0]) @ a,
]
TERMS = [
    lambda a, b, w, places: a.sum(0),
    lambda a, b, w, places: (a.T @ b)[0],
    lambda a, b, w, places: b.T @ a[:, 0],
    lambda a, b, w, places: a[0][gl.arange(len(w))[::-1]],
]


class Recurrence:
    def __init__(self, seed):
        self.seed = seed

    def inputs(self):
        choice, rng = random.Random(self.seed), np.random.default_rng(self.seed)
        steps, rows, width = choice.choice([2, 3, 5]), choice.choice([2, 6, 12]), choice.choice([2, 6, 33])
        turn = choice.choice([np.asarray, np.asarray, np.asfortranarray, np.flip])
        arrays = [
            rng.normal(size=shape) / 3 for shape in [(rows, width), (steps, rows, width), (width, width)]
        ]
        return [*(gl.asarray(turn(array)) for array in arrays), gl.asarray(rng.integers(width, size=rows))]

    def __call__(self, *inputs):
        if self.seed % 2:
            return self._run(*inputs)
        return gl.value_and_grad(lambda *x: sum(gl.sin(y).sum() for y in self._run(*x)), (0, 1, 2))(*inputs)

    def _run(self, start, xs, w, places):
        def step(state, x):
            choice, values, total = random.Random(self.seed), [*state[:2], x], state[2]

            def apply(menu):
                return choice.choice(menu)(values[-1], choice.choice(values), w, places)

            for _ in range(choice.randint(1, 4)):
                values.append(apply(MIXING if choice.random() < 0.15 else APART))
            if choice.random() < 0.3:
                total = total + apply(TERMS)
            return (gl.tanh(values[-1]), choice.choice(values), total), choice.choice(values)

        last, stacked = gl.scan(step, (start, start * 2, w[0]), xs, reverse=self.seed % 3 == 0)
        return [*last, stacked]
