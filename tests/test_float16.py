"""Float16, against NumPy: its conversions, arithmetic by way of float32, and what refuses it."""

import numpy as np
import pytest

import gradloom as gl
from gradloom import nn
from gradloom.ir.types import NARROW
from harness import assert_close, run_python

EVERY = np.arange(2**16, dtype=np.uint16).view(np.float16)
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.slow)])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"


def halves(rng, *shape):
    return rng.normal(size=shape).astype(np.float16)


def host(x):
    return np.asarray(x.to_device("cpu"))


def assert_same_bits(actual, expected):
    """NumPy itself may quieten a NaN or not, so only its sign counts."""
    actual = host(actual)
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual), np.signbit(expected))


def hard_to_round(dtype):
    """Every float16, every tie between two, their neighbours in `dtype`, and the ends of its range."""
    finite = np.append(EVERY[:0x7C00].astype(dtype), dtype(65536))
    info, points = np.finfo(dtype), np.concatenate([finite, (finite[1:] + finite[:-1]) / 2])
    least_nan = (np.array([np.inf], dtype).view(f"u{info.bits // 8}") + 1).view(dtype)
    ends = np.array([info.max, info.tiny, info.smallest_subnormal, np.inf, np.nan], dtype)
    sizes = np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, 0), ends, least_nan])
    return np.concatenate([sizes, -sizes])


def check_conversions(device):
    sources = [hard_to_round(np.float32), hard_to_round(np.float64), np.arange(-70_000, 70_000), EVERY > 1]
    for source in sources:
        found = gl.jit(lambda x: x.astype(gl.float16))(gl.asarray(source, device=device))
        assert_same_bits(found, source.astype(np.float16))
    dtypes = gl.float32, gl.float64, gl.bool, gl.int16
    *found, whole = gl.jit(lambda x: [x.astype(to) for to in dtypes])(gl.asarray(EVERY, device=device))
    for x in found:
        assert_same_bits(x, EVERY.astype(x.dtype))
    saturated = np.nan_to_num(EVERY.astype(np.float64)).clip(-32768, 32767).astype(np.int16)
    assert_same_bits(whole, saturated)
    assert_same_bits(gl.asarray(EVERY, device=device).astype(gl.int16), saturated)


def test_conversions_are_numpys(target):
    check_conversions("cpu")


def test_conversions_on_the_gpu(cuda):
    check_conversions(cuda)


def test_a_gradient_on_the_gpu(mode, cuda, rng):
    slope, x = gl.grad(lambda x: gl.tanh(x @ x).mean()), halves(rng, 4, 4)
    found = mode(slope)(gl.asarray(x, device=cuda))
    assert found.dtype == gl.float16
    assert_close(host(found).astype(np.float64), slope(x.astype(np.float64)), 1e-2)


def test_conversions_call_no_helper_on_any_machine():
    script = """
        import gradloom as gl
        from gradloom.backends.cpu import CpuBackend, Target, linker
        from gradloom.compiler import lower
        from harness import plan_of

        x = gl.ones(37, gl.float16)
        plan = plan_of(lambda x, y: (x * x + y.astype(x.dtype)).astype(y.dtype), x, gl.ones(37, gl.float64))
        (kernel,) = lower(plan, arrays=10).kernels
        for machine, cpu in [("aarch64", "generic"), ("x86_64", "x86-64"), ("x86_64", "x86-64-v4")]:
            target = Target(f"{machine}-unknown-linux-gnu", cpu, "", 16, 16)
            code = linker.compile_object(CpuBackend(target, 1).generate(kernel).source, target)
            print(b"__trunc" in code or b"__extend" in code or b"__gnu" in code)
    """
    assert run_python(script).split() == ["False"] * 3


# Each rounds exactly, so whole programs of them agree with NumPy bit for bit.
STEPS = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: a - b.T,
    lambda xp, a, b: a * b[::-1],
    lambda xp, a, b: a / b[2],
    lambda xp, a, b: a * 0.1 + 3,
    lambda xp, a, b: a * 1e-3 * b * 1e-3,
    lambda xp, a, b: xp.sqrt(abs(a)),
    lambda xp, a, b: xp.floor(a * 300) * 100,
    lambda xp, a, b: xp.where(a < b, -a, b),
    lambda xp, a, b: xp.where(a > 0, 0.3, a),
    lambda xp, a, b: xp.concat([a[:4], b[4:]]),
    lambda xp, a, b: a[np.arange(19) * 5 % 7],
    lambda xp, a, b: a - xp.max(b, axis=1, keepdims=True),
    lambda xp, a, b: xp.sort(a, axis=0),
    lambda xp, a, b: (a.astype(xp.float64) / 3 + b).astype(xp.float16),
]


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed, mode, device):
    rng = np.random.default_rng(seed)
    choices = [(STEPS[rng.integers(len(STEPS))], *rng.integers(n + 2, size=2)) for n in range(12)]

    def program(xp, *values):
        values = list(values)
        for n, (step, a, b) in enumerate(choices):
            values.append(step(xp, values[a], values[b]))
            values[-1][n, 1::2] += values[a][0, 1::2]
        return values[2:]

    inputs = halves(rng, 19, 19), halves(rng, 19, 19)
    found = mode(lambda *xs: program(gl, *xs))(*(gl.asarray(x, device=device) for x in inputs))
    for actual, expected in zip(found, program(np, *inputs), strict=True):
        np.testing.assert_array_equal(host(actual), expected, strict=True)


def _looped(x):
    carry, ys = gl.scan(lambda c, row: (gl.tanh(c @ x + row), c.sum()), x[0], x)
    _, grown = gl.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + s[1] * carry / 4), (0, ys))
    return gl.cond(x[0, 0] > 0, lambda: grown * 2, lambda: grown - carry)


