"""Seeded random programs, with views, writes, products, windows, branches, loops and gradients."""

import math
import random

import numpy as np

import gradloom as gl
from gradloom import nn

SIZES = (1, 2, 3, 5, 8, 9, 17, 33)


class Choice(random.Random):
    any_size, most_trips = False, 6
    compares = True  # whether it may look at sizes at all

    def is_within(self, size, limit):
        return not self.compares or size <= limit

    def inner(self):
        """A function that extends a list of values, in the same way at every call."""
        seed = self.random()

        def grow(*values):
            choice = type(self)(seed)
            choice.depth = self.depth + 1
            choice.menu = [
                step for step in self.menu if self.depth < 2 or step not in (branch, scanned, repeated)
            ]
            return choice, _grown(choice, values, choice.randint(1, 4))

        return grow


class Program:
    """Calling it replays the same random choices, so eager and compiled runs do the same work."""

    Choice = Choice

    def __init__(self, seed, steps=12):
        self.seed, self.steps = seed, steps
        self.nests = seed % 4 > 1
        self.differentiated = seed % 3 == 0
        # Half are mostly writes, copies and views, where memory planning has the most ways to go wrong.
        self.menu = (
            STEPS if seed % 2 else [write] * 4 + [overwrite, snapshot, snapshot, view, binary, product]
        )
        if self.nests:
            self.menu, self.steps = [*self.menu, branch, scanned, repeated], steps // 2

    def inputs(self):
        choice, rng = random.Random(self.seed), np.random.default_rng(self.seed)
        sizes = SIZES if self.seed % 5 else (3, 37, 130)  # every fifth is large enough for threads
        shapes = [[choice.choice(sizes) for _ in range(choice.randint(1, 3))] for _ in range(2)]
        arrays = [rng.normal(size=shape) for shape in shapes]
        arrays[1] = choice.choice([np.asarray, np.asfortranarray, np.flip])(arrays[1])
        return [gl.asarray(array) for array in (*arrays, rng.normal(size=shapes[0]))]

    def __call__(self, *inputs):
        if not self.differentiated:
            return self._run(*inputs)
        return gl.value_and_grad(lambda *x: sum(gl.sin(y).sum() for y in self._run(*x)), (0, 1, 2))(*inputs)

    def _run(self, *inputs):
        choice = self.Choice(self.seed)
        choice.menu, choice.depth = self.menu, 0
        values = _grown(choice, inputs, self.steps)
        return [values[-1], *choice.sample(values, 2)]


class ResizableProgram(Program):
    """It reads no size as a number, so one compiled variant serves all sizes that take its branches."""

    class Choice(Choice):
        any_size, most_trips = True, 20

    largest = 40

    def inputs(self, attempt=0):
        """The same ranks at each attempt, with other sizes."""
        ranks, rng = random.Random(self.seed), np.random.default_rng([self.seed, attempt])
        largest = self.largest if self.seed % 5 else self.largest * 7 // 2
        shapes = [rng.choice(range(2, largest), ranks.randint(1, 3), replace=False) for _ in range(2)]
        return [gl.asarray(rng.normal(size=shape)) for shape in (*shapes, shapes[0])]


class ExportableProgram(ResizableProgram):
    """It compares no sizes either, and draws nothing, since a runtime has its own generator."""

    class Choice(Choice):
        any_size, compares = True, False

    largest = 7

    def __init__(self, seed):
        super().__init__(seed, steps=8)
        self.menu = [step for step in self.menu if step is not draw]


def _grown(choice, values, steps):
    values = list(values)
    for _ in range(steps):
        x = values[-1] if choice.random() < 0.5 else choice.choice(values)
        result = choice.choice(choice.menu)(choice, x, values)
        if result is not None and choice.is_within(result.size, 300_000 >> 2 * choice.depth):
            values.append(result)
    return values


def _like(choice, x, values):
    """One of the values, the newest more often than not, in the shape of `x`."""
    found = _partner(choice, x.shape, values[-1:] if choice.random() < 0.6 else values)
    return gl.tanh(found) if choice.random() < 0.7 else found


