"""Converting narrow floats, which kernels hold as their bits.

It is mostly done in integers: some targets have no instruction for it, and LLVM's helpers do not resolve.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from gradloom.ir import DType
from gradloom.ir.types import bfloat16, float32, float_limits, uint16, uint32

if TYPE_CHECKING:
    from gradloom.codegen.expr import Expr


def _infinity(dtype: DType) -> int:
    return int(np.array(np.inf, dtype).view(f"i{dtype.itemsize}"))


def _distances(narrow: DType, wide: DType) -> tuple[int, int]:
    """How many more fraction bits `wide` has, and the difference of the exponents' biases, in its bits."""
    few, many = float_limits(narrow), float_limits(wide)
    return many.nmant - few.nmant, (many.maxexp - few.maxexp) << many.nmant


def _magnitude(bits: Expr) -> Expr:
    return bits & np.iinfo(bits.dtype).max


def _signed(magnitude: Expr, like: Expr) -> Expr:
    return (like.bits() < 0).select(magnitude | np.iinfo(magnitude.dtype).min, magnitude)


def widen(x: Expr, wide: DType) -> Expr:
    if x.dtype == bfloat16:  # the upper half of a float32
        return (x.reinterpret(uint16).astype(uint32) << 16).reinterpret(float32).astype(wide)
    if x.builder.converts_float16:
        return x.extended().astype(wide)
    info, (shift, bias) = float_limits(x.dtype), _distances(x.dtype, wide)
    bits = _magnitude(x.bits()).astype(np.dtype(f"i{wide.itemsize}"))
    subnormal = (bits.astype(wide) * float(info.smallest_subnormal)).bits()
    finite = (bits < 1 << info.nmant).select(subnormal, (bits << shift) + bias)
    magnitude = (bits < _infinity(x.dtype)).select(finite, (bits << shift) | _infinity(wide))
    return _signed(magnitude, x).reinterpret(wide)


def round_to(x: Expr, narrow: DType) -> Expr:
    """To nearest even, in one step from any wider float. A NaN keeps its sign and its leading bits."""
    if narrow == bfloat16 and x.dtype == float32:
        word = x.reinterpret(uint32)
        rounded = x.is_nan().select(word | 1 << 22, word + 0x7FFF + ((word >> 16) & 1))
        return (rounded >> 16).astype(uint16).reinterpret(narrow)
    info, (shift, bias) = float_limits(narrow), _distances(narrow, x.dtype)
    bits, infinity = _magnitude(x.bits()), _infinity(narrow)
    size, kept = bits.reinterpret(x.dtype), bits >> shift
    normal = ((bits - bias + ((1 << (shift - 1)) - 1) + (kept & 1)) >> shift).at_most(infinity)
    # Floats of this size are as far apart as the subnormals, so adding it rounds to one.
    offset = x.constant(float(info.smallest_subnormal) / float(float_limits(x.dtype).eps))
    subnormal = (size + offset).bits() - offset.bits()
    nan = (kept & ((1 << info.nmant) - 1)).at_least(1) | infinity
    magnitude = x.is_nan().select(nan, (size < float(info.smallest_normal)).select(subnormal, normal))
    return _signed(magnitude.astype(np.dtype(f"i{narrow.itemsize}")), x).reinterpret(narrow)
