"""A layer whose output is the fixed point of h = tanh(h W + x), differentiated in two ways."""

import gradloom as gl

gl.seed(0)
weight, x = (
    gl.random.normal((32, 32), std=0.08, dtype=gl.float64),
    gl.random.normal((16, 32), dtype=gl.float64),
)


def settle(function, start):
    """Apply `function` until the result stops changing."""

    def body(state):
        new = function(state[0])
        return new, abs(new - state[0]).max()

    return gl.while_loop(lambda state: state[1] > 1e-12, body, (start, gl.inf), max_steps=1000)[0]


def update(weight, x, h):
    return gl.tanh(h @ weight + x)


def through_the_loop(weight, x):
    """Its gradient runs back through every trip, however many there were."""
    return settle(lambda h: update(weight, x, h), gl.zeros_like(x))


def forward(weight, x):
    h = implicit(weight, x)
    return h, (weight, x, h)


def backward(residuals, cotangent):
    """The cotangent at a fixed point is a fixed point too, so no trip need be kept."""
    _, pullback = gl.vjp(update, *residuals)
    return pullback(settle(lambda total: cotangent + pullback(total)[2], cotangent))[:2]


implicit = gl.custom_vjp(through_the_loop)
implicit.defvjp(forward, backward)

unrolled, solved = (
    gl.jit(gl.grad(lambda weight, layer=layer: (layer(weight, x) ** 2).sum()))(weight)
    for layer in (through_the_loop, implicit)
)
print(f"largest gradient {abs(unrolled).max():.3f}, largest difference {abs(unrolled - solved).max():.1e}")
