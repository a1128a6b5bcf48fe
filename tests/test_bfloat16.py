"""Bfloat16 and autocast, against ml_dtypes and PyTorch. What float16 shares with it is in its own tests."""

import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import gradloom as gl
from gradloom import nn
from harness import assert_close, slow

EVERY = np.arange(2**16, dtype=np.uint16).view(gl.bfloat16)
F = torch.nn.functional
pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")


def wide(x):
    return np.asarray(x.to_device("cpu")).astype(np.float64)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_conversions_round_to_nearest_even(device, target, cuda):
    ends = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    floats = ((np.arange(2**16, dtype=np.uint32) << 16)[:, None] | ends).view(np.float32)
    expected = torch.tensor(floats).bfloat16().double().numpy()
    convert = gl.jit(lambda x, dtype: x.astype(dtype), static_argnums=1)
    for source in (floats, floats.astype(np.float64)):
        np.testing.assert_array_equal(wide(convert(gl.asarray(source, device=device), gl.bfloat16)), expected)
    np.testing.assert_array_equal(wide(convert(gl.asarray(EVERY, device=device), gl.float64)), floats[:, 0])


def test_a_float64_is_rounded_once(mode):
    just_over_a_tie = gl.asarray([1 + 2**-8 + 2**-40], gl.float64)
    assert mode(lambda x: x.astype(gl.bfloat16))(just_over_a_tie).item() == 1 + 2**-7
    assert mode(lambda x: gl.ones(1, gl.bfloat16) * x)(just_over_a_tie.item()).item() == 1 + 2**-7
    assert gl.asarray([just_over_a_tie.item()], gl.bfloat16).item() == 1 + 2**-7
    assert mode(lambda x: x.astype(gl.bfloat16))(gl.asarray(2**24 + 2**16 + 1)).item() == 2**24 + 2**17


def test_numbers_beside_every_tie_round_to_their_own_side(mode):
    finite = np.arange(0x7F7F, dtype=np.uint16)
    low, high = (bits.view(gl.bfloat16).astype(np.float64) for bits in (finite, finite + 1))
    ties, even = (low + high) / 2, np.where(finite % 2, high, low)
    given = np.concat([np.nextafter(ties, 0), ties, np.nextafter(ties, np.inf), [1e300, np.inf, np.nan]])
    expected = np.concat([low, even, high, [np.inf, np.inf, np.nan]])
    found = mode(lambda x: x.astype(gl.bfloat16))(gl.asarray([given, -given]))
    np.testing.assert_array_equal(wide(found), [expected, -expected])


def test_it_is_a_float_like_the_others():
    x = gl.ones(2, gl.bfloat16)
    assert [(x * 0.5).dtype, (x + gl.arange(2)).dtype] == [gl.bfloat16] * 2
    assert [(x + gl.ones(2, other)).dtype for other in (gl.float16, gl.float32)] == [gl.float32] * 2
    assert gl.isdtype(x.dtype, "real floating") and not gl.isdtype(x.dtype, ("integral", gl.float32))
    assert gl.can_cast(x, gl.float32) and not gl.can_cast(x, gl.float16) and not gl.can_cast(x, gl.int64)
    ours, theirs = gl.finfo(x), torch.finfo(torch.bfloat16)
    assert (ours.eps, ours.max, ours.tiny) == (theirs.eps, theirs.max, theirs.tiny)
    x += gl.ones(2)
    assert x.tolist() == [2, 2] and "bfloat16" in repr(x)


