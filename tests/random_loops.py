"""Seeded random loops over a few numbers. They are inlined, and much of their work can leave them."""

import random

import numpy as np

import gradloom as gl

SHAPES = [(), (1,), (2,), (3,), (5,), (2, 2), (3, 3), (2, 3), (4, 4), (2, 3, 2), (17,), (9, 9)]


def _like(x, shape):
    flat, count = x.reshape(-1), int(np.prod(shape))
    if flat.size < count:
        flat = gl.tile(flat, -(-count // flat.size))
    return flat[:count].reshape(shape)


def _product(choice, a, b, table, place):
    if not a.ndim:
        return a * b
    other = _like(b, choice.choice([(a.shape[-1],), (a.shape[-1], 3), (a.shape[-1], a.shape[-1])]))
    return a @ (other.T if other.shape[0] == other.shape[-1] and choice.random() < 0.5 else other) / 4


def _reduced(choice, a, b, table, place):
    axes = tuple(axis for axis in range(a.ndim) if choice.random() < 0.6)
    return choice.choice([gl.mean, gl.max, gl.logsumexp])(a * _like(b, a.shape), axes)


def _written(choice, a, b, table, place):
    flat = a.reshape(-1).copy()
    flat[choice.choice([place % len(flat), slice(0, None, 2), -1])] = b.sum() / b.size
    return flat.reshape(a.shape)


def _branch(choice, a, b, table, place):
    return gl.cond(b.sum() > 0.1234, lambda: gl.sin(a), lambda: a * 0.5 - _like(b, a.shape))


def _inner_loop(choice, a, b, table, place):
    if choice.random() < 0.5:
        return gl.scan(lambda h, x: (gl.tanh(h + x), None), a, b.reshape(-1)[:4])[0]
    return gl.while_loop(lambda s: s[0] < place % 3, lambda s: (s[0] + 1, gl.cos(s[1])), (0, a))[1]


STEPS = [
    lambda choice, a, b, table, place: a * _like(b, a.shape) + 0.25,
    lambda choice, a, b, table, place: a / (_like(b, a.shape) ** 2 + 1),
    lambda choice, a, b, table, place: gl.log(a * a + 1) - gl.sqrt(abs(_like(b, a.shape)) + 1),
    lambda choice, a, b, table, place: choice.choice([gl.tanh, gl.sin, gl.sigmoid])(a.T),
    lambda choice, a, b, table, place: a + table[place],
    lambda choice, a, b, table, place: a.reshape(-1)[place % a.size] + b,
    lambda choice, a, b, table, place: choice.choice([gl.cumsum, gl.sort])(a.reshape(-1)[::-1]) / a.size,
    *(_product, _product, _reduced, _reduced, _written, _branch, _inner_loop),
]


class SmallLoop:
    def __init__(self, seed):
        self.seed = seed

    def inputs(self):
        choice, rng = random.Random(self.seed), np.random.default_rng(self.seed)
        steps, shapes = choice.choice([1, 3, 7]), [choice.choice(SHAPES) for _ in range(3)]
        arrays = [rng.normal(size=s) / 2 for s in [shapes[0], shapes[1], (steps, *shapes[2]), (2000,)]]
        arrays[2] = choice.choice([np.asarray, np.asfortranarray, np.flip])(arrays[2])
        return [*map(gl.asarray, arrays), gl.asarray(rng.integers(2000, size=steps))]

    def __call__(self, *inputs):
        if self.seed % 2:
            return self._run(*inputs)
        return gl.value_and_grad(lambda *x: sum(gl.sin(y).sum() for y in self._run(*x)), (0, 1, 2, 3))(
            *inputs
        )

    def _run(self, start, weight, xs, table, places):
        def step(state, row):
            choice, (h, total, log), (x, place) = random.Random(self.seed), state, row
            values = [weight, h, x]
            for _ in range(choice.randint(2, 5)):
                values.append(choice.choice(STEPS)(choice, *choice.choices(values, k=2), table, place))
            for _ in range(choice.randint(0, 2)):
                term = _like(choice.choice(values), total.shape)
                total = choice.choice([total + term, total - term, term + total])
            if choice.random() < 0.3:
                log[place] += values[-1].sum()
            return (gl.tanh(_like(choice.choice(values), h.shape)), total, log), choice.choice(values)

        state = start, weight * 0, table.copy()
        if self.seed % 3:
            state, stacked = gl.scan(step, state, (xs, places), reverse=self.seed % 3 == 1)
            return [*state, stacked]

        def trip(both):
            return both[0] + 1, step(both[1], (xs[both[0]], places[both[0]]))[0]

        return list(gl.while_loop(lambda both: both[0] < len(xs), trip, (0, state))[1])
