"""`grad`, and the gradients at awkward points."""

import math

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from harness import assert_close


def test_gradients_are_nested_like_their_arguments(mode):
    def function(tree, scale, unused):
        return (tree["a"][0] * tree["b"]).sum() * scale, "aux"

    tree = {"a": (np.array([1.0, 2.0]), None), "b": gl.asarray(3.0)}
    both = gl.value_and_grad(function, (0, -2, 2), has_aux=True)
    (value, aux), (by_tree, by_scale, by_unused) = mode(both)(tree, 2.0, gl.ones(2))
    assert (value.item(), aux, by_scale.item(), by_unused.tolist()) == (18, "aux", 9, [0, 0])
    assert gl.tree.map(gl.Tensor.tolist, by_tree) == {"a": ([6, 6], None), "b": 6}
    assert by_tree["b"].dtype == gl.float32


def test_a_modules_gradient_has_the_keys_of_its_parameters(mode):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model[0].weight, model[0].bias = np.eye(2), np.zeros(2)
    gradients = mode(gl.grad(lambda m, x: m(x).sum()))(model, gl.asarray([1.0, 2.0]))
    assert gl.tree.map(gl.Tensor.tolist, gradients) == {"0.weight": [[2, 4], [2, 4]]}


def test_only_the_argument_is_differentiated_not_other_uses_of_the_tensor(mode):
    x = gl.asarray(3.0)
    assert mode(gl.grad(lambda a, b: a * b * x))(x, x).item() == 9
    assert mode(gl.grad(lambda a: a * gl.grad(lambda b: a + b)(a)))(x).item() == 1


def test_every_use_of_a_parameter_counts_as_it_does_in_a_module(mode):
    model, x = nn.Linear(2, 1), gl.asarray([3.0, 4.0])
    assert mode(lambda: gl.grad(lambda _: model(x).sum())(model.parameters()))()["weight"].tolist() == [
        [3, 4]
    ]


def test_stop_gradient_takes_any_nesting(mode):
    def function(model, x):
        frozen, (y, z) = gl.stop_gradient([model, (x, x * 2)])
        return (frozen(y) * x + z).sum()

    model = nn.Linear(1, 1)
    by_model, by_x = mode(gl.grad(function, (0, 1)))(model, gl.ones(1))
    assert by_model["weight"].item() == 0
    assert_close(by_x, model(gl.ones(1)))


def test_a_norm_has_a_slope_in_its_order():
    gl.check_gradients(lambda x, p: gl.linalg.vector_norm(x, ord=p), (gl.asarray([3.0, -4, 0]), 2.5))


def test_higher_derivatives_are_right_where_a_cotangent_is_zero(mode):
    assert mode(gl.grad(gl.grad(lambda x: gl.sin(x) ** 2)))(0.0).item() == 2
    assert mode(gl.grad(gl.grad(gl.grad(lambda x: gl.sin(x) ** 3))))(0.0).item() == 6


def test_a_modules_gradient_can_be_differentiated_again(mode):
    model = nn.Linear(1, 1, bias=False)
    model.weight = [[2.0]]
    slope = gl.grad(lambda m: (m(gl.ones(1)) ** 3).sum())
    assert mode(gl.grad(lambda m: slope(m)["weight"].sum()))(model)["weight"].item() == 12


def written_twice(x):
    target = gl.zeros(2)
    target[[0, 1, 0]] = x
    return target


