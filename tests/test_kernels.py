"""Generated code at sizes that need blocks, splits and threads, and its accuracy."""

import itertools
import math
import os
import random

import numpy as np
import pytest
import scipy.special

import gradloom as gl
from gradloom import nn
from gradloom.backends.cpu.kernels import generate
from harness import assert_close, plan_of, run_python, slow

PRODUCTS = [
    (2, 2, 2),
    (67, 1301, 45),
    (301, 70, 1100),
    (5, 40_003, 7),
    (3001, 9, 19),
    (9, 2, 70_001),
    (530, 700, 290),
]


@pytest.mark.parametrize(("rows", "depth", "columns"), PRODUCTS)
def test_products_with_a_fused_epilogue(rows, depth, columns, target, rng):
    dtype, orders = (np.float32, np.float64)[depth % 2], rng.permutation(list("CCFF"))
    a = rng.normal(size=(rows, depth)).astype(dtype, order=orders[0])
    b = rng.normal(size=(depth, columns)).astype(dtype, order=orders[1])
    bias = rng.normal(size=columns).astype(dtype)
    result = gl.jit(lambda a, b, bias: nn.relu(a @ b + bias))(a, b, bias)
    assert_close(result, np.maximum(a.astype(np.float64) @ b + bias, 0), 10 * np.finfo(dtype).eps)


def test_every_tiling_fits_its_scratch_memory(target, rng):
    """Generating a product asserts that. Nothing is compiled or run, so the sizes can be large."""
    for _ in range(25):
        rows, depth, columns = (int(size) for size in 2 ** rng.uniform(1, 14, size=3))
        dtype, orders = rng.choice(["f4", "f8"]), rng.choice(["C", "F"], size=2)
        operands = np.empty((rows, depth), dtype, orders[0]), np.empty((depth, columns), dtype, orders[1])
        (kernel,) = plan_of(gl.matmul, *operands).kernels
        assert generate(kernel, target, threads=int(rng.choice([1, 2, 5, 64]))).steps


def test_large_transposed_operands(target, rng):
    a, b, images = rng.normal(size=(301, 211)), rng.normal(size=(301, 131)), rng.normal(size=(3, 75, 9, 11))

    def work(a, b, images):
        return a.T @ b, b.T @ a, a[:131, :131].T * 2 + b[:131], images.transpose(0, 3, 2, 1) + 1

    for ours, expected in zip(gl.jit(work)(a, b, images), work(a, b, images), strict=True):
        assert_close(ours, expected, 1e-13)


@pytest.mark.parametrize("threads", [1, 3, 7])
def test_any_thread_count_gives_right_and_repeatable_results(threads, rng):
    gl.set_num_threads(threads)
    x = rng.normal(size=(700, 411)).astype(np.float32)

    def work(x):
        return x.T @ x, x.sum(), x.sum(0), x.max(1), x * 2 + x[0]

    first = gl.jit(work)(x)
    for ours, expected in zip(first, work(x.astype(np.float64)), strict=True):
        assert_close(ours, expected)
    again = gl.jit(work)
    for _ in range(20):
        assert [np.asarray(t).tobytes() for t in again(x)] == [np.asarray(t).tobytes() for t in first]


def check_against_torch(name, arrays, rng, **settings):
    cotangent = rng.normal(size=getattr(nn, name)(*arrays, **settings).shape)

    def weighted(*x):
        result = getattr(nn, name)(*x, **settings)
        return (result * cotangent).sum(), result

    both = gl.grad(weighted, range(len(arrays)), has_aux=True)
    eager, compiled = (gl.tree.leaves(run(*arrays)) for run in (both, gl.jit(both)))
    for ours, reference in zip(compiled, eager, strict=True):
        assert_close(ours, reference, 1e-12)

    torch = pytest.importorskip("torch", reason="compiled matches eager, but PyTorch is absent")
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = getattr(torch.nn.functional, name)(*inputs, **settings)
    expected.backward(torch.tensor(cotangent))
    for found in (eager, compiled):
        for ours, theirs in zip(found, [*(x.grad for x in inputs), expected.detach()], strict=True):
            assert_close(ours, theirs.numpy(), 1e-12)


def seeds(quick, total):
    return [seed if seed < quick else pytest.param(seed, marks=pytest.mark.slow) for seed in range(total)]