@pytest.mark.parametrize("seed", [*range(6), *slow(*range(6, 24))])
def test_products_sum_in_float32(seed, target, rng):
    """Small integers have exact sums, so only the last rounding is left."""
    pick = random.Random(seed + target.vector_bytes).choice
    rows, depth, columns = pick([9, 70, 301]), pick([2, 35, 64, 1402, 9001]), pick([3, 48, 130])
    dtype = pick([gl.bfloat16, gl.bfloat16, gl.float16])
    a, b = rng.integers(-2, 3, (rows, depth)), rng.integers(-2, 3, (depth, columns))
    operands = [x.astype(dtype, order=pick("CF")) for x in (a, b)]
    found = gl.jit(lambda a, b: -(a @ b), dynamic=pick([None, None, True]))(*operands)
    np.testing.assert_array_equal(found, (-(a @ b)).astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("channels", "filters", "size", "stride", "groups"),
    [(3, 20, 7, 2, 1), (16, 40, 3, 1, 1), (10, 12, 3, 2, 2), (24, 24, 5, 1, 24)],
)
def test_convolutions_and_their_gradients(channels, filters, size, stride, groups, mode, target, rng):
    arrays = [
        rng.integers(-2, 3, s) for s in ((2, channels, 9, 13), (filters, channels // groups, size, size))
    ]
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    options = None, stride, size // 2, 1, groups
    result = F.conv2d(*leaves, *options)
    cotangent = rng.integers(-2, 3, result.shape)
    expected = result.detach(), *torch.autograd.grad(result, leaves, torch.tensor(cotangent).double())

    def both(cotangent, *operands):
        result, pullback = gl.vjp(lambda x, w: nn.conv2d(x, w, *options), *operands)
        return result, *pullback(cotangent)

    found = mode(both)(*(gl.asarray(x.astype(gl.bfloat16)) for x in (cotangent, *arrays)))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.numpy().astype(gl.bfloat16), strict=True)


UNDER_AUTOCAST = {
    "matmul": lambda xp, F, x, w: x @ w,
    "einsum": lambda xp, F, x, w: xp.einsum("ij,kj->ik", x, w),
    "linear": lambda xp, F, x, w: F.linear(x, w, w[0]),
    "dot": lambda xp, F, x, w: xp.dot(x[0], w[0]),
    "einsum without a sum": lambda xp, F, x, w: xp.einsum("ij,ij->ij", x, w),
    "prelu": lambda xp, F, x, w: F.prelu(x, w[0]),
    "a bias by hand": lambda xp, F, x, w: x @ w + w[0],
    "conv2d": lambda xp, F, x, w: F.conv2d(x[None, None], w[None, None, :3, :3], w[0, :1]),
    "conv1d": lambda xp, F, x, w: F.conv1d(x[None], w[:, :, None], w[0]),
    "transposed": lambda xp, F, x, w: F.conv_transpose2d(x[None, None], w[None, None, :3, :3], w[0, :1]),
    "attention": lambda xp, F, x, w: F.scaled_dot_product_attention(x[None], w[None], x[None]),
    "elementwise": lambda xp, F, x, w: F.gelu(x) * w,
    "after a product": lambda xp, F, x, w: F.softmax(F.relu(x @ w), -1),
    "layer norm": lambda xp, F, x, w: F.layer_norm(x @ w, (12,), w[0], w[1]),
    "batch norm": lambda xp, F, x, w: F.batch_norm(x @ w, None, None, w[0], w[1], True),
    "loss": lambda xp, F, x, w: F.mse_loss(x @ w, w @ x),
    "cross-entropy": lambda xp, F, x, w: F.cross_entropy(x @ w, xp.arange(12)),
}


@pytest.mark.parametrize("device", ["cpu", *slow("cuda")])
@pytest.mark.parametrize("name", UNDER_AUTOCAST)
def test_autocast_narrows_what_pytorch_does(name, mode, device, cuda, rng):
    function, arrays = UNDER_AUTOCAST[name], rng.normal(size=(2, 12, 12)).astype(np.float32) / 2
    leaves = [torch.tensor(x, requires_grad=True) for x in arrays]
    with torch.autocast("cpu", torch.bfloat16):
        expected = function(torch, F, *leaves)
    slopes = torch.autograd.grad(expected.float().sin().sum(), leaves)

    def loss(x, w):
        with gl.autocast(gl.bfloat16):
            result = function(gl, nn, x, w)
        return gl.sin(result.astype(gl.float32)).sum(), result

    operands = [gl.asarray(x, device=device) for x in arrays]
    (_, found), gradients = mode(gl.value_and_grad(loss, (0, 1), has_aux=True))(*operands)
    assert f"torch.{found.dtype}" == str(expected.dtype)
    assert_close(wide(found), expected.detach().double().numpy(), 2e-2)
    for ours, theirs in zip(gradients, slopes, strict=True):
        assert ours.dtype == gl.float32
        assert_close(wide(ours), theirs.double().numpy(), 4e-2)


def test_a_compiled_function_follows_autocast():
    square, x = gl.jit(lambda x: x @ x), gl.ones((2, 2))
    with gl.autocast(gl.float16):
        dtypes = [square(x).dtype, square(x.astype(gl.float64)).dtype, square(x.astype(gl.int32)).dtype]
        with gl.autocast(enabled=False):
            dtypes.append(square(x).dtype)
    assert [*dtypes, square(x).dtype] == [gl.float16, gl.float64, gl.int32, gl.float32, gl.float32]
    for wrong in (gl.float32, "cpu"):
        with pytest.raises(TypeError, match=r"autocast: expected gl\.bfloat16"), gl.autocast(wrong):
            pass


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM, nn.TransformerEncoderLayer])
def test_whole_layers_run_under_autocast(layer, mode, rng):
    model, x = layer(8, 4).eval(), rng.normal(size=(5, 3, 8)).astype(np.float32)
    first = mode(lambda x: gl.tree.leaves(model(x))[0])
    expected = first(x)
    with gl.autocast(gl.bfloat16):
        found = first(x)
    assert 0 < abs(found - expected).max() < 0.05


