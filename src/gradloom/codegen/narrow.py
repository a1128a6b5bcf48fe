"""Converting narrow floats, which kernels hold as their bits.

It is done in integers: some targets have no instruction for it, and LLVM's helpers do not resolve.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gradloom.ir import DType

if TYPE_CHECKING:
    from gradloom.codegen.expr import Expr


def _infinity(dtype: DType) -> int:
    return int(np.array(np.inf, dtype).view(f"i{dtype.itemsize}"))


def _distances(narrow: DType, wide: DType) -> tuple[int, int]:
    """How many more fraction bits `wide` has, and the difference of the exponents' biases, in its bits."""
    few, many = np.finfo(narrow), np.finfo(wide)
    return many.nmant - few.nmant, (many.maxexp - few.maxexp) << many.nmant


def _magnitude(bits: Expr) -> Expr:
    return bits & np.iinfo(bits.dtype).max


def _signed(magnitude: Expr, like: Expr) -> Expr:
    return (like.bits() < 0).select(magnitude | np.iinfo(magnitude.dtype).min, magnitude)


def widen(x: Expr, wide: DType) -> Expr:
    info, (shift, bias) = np.finfo(x.dtype), _distances(x.dtype, wide)
    bits = _magnitude(x.bits()).astype(np.dtype(f"i{wide.itemsize}"))
    subnormal = (bits.astype(wide) * float(info.smallest_subnormal)).bits()
    finite = (bits < 1 << info.nmant).select(subnormal, (bits << shift) + bias)
    magnitude = (bits < _infinity(x.dtype)).select(finite, (bits << shift) | _infinity(wide))
    return _signed(magnitude, x).reinterpret(wide)


def round_to(x: Expr, narrow: DType) -> Expr:
    """To nearest even, in one step from any wider float. A NaN keeps its sign and its leading bits."""
    info, (shift, bias) = np.finfo(narrow), _distances(narrow, x.dtype)
    bits, infinity = _magnitude(x.bits()), _infinity(narrow)
    size, kept = bits.reinterpret(x.dtype), bits >> shift
    normal = ((bits - bias + ((1 << (shift - 1)) - 1) + (kept & 1)) >> shift).at_most(infinity)
    # Floats of this size are as far apart as the subnormals, so adding it rounds to one.
    offset = x.constant(float(info.smallest_subnormal) / float(np.finfo(x.dtype).eps))
    subnormal = (size + offset).bits() - offset.bits()
    nan = (kept & ((1 << info.nmant) - 1)).at_least(1) | infinity
    magnitude = x.is_nan().select(nan, (size < float(info.smallest_normal)).select(subnormal, normal))
    return _signed(magnitude.astype(np.dtype(f"i{narrow.itemsize}")), x).reinterpret(narrow)
