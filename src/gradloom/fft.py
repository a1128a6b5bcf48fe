"""The Array API's `fft` extension. It takes any length."""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.namespaces import showing
from gradloom.core.narrow import widened
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.types import complex64, promote_types, real_dtype
from gradloom.ops.arguments import as_axes, as_axis, as_size, require_real
from gradloom.ops.complex_parts import conj
from gradloom.ops.creation import arange
from gradloom.ops.elementwise import where
from gradloom.ops.fourier import fourier_p
from gradloom.ops.manipulation import moveaxis
from gradloom.ops.patterns import roll
from gradloom.ops.views import arrange_p, zero_pad

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft", "irfftn",
    "rfft", "rfftfreq", "rfftn",
]  # fmt: skip
__dir__ = showing(__all__)

Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
Axes: TypeAlias = Sequence[int] | None


def _along(name: str, kind: str, x: TensorLike, n: int | None, axis: int, norm: Norm) -> Tensor:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f"{name}: expected the norm 'backward', 'ortho' or 'forward', got {norm!r}")
    x = widened(promote(x, floating=True)[0])
    if kind == "rfft":
        require_real(name, x)
    else:
        x = as_tensor(x, promote_types(x.dtype, complex64))
    axis = as_axis(name, axis, x.ndim)
    x = moveaxis(x, axis, -1)
    length = as_size(n) if n is not None else 2 * (x.shape[-1] - 1) if kind == "irfft" else x.shape[-1]
    if length < 1:
        raise ValueError(f"{name}: expected a length of 1 or more, got {length}; pass n=")
    if (wanted := length // 2 + 1 if kind == "irfft" else length) != x.shape[-1]:
        x = x[..., :wanted] if wanted < x.shape[-1] else zero_pad(x, [(0, wanted - x.shape[-1])])
    if axis != x.ndim - 1:
        x = bind(arrange_p, x, order=tuple(range(x.ndim)))
    result = bind(fourier_p, x, kind=kind, length=length)
    if norm == "ortho" or (norm == "forward") != name.startswith("i"):
        result = result * as_tensor(length, real_dtype(x.dtype)) ** (-0.5 if norm == "ortho" else -1)
    return result if axis == x.ndim - 1 else moveaxis(result, -1, axis).copy()


def fft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The discrete Fourier transform along `axis`, which is first cut or padded with zeros to `n`."""
    return _along("fft", "fft", x, n, axis, norm)


def ifft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    return _along("ifft", "ifft", x, n, axis, norm)


def rfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The frequencies from zero up, of a real signal."""
    return _along("rfft", "rfft", x, n, axis, norm)


def irfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """A real signal of length `n`, which by default is even."""
    return _along("irfft", "irfft", x, n, axis, norm)


def hfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    """The real spectrum of a signal with Hermitian symmetry, from its first half."""
    return _along("hfft", "irfft", conj(x), n, axis, norm)


def ihfft(x: TensorLike, /, n: int | None = None, axis: int = -1, norm: Norm = "backward") -> Tensor:
    return conj(_along("ihfft", "rfft", x, n, axis, norm))


def _over(name: str, last: str, x: TensorLike, s: Axes, axes: Axes, norm: Norm) -> Tensor:
    """`last` is the kind of transform along the last of the axes. Along the others it is complex."""
    x = as_tensor(x)
    if axes is None:
        axes = range(x.ndim) if s is None else range(-len(s), 0)
    lengths = [None] * len(axes) if s is None else list(s)
    if len(lengths) != len(as_axes(name, tuple(axes), x.ndim)) or (not axes and "r" in last):
        raise ValueError(f"{name}: expected some axes, and a length for each, got {list(axes)} and {s}")
    kinds = [*["ifft" if name.startswith("i") else "fft"] * (len(axes) - 1), last]
    steps = list(zip(kinds, lengths, axes, strict=False))
    for kind, n, axis in steps if last == "irfft" else steps[::-1]:
        x = _along(name, kind, x, x.shape[axis] if n == -1 else n, axis, norm)
    return x


def fftn(x: TensorLike, /, s: Axes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    """Along several axes, by default all, whose lengths become `s`."""
    return _over("fftn", "fft", x, s, axes, norm)


def ifftn(x: TensorLike, /, s: Axes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    return _over("ifftn", "ifft", x, s, axes, norm)


def rfftn(x: TensorLike, /, s: Axes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    return _over("rfftn", "rfft", x, s, axes, norm)


def irfftn(x: TensorLike, /, s: Axes = None, axes: Axes = None, norm: Norm = "backward") -> Tensor:
    return _over("irfftn", "irfft", x, s, axes, norm)


def fftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: str | None = None) -> Tensor:
    """The frequency of each of `fft`'s results, for samples that are `d` apart."""
    bins = arange(n, device=device)
    return where(2 * bins < n, bins, bins - n).astype(float if dtype is None else dtype) / (n * d)


def rfftfreq(n: int, /, d: float = 1.0, *, dtype: Any = None, device: str | None = None) -> Tensor:
    return arange(n // 2 + 1, device=device).astype(float if dtype is None else dtype) / (n * d)


def _shifted(name: str, x: Tensor, axes: int | Axes, direction: int) -> Tensor:
    own = as_axes(name, axes, x.ndim)
    return roll(x, tuple(direction * (x.shape[axis] // 2) for axis in own), axis=own)


def fftshift(x: TensorLike, /, axes: int | Axes = None) -> Tensor:
    """With the frequency zero in the middle."""
    return _shifted("fftshift", as_tensor(x), axes, 1)


def ifftshift(x: TensorLike, /, axes: int | Axes = None) -> Tensor:
    return _shifted("ifftshift", as_tensor(x), axes, -1)
