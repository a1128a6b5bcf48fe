"""What the author of a `kernel` rule is told."""

import pytest

import gradloom as gl
from gradloom.ops import Kind, Primitive, bind


def run(element):
    def kernel(grid, x, y):
        for (i,) in grid.parallel(x.shape):
            y[i] = element(grid.builder, x[i], i)

    op = Primitive("trial", Kind.OPAQUE, shape=lambda x: x, reference=None, kernel=kernel)
    return gl.jit(lambda x: bind(op, x))(gl.asarray([1.0, 2.0, 4.0])).tolist()


def test_a_number_divides_by_an_expression(own_registry):
    assert run(lambda builder, x, i: 1 / x) == [1, 0.5, 0.25]


@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda builder, x, i: x * builder.index(i), "got float32 and int64; convert one"),
        (lambda builder, x, i: builder.variable(0.5).value, r"pass builder.constant\(0.5, dtype\)"),
        (lambda builder, x, i: setattr(builder.variable(0), "value", x), "of int64 was given float32"),
        (lambda builder, x, i: (x > 0).select(1.0, 0.0), "two numbers have no dtype"),
        (lambda builder, x, i: list(builder.range(i, -1, -1)), "a step above zero, got -1"),
    ],
)
def test_a_mistake_is_named(element, message, own_registry):
    with pytest.raises((TypeError, ValueError), match=message):
        run(element)
