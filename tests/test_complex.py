"""Compiled complex numbers, complex parameters and `gl.fft`, against NumPy and PyTorch."""

import itertools
import random

import numpy as np
import pytest
import torch

import gradloom as gl
from gradloom import nn, optim
from harness import slow


def normal(rng, *shape, dtype=np.complex128):
    return (rng.normal(size=shape) + 1j * rng.normal(size=shape)).astype(dtype)


STEPS = [
    lambda xp, a, b: a + b.T,
    lambda xp, a, b: a * xp.conj(b[::-1]) / 2 - 1j,
    lambda xp, a, b: a / (b * b + 9),
    lambda xp, a, b: xp.exp(1j * a.real) * b.imag,
    lambda xp, a, b: xp.log(abs(a) + b.imag * 1j + 1),
    lambda xp, a, b: a @ b / 19,
    lambda xp, a, b: a - xp.mean(b, axis=0) + xp.cumulative_sum(a, axis=1) / 19,
    lambda xp, a, b: xp.where((a.real > b.imag) | (a == b), -a, b),
    lambda xp, a, b: xp.concat([a[:4], b[4:]]),
    lambda xp, a, b: a[np.arange(19) * 5 % 7],
]


@pytest.mark.parametrize("dynamic", [None, *slow(True)])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_random_programs_need_no_call_back(dtype, dynamic, target, rng):
    check_program(target.vector_bytes + (dtype == np.complex64), dtype, "cpu", rng, dynamic)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_a_random_program_on_the_gpu(dtype, cuda, rng):
    check_program(0, dtype, cuda, rng)


