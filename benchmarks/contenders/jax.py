"""Each step is one jitted function with its state donated, in the layouts that XLA likes best on a CPU."""

import functools
import itertools

import jax
import jax.numpy as jnp

from benchmarks import scientific as models
from benchmarks.recurrences import LOSSES, recurrence_inputs
from benchmarks.workloads import (
    HEADS,
    LAYERS,
    RESNET_BLOCKS,
    RESNET_SETTINGS,
    VOCABULARY,
    WHILE_BOUND,
    WHILE_TOLERANCE,
    WIDTH,
    columns_inputs,
    gru_cell,
    gru_inputs,
    lenet_inputs,
    lenet_settings,
    lstm_inputs,
    mlp_inputs,
    normal,
    padded,
    resnet_inputs,
    topk_inputs,
    transformer_inputs,
    while_inputs,
)

VERSION = jax.__version__


def _cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[:, None], axis=1).mean()


def _training(step, state, inputs, labels):
    step, x, ys = (
        jax.jit(step, donate_argnums=0),
        jnp.asarray(inputs),
        itertools.cycle(map(jnp.asarray, labels)),
    )

    def call():
        nonlocal state
        state, value = step(state, x, next(ys))
        return float(value)

    return call


def _zeros(params):
    return jax.tree.map(jnp.zeros_like, params)


def _turned(weights):
    return {name: jnp.asarray(w.transpose(2, 3, 1, 0) if w.ndim == 4 else w.T) for name, w in weights.items()}


