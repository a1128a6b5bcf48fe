"""Every primitive, eager and compiled, against an independent float64 oracle and finite differences."""

from functools import partial

import numpy as np
import pytest
import scipy.sparse
import scipy.special
import torch
import torch.nn.functional as F

import gradloom as gl
from gradloom import nn
from gradloom.core.dispatch import bind_all
from gradloom.core.tracing import Trace
from gradloom.ops import bind, get
from gradloom.ops.window import Slide
from harness import assert_close, check_batching, check_op

_rng = np.random.default_rng(2)


def real(*shape):
    return _rng.normal(size=shape)


def positive(*shape):
    return _rng.uniform(0.3, 3, size=shape)


def whole(low, high, *shape, dtype=np.int64):
    return _rng.integers(low, high, size=shape).astype(dtype)


def by_torch(function, **settings):
    return lambda *arrays: function(*map(torch.tensor, arrays), **settings).numpy()


def like_numpy(name, *arrays, **settings):
    ours, theirs = getattr(gl, name), getattr(np, name)
    return lambda *x: ours(*x, **settings), lambda *x: theirs(*x, **settings), arrays


def same_code(function, *arrays):
    return function, function, arrays


def like_torch(name, *arrays, **settings):
    return lambda *x: getattr(nn, name)(*x, **settings), by_torch(getattr(F, name), **settings), arrays


def gradient_like_torch(name, argnum, *arrays, **settings):
    """The op's own gradient as the function under test, so that its gradient is a second derivative."""

    def ours(cotangent, *x):
        return gl.grad(lambda *y: (getattr(nn, name)(*y, **settings) * cotangent).sum(), argnum)(*x)

    def theirs(cotangent, *x):
        inputs = [torch.tensor(array, requires_grad=True) for array in x]
        return torch.autograd.grad(getattr(F, name)(*inputs, **settings), inputs, torch.tensor(cotangent))[
            argnum
        ].numpy()

    return ours, theirs, (real(*by_torch(getattr(F, name), **settings)(*arrays).shape), *arrays)


def written(x, y):
    x = x.copy()
    x[1:, ::-3] = y
    x.T[2] *= 3
    return x


def assigned(table, indices, rows):
    table = table.copy()
    table[indices] = rows
    return table


def through_complex(a, b):
    z = (a + 1j * b) ** 4 / (b.astype(np.result_type(b.dtype, 1j)) + 2j)
    return abs(z) + z.conj().imag + (z * z).real


@gl.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, cotangent: (3 * x * x * cotangent,))


def summed_rows(table, indices, rows):
    return table + np.eye(len(table))[indices].T @ rows


def folded_rows(combine, table, indices, rows):
    table = table.copy()
    for index, row in zip(indices, rows, strict=True):
        table[index] = combine(table[index], row)
    return table


def threefry_by_the_paper(key, counter):
    """Python integers throughout."""

    def block(key, counter, mask=2**32 - 1):
        keys = [key >> 32, key & mask, (key >> 32) ^ (key & mask) ^ 0x1BD11BDA]
        a, b = (counter >> 32) + keys[0] & mask, counter + keys[1] & mask
        for round in range(20):
            turn = (13, 15, 26, 6, 17, 29, 16, 24)[round % 8]
            a = a + b & mask
            b = (b << turn & mask | b >> 32 - turn) ^ a
            if round % 4 == 3:
                n = round // 4 + 1
                a, b = a + keys[n % 3] & mask, b + keys[(n + 1) % 3] + n & mask
        return a << 32 | b

    return np.array([block(int(k), int(c)) for k, c in zip(key, counter, strict=True)], np.uint64)


STRIDED = {"stride": (2, 3), "padding": (2, 1), "dilation": (2, 1), "groups": 2}
POOL = {"kernel_size": (3, 2), "stride": (2, 1), "padding": 1}
WINDOW = (Slide(3, stride=2), Slide(2, dilation=3))


def product_and_sample(values, x, other):
    pattern = gl.sparse.CSR(values, [2, 0, 0, 3, 1], [0, 3, 3, 5], (3, 4)).pattern
    product, sample = bind_all(get("sparse_product_and_sample"), values, x, *pattern, other)
    return gl.concat([product.reshape(-1), sample])


