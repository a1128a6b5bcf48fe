"""The geometry of a sliding window, which convolution and pooling share."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Layout, Primitive, Shape, Type
from gradloom.ir.ranges import Range, covering, span
from gradloom.ir.settings import Settings
from gradloom.ops.arguments import integers
from gradloom.ops.rules import leading, linear, total, zeros_of
from gradloom.ops.views import update_slice_p


class Slide(NamedTuple):
    """A window's movement along one axis: tap k of position o reads `o * stride + k * dilation - before`."""

    size: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def reach(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def positions(self, extent: int) -> int:
        return (self.before + extent + self.after - self.reach) // self.stride + 1

    def tap(self, index: int, positions: int) -> Range:
        """The places in the padded axis that one tap visits."""
        return span(index * self.dilation, positions, self.stride)


# Height, then width: the last two axes of an image.
Window: TypeAlias = tuple[Slide, Slide]
# A setting that is given once, or for each axis that a window slides along.
PerAxis: TypeAlias = int | Sequence[int]


def per_axis(name: str, what: str, value: PerAxis, least: int, rank: int) -> tuple[int, ...]:
    """A setting for each of `rank` axes, given once or for each."""
    values = tuple(map(int, integers(value)))  # a window is part of the code
    if len(values) not in (1, rank) or min(values) < least:
        expected = {1: "one integer", 2: "one or two integers"}.get(rank, f"one or {rank} integers")
        raise ValueError(f"{name}: expected {what} as {expected} of {least} or more, got {value}")
    return values * rank if len(values) == 1 else values


def batch_axes(rank: int) -> str:
    """What the axes of an input are called, for errors."""
    return f"(batch, channels, {('length', 'height, width', 'depth, height, width')[rank - 1]})"


def output_size(name: str, shape: Shape, window: Window) -> tuple[int, int]:
    height, width = (slide.positions(extent) for slide, extent in zip(window, shape[-2:], strict=True))
    if any(extent < 1 for extent in (height, width, *shape[-2:])):
        raise ValueError(
            f"{name}: a window that spans {window[0].reach}×{window[1].reach} does not fit an image of "
            f"{shape[-2]}×{shape[-1]} with its padding; use a larger image, more padding or a smaller kernel"
        )
    return height, width


def taps(window: Window, positions: Sequence[int]) -> Iterator[tuple[int, int, tuple[Any, ...]]]:
    """Each tap in row-major order, with the NumPy index of the padded places that it visits."""
    for i, j in np.ndindex(window[0].size, window[1].size):
        rows, columns = window[0].tap(i, positions[0]), window[1].tap(j, positions[1])
        yield (
            i,
            j,
            (..., slice(rows.start, rows.stop, rows.step), slice(columns.start, columns.stop, columns.step)),
        )


def pad_array(x: Array, window: Window, fill: Any = 0) -> Array:
    widths = [(0, 0)] * (x.ndim - 2) + [(slide.before, slide.after) for slide in window]
    return np.pad(x, widths, constant_values=fill)


def crop_array(padded: Array, window: Window, size: Sequence[int]) -> Array:
    top, left = window[0].before, window[1].before
    return padded[..., top : top + size[0], left : left + size[1]]


def _windows_type(x: Type, *, window: Window) -> Type:
    if any(slide.before or slide.after for slide in window):
        raise ValueError(f"windows: a view cannot pad, got {window}; pad the tensor first")
    positions = output_size("windows", x.shape, window)
    return Type((*x.shape[:-2], *positions, window[0].size, window[1].size), x.dtype)


def _windows_layout(layout: Layout, *, window: Window) -> Layout:
    shape = _windows_type(Type(layout.shape, np.dtype(bool)), window=window).shape
    (rows, columns), (down, across) = window, layout.strides[-2:]
    strides = (down * rows.stride, across * columns.stride, down * rows.dilation, across * columns.dilation)
    return Layout(shape, layout.strides[:-2] + strides, layout.offset).tidy()


def windows_array(x: Array, window: Window) -> Array:
    rows, columns = window
    view = np.lib.stride_tricks.sliding_window_view(x, (rows.reach, columns.reach), (-2, -1))
    return view[..., :: rows.stride, :: columns.stride, :: rows.dilation, :: columns.dilation]


class Windowed(Settings):
    window: Window


def _transpose_windows(cotangent: Tensor, x: Type, *, window: Window) -> list[Tensor | None]:
    def placed(i: int, j: int) -> Tensor:
        visited = window[0].tap(i, cotangent.shape[-4]), window[1].tap(j, cotangent.shape[-3])
        ranges = (*covering(x.shape[:-2]), *visited)
        return bind(update_slice_p, zeros_of(x), cotangent[..., i, j], ranges=ranges)

    return [total(placed(i, j) for i, j in np.ndindex(window[0].size, window[1].size))]


# (..., height, width) seen as (..., row, column, tap row, tap column), without a copy.
windows_p = Primitive(
    "windows",
    Kind.VIEW,
    settings=Windowed,
    shape=_windows_type,
    reference=windows_array,
    view=_windows_layout,
    derivative=linear("windows"),
    transpose=_transpose_windows,
    batch=leading("windows"),
)
