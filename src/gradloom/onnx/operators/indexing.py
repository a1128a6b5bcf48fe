"""Operators that read and write at indices."""

from collections.abc import Sequence

import numpy as np

from gradloom.core.dispatch import bind, constant
from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import needed
from gradloom.ir.types import int64
from gradloom.onnx.operators.registry import Int, Numbers, chosen, operator
from gradloom.ops import sorting
from gradloom.ops.arguments import as_axis
from gradloom.ops.creation import full, iota
from gradloom.ops.elementwise import where
from gradloom.ops.gather import as_rows, checked, gather, grid, scatter_p, take
from gradloom.ops.manipulation import broadcast_to, moveaxis
from gradloom.ops.scatter import reduce_rows


@operator("Gather")
def gather_slices(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return take(x, indices, axis)


def _element_places(name: str, x: Tensor, indices: Tensor, axis: int) -> list[Tensor]:
    axis = as_axis(name, axis, x.ndim)
    pairs = enumerate(zip(indices.shape, x.shape, strict=False))
    if indices.ndim != x.ndim or any(count > size for place, (count, size) in pairs if place != axis):
        raise ValueError(
            f"expected indices that fit the shape {x.shape} but for axis {axis}, got {indices.shape}"
        )
    return grid(indices.shape, checked(name, indices, axis, x.shape[axis]), axis)


def _tuple_places(name: str, x: Tensor, indices: Tensor, batch: int = 0) -> list[Tensor]:
    if not 1 <= indices.shape[-1] <= x.ndim - batch or indices.shape[:batch] != x.shape[:batch]:
        raise ValueError(f"expected indices into the shape {x.shape}, got shape {indices.shape}")
    rows = [iota(n).reshape(n, *[1] * (indices.ndim - axis - 2)) for axis, n in enumerate(x.shape[:batch])]
    axes = range(batch, batch + indices.shape[-1])
    return rows + [checked(name, indices[..., axis - batch], axis, x.shape[axis]) for axis in axes]


@operator("GatherElements")
def gather_elements(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    return gather("GatherElements", x, _element_places("GatherElements", x, indices, axis))


@operator("GatherND")
def gather_tuples(x: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    return gather("GatherND", x, _tuple_places("GatherND", x, indices, batch_dims))


def _scattered(x: Tensor, places: Sequence[Tensor], updates: Tensor, reduction: str) -> Tensor:
    table, rows = as_rows("scatter", x, places)
    updates = updates.astype(x.dtype, copy=False)
    if reduction == "none":
        return bind(scatter_p, table, rows, updates).reshape(x.shape)
    ways = {"add": "sum", "mean": "mean", "mul": "prod", "max": "amax", "min": "amin"}
    return reduce_rows(table, rows, updates, chosen("a reduction", reduction, ways)).reshape(x.shape)


@operator("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, indices: Tensor, updates: Tensor, *, axis: int = 0, reduction: str = "none"
) -> Tensor:
    return _scattered(x, _element_places("ScatterElements", x, indices, axis), updates, reduction)


@operator("ScatterND")
def scatter_tuples(x: Tensor, indices: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    return _scattered(x, _tuple_places("ScatterND", x, indices), updates, reduction)


@operator("TensorScatter")
def update_cache(
    cache: Tensor, update: Tensor, starts: Tensor | None = None, *, axis: int = -2, mode: str = "linear"
) -> Tensor:
    moved, starts = moveaxis(cache, axis, 1), full(cache.shape[0], 0) if starts is None else starts
    places = starts[:, None] + iota(update.shape[axis])
    if chosen("a mode", mode, {"linear": False, "circular": True}):
        places = places % cache.shape[axis]
    rows = [iota(cache.shape[0])[:, None], checked("TensorScatter", places, axis, cache.shape[axis])]
    return moveaxis(_scattered(moved, rows, moveaxis(update, axis, 1), "none"), 1, axis)


@operator("ReverseSequence")
def reverse_sequence(x: Tensor, lengths: Tensor, *, batch_axis: int = 1, time_axis: int = 0) -> Tensor:
    moved = moveaxis(x, (time_axis, batch_axis), (0, 1))
    times = iota(moved.shape[0])[:, None]
    sources = where(times < lengths, lengths - 1 - times, broadcast_to(times, moved.shape[:2]))
    return moveaxis(moved[sources, iota(moved.shape[1])], (0, 1), (time_axis, batch_axis))


@operator("TopK")
def top(x: Tensor, k: Int, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    return sorting.topk(x, k, axis, bool(largest))


# The shapes of these results depend on the data, so they can be compiled only where that is known.


def _indices(array: object) -> Tensor:
    return constant(np.array(array, int64))


@operator("NonZero")
def nonzero(x: Numbers) -> Tensor:
    return _indices(np.argwhere(x).T)


@operator("Compress")
def compress(x: Tensor, condition: Numbers, *, axis: int | None = None) -> Tensor:
    return take(x, _indices(np.flatnonzero(condition)), axis)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    _, first, inverse, counts = np.unique(needed(x), True, True, True, axis)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    found = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return take(x, _indices(found[0]), axis), *map(_indices, found)


@operator("NonMaxSuppression")
def suppress(
    boxes: Numbers,
    scores: Numbers,
    most: Int | None = None,
    overlap: Numbers | None = None,
    least_score: Numbers | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    first, second = boxes[..., :2], boxes[..., 2:]
    corners = (first - second / 2, first + second / 2) if center_point_box else (first, second)
    lows, highs, kept = np.minimum(*corners), np.maximum(*corners), []
    for image, kind in np.ndindex(scores.shape[:2]):
        low, high, own = lows[image], highs[image], scores[image, kind]
        areas, left = (high - low).prod(-1), np.argsort(-own, stable=True)
        left = left if least_score is None else left[own[left] > least_score.item()]
        for _ in range(min(most or 0, len(left))):
            if not len(left):
                break
            best, left = left[0], left[1:]
            kept.append((image, kind, best))
            shared = (np.minimum(high[left], high[best]) - np.maximum(low[left], low[best])).clip(0).prod(-1)
            with np.errstate(invalid="ignore"):
                ratios = shared / (areas[left] + areas[best] - shared)
            left = left[~(ratios > (0 if overlap is None else overlap.item()))]
    return _indices(np.reshape(kept, (-1, 3)))
