"""The primitive behind `gl.fft`."""

from typing import Any

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Primitive, Type
from gradloom.ir.devices import CPU, moved
from gradloom.ir.settings import Settings
from gradloom.ir.types import complex64, promote_types, real_dtype
from gradloom.ops.complex_parts import conj
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import apply, scale_p, where
from gradloom.ops.rules import leading, linear


class Fourier(Settings):
    kind: str  # the name of SciPy's function
    length: int  # of the signal


def _type(x: Type, *, kind: str, length: int) -> Type:
    dtype = real_dtype(x.dtype) if kind == "irfft" else promote_types(x.dtype, complex64)
    return Type((*x.shape[:-1], length // 2 + 1 if kind == "rfft" else length), dtype)


def _transform(x: Array, *, kind: str, length: int) -> Any:
    import scipy.fft  # slow to import

    return getattr(scipy.fft, kind)(moved(x, CPU), length, norm="forward" if kind[0] == "i" else "backward")


def _transpose(cotangent: Tensor, x: Type, *, kind: str, length: int) -> list[Tensor]:
    if kind in ("fft", "ifft"):  # their matrices are symmetric
        return [bind(fourier_p, cotangent, kind=kind, length=length)]
    bins = iota(length // 2 + 1)
    copies = where((bins == 0) | (2 * bins == length), 1, 2)  # how often each stands in the whole spectrum
    if kind == "rfft":
        return [bind(fourier_p, conj(cotangent) / copies, kind="irfft", length=length)]
    return [apply(scale_p, conj(bind(fourier_p, cotangent, kind="rfft", length=length)), copies)]


# Along the last axis, with no scaling in either direction.
fourier_p: Primitive = Primitive(
    "fourier_transform",
    Kind.OPAQUE,
    settings=Fourier,
    shape=_type,
    reference=_transform,
    derivative=linear("fourier_transform"),
    transpose=_transpose,
    batch=leading("fourier_transform"),
)