AWKWARD = {
    "relu at 0": (nn.relu, [0, 1, -1], [0, 1, 0]),
    "abs at 0": (gl.abs, [0, 2, -2], [0, 1, -1]),
    "std at 0": (gl.std, [1, 1], [0, 0]),
    "unselected sqrt": (lambda x: gl.where(x > 0, gl.sqrt(x), 0), [-1, 0, 4], [0, 0, 0.25]),
    "unselected log and division": (lambda x: gl.where(x > 0, gl.log(x) + 1 / x, x), [0, 1], [1, 0]),
    "unselected overflow": (lambda x: gl.where(x < 9, gl.exp(x) * x, 0), [1000, 0], [0, 1]),
    "masked logsumexp": (lambda x: gl.logsumexp(gl.where(x > 9, x, -math.inf)), [1, 2], [0, 0]),
    "logsumexp of -inf": (gl.logsumexp, [-math.inf, -math.inf], [0, 0]),
    "max with ties": (gl.max, [3, 1, 3], [0.5, 0, 0.5]),
    "maximum with a tie": (lambda x: gl.maximum(x, 1), [0, 1, 2], [0, 0.5, 1]),
    "pooling with ties": (lambda x: nn.max_pool2d(x.reshape(1, 2, 2), 2), [1, 5, 5, 5], [0, 1, 0, 0]),
    "powers at 0": (lambda x: x ** gl.asarray([0.0, 1, 2, 2.5]), [0, 0, 0, 0], [0, 1, 0, 0]),
    "powers of 0": (lambda x: 0.0**x, [0, 2], [0, 0]),
    "prod with a zero": (gl.prod, [2, 0, 3], [0, 6, 0]),
    "prod with two zeros": (gl.prod, [0, 0, 3], [0, 0, 0]),
    "curvature of prod at zeros": (lambda x: gl.grad(gl.prod)(x)[0], [0, 0, 3], [0, 3, 0]),
    "running product with a zero": (gl.cumprod, [2, 0, 3, 5], [1, 2 + 6 + 30, 0, 0]),
    "norms at 0": (
        lambda x: sum(gl.linalg.vector_norm(x, ord=p) for p in (1, 2, 3, math.inf)),
        [0, 0],
        [0, 0],
    ),
    "hypot and complex abs at 0": (lambda x: gl.hypot(x, x) + abs(x * 1j), [0], [0]),
    "masked logaddexp": (lambda x: gl.logaddexp(x, x[::-1]), [-math.inf, -math.inf], [0, 0]),
    "topk with ties and NaN": (lambda x: gl.topk(x, 2).values, [5, 5, math.nan, 1], [1, 0, 1, 0]),
    "repeated writes": (written_twice, [1, 1, 1], [0, 1, 1]),
    "negative base": (lambda x: x**4, [-2], [-32]),
    "saturated sigmoid": (nn.sigmoid, [-1000, 0, 1000], [0, 0.25, 0]),
    "repeated indices": (lambda x: x[[0, 2, 0]], [1, 1, 1], [2, 0, 1]),
}


@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_points(case, mode):
    function, x, expected = AWKWARD[case]
    assert mode(gl.grad(lambda x: function(x).sum()))(gl.asarray(x, gl.float32)).tolist() == expected


def test_writes_through_a_view_are_differentiated_and_reach_the_caller(mode, rng):
    def function(a, b, c):
        column = c[:, 3:4]
        column += a @ b[:, 3:4]
        return (c**2).sum() / 2

    a, b, c = (rng.normal(size=shape) for shape in [(3, 4), (4, 5), (3, 5)])
    expected = c.copy()
    expected[:, 3] += a @ b[:, 3]
    by_a, by_c = mode(gl.grad(function, (0, 2)))(a, b, c)
    for ours, theirs in ((c, expected), (by_c, expected), (by_a, np.outer(expected[:, 3], b[:, 3]))):
        assert_close(ours, theirs, 1e-12)


def test_overwriting_an_operand_does_not_change_its_gradient(mode):
    factor = gl.asarray([3.0])

    def function(x):
        result = (x * factor).sum()
        factor[...] = 100
        return result

    assert (mode(gl.grad(function))(gl.ones(1)).item(), factor.item()) == (3, 100)


def test_a_gradient_passes_through_assignment_to_a_parameter(mode):
    model = nn.Linear(2, 1, bias=False)

    def function(weight):
        model.weight = weight
        return model(gl.asarray([3.0, 4.0])).sum()

    assert mode(gl.grad(function))(gl.ones((1, 2))).tolist() == [[3, 4]]


def test_numpy_may_reuse_an_array_before_the_backward_pass():
    def function(x):
        buffer, total = np.zeros(()), 0
        for buffer[...] in (2, 5):
            total += x * buffer
        return total

    assert gl.grad(function)(1.0).item() == 7


