"""Medians, quantiles and histograms, with PyTorch's results."""

from typing import Any, NamedTuple

from gradloom.core.checks import check_option, check_probability
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.narrow import rounds_once
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.types import int64
from gradloom.ops.arguments import as_axis, as_size, require_real, takes_axis
from gradloom.ops.arithmetic import ceil, floor
from gradloom.ops.creation import zeros
from gradloom.ops.elementwise import where
from gradloom.ops.gather import pick_along, refuse, scatter_add_p
from gradloom.ops.logic import isfinite, isnan
from gradloom.ops.manipulation import expand_dims, moveaxis, ravel
from gradloom.ops.sliding import lowest
from gradloom.ops.sorting import argsort

_INTERPOLATIONS = ("linear", "lower", "higher", "nearest", "midpoint")


class Median(NamedTuple):
    values: Tensor
    indices: Tensor


def _as_vectors(name: str, x: Tensor, axis: int | None) -> Tensor:
    """With what is reduced along the last axis."""
    require_real(name, x)
    vectors = ravel(x) if axis is None else moveaxis(x, as_axis(name, axis, x.ndim), -1)
    if vectors.shape[-1] == 0:
        raise ValueError(f"{name}: expected at least one element to rank, got shape {x.shape}")
    return vectors


def _kept(result: Tensor, x: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        return result.reshape((*result.shape, *[1] * x.ndim))
    return expand_dims(result, axis % x.ndim - x.ndim)


@takes_axis
@beside_operands
def median(x: TensorLike, /, axis: int | None = None, keepdims: bool = False) -> Any:
    """The middle element, or the lower of two, or NaN if there is one. NumPy's median is `quantile(x, 0.5)`.

    Along an axis, it gives the values and their positions. Without one, ties share the gradient.
    """
    x = as_tensor(x)
    vectors = _as_vectors("median", x, axis)
    count, missing = vectors.shape[-1], isnan(vectors).sum(-1, keepdims=True)
    rank = where(missing > 0, count - missing, (count - 1) // 2)  # NaN sorts last
    indices = pick_along("median", argsort(vectors), rank, vectors.ndim - 1)
    values = pick_along("median", vectors, indices, vectors.ndim - 1)
    if axis is None:
        value = where((vectors == values) | isnan(vectors), vectors, lowest(x)).max()
        return _kept(value, x, None) if keepdims else value
    parts = values[..., 0], indices[..., 0]
    return Median(*(_kept(part, x, axis) if keepdims else part for part in parts))


@takes_axis
@beside_operands
@rounds_once
def quantile(
    x: TensorLike,
    q: TensorLike,
    /,
    axis: int | None = None,
    keepdims: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The value below which a share `q` of the elements lie. A vector of shares adds a first axis."""
    (x,) = promote(x, floating=True)
    vectors, shares = _as_vectors("quantile", x, axis), as_tensor(q, x.dtype)
    if shares.ndim > 1 or interpolation not in _INTERPOLATIONS:
        raise ValueError(
            f"quantile: expected q as a number or a vector, and an interpolation among {_INTERPOLATIONS}, "
            f"got shape {shares.shape} and {interpolation!r}"
        )
    check_probability("quantile", "q", shares)
    last, order, missing = vectors.shape[-1] - 1, argsort(vectors), isnan(vectors).any(-1, keepdims=True)
    ranks = ravel(shares) * last

    def at(whole: Tensor) -> Tensor:
        places = where(missing, last, whole.astype(int64).clip(0, last))  # NaN sorts last
        return pick_along("quantile", vectors, pick_along("quantile", order, places, end), end)

    end = vectors.ndim - 1
    if interpolation in ("linear", "midpoint"):
        below, above = at(floor(ranks)), at(ceil(ranks))
        found = below + (above - below) * (ranks - floor(ranks) if interpolation == "linear" else 0.5)
    else:
        found = at({"lower": floor, "higher": ceil, "nearest": Tensor.round}[interpolation](ranks))
    found = moveaxis(found, -1, 0) if shares.ndim else found[..., 0]
    return _kept(found, x, axis) if keepdims else found


@beside_operands
@rounds_once
def histc(x: TensorLike, /, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """How many elements lie in each of `bins` equal parts of the range, in the dtype of `x`.

    Where `min` equals `max`, the range is that of the data. Elements outside it, and NaN, are not counted.
    """
    x, bins = ravel(x).detach(), as_size(bins)
    require_real("histc", x)
    if bins < 1:
        raise ValueError(f"histc: expected at least one bin, got {bins}")
    check_option("histc", "min no greater than max", min <= max, min, max)
    (values,) = promote(x, floating=True)
    low, high = as_tensor(min, values.dtype), as_tensor(max, values.dtype)
    if x.size != 0:
        low, high = where(low == high, values.min(), low), where(low == high, values.max(), high)
    refuse(~(isfinite(low) & isfinite(high)), "histc: expected a finite range; pass min and max")
    low, high = where(low == high, low - 1, low), where(low == high, high + 1, high)
    # The scatter clamps its indices, which puts the upper end in the last bin.
    places = ((values - low) * bins / (high - low)).astype(int64)
    inside = ((values >= low) & (values <= high)).astype(int64)
    counts = bind(scatter_add_p, zeros(bins, int64), places, inside)
    return counts if x.dtype.kind == "b" else counts.astype(x.dtype)
