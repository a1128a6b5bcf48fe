"""Max-pooling and its two derivatives in the kernel language. Each gives its results at one point."""

from collections.abc import Iterator

from gradloom.codegen import Builder, Expr, Index
from gradloom.codegen.loops import Memory, Point
from gradloom.ir import Node
from gradloom.ir.types import int32
from gradloom.ops.reduction import max_p
from gradloom.ops.window import Slide, Windowed

_MOST_UNROLLED_TAPS = 3


def _load(memory: Memory, point: Point) -> Expr:
    pointer, strides = memory
    return (pointer + point.offset(strides)).load(point.lanes, point.step(strides))


def _image_axes(node: Node) -> tuple[int, int]:
    rank = len(node.output.type.shape)
    return rank - 2, rank - 1


def _taps(builder: Builder, slide: Slide, position: Index, extent: int) -> Iterator[tuple[Index, Index]]:
    """The taps of one window that fall inside the image, and their places."""
    for tap in range(slide.size) if slide.size <= _MOST_UNROLLED_TAPS else builder.range(0, slide.size):
        place = builder.index(position * slide.stride + tap * slide.dilation - slide.before)
        with builder.when((place >= 0) & (place < extent) if slide.before or slide.after else True):
            yield tap, place


def _window(builder: Builder, node: Node, point: Point) -> Iterator[tuple[Expr, Point]]:
    """The number of each tap of the window at `point`, and the point it reads."""
    (down, across), (rows, columns) = _image_axes(node), Windowed.of(node).window
    height, width = node.inputs[0].type.shape[-2:]
    for i, row in _taps(builder, rows, point.coordinates.get(down, 0), height):
        for j, column in _taps(builder, columns, point.coordinates.get(across, 0), width):
            yield builder.index(i * columns.size + j).astype(int32), point.at(down, row).at(across, column)


def emit_max_pool(node: Node, point: Point, image: Memory) -> list[Expr]:
    builder, dtype = image[0].builder, image[0].dtype
    assert max_p.neutral is not None
    best = builder.variable(builder.constant(max_p.neutral(dtype), dtype, point.lanes))
    winner = builder.variable(builder.constant(-1, int32, point.lanes))
    for tap, source in _window(builder, node, point):
        candidate = _load(image, source)
        wins = (winner.value < 0) | (~(candidate <= best.value) & ~best.value.is_nan())
        best.value, winner.value = wins.select(candidate, best.value), wins.select(tap, winner.value)
    return [best.value, winner.value.astype(node.outputs[1].type.dtype)]


def emit_pool_select(node: Node, point: Point, image: Memory, winners: Memory) -> list[Expr]:
    builder, winner = image[0].builder, _load(winners, point).astype(int32)
    chosen = builder.variable(builder.constant(0, image[0].dtype, point.lanes))
    for tap, source in _window(builder, node, point):
        chosen.value = winner.equals(tap).select(_load(image, source), chosen.value)
    return [chosen.value]


def _covering(builder: Builder, slide: Slide, place: Index, positions: int) -> Iterator[tuple[Expr, Expr]]:
    """The windows that read `place`, each with the tap that does."""
    padded = builder.index(place + slide.before)
    overlapping = -(-slide.reach // slide.stride)
    for back in builder.range(0, overlapping):
        position, into = padded // slide.stride - back, padded % slide.stride + back * slide.stride
        on_tap = (into < slide.reach) & (into % slide.dilation).equals(0)
        with builder.when(on_tap & (position >= 0) & (position < positions)):
            yield into // slide.dilation, position


def emit_unpool(node: Node, point: Point, pooled: Memory, winners: Memory) -> list[Expr]:
    builder = pooled[0].builder
    (down, across), (rows, columns) = _image_axes(node), Windowed.of(node).window
    height, width = node.inputs[0].type.shape[-2:]
    total = builder.variable(builder.constant(0, pooled[0].dtype, point.lanes))
    for i, row in _covering(builder, rows, point.coordinates.get(down, 0), height):
        for j, column in _covering(builder, columns, point.coordinates.get(across, 0), width):
            source = point.at(down, row).at(across, column)
            won = _load(winners, source).astype(int32).equals((i * columns.size + j).astype(int32))
            total.value += won.select(_load(pooled, source), 0)
    return [total.value]