@pytest.mark.parametrize("seed", seeds(6, 80))
def test_convolutions_of_random_geometry(seed, rng):
    pick = random.Random(seed).choice
    groups, batch = pick([1, 1, 2, 3]), pick([1, 2, 9])
    size, stride, dilation = (
        (pick(values), pick(values)) for values in ([1, 2, 3, 5], [1, 1, 2, 3, 4], [1, 1, 2, 3])
    )
    padding = pick([0, 1, 4]), pick([0, 2])
    image = [(k - 1) * d + pick([1, 2, 6, 13]) for k, d in zip(size, dilation, strict=True)]
    channels, filters = pick([1, 3, 8, 37]), pick([1, 2, 16, 35])
    arrays = [
        rng.normal(size=(batch, channels * groups, *image)),
        rng.normal(size=(filters * groups, channels, *size)),
    ]
    check_against_torch(
        "conv2d", arrays, rng, stride=stride, padding=padding, dilation=dilation, groups=groups
    )


@pytest.mark.parametrize("seed", seeds(6, 60))
def test_pooling_of_random_geometry_with_ties(seed, rng):
    pick = random.Random(seed).choice
    size, stride, dilation = (
        (pick(values), pick(values)) for values in ([1, 2, 3, 5, 12], [1, 2, 3], [1, 1, 2])
    )
    padding = [pick([0, k // 2]) for k in size]
    image = [(k - 1) * d + pick([1, 2, 6, 13]) for k, d in zip(size, dilation, strict=True)]
    x = rng.integers(-3, 3, size=(pick([1, 4]), pick([1, 3, 37]), *image)).astype(np.float64)
    check_against_torch(
        "max_pool2d",
        [x],
        rng,
        kernel_size=size,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=pick([False, True]),
    )


def test_pooling_keeps_nan_and_never_picks_padding(mode):
    x = gl.asarray([[[-math.inf, -math.inf, 1, math.nan]]])
    pool = lambda x: nn.max_pool2d(x, (1, 3), 1, (0, 1))  # noqa: E731
    assert_close(mode(pool)(x), [[[-math.inf, 1, math.nan, math.nan]]])
    assert mode(gl.grad(lambda x: pool(x).sum()))(x).tolist() == [[[1, 0, 1, 2]]]


@pytest.mark.parametrize("shape", [(3_000_001,), (400_001, 3), (3, 400_001), (2050, 1031), (70, 33, 500)])
def test_float32_sums_stay_accurate_along_any_axis(shape, mode, rng):
    x = rng.uniform(0.09, 0.11, size=shape).astype(np.float32)
    axes = [None, *range(x.ndim)]
    sums = mode(lambda x: [gl.sum(x, axis) for axis in axes])(x)
    for axis, ours in zip(axes, sums, strict=True):
        np.testing.assert_allclose(ours, x.sum(axis, dtype=np.float64), rtol=4e-6)


# For oracles. They must be well conditioned too, since on Windows a long double is a float64.
WIDER = {np.float32: np.float64, np.float64: np.longdouble}
ONE_OPERAND = ["sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "erf", "erfc"]
ONE_OPERAND += [a + name + h for name in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")]


@pytest.mark.parametrize("dtype", [np.float32, *slow(np.float64)])
@pytest.mark.parametrize("name", [*ONE_OPERAND, "hypot", "atan2", "pow"])
def test_elementary_functions_are_within_four_ulp(name, dtype, rng):
    info = np.finfo(dtype)
    anything = rng.integers(0, 256, 100_000 * info.bits // 8, dtype=np.uint8).view(dtype)
    edge = math.log(info.max)
    ranges = [rng.uniform(-bound, bound, 100_000) for bound in (0.01, 0.6, 2, 25, 1.2 * edge, 2e5)]
    ranges.append(np.arange(70_000) * (np.pi / 2))
    special = [0.0, -0.0, 1, -1, np.inf, -np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal]
    with np.errstate(all="ignore"):
        x = np.concat([anything, *(np.asarray(part, dtype) for part in (*ranges, 1 + ranges[0], special))])
        operands = [x] if name in ONE_OPERAND else [x, np.roll(x, 1)]
        oracle = np.vectorize(getattr(math, name)) if "erf" in name else getattr(np, name)
        exact = oracle(*(operand.astype(WIDER[dtype]) for operand in operands))
        rounded = exact.astype(dtype)
        ours, finite = np.asarray(gl.jit(getattr(gl, name))(*operands)), np.isfinite(rounded)
        assert (np.abs(ours - exact) / np.spacing(np.abs(rounded)))[finite].max() <= 4
    np.testing.assert_array_equal(ours[~finite], rounded[~finite])
    np.testing.assert_array_equal(np.signbit(ours[finite]), np.signbit(rounded[finite]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_erfinv_is_within_four_ulp(dtype, rng):
    near_one = 1 - 2.0 ** -rng.uniform(1, np.finfo(dtype).nmant + 1, 50_000)
    x = np.concat([rng.uniform(-1, 1, 50_000), near_one, 10 ** rng.uniform(-30, 0, 1000)]).astype(dtype)
    exact = scipy.special.erfinv(x.astype(np.float64))
    allowed = 4 if dtype == np.float32 else 6  # where SciPy's own error counts too
    found = np.asarray(gl.jit(gl.erfinv)(x))
    assert (np.abs(found - exact) / np.spacing(np.abs(exact).astype(dtype))).max() <= allowed
    edges = np.array([1, -1, 0, 1.5, -np.inf, np.nan], dtype)
    np.testing.assert_array_equal(gl.jit(gl.erfinv)(edges), scipy.special.erfinv(edges))


@pytest.mark.parametrize("name", ["pow", "atan2"])
def test_functions_of_two_floats_at_their_edges(name, target, rng):
    edges = np.float32([0, 1, 2, 3, 10, 0.5, 2.5, 1e-40, 2**24 - 1, 1e30, np.inf, np.nan])
    a, b = (x.ravel() for x in np.meshgrid(*[np.concat([edges, -edges])] * 2))
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(a.astype(np.float64), b.astype(np.float64)).astype(np.float32)
    found = np.asarray(gl.jit(getattr(gl, name))(a, b))
    np.testing.assert_allclose(found, expected, rtol=0 if name == "pow" else 4e-7)
    np.testing.assert_array_equal(*(np.signbit(x[~np.isnan(expected)]) for x in (found, expected)))


def test_a_gathers_gradient_is_shared_by_threads_and_keeps_its_order(rng):
    indices, rows = rng.integers(50, size=(40, 100)), rng.normal(size=(40, 100, 70)).astype(np.float32)
    expected = np.zeros((50, 70), np.float32)
    np.add.at(expected, indices, rows)
    gradient = gl.jit(lambda indices, rows: gl.vjp(lambda x: x[indices], gl.zeros((50, 70)))[1](rows)[0])
    assert "scatter_add  (2 chunks)" in str(gl.explain(gradient, indices, rows))
    np.testing.assert_array_equal(gradient(indices, rows), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_logsigmoid_and_sigmoid_are_within_four_ulp(dtype, rng):
    x = np.concat([rng.uniform(-bound, bound, 100_000) for bound in (0.01, 2, 80)]).astype(dtype)
    wide = x.astype(WIDER[dtype])
    exact = {nn.logsigmoid: -np.logaddexp(0, -wide), nn.sigmoid: 1 / (1 + np.exp(-wide))}
    for function, expected in exact.items():
        errors = np.abs(np.asarray(gl.jit(function)(x)) - expected) / np.spacing(
            np.abs(expected).astype(dtype)
        )
        assert errors.max() <= 4


@pytest.mark.parametrize("seed", seeds(8, 60))
def test_topk_matches_a_stable_sort(seed, rng):
    pick = random.Random(seed).choice
    extent, dtype = pick([1, 7, 100, 1031, 9001]), pick(["f4", "f4", "f8", "i1", "u4", "u8", "i8", "?"])
    k, largest = min(extent, pick([1, 5, 32, 300, 2000])), pick([True, False])
    noise = rng.normal(size=extent) * 40
    odd = (
        rng.choice([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1], extent)
        if "f" in dtype
        else noise * 2**57
    )
    rows = [
        noise,
        np.sort(noise),
        -np.sort(noise),
        noise * 0,
        noise // 30,
        noise * (np.arange(extent) % 64 < 1),
        odd,
    ]
    with np.errstate(invalid="ignore"):
        x = np.array(rows).astype(dtype, order=pick("CF"))

    def key(number):
        return (1, 0) if number != number else (0, number)

    expected = [sorted(range(extent), key=lambda i: key(row[i]), reverse=largest)[:k] for row in x.tolist()]
    for run in (gl.topk, gl.jit(gl.topk)):
        values, indices = run(x, k, -1, largest)
        assert indices.tolist() == expected
        np.testing.assert_array_equal(values, np.take_along_axis(x, np.array(expected), 1))


@pytest.mark.parametrize("shape", [(1_000_001,), (70_001, 19), (19, 70_001)])
def test_float32_running_sums_stay_accurate(shape, mode, rng):
    x, axis = rng.uniform(0.09, 0.11, size=shape).astype(np.float32), np.argmax(shape)
    np.testing.assert_allclose(mode(gl.cumsum)(x, axis), x.cumsum(axis, np.float64), rtol=1e-6)


def all_pairs(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_floats_behave_as_in_numpy(dtype, mode):
    a, b = all_pairs([0.0, -0.0, 0.5, 1, -1, -2.5, 7, np.inf, -np.inf, np.nan], dtype)
    names = [
        "add",
        "multiply",
        "divide",
        "floor_divide",
        "remainder",
        "pow",
        "maximum",
        "minimum",
        "equal",
        "not_equal",
        "less",
        "greater_equal",
    ]
    for name, ours in zip(names, mode(lambda a, b: [getattr(gl, n)(a, b) for n in names])(a, b), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(
                ours, getattr(np, name)(a, b), rtol=4 * np.finfo(dtype).eps, err_msg=name
            )
    assert_close(mode(gl.sign)(a), np.sign(a))
    assert_close(mode(lambda x: x.reshape(10, 10).max(1))(a), a.reshape(10, 10).max(1))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.int64, np.uint64])
def test_integer_arithmetic_cannot_trap_and_matches_numpy(dtype, mode):
    info = np.iinfo(dtype)
    a, b = all_pairs([v for v in (info.min, -7, -1, 0, 1, 2, 7, 64, info.max) if v >= info.min], dtype)
    names = [
        "add",
        "subtract",
        "multiply",
        "floor_divide",
        "remainder",
        "maximum",
        "less",
        "bitwise_left_shift",
        "bitwise_right_shift",
    ]
    for name, ours in zip(names, mode(lambda a, b: [getattr(gl, n)(a, b) for n in names])(a, b), strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(ours, getattr(np, name)(a, b), err_msg=name)
    powers = np.asarray(mode(gl.pow)(a, b))
    np.testing.assert_array_equal(powers[b >= 0], a[b >= 0] ** b[b >= 0])
    assert powers[b < 0].tolist() == [
        int(x) ** (int(y) % 2) * (abs(int(x)) == 1) for x, y in zip(a[b < 0], b[b < 0], strict=True)
    ]


def test_floats_saturate_when_cast_to_integers(mode):
    x = gl.asarray([math.nan, math.inf, -math.inf, 300.7, -1.9, 2.0**63])
    bytes_, longs = mode(lambda x: (x.astype(gl.uint8), x.astype(gl.int64)))(x)
    assert bytes_.tolist() == [0, 255, 0, 255, 0, 255]
    assert longs.tolist() == [0, 2**63 - 1, -(2**63), 300, -1, 2**63 - 1]


def test_products_follow_ieee(mode):
    a, b = gl.asarray([[0.0, 1], [1, 1]]), gl.asarray([[math.inf, 1], [1, 1]])
    assert_close(mode(gl.matmul)(a, b), [[math.nan, 1], [math.inf, 2]])


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
def test_kernels_touch_nothing_beyond_their_arrays():
    script = """
        import ctypes, mmap
        import numpy as np
        import gradloom as gl
        from gradloom import nn

        def fenced(at_end, *shape):
            # Ones that lie right against a page that cannot be touched.
            size, page = 4 * int(np.prod(shape)), mmap.PAGESIZE
            room = -(-size // page) * page
            memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
            for fence in (0, page + room):
                assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + fence), page, 0) == 0
            array = memory[page + at_end * (room - size) :][:size].view(np.float32).reshape(shape)
            array[...] = 1
            return array

        @gl.jit
        def work(a, b, c, image, weight):
            c += a @ b.T
            windows = nn.max_pool2d(image, 3, 2, 1).sum() + nn.conv2d(image, weight).sum()
            return (a.T @ c).sum() + a.sum(0).max() + b.sum(1).max() + windows

        shapes = (7, 13), (19, 13), (7, 19), (2, 5, 3, 3), (3, 5, 2, 2)
        print(*(work(*(fenced(at_end, *shape) for shape in shapes)).item() for at_end in (0, 1)))
    """
    assert run_python(script).split() == [str(13 * 19 * 7 * 14 + 7 + 13 + 40 + 24 * 20.0)] * 2


@pytest.mark.parametrize("shape", [(1, 1, 6, 37), (1, 1, 37, 1), (1, 3, 5, 8)])
@pytest.mark.parametrize("axes", [(2,), (3,), (1, 2), (2, 3)])
def test_a_reduction_fused_with_pooling_or_its_slopes(shape, axes, rng):
    """With one plane, no axis is left for vectors to run along."""
    torch = pytest.importorskip("torch")

    def sums(x, pool, jvp, vjp):
        (pooled, forward), backward = jvp(pool, (x,), (x * x,)), vjp(pool, x)[1]
        return pooled.sum(axes), forward.sum(axes), backward(pooled)[0].sum(axes)

    x, window = rng.normal(size=shape), {"kernel_size": 3, "stride": 2, "padding": 1}
    theirs = torch.autograd.functional.jvp, torch.func.vjp
    expected = sums(torch.tensor(x), lambda x: torch.nn.functional.max_pool2d(x, **window), *theirs)
    for which, wanted in enumerate(expected):
        one = gl.jit(lambda x, n: sums(x, lambda x: nn.max_pool2d(x, **window), gl.jvp, gl.vjp)[n])
        assert_close(one(x, which), wanted.numpy(), 1e-12)