def lenet(dropout=0.5, batch=64):
    weights, images, labels = lenet_inputs(batch)
    params = _turned(weights)
    lr, momentum, decay = (lenet_settings(batch)[key] for key in ("lr", "momentum", "weight_decay"))

    def loss(p, x, y, key):
        for layer in ("conv1", "conv2"):
            x = jax.lax.conv_general_dilated(
                x, p[f"{layer}.weight"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
            )
            x = jax.lax.reduce_window(
                jax.nn.relu(x + p[f"{layer}.bias"]),
                -jnp.inf,
                jax.lax.max,
                (1, 2, 2, 1),
                (1, 2, 2, 1),
                "VALID",
            )
        x = jax.nn.relu(x.transpose(0, 3, 1, 2).reshape(len(x), -1) @ p["fc1.weight"] + p["fc1.bias"])
        x = jnp.where(jax.random.bernoulli(key, dropout, x.shape), 0, x / (1 - dropout))
        return _cross_entropy(x @ p["fc2.weight"] + p["fc2.bias"], y)

    def step(state, x, y):
        params, velocity, key = state
        key, used = jax.random.split(key)
        value, grads = jax.value_and_grad(loss)(params, x, y, used)
        grads = jax.tree.map(lambda g, p: g + decay * p if p.ndim > 1 else g, grads, params)
        velocity = jax.tree.map(lambda v, g: momentum * v + g, velocity, grads)
        params = jax.tree.map(lambda p, g, v: p - lr * (g + momentum * v), params, grads, velocity)
        return (params, velocity, key), value

    return _training(step, (params, _zeros(params), jax.random.key(0)), images.transpose(0, 2, 3, 1), labels)


def mlp():
    weights, inputs, labels = mlp_inputs()

    def loss(p, x, y):
        return _cross_entropy(jax.nn.relu(x @ p["0.weight"] + p["0.bias"]) @ p["2.weight"] + p["2.bias"], y)

    return _with_adam(loss, _turned(weights), 1e-3, inputs, labels)


def _with_adam(loss, params, lr, inputs, labels):
    def step(state, x, y):
        params, mean, square, count = state
        value, grads = jax.value_and_grad(loss)(params, x, y)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        square = jax.tree.map(lambda s, g: 0.999 * s + 0.001 * g * g, square, grads)
        size, correction = lr / (1 - 0.9**count), jax.lax.rsqrt(1 - 0.999**count)
        params = jax.tree.map(
            lambda p, m, s: p - size * m / (jnp.sqrt(s) * correction + 1e-8), params, mean, square
        )
        return (params, mean, square, count + 1), value

    return _training(step, (params, _zeros(params), _zeros(params), jnp.float32(1)), inputs, labels)


def _normalised(p, name, x, axes):
    mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
    return (x - mean) * jax.lax.rsqrt(variance + 1e-5) * p[f"{name}.scale"] + p[f"{name}.shift"]


def _norm(name, size):
    return {f"{name}.scale": jnp.ones(size), f"{name}.shift": jnp.zeros(size)}


def resnet():
    """It keeps no running statistics, which can only favour it."""
    weights, images, labels = resnet_inputs()
    params = _turned(weights)
    for name in (name for name, w in weights.items() if w.ndim == 4):
        params |= _norm(name, len(weights[name]))

    def stage(p, name, x, stride):
        weight, layout = p[f"{name}.weight"], ("NHWC", "HWIO", "NHWC")
        padding = [(len(weight) // 2,) * 2] * 2
        x = jax.lax.conv_general_dilated(x, weight, (stride, stride), padding, dimension_numbers=layout)
        return _normalised(p, f"{name}.weight", x, (0, 1, 2))

    def loss(p, x, y):
        x, padding = jax.nn.relu(stage(p, "conv1", x, 2)), [(0, 0), (1, 1), (1, 1), (0, 0)]
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 3, 3, 1), (1, 2, 2, 1), padding)
        for name, _, _, stride in RESNET_BLOCKS:
            shortcut = stage(p, f"{name}.downsample.0", x, stride) if stride > 1 else x
            x = jax.nn.relu(stage(p, f"{name}.conv1", x, stride))
            x = jax.nn.relu(stage(p, f"{name}.conv2", x, 1) + shortcut)
        return _cross_entropy(x.mean((1, 2)) @ p["fc.weight"] + p["fc.bias"], y)

    def step(state, x, y):
        value, grads = jax.value_and_grad(loss)(state[0], x, y)
        velocity = jax.tree.map(lambda v, g: RESNET_SETTINGS["momentum"] * v + g, state[1], grads)
        return (jax.tree.map(lambda p, v: p - RESNET_SETTINGS["lr"] * v, state[0], velocity), velocity), value

    return _training(step, (params, _zeros(params)), images.transpose(0, 2, 3, 1), labels)


def transformer():
    weights, texts, labels = transformer_inputs(LAYERS)
    params = _turned(weights) | {name: jnp.asarray(weights[name]) for name in ("tokens.weight", "places")}
    for layer in (f"layers.{number}" for number in range(LAYERS)):
        params |= _norm(f"{layer}.norm1", WIDTH) | _norm(f"{layer}.norm2", WIDTH)
        params[f"{layer}.self_attn.in_proj_bias"] = jnp.zeros(3 * WIDTH)
        params[f"{layer}.self_attn.out_proj.bias"] = jnp.zeros(WIDTH)

    def loss(p, texts, y):
        def dense(name, x):
            return x @ p[f"{name}weight"] + p[f"{name}bias"]

        x = p["tokens.weight"][texts] + p["places"]
        for layer in (f"layers.{number}" for number in range(LAYERS)):
            three = dense(f"{layer}.self_attn.in_proj_", _normalised(p, f"{layer}.norm1", x, -1))
            heads = (part.reshape(*texts.shape, HEADS, -1) for part in jnp.split(three, 3, -1))
            attended = jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape)
            x += dense(f"{layer}.self_attn.out_proj.", attended)
            wide = dense(f"{layer}.linear1.", _normalised(p, f"{layer}.norm2", x, -1))
            x += dense(f"{layer}.linear2.", jax.nn.gelu(wide, approximate=False))
        return _cross_entropy((x @ p["head.weight"]).reshape(-1, VOCABULARY), y)

    return _with_adam(loss, params, 1e-4, texts, labels)