def test_vjp_and_jvp_give_the_rows_and_columns_of_the_jacobian(mode, rng):
    x, matrix, along, back = (rng.normal(size=shape) for shape in (3, (4, 3), 3, 4))
    jacobian = np.cos(matrix @ x)[:, None] * matrix

    def function(x):
        y = gl.sin(matrix @ x)
        return {"y": y, "again": y, "place": y.argmax()}, "aux"

    def both(x):
        _, pullback, aux = gl.vjp(function, x, has_aux=True)
        return (
            pullback({"y": back, "again": back, "place": 0}),
            gl.jvp(function, (x,), (along,), True)[1],
            aux,
        )

    (pulled,), pushed, aux = mode(both)(x)
    assert_close(pulled, 2 * back @ jacobian, 1e-13)
    assert_close(pushed["y"], jacobian @ along, 1e-13)
    assert (pushed["place"].item(), aux) == (0, "aux")


def test_forward_and_reverse_compose_to_hessian_products(mode):
    x, v = gl.asarray([0.0, 2.0]), gl.asarray([1.0, 10.0])

    def products(x):
        cubic = lambda x: (x**3).sum() + x[0] * x[1]  # noqa: E731
        return gl.jvp(gl.grad(cubic), (x,), (v,))[1], gl.grad(lambda x: gl.jvp(cubic, (x,), (v,))[1])(x)

    assert [product.tolist() for product in mode(products)(x)] == [[10, 121]] * 2


def test_a_pullback_is_reusable_and_remembers_its_point(mode):
    x, leaked = gl.asarray([3.0]), []
    _, pullback = gl.vjp(lambda y: y * y * x, x)
    x[...] = 100
    assert [mode(pullback)(gl.full(1, scale))[0].item() for scale in (1.0, 2.0)] == [18, 36]
    gl.jit(lambda x: leaked.append(gl.vjp(gl.sin, x)[1]))(x)
    with pytest.raises(gl.TracingError):
        leaked[0](x)
    with pytest.raises(ValueError, match=r"cotangent of shape \(1,\), got \(2,\)"):
        pullback(gl.ones(2))


def test_check_gradients_accepts_a_network_and_rejects_wrong_slopes():
    model, x = (
        nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(), nn.LayerNorm(4)),
        gl.random.normal((2, 3)),
    )
    gl.check_gradients(lambda model, x: model(x), (model, x), order=2)
    assert model[0].weight.dtype == gl.float32
    with pytest.raises(AssertionError, match="finite differences give"):
        gl.check_gradients(lambda x: x * x.detach(), (x,), modes=["rev"])

    def right_only_once(x):
        return (x * x).detach() + 2 * x.detach() * (x - x.detach())

    gl.check_gradients(right_only_once, (x,))
    with pytest.raises(AssertionError, match="finite differences give"):
        gl.check_gradients(right_only_once, (x,), order=2)


def test_outside_jit_python_control_flow_and_side_outputs_work():
    kept = []

    def halve_until_small(x):
        while x > 1:
            x = x / 2
            kept.append(x)
        return x

    assert gl.grad(halve_until_small)(5.0).item() == 1 / 8
    assert [x.item() for x in kept] == [2.5, 1.25, 0.625]


def test_numpy_cannot_silently_stop_a_gradient():
    with pytest.raises(gl.TracingError, match=r"(?s)np.sin\(x\).*detach"):
        gl.grad(lambda x: x * np.sin(x))(1.0)
    assert gl.grad(lambda x: x * np.sign(x.detach()))(-2.0).item() == -1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gl.grad(lambda x: x)(gl.ones(2)), r"scalar, got float32\[2\]; reduce it"),
        (lambda: gl.grad(lambda x: (x, x))(1.0), "has_aux=True"),
        (lambda: gl.grad(lambda x: x, has_aux=True)(1.0), "expected a pair"),
        (lambda: gl.grad(lambda x: x * 1.0)(1), "floating-point arguments"),
        (lambda: gl.grad(lambda x: x, 1)(1.0), "argnums=1"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(TypeError, match=message):
        call()
