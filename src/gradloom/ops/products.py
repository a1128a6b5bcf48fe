"""Matrix products, Einstein summation and the other products that reduce to `contract`."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.narrow import promote_factors, widened
from gradloom.core.tensor import Tensor, TensorLike, behind_method
from gradloom.ir.sizes import for_tuning
from gradloom.ir.types import is_inexact
from gradloom.ops.arguments import as_axes, as_axis, takes_axis
from gradloom.ops.attention_patterns import product
from gradloom.ops.complex_parts import conj
from gradloom.ops.contract import Labels, as_stacks, contract
from gradloom.ops.elementwise import apply, scale_p
from gradloom.ops.gaps import without_gaps
from gradloom.ops.indexing import write_result
from gradloom.ops.manipulation import broadcast_together, moveaxis, permute_dims, ravel, squeeze
from gradloom.ops.patterns import diagonal
from gradloom.ops.reduction import sum_p

_TERM = r"[A-Za-z]*(?:\.\.\.)?[A-Za-z]*"


class _Term(NamedTuple):
    labels: str
    tensor: Tensor


def _unnamed(count: int) -> str:
    """Labels that no subscript can hold. Shorter runs are the ends of longer ones, as broadcasting needs."""
    return "".join(chr(0x3B1 + axis) for axis in reversed(range(count)))


def _parse(subscripts: str, tensors: Sequence[Tensor]) -> tuple[list[_Term], str]:
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    inputs, arrow, output = text.partition("->")
    if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", text) or inputs.count(",") + 1 != len(tensors):
        raise ValueError(
            f"einsum: expected subscripts like 'ij,jk->ik' for {len(tensors)} operand(s), got {subscripts!r}"
        )
    terms, widest = [], 0
    for own, x in zip(inputs.split(","), tensors, strict=True):
        hidden = x.ndim - len(own.replace("...", ""))
        if hidden < 0 or (hidden and "..." not in own):
            raise ValueError(f"einsum: expected a label in {own!r} for each axis of the shape {x.shape}")
        terms.append(_Term(own.replace("...", _unnamed(hidden)), x))
        widest = max(widest, hidden)
    counts = Counter(filter(str.isalpha, inputs))
    if not arrow:
        output = "..." + "".join(sorted(label for label in counts if counts[label] == 1))
    named = output.replace("...", "")
    if len(set(named)) != len(named) or not counts.keys() >= set(named) or (widest and named == output):
        raise ValueError(
            f"einsum: expected distinct labels from the operands, and any '...', after '->', "
            f"got {subscripts!r}"
        )
    return terms, output.replace("...", _unnamed(widest))


def _extents(terms: Sequence[_Term]) -> dict[str, int]:
    extents: dict[str, int] = {}
    for labels, x in terms:
        for label, extent in zip(labels, x.shape, strict=True):
            if extents.get(label, 1) == 1:
                extents[label] = extent
            if extent not in (1, extents[label]) or extent != x.shape[labels.index(label)]:
                shapes = " and ".join(str(term.tensor.shape) for term in terms)
                raise ValueError(
                    f"einsum: expected one size for {repr(label) if label.isascii() else 'each of ...'}, "
                    f"got the shapes {shapes}; check the order of the labels"
                )
    return extents


def _distinct(term: _Term, extents: dict[str, int]) -> _Term:
    """With each label once, and without the axes that are only broadcast."""
    labels, x = term
    for label in labels:
        while labels.count(label) > 1:
            x = diagonal(x, 0, labels.index(label), labels.rindex(label))
            first, last = labels.index(label), labels.rindex(label)
            labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + label
    spread = [axis for axis, label in enumerate(labels) if x.shape[axis] != extents[label]]
    return _Term(
        "".join(label for axis, label in enumerate(labels) if axis not in spread), squeeze(x, spread)
    )


def _summed(term: _Term, wanted: str) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in wanted)
    kept = "".join(label for label in term.labels if label in wanted)
    return _Term(kept, bind(sum_p, without_gaps(term.tensor, axes, 0), axes=axes)) if axes else term


def _contract_all(terms: list[_Term], output: str) -> Tensor:
    """Two at a time, and always the two with the smallest result."""
    extents = _extents(terms)
    terms = [_distinct(term, extents) for term in terms]

    def result_of(pair: Sequence[int]) -> str:
        others = "".join(term.labels for place, term in enumerate(terms) if place not in pair)
        own = "".join(terms[place].labels for place in pair)
        return "".join(label for label in dict.fromkeys(output + others) if label in own)

    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=lambda pair: for_tuning(math.prod(extents[label] for label in result_of(pair))))
        result, second, first = result_of((i, j)), terms.pop(j), terms.pop(i)
        a, b = _summed(first, result + second.labels), _summed(second, result + first.labels)
        labels = Labels(a.labels, b.labels, result)
        x, y = (promote_factors if labels.summed else promote)(a.tensor, b.tensor)
        terms.append(_Term(result, product(x, y, labels)))
    own, x = _summed(terms[0], output)
    return permute_dims(x, [own.index(label) for label in output]).copy()


def _numeric(name: str, *operands: TensorLike) -> list[Tensor]:
    tensors = promote(*operands)
    if tensors and tensors[0].dtype.kind == "b":
        raise TypeError(f"{name}: expected numeric operands, got bool; convert them with astype()")
    return tensors


@behind_method
def matmul(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """The matrix product, with NumPy's rules for vectors and for stacks of matrices."""
    a, b = promote_factors(x1, x2)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(
            f"matmul: expected shapes (..., n, k) and (..., k, m), got {a.shape} and {b.shape}; "
            "transpose or reshape one operand so that the inner sizes agree"
        )
    if a.dtype.kind == "b":
        raise TypeError("matmul: expected numeric operands, got bool; convert them with astype()")
    return product(*as_stacks(a, b))


