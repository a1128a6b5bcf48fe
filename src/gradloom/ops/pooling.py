"""Max-pooling, and the two linear maps that carry its derivative."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Primitive, Shape, Type
from gradloom.ir.types import int8, int32
from gradloom.ops.pooling_kernels import emit_max_pool, emit_pool_select, emit_unpool
from gradloom.ops.reduction import max_p
from gradloom.ops.rules import Tangents, leading, linear
from gradloom.ops.window import Slide, Window, Windowed, crop_array, output_size, pad_array, taps

_IMAGE_AXES = (-2, -1)


def _max_pool_type(x: Type, *, window: Window) -> list[Type]:
    shape = (*x.shape[:-2], *output_size("max_pool2d", x.shape, window))
    return [Type(shape, x.dtype), Type(shape, int8 if window[0].size * window[1].size <= 127 else int32)]


def _max_pool(x: Array, *, window: Window) -> list[Array]:
    values, winners = _max_pool_type(Type(x.shape, x.dtype), window=window)
    assert max_p.neutral is not None
    best, winner = (
        np.full(values.shape, max_p.neutral(x.dtype), x.dtype),
        np.full(winners.shape, -1, winners.dtype),
    )
    padded, real = pad_array(x, window), pad_array(np.ones(x.shape[-2:], bool), window)
    for i, j, visited in taps(window, values.shape[-2:]):
        candidate = padded[visited]
        wins = real[visited] & ((winner < 0) | (~(candidate <= best) & (best == best)))
        best, winner = np.where(wins, candidate, best), np.where(wins, i * window[1].size + j, winner)
    return [best, winner]


def _follow_winners(tangents: Tangents, results: Sequence[Tensor], x: Tensor, *, window: Window) -> list[Any]:
    assert tangents[0] is not None
    return [bind(pool_select_p, tangents[0], results[1], window=window), None]


# Each window's maximum, and which tap gave it: the first in row-major order, and never padding.
max_pool_p = Primitive(
    "max_pool2d",
    Kind.INDEXED,
    settings=Windowed,
    shape=_max_pool_type,
    reference=_max_pool,
    indexed=emit_max_pool,
    derivative=_follow_winners,
    batch=leading("max_pool2d"),
    scalar_axes=_IMAGE_AXES,
)


def _pool_select(x: Array, winner: Array, *, window: Window) -> Array:
    padded, result = pad_array(x, window), np.zeros(winner.shape, x.dtype)
    for i, j, visited in taps(window, winner.shape[-2:]):
        result = np.where(winner == i * window[1].size + j, padded[visited], result)
    return result


# From each window, the element at its winning tap.
pool_select_p = Primitive(
    "pool_select",
    Kind.INDEXED,
    settings=Windowed,
    shape=lambda x, winner, window: Type(winner.shape, x.dtype),
    reference=_pool_select,
    indexed=emit_pool_select,
    scalar_axes=_IMAGE_AXES,
    derivative=linear("pool_select"),
    batch=leading("pool_select"),
    transpose=lambda y, x, winner, window: [
        bind(unpool_p, y, winner, size=x.shape[-2:], window=window),
        None,
    ],
)


def _unpool(y: Array, winner: Array, *, size: Sequence[int], window: Window) -> Array:
    padded = pad_array(np.zeros((*y.shape[:-2], *size), y.dtype), window)
    for i, j, visited in taps(window, y.shape[-2:]):
        padded[visited] += np.where(winner == i * window[1].size + j, y, 0)
    return crop_array(padded, window, size)


class Unpooling(Windowed):
    size: Shape  # of the image


# Each pooled element added to the place of its winning tap.
unpool_p: Primitive = Primitive(
    "unpool",
    Kind.INDEXED,
    settings=Unpooling,
    shape=lambda y, winner, size, window: Type((*y.shape[:-2], *size), y.dtype),
    reference=_unpool,
    indexed=emit_unpool,
    scalar_axes=_IMAGE_AXES,
    derivative=linear("unpool"),
    batch=leading("unpool"),
    transpose=lambda x, y, winner, size, window: [bind(pool_select_p, x, winner, window=window), None],
)


def with_partial_window(slide: Slide, extent: int) -> Slide:
    """Pad the end for one more window, if that window starts before the padding."""
    longer = slide._replace(after=slide.after + slide.stride - 1)
    return longer if (longer.positions(extent) - 1) * slide.stride < slide.before + extent else slide