def gru():
    def total(weights, xs, cotangent):
        def step(h, x):
            return (gru_cell(weights, h, x, jax.nn.sigmoid, jnp.tanh),) * 2

        return (jax.lax.scan(step, jnp.zeros(cotangent.shape[1:]), xs)[1] * cotangent).sum()

    inputs, gradients = jax.tree.map(jnp.asarray, gru_inputs()), jax.jit(jax.grad(total))
    return lambda: jax.block_until_ready(gradients(*inputs))


def lstm():
    weights, *sequences = lstm_inputs()
    params, (x, cotangent) = (
        tuple(map(jnp.asarray, weights.values())),
        (jnp.asarray(padded(s)) for s in sequences),
    )

    def loss(params, x, cotangent):
        into, across, *biases = params

        def step(state, from_input):
            admit, keep, candidate, show = jnp.split(from_input + state[0] @ across.T, 4, -1)
            cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
            hidden = jax.nn.sigmoid(show) * jnp.tanh(cell)
            return (hidden, cell), hidden

        return (
            jax.lax.scan(step, (jnp.zeros((64, 128)),) * 2, x @ into.T + sum(biases))[1] * cotangent
        ).sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))
    return lambda: jax.block_until_ready(gradients(params, x, cotangent))[0]


def while_():
    def settled(w, u):
        def step(state, _):  # a while_loop has no gradient, so a bounded scan stands still once it is done
            h, change = state
            new = jnp.where(change >= WHILE_TOLERANCE, 0.9 * h + 0.1 * jnp.tanh(h @ w + u), h)
            return (new, jnp.abs(new - h).max()), None

        return jax.lax.scan(step, (jnp.zeros_like(u), 1.0), length=WHILE_BOUND)[0][0].sum()

    inputs, gradient = [*map(jnp.asarray, while_inputs())], jax.jit(jax.grad(settled))
    return lambda: gradient(*inputs).block_until_ready()


def recurrence(name):
    gradient = jax.jit(jax.grad(functools.partial(LOSSES[name], jnp, jax.lax.scan)))
    inputs = [*map(jnp.asarray, recurrence_inputs(name))]
    return lambda: gradient(*inputs).block_until_ready()


def topk():
    @jax.jit
    def both(x, cotangent):
        values, pullback = jax.vjp(lambda x: jax.lax.top_k(x, 32)[0], x)
        return values, *pullback(cotangent)

    inputs = [*map(jnp.asarray, topk_inputs())]
    return lambda: jax.block_until_ready(both(*inputs))


def columns():
    def by_columns(a, b, c):
        return jax.lax.fori_loop(0, c.shape[1], lambda j, c: c.at[:, j].add(a @ b[:, j]), c)

    (a, b, c), step = map(jnp.asarray, columns_inputs()), jax.jit(by_columns, donate_argnums=2)

    def call():
        nonlocal c
        c = step(a, b, c).block_until_ready()
        return c

    return call


def reduce():
    x, total = jnp.asarray(normal(2048, 1024)), jax.jit(lambda x: x.sum(0))
    return lambda: total(x).block_until_ready()


def scientific(name):
    def cholesky_solve(b, factor):
        return jax.scipy.linalg.cho_solve((factor, True), b)

    loss, arrays = getattr(models, name)()
    gradient = jax.jit(jax.grad(functools.partial(loss, jnp, jax.lax.scan, cholesky_solve), (0, 1)))
    inputs = [*map(jnp.asarray, arrays)]
    return lambda: jax.block_until_ready(gradient(*inputs))


def diffrax():
    loss, parameters = models.predators()
    gradient, parameters = jax.jit(jax.grad(loss)), jnp.asarray(parameters)
    return lambda: gradient(parameters).block_until_ready()


def blackjax():
    chain, seed = models.sampler()
    compiled, seed = jax.jit(chain), jnp.asarray(seed)
    return lambda: compiled(seed).block_until_ready()