def branch(choice, x, values):
    def side(grow):
        def run():
            inner, grown = grow(*values)
            return _like(inner, x, grown)

        return run

    return gl.switch((x.sum() > 0.123) * choice.randint(1, 2), [side(choice.inner()) for _ in range(3)])


def scanned(choice, x, values):
    grow, rows = (
        choice.inner(),
        x if x.ndim and choice.is_within(x.shape[0], choice.most_trips - 1) else gl.stack([x, -x]),
    )

    def step(state, row):
        inner, grown = grow(*values, *state, row)
        return (_like(inner, x, grown), state[1] + _like(inner, state[1], grown)), _like(inner, row, grown)

    (last, total), stacked = gl.scan(step, (x, values[0]), rows.copy(), reverse=choice.random() < 0.5)
    values.append(total)
    return choice.choice([last, stacked])


def repeated(choice, x, values):
    grow, trips = choice.inner(), (x.sum() > 0.123) + choice.randint(0, 2)

    def body(state):
        inner, grown = grow(*values, *state[1:])
        return state[0] + 1, _like(inner, x, grown), state[1]

    return gl.while_loop(lambda state: state[0] < trips, body, (0, x, x))[choice.randint(1, 2)]


def _partner(choice, shape, values):
    """Another value, cut or repeated to `shape`."""
    same = [value for value in values if choice.compares and value.shape == tuple(shape)]
    if same and choice.random() < 0.8:
        return choice.choice(same)
    flat = choice.choice(values).reshape(-1)
    count = math.prod(shape)
    return (
        flat[:count] if choice.compares and flat.size >= count else flat[gl.arange(count) % flat.size]
    ).reshape(shape)