def einsum(subscripts: str, /, *operands: TensorLike, optimize: Any = True) -> Tensor:
    """Sums of products in NumPy's notation, such as "bij,bjk->bik". It always optimises their order."""
    return _contract_all(*_parse(subscripts, _numeric("einsum", *operands)))


def tensordot(x1: TensorLike, x2: TensorLike, /, axes: int | Sequence[int | Sequence[int]] = 2) -> Tensor:
    """Sums over the last `axes` axes of `x1` with the first of `x2`, or over two given lists of axes."""
    a, b = _numeric("tensordot", x1, x2)
    pair: Any = axes
    if not isinstance(pair, Sequence) and not np.ndim(pair):
        pair = (range(-pair, 0), range(pair)) if pair >= 0 else ()
    if len(pair) != 2:
        raise ValueError(f"tensordot: expected a count of zero or more, or two lists of axes, got {axes}")
    first, second = pair
    mine, theirs = as_axes("tensordot", first, a.ndim), as_axes("tensordot", second, b.ndim)
    if [a.shape[axis] for axis in mine] != [b.shape[axis] for axis in theirs]:
        raise ValueError(
            f"tensordot: expected equal sizes along the axes {mine} of {a.shape} and {theirs} of {b.shape}; "
            "transpose an operand, or name other axes"
        )
    if a.ndim + b.ndim > 2:  # as in PyTorch, autocast leaves the product of two vectors alone
        a, b = promote_factors(a, b)
    labels = _unnamed(a.ndim + b.ndim)
    left = labels[: a.ndim]
    right = "".join(left[mine[theirs.index(i)]] if i in theirs else labels[a.ndim + i] for i in range(b.ndim))
    return contract(
        a, b, Labels(left, right, "".join(x for x in left + right if (x in left) != (x in right)))
    )


@behind_method
def dot(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    """NumPy's `dot`: the last axis of `x1` with the last but one of `x2`."""
    a, b = _numeric("dot", x1, x2)
    return tensordot(a, b, (-1, -min(b.ndim, 2))) if a.ndim and b.ndim else a * b


def outer(x1: TensorLike, x2: TensorLike, /) -> Tensor:
    a, b = promote(x1, x2)
    return ravel(a)[:, None] * ravel(b)


@takes_axis
def vecdot(x1: TensorLike, x2: TensorLike, /, *, axis: int = -1) -> Tensor:
    """The dot products of the vectors along `axis`, with those of `x1` conjugated."""
    a, b = (
        moveaxis(x, as_axis("vecdot", axis, x.ndim), -1) for x in promote_factors(*_numeric("vecdot", x1, x2))
    )
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: expected vectors of one length, got {a.shape[-1]} and {b.shape[-1]}")
    dtype, last = a.dtype, (max(a.ndim, b.ndim) - 1,)
    a, b = broadcast_together("vecdot", [conj(widened(a)), widened(b)])
    return as_tensor(bind(sum_p, without_gaps(a * b, last, 0), axes=last), dtype)


def gemm(
    a: TensorLike, b: TensorLike, out: TensorLike, alpha: TensorLike = 1, beta: TensorLike = 0
) -> Tensor:
    """Write `alpha * (a @ b) + beta * out` into `out`, and return it.

    With a `beta` of 0, even NaN in `out` is lost. Transposes are views, so pass `a.T` or `b.T` at no cost.
    """
    target, result = as_tensor(out), matmul(a, b)
    if result.shape != target.shape:
        raise ValueError(f"gemm: expected out of the product's shape {result.shape}, got {target.shape}")
    result = result * alpha
    if isinstance(beta, Tensor) and is_inexact(target.dtype):
        result = result + apply(scale_p, beta, target)
    elif isinstance(beta, Tensor) or beta != 0:
        result = result + target * beta
    write_result(target, result, "gemm")
    return target