def dense_product_and_sample(values, x, other):
    places = [0, 0, 0, 2, 2], [2, 0, 0, 3, 1]
    return np.concat([(scipy.sparse.coo_array((values, places)) @ x).ravel(), (other @ x.T)[places]])


square = gl.custom_jvp(lambda x: x * x)
square.defjvp(lambda primals, tangents: (square(*primals), 2 * primals[0] * tangents[0]))

CASES = {
    **{
        name: like_numpy(name, real(7, 19))
        for name in [
            "negative",
            "abs",
            "sign",
            "floor",
            "ceil",
            "exp",
            "tanh",
            "sin",
            "cos",
            "atan",
            "sinh",
            "cosh",
            "asinh",
            "round",
        ]
    },
    **{
        name: like_numpy(name, positive(7, 19)) for name in ("sqrt", "log", "log1p", "expm1", "log2", "log10")
    },
    **{name: like_numpy(name, np.tanh(real(7, 19)) * 0.9) for name in ("tan", "asin", "acos", "atanh")},
    "acosh": like_numpy("acosh", positive(7, 19) + 1),
    "erfc": (gl.erfc, by_torch(torch.erfc), (real(7, 19),)),
    "erfinv": (gl.erfinv, by_torch(torch.erfinv), (np.tanh(real(7, 19)) * 0.9,)),
    "copysign": like_numpy("copysign", real(7, 19), real(19)),
    **{
        name: like_numpy(name, real(5, 1, 19), positive(3, 19) - 0.2)
        for name in [
            "add",
            "subtract",
            "multiply",
            "divide",
            "maximum",
            "minimum",
            "remainder",
            "floor_divide",
            "less",
            "less_equal",
            "hypot",
            "atan2",
            "logaddexp",
            "nextafter",
        ]
    },
    "erf": (gl.erf, by_torch(torch.erf), (real(7, 19) * 2,)),
    "pow": like_numpy("pow", positive(7, 19), real(19)),
    "equal": like_numpy("equal", whole(0, 3, 7, 19), whole(0, 3, 19)),
    **{
        name: like_numpy(name, whole(-99, 99, 7, 19, dtype=np.int32), whole(0, 9, 19, dtype=np.int32))
        for name in ["bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"]
    },
    "bitwise_invert": like_numpy("bitwise_invert", whole(0, 255, 37, dtype=np.uint8)),
    "where": like_numpy("where", real(7, 1) > 0, real(7, 19), real(19)),
    "clip": same_code(lambda x: x.clip(-0.5, 0.7), real(37)),
    "scale": (lambda a, b: bind(get("scale"), a, b), np.multiply, (real(37), real(37))),
    "cast": same_code(
        lambda x: x.astype(np.float64).astype(x.dtype) + (x * 9).astype(np.int16).astype(x.dtype), real(37)
    ),
    "iota": (lambda x: x * gl.arange(3, 60, 3), lambda x: x * np.arange(3, 60, 3), (real(5, 19),)),
    "reshape": same_code(lambda x: x.transpose(1, 0, 2).reshape(15, 7), real(3, 5, 7)),
    "slice": same_code(lambda x: x[1:, None, ::-2, 3], real(5, 19, 7)),
    "update_slice": same_code(written, real(7, 19), real(6, 7)),
    "concat": (
        lambda *x: gl.concat(x, axis=1),
        lambda *x: np.concat(x, axis=1),
        (real(3, 5), real(3, 11), real(3, 1)),
    ),
    "broadcast": like_numpy("broadcast_to", real(5, 1), shape=(3, 5, 19)),
    "arrange": (lambda x: bind(get("arrange"), x, order=(2, 0, 1)) * x, np.square, (real(3, 5, 19),)),
    **{
        f"{name} over {axis}": like_numpy(name, real(5, 13, 19), axis=axis)
        for name in ("sum", "max")
        for axis in (None, 0, 1, 2, (0, 2))
    },
    **{
        name: like_numpy(name, real(7, 19), axis=1)
        for name in ["min", "mean", "var", "std", "argmax", "argmin"]
    },
    "any": like_numpy("any", real(19, 7) > 1, axis=1),
    "all": like_numpy("all", real(7, 19) > -1, axis=0),
    "logsumexp": (lambda x: gl.logsumexp(x, 1), by_torch(torch.logsumexp, dim=1), (real(7, 19),)),
    "take": like_numpy("take", real(5, 7, 19), whole(-7, 7, 3, 4), axis=1),
    "take_along_axis": like_numpy("take_along_axis", real(7, 19), whole(0, 19, 7, 11), axis=1),
    "integer indexing": same_code(
        lambda x, i, j: x[i, :, j], real(5, 3, 7), whole(0, 5, 4, 1), whole(-7, 7, 11)
    ),
    "scatter_add": (
        lambda *x: bind(get("scatter_add"), *x),
        summed_rows,
        (real(5, 19), whole(0, 5, 11), real(11, 19)),
    ),
    "scatter_reduce": (
        lambda x, i, rows: sum(gl.scatter_reduce(x, i, rows, way) for way in ("amax", "amin", "prod")),
        lambda *x: sum(folded_rows(way, *x) for way in (np.maximum, np.minimum, np.multiply)),
        (real(5, 19), whole(0, 5, 11), real(11, 19)),
    ),
    "argsort": like_numpy("argsort", real(3, 37)),
    "sort": like_numpy("sort", real(19, 3), axis=0),
    "topk": (lambda x: gl.topk(x, 3, 0).values, lambda x: np.sort(x, 0)[:-4:-1], (real(19, 5),)),
    "searchsorted": like_numpy("searchsorted", np.sort(real(9)), real(3, 5)),
    "scatter": same_code(assigned, real(5, 19), whole(0, 5, 11), real(11, 19)),
    **{
        f"{name} over {axis}": like_numpy(name, real(11, 19), axis=axis)
        for name in ("prod", "cumsum", "cumprod")
        for axis in (0, 1)
    },
    "complex": same_code(through_complex, real(7), real(7)),
    "pad": like_numpy("pad", real(3, 5), pad_width=((1, 0), (7, 2)), mode="reflect"),
    "einsum": (
        lambda *x: gl.einsum("iij,bjk,k", *x),
        lambda *x: np.einsum("iij,bjk,k", *x),
        (real(3, 3, 5), real(2, 5, 7), real(7)),
    ),
    "vector_norm": (
        partial(gl.linalg.vector_norm, axis=1, ord=3),
        partial(np.linalg.vector_norm, axis=1, ord=3),
        (real(7, 19),),
    ),
    "checkpoint": (
        lambda x: gl.grad(gl.checkpoint(lambda y: gl.sin(y).sum() ** 2))(x),
        lambda x: 2 * np.sin(x).sum() * np.cos(x),
        (real(19),),
    ),
    "cond": (
        lambda x: gl.cond(x[0] > x[1], gl.sin, gl.exp, x),
        lambda x: np.sin(x) if x[0] > x[1] else np.exp(x),
        (real(19),),
    ),
    "scan": (
        lambda x: gl.scan(lambda c, row: (c * row,) * 2, x[0] * 0 + 1, x)[1],
        partial(np.cumprod, axis=0),
        (real(5, 19),),
    ),
    "while with invariant work": (
        lambda x, w: gl.while_loop(lambda y: y.max() > 0.1, lambda y: y * (x @ w), x),
        lambda x, w: x * (x @ w) * (x @ w),
        (np.array([1.0, 0.5]), np.array([[0.2, 0.1], [0.1, 0.2]])),
    ),
    "while": (
        lambda x: gl.while_loop(lambda y: y.max() > 0.1, lambda y: y * x, x),
        lambda x: x ** np.ceil(np.log(0.1) / np.log(x.max())),
        (positive(19) / 4,),
    ),
    "log1p_exp": like_torch("logsigmoid", real(7, 19) * 9),
    "sparse product": (
        lambda values, x: gl.sparse.CSR(values, [2, 0, 0, 3, 1], [0, 3, 3, 5], (3, 4)) @ x,
        lambda values, x: scipy.sparse.csr_array((values, [2, 0, 0, 3, 1], [0, 3, 3, 5])) @ x,
        (real(5), real(4, 19)),
    ),
    "sparse product and sample": (
        product_and_sample,
        dense_product_and_sample,
        (real(5), real(4, 19), real(3, 19)),
    ),
    "sparse rows": (
        lambda x, i: gl.grad(lambda w: gl.sin(nn.embedding(i, w, sparse=True)).sum())(2 * x).to_dense(),
        lambda x, i: summed_rows(0 * x, i, np.cos(2 * x[i])),
        (np.linspace(-2, 3, 95).reshape(5, 19), np.array([3, 0, 3, 4, 0, 3, 1])),
    ),
    "sigmoid": like_torch("sigmoid", real(7, 19) * 3),
    "bitcast": (
        lambda x: bind(get("bitcast"), x, dtype=gl.float32).astype(gl.int64),
        lambda x: x.view(np.float32).astype(np.int64),
        (whole(2**30, 2**30 + 2**26, 19, dtype=np.int32),),
    ),
    "custom_jvp": (square, np.square, (real(19),)),
    "custom_vjp": (cube, lambda x: x**3, (real(19),)),
    "softmax": like_torch("softmax", real(7, 19), dim=0),
    "attention": like_torch("scaled_dot_product_attention", real(2, 9, 5), real(2, 11, 5), real(2, 11, 7)),
    "attention gradient": gradient_like_torch(
        "scaled_dot_product_attention", 1, real(2, 9, 5), real(2, 11, 5), real(2, 11, 7), is_causal=True
    ),
    "matmul": like_numpy("matmul", real(13, 29), real(29, 37)),
    "matmul of transposes": same_code(lambda a, b: a.T @ b.T, real(29, 13), real(37, 29)),
    "matmul of stacks": like_numpy("matmul", real(2, 1, 7, 5), real(3, 5, 11)),
    "matrix times vector": like_numpy("matmul", real(13, 29), real(29)),
    "vector times vector": like_numpy("matmul", real(29), real(29)),
    "integer matmul": like_numpy("matmul", whole(-9, 9, 5, 11), whole(-9, 9, 11, 7)),
    "conv2d": like_torch("conv2d", real(3, 5, 9, 11), real(7, 5, 3, 3), real(7), padding=1),
    "conv2d strided": like_torch("conv2d", real(2, 6, 11, 13), real(10, 3, 3, 2), **STRIDED),
    "conv2d patches": like_torch("conv2d", real(2, 3, 9, 7), real(5, 3, 4, 2), stride=(4, 2)),
    "conv2d depthwise": like_torch("conv2d", real(2, 11, 7, 9), real(11, 1, 3, 3), groups=11),
    "conv2d input gradient": gradient_like_torch("conv2d", 0, real(2, 4, 7, 9), real(6, 2, 3, 2), **STRIDED),
    "conv2d weight gradient": gradient_like_torch("conv2d", 1, real(2, 4, 7, 9), real(6, 2, 3, 2), **STRIDED),
    "max_pool2d": like_torch("max_pool2d", real(3, 19, 7, 9), **POOL),
    "max_pool2d gradient": gradient_like_torch("max_pool2d", 0, real(2, 19, 7, 9), **POOL),
    "windows": (
        lambda x: bind(get("windows"), x, window=WINDOW),
        lambda x: np.array([[x[i : i + 3, j : j + 4 : 3] for j in range(8)] for i in range(0, 5, 2)]),
        (real(7, 11),),
    ),
    "threefry": (
        lambda key, counter: bind(get("threefry"), key, counter),
        threefry_by_the_paper,
        [_rng.integers(0, 2**64, 19, dtype=np.uint64) for _ in range(2)],
    ),
}
SQUARE = np.eye(4) * 3 + real(4, 4)
SCIENTIFIC = {
    "cholesky": (lambda x: gl.linalg.cholesky(x @ x.T), lambda x: np.linalg.cholesky(x @ x.T), (SQUARE,)),
    "solve": (gl.linalg.solve, np.linalg.solve, (SQUARE, real(4, 2))),
    "det": (gl.linalg.det, np.linalg.det, (SQUARE,)),
    "eigvalsh": (lambda x: gl.linalg.eigvalsh(x + x.T), lambda x: np.linalg.eigvalsh(x + x.T), (SQUARE,)),
    "svdvals": (gl.linalg.svdvals, np.linalg.svdvals, (SQUARE,)),
    "qr": (lambda x: gl.linalg.qr(x).R, lambda x: np.linalg.qr(x).R, (SQUARE,)),
    "fft": (lambda x: gl.fft.rfft(x).imag, lambda x: np.fft.rfft(x).imag, (real(3, 10),)),
    "pinv": (gl.linalg.pinv, np.linalg.pinv, (SQUARE[:3],)),
    **{
        name: (getattr(gl.special, name), getattr(scipy.special, name), (positive(19) / 3.1,))
        for name in ("gammaln", "digamma", "erfcx", "ndtri", "i1e")
    },
}
CASES |= SCIENTIFIC
# These are no function of their operands' values. The compiler alone makes the last.
WITHOUT_ORACLE = {"pause", "print", "pure_callback", "size", "stop_gradient", "unset"}