def _index(choice, shape):
    def one(extent):
        start = choice.choice([0, extent // 2, extent - 1]) if choice.any_size else choice.randrange(extent)
        return choice.choice(
            [slice(None), start, slice(start, None, 2), slice(start + 1), slice(start, None, -1)]
        )

    return tuple(one(extent) for extent in shape)


def unary(choice, x, values):
    return choice.choice([gl.tanh, gl.negative, nn.relu, nn.sigmoid, gl.copy, lambda y: y * 0.5 + 1])(x)


def binary(choice, x, values):
    other = _partner(choice, [choice.choice([extent, extent, 1]) for extent in x.shape], values)
    return choice.choice(
        [gl.add, gl.subtract, lambda a, b: a * gl.tanh(b), lambda a, b: gl.where(a > 0.1, a, b)]
    )(x, other)


def reduce(choice, x, values):
    axes = tuple(axis for axis in range(x.ndim) if choice.random() < 0.4)
    return choice.choice([gl.mean, gl.max, gl.logsumexp])(x, axes, keepdims=choice.random() < 0.5)


def view(choice, x, values):
    kind = choice.randrange(3)
    if kind == 0:
        return x[_index(choice, x.shape)]
    if kind == 1:
        return x.transpose(choice.sample(range(x.ndim), x.ndim))
    return x.reshape(choice.choice([(-1,), (*x.shape[-1:], -1), (-1, *x.shape[:1]), (1, *x.shape)]))


def write(choice, x, values):
    index = _index(choice, x.shape) if choice.random() < 0.6 else ...
    source = _partner(choice, x[index].shape, values)
    if choice.random() < 0.5:
        x[index] = source
    else:
        x[index] += gl.tanh(source)


def overwrite(choice, x, values):
    target = choice.choice(values[:3])
    target[...] = _partner(choice, target.shape, values)


def snapshot(choice, x, values):
    return choice.choice(values[:3]).copy()


def product(choice, x, values):
    if not x.ndim:
        return None
    shape = (x.shape[-1], choice.choice(SIZES))
    other = (
        _partner(choice, shape[::-1], values).T if choice.random() < 0.5 else _partner(choice, shape, values)
    )
    return x @ other / x.shape[-1]


def window(choice, x, values):
    if x.ndim not in (3, 4) or not choice.is_within(x.size, 20_000):
        return None
    size, stride = choice.randint(2, 3), choice.randint(1, 2)
    if choice.random() < 0.4:
        return nn.max_pool2d(x, size, stride, padding=1)
    if choice.random() < 0.5 and not choice.any_size:  # groups pin a size
        weight = _partner(choice, (x.shape[-3], 1, size, size), values)
        return nn.conv2d(x, weight, stride=stride, padding=1, groups=x.shape[-3]) / size
    weight = _partner(choice, (choice.choice(SIZES), x.shape[-3], size, size), values)
    return nn.conv2d(x, weight, stride=stride, padding=1) / x.shape[-3]


def join(choice, x, values):
    return (
        gl.stack([x, _partner(choice, x.shape, values)], axis=choice.randint(0, x.ndim))
        if x.ndim < 4
        else None
    )


def draw(choice, x, values):
    return x + gl.random.uniform(x.shape, dtype=x.dtype)


def normalise(choice, x, values):
    """Along any axis, so rows of every layout pass through stages."""
    if not x.ndim:
        return None
    axis, gain = choice.randrange(x.ndim), _partner(choice, x.shape[-1:], values)
    if choice.random() < 0.5:
        return choice.choice([nn.softmax, nn.log_softmax])(x, axis) * gain
    centred = x - x.mean(axis, keepdims=True)
    return centred * gl.rsqrt((centred**2).mean(axis, keepdims=True) + 0.1) * gain


def attend(choice, x, values):
    if x.ndim < 2 or not choice.is_within(x.size * x.shape[-2], 200_000):
        return None
    query, key, value = (gl.tanh(_partner(choice, (*x.shape[:-1], 6), [y, *values])) for y in (x, x, -x))
    return nn.scaled_dot_product_attention(query, key, value, is_causal=choice.random() < 0.5)


def few_rows(choice, x, values):
    rows, depth, columns = choice.randint(2, 8), choice.choice([128, 141]), choice.choice(SIZES)
    weight = _partner(choice, (columns, depth), values)
    return gl.tanh(_partner(choice, (rows, depth), [x])) @ weight.T / depth


STEPS = [unary, unary, binary, binary, reduce, view, view, write, write, product, window, join, draw]
STEPS += [normalise, attend, few_rows]


def solve(choice, x, values):
    if not x.ndim or x.shape[-1] > 40:
        return None
    root = gl.tanh(_partner(choice, (x.shape[-1], 3), values))
    matrix, columns = root @ root.T + gl.eye(x.shape[-1]), x.reshape(-1, x.shape[-1]).T
    if choice.random() < 0.5:
        return gl.linalg.cholesky_solve(columns, gl.linalg.cholesky(matrix))
    return gl.linalg.solve(matrix, columns) + gl.linalg.slogdet(matrix).logabsdet / 9


def spectrum(choice, x, values):
    if not x.ndim:
        return None
    axis = choice.randrange(x.ndim)
    bins = gl.fft.rfft(x, axis=axis)
    turned = bins * gl.exp(1j * gl.tanh(_partner(choice, bins.shape, values)))
    return gl.fft.irfft(turned, x.shape[axis], axis)


def special(choice, x, values):
    name = choice.choice(["gammaln", "digamma", "log_ndtr", "ndtri", "i1e"])
    return getattr(gl.special, name)(gl.tanh(x) * 0.3 + 0.5)


def sparse_rows(choice, x, values):
    if not x.ndim:
        return None
    indices = gl.arange(choice.choice(SIZES)) ** 2 % x.shape[0]
    return gl.grad(lambda table: gl.sin(nn.embedding(indices, table, sparse=True)).sum())(-x).to_dense()


class SparseProgram(Program):
    def __init__(self, seed):
        super().__init__(seed)
        self.menu = [*self.menu, *[sparse_rows] * 4]


def scatter(choice, x, values):
    if not x.ndim:
        return None
    axis, way = choice.randrange(x.ndim), choice.choice(["amax", "amin", "prod", "mean"])
    places, rows = gl.arange(x.shape[axis]) // 2, gl.tanh(_partner(choice, x.shape, values))
    return gl.scatter_reduce(x, places, rows, way, axis, include_self=choice.random() < 0.5)


class ScientificProgram(Program):
    def __init__(self, seed):
        super().__init__(seed)
        self.menu = [*self.menu, *[solve, spectrum, special, scatter] * 2]
