"""The one product primitive: sums of products over labelled axes. Matmul and convolution reduce to it."""

import functools
import itertools
import math
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.narrow import sums_wide, widened
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, Kind, Node, Primitive, Shape, Type
from gradloom.ir.settings import Settings
from gradloom.ir.sizes import estimate, is_static
from gradloom.ir.types import is_inexact
from gradloom.ops.arguments import common_shape
from gradloom.ops.gaps import without_gaps
from gradloom.ops.manipulation import permute_dims, reshape
from gradloom.ops.reduction import sum_p
from gradloom.ops.rules import bilinear
from gradloom.ops.views import arrange_p


class Labels(NamedTuple):
    """A letter for each axis, as in einsum. Each letter appears in at least two of the three."""

    a: str
    b: str
    result: str

    def __str__(self) -> str:
        return f"{self.a},{self.b}->{self.result}"

    @property
    def batch(self) -> str:
        return "".join(label for label in self.result if label in self.a and label in self.b)

    @property
    def rows(self) -> str:
        return "".join(label for label in self.result if label not in self.b)

    @property
    def columns(self) -> str:
        return "".join(label for label in self.result if label not in self.a)

    @property
    def summed(self) -> str:
        return "".join(label for label in self.a if label not in self.result)

    @property
    def unused(self) -> str:
        return next(label for label in map(chr, itertools.count(ord("A"))) if label not in self.a + self.b)

    def extents(self, a: Shape, b: Shape) -> dict[str, int]:
        return dict(zip(self.a + self.b, a + b, strict=True))

    def multiply_adds(self, a: Shape, b: Shape) -> int:
        return math.prod(self.extents(a, b).values())


# A matrix of this size is a product even with a vector: its schedule reads memory faster than a sum's.
_LEAST_STREAMED, _LEAST_SIDE = 2**18, 128
_MATRICES = Labels("mk", "kn", "mn")


class Contraction(Settings):
    labels: Labels


def multiply_adds(product: Node) -> int:
    a, b = product.inputs
    return Contraction.of(product).labels.multiply_adds(a.type.shape, b.type.shape)


def _contract_type(a: Type, b: Type, *, labels: Labels) -> Type:
    extents = labels.extents(a.shape, b.shape)
    if a.dtype != b.dtype or a.dtype.kind == "b" or a.shape != tuple(extents[label] for label in labels.a):
        raise ValueError(f"contract: {labels} does not fit the numeric operands {a} and {b}")
    return Type(tuple(extents[label] for label in labels.result), a.dtype)


@functools.lru_cache(maxsize=1024)
def _as_matmul(a: Shape, b: Shape, labels: Labels) -> tuple[Any, ...]:
    """The order of axes and the shape that make each operand a stack of matrices, and those that undo it."""
    extents = labels.extents(a, b)

    def stack(own: str, *groups: str) -> tuple[list[int], list[int]]:
        order = [own.index(label) for label in "".join(groups)]
        return order, [math.prod(extents[label] for label in group) for group in groups]

    left = stack(labels.a, labels.batch, labels.rows, labels.summed)
    right = stack(labels.b, labels.batch, labels.summed, labels.columns)
    order = labels.batch + labels.rows + labels.columns
    return *left, *right, [extents[label] for label in order], [order.index(label) for label in labels.result]


def contract_arrays(a: Array, b: Array, labels: Labels) -> Array:
    a_order, a_shape, b_order, b_shape, shape, order = _as_matmul(a.shape, b.shape, labels)
    product: Array = np.matmul(a.transpose(a_order).reshape(a_shape), b.transpose(b_order).reshape(b_shape))
    return product.reshape(shape).transpose(order)


def _transpose_contract(cotangent: Tensor, a: Any, b: Any, *, labels: Labels) -> list[Tensor | None]:
    if isinstance(a, Type):
        return [contract(cotangent, b, Labels(labels.result, labels.b, labels.a)), None]
    return [None, contract(cotangent, a, Labels(labels.result, labels.a, labels.b))]