@pytest.mark.parametrize("dtype", [gl.float32, gl.bfloat16])
def test_a_gradient_is_summed_over_a_loops_trips_in_float32(dtype, mode):
    def loss(weight, bias):
        def add(total, x):
            return total + nn.linear(x, weight, bias).sum(), None

        with gl.autocast():
            scanned, _ = gl.scan(add, gl.zeros(()), gl.ones((300, 2, 2)))
            repeat = lambda state: (state[0] + 1, add(state[1], gl.ones((2, 2)))[0])  # noqa: E731
            return scanned + gl.while_loop(lambda state: state[0] < 300, repeat, (0, gl.zeros(())))[1]

    found = mode(gl.grad(loss, (0, 1)))(gl.ones((2, 2), dtype), gl.zeros(2, dtype))
    assert [x.tolist() for x in found] == [[[1200] * 2] * 2, [1200] * 2]


def test_uniform_draws_stay_below_their_bound(mode):
    draws = mode(lambda: gl.random.uniform(10_000, 1, 2, gl.bfloat16))()
    assert (draws.min().item(), draws.max().item()) == (1, 2 - 2**-7)


def test_fit_keeps_float32_weights(rng):
    x = rng.normal(size=(256, 10)).astype(np.float32)
    data, losses = (x, (x[:, 0] > x[:, 1]).astype(int)), {}
    for precision in ("float32", "bfloat16"):
        gl.seed(0)
        model = nn.Sequential(nn.Linear(10, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
        options = {"epochs": 5, "progress": False, "precision": precision}
        losses[precision] = gl.fit(model, nn.cross_entropy, gl.optim.Adam(model, 0.01), data, **options)[
            "loss"
        ]
        assert {x.dtype for x in model.parameters().values()} == {gl.float32}
    assert losses["bfloat16"] != losses["float32"]
    np.testing.assert_allclose(losses["bfloat16"], losses["float32"], rtol=0.03)
    with pytest.raises(ValueError, match="small gradients would vanish"):
        gl.fit(model, nn.cross_entropy, gl.optim.Adam(model), data, precision="float16")


def test_pytorch_shares_it_both_ways():
    theirs = torch.arange(6).reshape(2, 3).bfloat16().T
    ours = gl.from_dlpack(theirs)
    ours += 0.5
    assert ours.dtype == gl.bfloat16 and theirs.tolist() == [[0.5, 3.5], [1.5, 4.5], [2.5, 5.5]]
    back = torch.from_dlpack(ours)
    assert back.dtype == torch.bfloat16 and back.data_ptr() == theirs.data_ptr() and back.equal(theirs)
    assert gl.asarray(theirs).tolist() == theirs.tolist()


@pytest.mark.parametrize("dtype", [gl.float32, gl.bfloat16])
def test_pytorchs_state_dict_loads(dtype, tmp_path):
    theirs, ours = torch.nn.Linear(3, 2).bfloat16(), nn.Linear(3, 2).astype(dtype)
    gl.save(theirs.state_dict(), tmp_path / "theirs")
    assert gl.load(tmp_path / "theirs", widen=False)["weight"].dtype == gl.bfloat16
    ours.load_state_dict(theirs.state_dict())
    assert ours.weight.dtype == dtype and ours.weight.tolist() == theirs.weight.tolist()


@pytest.mark.parametrize("dtype", [gl.bfloat16, gl.float16])
def test_onnx_carries_half_precision(dtype, tmp_path, rng):
    model, path = (
        nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).astype(dtype),
        tmp_path / "m.onnx",
    )
    x = rng.normal(size=(5, 4)).astype(np.float32)

    class Wrapped(nn.Module):
        def __init__(self):
            self.inner = model

        def forward(self, x):
            return self.inner(x.astype(dtype)).astype(gl.float32)

    expected = Wrapped()(gl.asarray(x))
    gl.onnx.save(gl.trace(Wrapped(), x), path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    assert_close(session.run(None, {session.get_inputs()[0].name: x})[0], expected, 1e-2)
    narrow, widened = gl.onnx.load(path, widen=False), gl.onnx.load(path)
    assert {x.dtype for x in narrow.variables.values()} == {dtype}
    assert {x.dtype for x in widened.variables.values()} == {gl.float32}
    np.testing.assert_array_equal(narrow(x), expected)
    assert_close(widened(x), expected, 2e-2)
