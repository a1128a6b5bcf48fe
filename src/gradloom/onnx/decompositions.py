"""The primitives that ONNX lacks, in terms of those that it has."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir.ranges import Range
from gradloom.ir.types import int64, uint64
from gradloom.ops import sliding
from gradloom.ops.arithmetic import maximum, sign
from gradloom.ops.creation import iota, ones, zeros
from gradloom.ops.elementary import atan, erf, exp, log, log1p_exp, sqrt, tanh
from gradloom.ops.elementwise import where
from gradloom.ops.gather import scatter_add_p, scatter_p, take_p
from gradloom.ops.logic import isinf, isnan
from gradloom.ops.manipulation import moveaxis
from gradloom.ops.views import slice_p
from gradloom.ops.window import Window, output_size
from gradloom.transforms.control import scan


def _log1p(x: Tensor) -> Tensor:
    """The second factor undoes the rounding of 1 + x."""
    rounded = 1 + x
    return where((rounded == 1) | (x == math.inf), x, log(rounded) * (x / (rounded - 1)))


def _is_negative(x: Tensor) -> Tensor:
    return (x < 0) | (1 / x < 0)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    larger = maximum(abs(a), abs(b))
    finite = where(larger == 0, larger, larger * sqrt((a / larger) ** 2 + (b / larger) ** 2))
    return where(isinf(a) | isinf(b), math.inf, finite)


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    slope = where(isinf(x) & isinf(y), sign(y) * sign(x), y / x)
    angle = where((x == 0) & (y == 0), y, atan(slope))
    return where(_is_negative(x), where(_is_negative(y), angle - math.pi, angle + math.pi), angle)


def _erfc(x: Tensor) -> Tensor:
    """In the tail, where 1 - erf(x) would cancel, Laplace's continued fraction."""
    fraction = far = maximum(x, 2)
    for term in range(20, 0, -1):
        fraction = far + term / 2 / fraction
    return where(x > 2, exp(-far * far) / (math.sqrt(math.pi) * fraction), 1 - erf(x))


def _erfinv(y: Tensor) -> Tensor:
    """Winitzki's approximation, then Newton's method."""
    logarithm = _log1p(-y * y)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    x = sign(y) * sqrt(abs(sqrt(middle * middle - logarithm / 0.147) - middle))
    for _ in range(3):
        x = x - (erf(x) - y) * (math.sqrt(math.pi) / 2) * exp(x * x)
    return where(abs(y) == 1, y * math.inf, x)


def shift(leftwards: bool, x: Tensor, count: Tensor) -> Tensor:
    """ONNX shifts only unsigned integers, and by less than their width."""
    flips = -(x < 0).astype(int64) if x.dtype.kind == "i" and not leftwards else zeros((), int64)
    bits, steps = (x.astype(int64) ^ flips).astype(uint64), count.astype(int64)
    moved = (bits << steps.astype(uint64) if leftwards else bits >> steps.astype(uint64)).astype(int64)
    return (where((steps < 0) | (steps > 63), 0, moved) ^ flips).astype(x.dtype)


def update_by_scatter(x: Tensor, update: Tensor, *, ranges: Sequence[Range]) -> Tensor:
    places = bind(slice_p, iota(x.size).reshape(x.shape), ranges=ranges)
    return bind(scatter_p, x.ravel(), places.ravel(), update.ravel()).reshape(x.shape)


def _windows(x: Tensor, *, window: Window) -> Tensor:
    rows, columns = (
        iota(count)[:, None] * slide.stride + iota(slide.size) * slide.dilation
        for slide, count in zip(window, output_size("windows", x.shape, window), strict=True)
    )
    places = rows[:, None, :, None] * x.shape[-1] + columns[None, :, None, :]
    pixels = moveaxis(x.reshape(*x.shape[:-2], x.shape[-2] * x.shape[-1]), -1, 0)
    return moveaxis(bind(take_p, pixels, places), range(4), range(-4, 0))


def _taps(x: Tensor, window: Window, fill: Any) -> Tensor:
    rows, columns = (slide._replace(before=0, after=0) for slide in window)
    found = _windows(sliding.padded(x, window, fill), window=(rows, columns))
    return found.reshape(*found.shape[:-2], rows.size * columns.size)


def max_pool_by_taps(x: Tensor, *, window: Window) -> list[Tensor]:
    taps, real = _taps(x, window, sliding.lowest(x)), _taps(ones(x.shape[-2:]), window, 0) > 0
    best = taps.max(-1)
    return [
        best,
        where(real & ((taps == best[..., None]) | isnan(taps)), iota(taps.shape[-1]), taps.shape[-1]).min(-1),
    ]


def _pool_select(x: Tensor, winner: Tensor, *, window: Window) -> Tensor:
    taps = _taps(x, window, 0)
    return where(winner[..., None] == iota(taps.shape[-1]), taps, 0).sum(-1)


def _unpool(y: Tensor, winner: Tensor, *, size: Sequence[int], window: Window) -> Tensor:
    shape = (*y.shape[:-2], *size)
    places = _pool_select(iota(math.prod(shape)).reshape(shape), winner, window=window)
    return bind(scatter_add_p, zeros(math.prod(shape), y.dtype), places, y).reshape(shape)


def _running_product(x: Tensor, *, axis: int) -> Tensor:
    rows = moveaxis(x, axis, 0)
    return moveaxis(
        scan(lambda total, row: (total * row,) * 2, ones(rows.shape[1:], x.dtype), rows)[1], 0, axis
    )


def _searchsorted(ordered: Tensor, x: Tensor, *, side: str) -> Tensor:
    return (ordered < x[..., None] if side == "left" else ordered <= x[..., None]).sum(-1)


def _sparse_product(
    values: Tensor, x: Tensor, indptr: Tensor, indices: Tensor, rows: Tensor, *_: Tensor
) -> Tensor:
    terms = values[:, None] * bind(take_p, x, indices.astype(int64))
    return bind(scatter_add_p, zeros((indptr.size - 1, x.shape[1]), x.dtype), rows.astype(int64), terms)


def _sparse_sample(a: Tensor, b: Tensor, indptr: Tensor, indices: Tensor, rows: Tensor, *_: Tensor) -> Tensor:
    return (bind(take_p, a, rows.astype(int64)) * bind(take_p, b, indices.astype(int64))).sum(1)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "atan2": _atan2,
    "copysign": lambda a, b: where(_is_negative(b), -abs(a), abs(a)),
    "cumulative_prod": _running_product,
    "erfc": _erfc,
    "erfinv": _erfinv,
    "expm1": lambda x: tanh(x / 2) * (exp(x) + 1),
    "hypot": _hypot,
    "log10": lambda x: log(x) / math.log(10),
    "log1p": _log1p,
    "log2": lambda x: log(x) / math.log(2),
    "logaddexp": lambda a, b: maximum(a, b) + log1p_exp(where(a == b, 0, -abs(a - b))),
    "pool_select": _pool_select,
    "scale": lambda gate, factor: where(gate == 0, gate, gate * factor),
    "searchsorted": _searchsorted,
    "sparse_product": _sparse_product,
    "sparse_product_and_sample": lambda values, x, *rest: [
        _sparse_product(values, x, *rest),
        _sparse_sample(rest[-1], x, *rest),
    ],
    "sparse_sample": _sparse_sample,
    "unpool": _unpool,
    "unset": lambda type: zeros(*type),
    "windows": _windows,
}