def _expand_thin(a: Tensor, b: Tensor, *, labels: Labels) -> Tensor | None:
    """A product that reuses too little to gain from register tiles is a fused multiply and sum."""
    extents = labels.extents(a.shape, b.shape)
    sizes = [
        math.prod(map(extents.__getitem__, group)) for group in (labels.rows, labels.columns, labels.summed)
    ]
    _, longer = sorted(map(estimate, sizes[:2]))
    is_large = (
        min(longer, estimate(sizes[2])) >= _LEAST_SIDE and longer * estimate(sizes[2]) >= _LEAST_STREAMED
    )
    if is_inexact(a.dtype) and (1 not in sizes or (is_large and is_static(*sizes))):
        return None
    return multiply_and_sum(a, b, labels, arranges=True)


def multiply_and_sum(a: Tensor, b: Tensor, labels: Labels, arranges: bool = False) -> Tensor:
    """With `arranges`, an operand that is read many times is first copied into the order of the loops."""
    extents = labels.extents(a.shape, b.shape)
    order = labels.result + "".join(label for label in labels.summed if extents[label] != 1)

    def aligned(x: Tensor, own: str) -> Tensor:
        ordered = permute_dims(
            x, [own.index(label) for label in labels.result + labels.summed if label in own]
        )
        is_reread = 1 < estimate(x.size) < max(estimate(a.size), estimate(b.size))
        if arranges and order != labels.result and len(own) < len(order) and is_reread:
            ordered = bind(arrange_p, ordered, order=tuple(range(x.ndim)))
        return reshape(ordered, [extents[label] if label in own else 1 for label in order])

    product = widened(aligned(a, labels.a)) * widened(aligned(b, labels.b))
    return as_tensor(bind(sum_p, product, axes=tuple(range(len(labels.result), len(order)))), a.dtype)


def _batch_contract(batched: Sequence[bool], a: Tensor, b: Tensor, *, labels: Labels) -> Tensor:
    new = labels.unused
    left = new + labels.a if batched[0] else labels.a
    right = new + labels.b if batched[1] else labels.b
    return contract(a, b, Labels(left, right, new + labels.result))


contract_p = Primitive(
    "contract",
    Kind.CONTRACT,
    settings=Contraction,
    shape=_contract_type,
    reference=sums_wide(contract_arrays),
    takes_narrow=True,
    derivative=bilinear("contract"),
    transpose=_transpose_contract,
    expand=_expand_thin,
    batch=_batch_contract,
)


def contract(a: Tensor, b: Tensor, labels: Labels) -> Tensor:
    a = without_gaps(a, [labels.a.index(label) for label in labels.summed], 0)
    b = without_gaps(b, [labels.b.index(label) for label in labels.summed], 0)
    return bind(contract_p, a, b, labels=labels)


def as_stacks(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Labels]:
    """The operands and the labels of `a @ b`."""
    if a.ndim == b.ndim == 2:
        return a, b, _MATRICES
    batch = common_shape("matmul", a.shape[:-2], b.shape[:-2])
    stack = ascii_uppercase[: len(batch)]

    def labelled(x: Tensor, other: Tensor, own: str) -> tuple[Tensor, str]:
        """A stack axis along which only the other operand varies is left out, and not broadcast."""
        mine, theirs = (((1,) * len(batch) + t.shape[:-2])[len(t.shape[:-2]) :] for t in (x, other))
        kept = [axis for axis in range(len(batch)) if mine[axis] != 1 or theirs[axis] == 1]
        shape = (*(batch[axis] for axis in kept), *x.shape[-len(own) :])
        return x if x.shape == shape else reshape(x, shape), "".join(stack[axis] for axis in kept) + own

    rows = "m" if a.ndim > 1 else ""
    columns = "n" if b.ndim > 1 else ""
    (left, left_labels), (right, right_labels) = labelled(a, b, rows + "k"), labelled(b, a, "k" + columns)
    return left, right, Labels(left_labels, right_labels, stack + rows + columns)


def stacked_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for operands that are known to fit."""
    return contract(*as_stacks(a, b))