def check_program(seed, dtype, device, rng, dynamic=None):
    def program(xp, *values):
        choice, values = random.Random(seed), list(values)
        for step in choice.sample(STEPS, len(STEPS)):
            values.append(step(xp, values[-1], choice.choice(values)))
        values[0][3, 1::2] += values[-1][0, 1::2]
        return values[-3:]

    arrays = [normal(rng, 19, 19, dtype=dtype) for _ in range(2)]
    tensors = [gl.asarray(x, device=device, copy=True) for x in arrays]
    compiled = gl.jit(lambda *x: program(gl, *x), dynamic=dynamic)
    assert "NumPy" not in str(gl.explain(compiled, *tensors))
    tolerance = 2e3 * np.finfo(dtype).eps
    for ours, theirs in zip([*compiled(*tensors), *tensors], [*program(np, *arrays), *arrays], strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("name", ["exp", "log", "divide"])
def test_infinities_and_nan(name):
    parts = [0.0, -0.0, 1.5, -2, 710, 1e300, np.inf, -np.inf, np.nan]
    z = np.array([complex(*pair) for pair in itertools.product(parts, repeat=2)])
    operands = [x.ravel() for x in np.meshgrid(z, z)] if name == "divide" else [z]
    found, expected = np.asarray(gl.jit(getattr(gl, name))(*operands)), getattr(np, name)(*operands)
    np.testing.assert_allclose(found.view(np.float64), expected.view(np.float64), 1e-14, 1e-300)


ELEMENTARY = "sqrt log log2 log10 log1p expm1 sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"


def assert_same_parts(found, expected, operands):
    """To a few units in the last place of the whole number. Zeros of finite operands have the same signs."""
    found, eps = np.asarray(found), np.finfo(expected.dtype).eps
    assert found.dtype == expected.dtype
    size = np.maximum(*(np.nan_to_num(abs(part), posinf=0) for part in (expected.real, expected.imag)))
    for ours, theirs in ((found.real, expected.real), (found.imag, expected.imag)):
        is_close = np.isclose(ours, theirs, 0, 8 * eps * size + np.finfo(size.dtype).tiny, equal_nan=True)
        is_open = ~np.isfinite(operands)  # where C99 leaves some signs to the library
        is_close |= is_open & (abs(ours) == abs(theirs))
        is_close &= is_open | (theirs != 0) | (np.signbit(ours) == np.signbit(theirs))
        assert is_close.all(), (operands[~is_close], found[~is_close], expected[~is_close])


def check_functions(names, dtype, device, rng):
    limits = np.finfo(dtype)
    sizes = [0.0, limits.smallest_subnormal, 1e-9, 0.5, 1, 2, 30, np.log(limits.max) + 1, limits.max, np.inf]
    parts = [*sizes, *(-size for size in sizes), np.nan]
    z = np.array([*(complex(*pair) for pair in itertools.product(parts, repeat=2)), *normal(rng, 99)], dtype)
    compiled, x = gl.jit(lambda z: [getattr(gl, name)(z) for name in names]), gl.asarray(z, device=device)
    assert "NumPy" not in str(gl.explain(compiled, x))
    for name, found in zip(names, compiled(x), strict=True):
        assert_same_parts(found.to_device("cpu"), getattr(np, name)(z), z)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
@pytest.mark.parametrize("name", ELEMENTARY.split())
def test_functions_keep_branch_cuts_and_signed_zeros(name, rng):
    check_functions([name], np.complex128, "cpu", rng)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_functions_on_the_gpu(cuda, rng):
    check_functions(["sqrt", "tan", "acos"], np.complex64, cuda, rng)


@pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
def test_powers(rng):
    bases = [0, 1j, -1, complex(-2, -0.0), 0.5 - 0.25j, *normal(rng, 5)]
    a, b = np.meshgrid(bases, [0, 1, 4, -1, -7, 99, 100, 0.5, -0.5, 1j, 2 - 1.5j])
    compiled = gl.jit(lambda a, b: (a**b, a**4, a**0.5), dynamic=True)
    assert "NumPy" not in str(gl.explain(compiled, a, b))
    found = compiled(a, b)
    for ours, exponent in zip(found, (b, 4, 0.5 + 0j), strict=True):
        np.testing.assert_allclose(ours, np.power(a, exponent), 1e-13)
    assert found[0][2, 1].item() == found[1][0, 1].item() == 1


def test_a_loop_carries_them(mode):
    last, path = mode(lambda z: gl.scan(lambda c, _: (c * z, c), z * 0 + 1, length=4))(gl.asarray([1j, 2]))
    assert last.tolist() == [1, 16] and path[:, 0].tolist() == [1, 1j, -1, -1j]


def test_a_complex_parameter_trains_as_in_pytorch_and_is_saved(mode, rng, tmp_path):
    start, x, y = normal(rng, 3, 2), normal(rng, 5, 3), normal(rng, 5, 2)
    ours, theirs = nn.Parameter(start.copy()), torch.tensor(start, requires_grad=True)
    optimizer, reference = optim.Adam([ours], 0.1), torch.optim.Adam([theirs], 0.1)

    @mode
    def step():
        gradient = gl.grad(lambda w: abs(x @ w - y).sum())(ours)
        optimizer.step([gradient])
        return gradient, optim.clip_grad_norm(gradient, 1.0)[1]

    for _ in range(3):
        reference.zero_grad()
        abs(torch.tensor(x) @ theirs - torch.tensor(y)).sum().backward()
        reference.step()
        gradient, norm = step()
        np.testing.assert_allclose(gradient, theirs.grad, rtol=1e-6)
        assert norm.item() == pytest.approx(theirs.grad.norm().item())
    gl.save({"weight": ours, "optimizer": optimizer.state_dict()}, tmp_path / "saved")
    loaded = gl.load(tmp_path / "saved")
    optimizer.load_state_dict(loaded["optimizer"])
    np.testing.assert_allclose(loaded["weight"], theirs.detach(), rtol=1e-6, strict=True)


def test_fit_keeps_real_data_real_beside_complex_parameters(rng):
    class Rotation(nn.Module):
        def __init__(self):
            self.weight = nn.Parameter(np.complex64([1j]))

        def forward(self, x):
            return (x * self.weight).real

    model, x = Rotation(), rng.normal(size=(64, 1))
    gl.fit(model, nn.mse_loss, optim.SGD(model, 0.3), (x, 2 * x), epochs=10, progress=False)
    assert model.weight.item() == pytest.approx(2 + 1j, abs=1e-3)


TRANSFORMS = ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft", "fftn", "ifftn", "rfftn", "irfftn"]


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_and_their_gradients(name, mode, rng):
    x = rng.normal(size=(6, 7)) if name in ("rfft", "ihfft", "rfftn") else normal(rng, 6, 7)
    lengths = [(None, None), ((9, 4), (1, 0))] if name.endswith("n") else [(None, -1), (11, 0), (4, 1)]
    for (n, axis), norm in zip(lengths, ("backward", "ortho", "forward"), strict=False):
        leaf = torch.tensor(x, requires_grad=True)
        result = getattr(torch.fft, name)(leaf, n, axis, norm)
        (slope,) = torch.autograd.grad(abs(result + 1).sum(), leaf)

        def loss(x, options=(n, axis, norm)):
            result = getattr(gl.fft, name)(x, *options)
            return abs(result + 1).sum(), result

        gradient, found = mode(gl.grad(loss, has_aux=True))(x)
        np.testing.assert_allclose(found, result.detach().resolve_conj(), atol=1e-12, strict=True)
        np.testing.assert_allclose(gradient, slope.resolve_conj(), atol=1e-11, strict=True)


@pytest.mark.parametrize(("length", "dtype"), [(2, "f4"), (105, "f8"), (480, "f4"), (4096, "f8")])
def test_many_signals_are_transformed_natively(length, dtype, target, rng):
    def all_kinds(fft, x):
        return fft.rfft(x), fft.irfft(x[..., : length // 2 + 1] * 1j + 1, length), fft.ifft(fft.fft(x) * 1j)

    x, compiled = rng.normal(size=(3, 13, length)).astype(dtype), gl.jit(lambda x: all_kinds(gl.fft, x))
    assert "call-back" not in gl.explain(compiled, x)
    for ours, theirs in zip(compiled(x), all_kinds(np.fft, x.astype(np.float64)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=8 * np.finfo(dtype).eps * abs(theirs).max())


def test_one_compiled_transform_serves_every_length(rng):
    smoothed = gl.jit(lambda x: gl.fft.irfft(gl.fft.rfft(x) / 2, x.shape[-1]), dynamic=True)
    for length in (10, 97, 64):
        x = rng.normal(size=(3, length)).astype(np.float32)
        np.testing.assert_allclose(smoothed(x), x / 2, atol=1e-6, strict=True)
    assert smoothed.compilations == 1


@pytest.mark.parametrize("n", [1, 4, 5])
def test_frequencies_and_shifts(n):
    x = np.arange(3 * n).reshape(3, n)
    for name, arguments in [
        ("fftfreq", (n, 0.1)),
        ("rfftfreq", (n, 0.1)),
        ("fftshift", (x,)),
        ("ifftshift", (x, 1)),
    ]:
        np.testing.assert_allclose(getattr(gl.fft, name)(*arguments), getattr(np.fft, name)(*arguments), 1e-6)
    for call in (lambda: gl.fft.fft(x, 0), lambda: gl.fft.fft(x, norm="none"), lambda: gl.fft.rfft(x * 1j)):
        with pytest.raises((ValueError, TypeError), match="fft: expected"):
            call()
