"""Taking complex numbers apart, and putting them together."""

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir import Array, Kind, Primitive, Type
from gradloom.ir.types import complex64, promote_types, real_dtype
from gradloom.ops.manipulation import stack
from gradloom.ops.rules import linear, zeros_of


def _part_type(z: Type) -> Type:
    return Type(z.shape, real_dtype(z.dtype))


def _from_parts(real: Array, imaginary: Array) -> Array:
    z = np.empty(real.shape, promote_types(real.dtype, complex64), like=real)
    z.real, z.imag = real, imaginary
    return z


# A cotangent c of z stands for the real part of c * dz, so the rules of analytic functions need no conjugate.
real_p: Primitive = Primitive(
    "real",
    Kind.POINTWISE,
    shape=_part_type,
    reference=np.real,
    scalar=lambda z: z.half(0),
    derivative=linear("real"),
    transpose=lambda cotangent, z: [from_parts(cotangent, zeros_of(cotangent))],
)
imag_p: Primitive = Primitive(
    "imag",
    Kind.POINTWISE,
    shape=_part_type,
    reference=np.imag,
    scalar=lambda z: z.half(1),
    derivative=linear("imag"),
    transpose=lambda cotangent, z: [from_parts(zeros_of(cotangent), -cotangent)],
)
complex_p: Primitive = Primitive(
    "complex",
    Kind.POINTWISE,
    shape=lambda real, imaginary: Type(real.shape, promote_types(real.dtype, complex64)),
    reference=_from_parts,
    scalar=lambda real, imaginary: real.paired_with(imaginary),
    derivative=linear("complex"),
    transpose=lambda cotangent, *_: [real(cotangent), -imag(cotangent)],
)


def from_parts(real: Tensor, imaginary: Tensor) -> Tensor:
    return bind(complex_p, real, imaginary)


@behind_method
def real(x: TensorLike, /) -> Tensor:
    """A copy of the real part. A real tensor is its own."""
    x = as_tensor(x)
    return bind(real_p, x) if x.dtype.kind == "c" else x


@behind_method
@beside_operands
def imag(x: TensorLike, /) -> Tensor:
    """A copy of the imaginary part."""
    x = as_tensor(x)
    return bind(imag_p, x) if x.dtype.kind == "c" else zeros_of(x).copy()


@behind_method
def conj(x: TensorLike, /) -> Tensor:
    x = as_tensor(x)
    return from_parts(real(x), -imag(x)) if x.dtype.kind == "c" else x.copy()


def as_reals(x: Tensor) -> Tensor:
    """A complex tensor's parts along a new last axis. A real tensor is itself."""
    return stack([real(x), imag(x)], axis=-1) if x.dtype.kind == "c" else x


def from_reals(parts: Tensor) -> Tensor:
    return from_parts(parts[..., 0], parts[..., 1])