@pytest.mark.parametrize("case", CASES)
def test_op(case):
    check_op(*CASES[case])


@pytest.mark.slow
@pytest.mark.parametrize("target", ["avx2", "512-bit", "128-bit"], indirect=True)
@pytest.mark.parametrize("case", CASES)
def test_op_on_other_targets(case, target):
    check_op(*CASES[case])


@pytest.mark.parametrize("case", CASES)
def test_op_under_vmap(case):
    check_batching(*CASES[case])


def test_every_primitive_has_a_case_and_all_its_rules():
    trace = Trace()
    for function, _, arrays in CASES.values():
        with trace.active():
            result = function(*map(gl.asarray, arrays))
            result._value()
            if result.dtype.kind == "f":
                gl.grad(lambda *x, function=function: function(*x).sum(), int(arrays[0].dtype.kind != "f"))(
                    *map(gl.asarray, arrays)
                )
    graphs = [graph for node in trace.nodes for graph in node.graphs]
    nodes = [*trace.nodes, *(node for graph in graphs for node in graph.nodes)]
    assert {node.primitive.name for node in nodes} | WITHOUT_ORACLE == set(gl.ops.registry)
    assert all(p.shape and p.reference and (p.derivative or p.definition) for p in gl.ops.registry.values())


def test_stop_gradient_keeps_the_value_and_drops_the_slope(mode):
    value, gradient = mode(gl.value_and_grad(lambda x: (gl.stop_gradient(x) * x).sum()))(
        gl.asarray([2.0, 3.0])
    )
    assert (value.item(), gradient.tolist()) == (13, [2, 3])


