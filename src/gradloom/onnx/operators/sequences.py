"""Sequences and optionals. A sequence is a list whose length is known when the graph is compiled."""

from typing import Any

import numpy as np

from gradloom.core.dispatch import constant
from gradloom.core.tensor import Tensor
from gradloom.ir.types import int64
from gradloom.onnx.operators.registry import Int, Numbers, operator
from gradloom.onnx.operators.shapes import pieces
from gradloom.ops.manipulation import concat, stack, unstack

operator("SequenceConstruct")(lambda *items: list(items))
operator("SequenceEmpty")(lambda *, dtype=None: [])
operator("SequenceLength")(lambda items: constant(np.array(len(items), int64)))
operator("Optional")(lambda value=None, *, type=None: value)
operator("OptionalHasElement")(lambda value=None: constant(np.array(value is not None)))


@operator("OptionalGetElement")
def present(value: Any) -> Any:
    if value is None:
        raise ValueError("the optional is empty")
    return value


@operator("SequenceAt")
def item(items: list[Tensor], position: Int) -> Tensor:
    return items[position]


@operator("SequenceInsert")
def inserted(items: list[Tensor], new: Tensor, position: Int | None = None) -> list[Tensor]:
    position = len(items) if position is None else position
    if abs(position) > len(items):
        raise IndexError(f"position {position} is out of range for a sequence of {len(items)}")
    return [*items[:position], new, *items[position:]]


@operator("SequenceErase")
def erased(items: list[Tensor], position: Int | None = None) -> list[Tensor]:
    remaining = items.copy()
    del remaining[-1 if position is None else position]
    return remaining


@operator("SplitToSequence")
def split_up(x: Tensor, split: Numbers | None = None, *, axis: int = 0, keepdims: int = 1) -> list[Tensor]:
    if split is None and not keepdims:
        return list(unstack(x, axis=axis))
    if split is not None and split.ndim:
        return pieces(x, split.tolist(), axis)
    size = 1 if split is None else split.item()
    return pieces(x, [min(size, x.shape[axis] - start) for start in range(0, x.shape[axis], size)], axis)


@operator("ConcatFromSequence")
def joined(items: list[Tensor], *, axis: int, new_axis: int = 0) -> Tensor:
    return (stack if new_axis else concat)(items, axis)