FUNCTIONS = {
    "matmul": lambda x: x @ x.T + x @ x[0],
    "convolution": lambda x: nn.max_pool2d(nn.conv2d(x[None, None], x[None, None, :3, :3], padding=1), 2),
    "running": lambda x: x.cumsum(0) + x.cumprod(1) + x.prod(0) + x.std(1),
    "lookups": lambda x: gl.scatter_add(x, [1, 1, 0], x[[2, 2, 3]]) + gl.topk(x, 1).values,
    "elementary": lambda x: gl.hypot(x, x.T) + gl.erf(x) * gl.exp(x) + gl.sin(x) ** 2,
    "layers": lambda x: nn.layer_norm(nn.gelu(x), 6, x[0], x[1]) + nn.softmax(x),
    "attention": lambda x: nn.scaled_dot_product_attention(x, x.T, x, is_causal=True),
    "loops": _looped,
    "checkpoint": gl.checkpoint(lambda x: gl.tanh(x) @ x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_transforms_agree_with_float64(name, mode, device, rng):
    function, batch = FUNCTIONS[name], halves(rng, 2, 6, 6) / 2

    def everything(xs):
        slope = gl.grad(lambda x: gl.sin(function(x)).sum())
        return *gl.jvp(function, (xs[0],), (xs[1],)), gl.vmap(slope)(xs)

    found = mode(everything)(gl.asarray(batch, device=device))
    for actual, expected in zip(found, everything(gl.asarray(batch, gl.float64)), strict=True):
        assert actual.dtype == gl.float16
        assert_close(host(actual).astype(np.float64), expected, 2e-2)


def test_counts_and_sums_are_wide(mode):
    def summaries(x):
        column, labels = x[:, None], gl.zeros(len(x), gl.int64)
        return [
            (x[:5000].sum(), 2500),
            (x[:5000] @ x[:5000], 1250),
            (x[:5000].cumsum()[-1], 2500),
            (gl.scatter_add(x[:1], labels[:4999], x[:4999])[0], 2500),
            (x.mean(), 0.5),
            (gl.ops.reduction.logsumexp(x), 0.5 + np.log(2**18)),
            (nn.softmax(x)[0], 2**-18),
            (gl.grad(gl.max)(x)[0], 2**-18),
            (nn.mse_loss(input=x, target=x * 0), 0.25),
            (nn.cross_entropy(gl.concat([column, column], axis=1), labels), np.log(2)),
            (nn.rms_norm(x[:4] * 2000, 4)[0], 1),
            (nn.normalize(column[:1] * 0)[0, 0], 0),
        ]

    found = mode(lambda x: [pair[0] for pair in summaries(x)])(x := gl.full(2**18, 0.5, gl.float16))
    np.testing.assert_array_equal(np.stack(found), np.float16([p[1] for p in summaries(x)]), strict=True)


def test_scalars_and_integers_do_not_widen_it(mode):
    x = gl.ones(2, gl.float16)
    found = mode(lambda x, rate: [x * rate, x * np.float64(2), x + gl.arange(2), x + gl.ones(2)])(x, 0.1)
    assert [y.dtype for y in found] == [gl.float16] * 3 + [gl.float32]
    assert NARROW.isdisjoint(gl.__array_namespace_info__().dtypes().values())


def test_a_sparse_product_sums_wide(mode):
    matrix = gl.sparse.csr(np.ones((1, 5000), np.float16))
    assert_same_bits(mode(lambda x: matrix @ x)(gl.ones(5000, gl.float16)), np.float16([5000]))
    assert matrix.to_scipy().toarray().tolist() == [[1] * 5000]


def test_random_draws(mode):
    uniform, normal, classes = mode(
        lambda: (
            gl.random.uniform(200_000, dtype=gl.float16),
            gl.random.normal(200_000, dtype=gl.float16),
            gl.random.categorical(200_000, gl.asarray([1000, 1000], gl.float16)),
        )
    )()
    assert uniform.dtype == normal.dtype == gl.float16
    assert uniform.min() == 0 and uniform.max() < 1 and abs(uniform.mean() - 0.5) < 0.005
    assert abs(normal.std() - 1) < 0.01 and abs(normal).max() > 4  # eleven digits would stop at 3.9
    assert abs(classes.mean() - 0.5) < 0.005


def test_a_model_converts_runs_and_is_saved(mode, rng, tmp_path):
    model, x = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU()), halves(rng, 16, 4)
    expected = model(x)
    assert model.astype(gl.float16)[1].running_mean.dtype == gl.float16
    before = model[1].running_mean.copy()
    found = mode(model)(x)
    assert found.dtype == gl.float16
    assert_close(found.astype(gl.float32), expected, 1e-2)
    assert_close(model[1].running_mean.astype(gl.float32), 1.9 * before.astype(gl.float32), 1e-2)
    gl.save(model.state_dict(), tmp_path / "model")
    loaded = gl.load(tmp_path / "model")
    assert_same_bits(loaded["0.weight"], np.asarray(model[0].weight).astype(np.float32))
    model.load_state_dict(loaded)


def test_what_cannot_work_refuses_it_by_name():
    model, x = nn.Linear(2, 2), gl.ones((1, 2), gl.float16)
    optimizer = gl.optim.Adam(model)
    gradients = gl.grad(lambda model: model(x).sum())(model.astype(gl.float16))
    refusals = {
        "Adam.step": lambda: optimizer.step(gradients),
        "nextafter": lambda: gl.nextafter(x, 2),
    }
    for name, call in refusals.items():
        with pytest.raises(TypeError, match=rf"{name}: float16 is not supported here; .*gl.float32"):
            call()