def test_debug_print_prints_at_every_call_in_order(mode, capsys):
    @mode
    def shows(x):
        gl.debug.print("first {} {name}", x * 2, name="a")
        gl.debug.print("then {:.1f}", x.sum())

    for start in (1, 5):
        shows(gl.arange(start, start + 2))
    assert capsys.readouterr().out == "first [2 4] a\nthen 3.0\nfirst [10 12] a\nthen 11.0\n"


def test_threefry_gives_the_published_answers():
    key = gl.asarray(np.array([0, 2**64 - 1, 0x13198A2E03707344], np.uint64))
    counter = gl.asarray(np.array([0, 2**64 - 1, 0x243F6A8885A308D3], np.uint64))
    assert bind(get("threefry"), key, counter).tolist() == [
        0x6B20015999BA4EFE,
        0x1CB996FCBB002BE7,
        0xC4923A9C483DF7A0,
    ]


def test_an_op_without_a_kernel_calls_back_into_numpy(own_registry):
    arctan = gl.ops.pointwise(
        "arctan", np.arctan, derivative=gl.ops.rules.slopes(lambda y, x: 1 / (1 + x * x))
    )
    check_op(lambda x: bind(arctan, x.T * 2)[::-1], lambda x: np.arctan(x.T * 2)[::-1], [real(3, 19)])
    assert "NumPy call-back: arctan" in gl.explain(lambda x: bind(arctan, x), gl.ones(3))


def test_an_error_in_a_call_back_reaches_the_caller(own_registry):
    inverse = gl.ops.Primitive("inverse", gl.ops.Kind.OPAQUE, lambda x: x, np.linalg.inv)
    invert = gl.jit(lambda x: bind(inverse, x) + 1)
    with pytest.raises(np.linalg.LinAlgError):
        invert(gl.zeros((2, 2)))
    assert_close(invert(gl.eye(2) * 2), [[1.5, 1], [1, 1.5]])


def test_an_op_without_a_gradient_rule_raises(own_registry, mode):
    erratic = gl.ops.pointwise("erratic", np.cbrt)
    with pytest.raises(NotImplementedError, match="erratic has no gradient rule"):
        mode(gl.grad(lambda x: bind(erratic, x).sum()))(gl.ones(3))
