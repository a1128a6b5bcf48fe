"""Tables of vectors that are looked up by index, alone or in bags."""

from __future__ import annotations

import math
import operator
from typing import Any

from gradloom import random
from gradloom.core.checks import check_flag
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.narrow import widened
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Type
from gradloom.ir.formulas import field
from gradloom.ir.types import int64
from gradloom.ops.arithmetic import maximum
from gradloom.ops.creation import device_for, ones_like, positions
from gradloom.ops.elementwise import where
from gradloom.ops.gather import (
    as_indices,
    check_range_p,
    pick_along,
    refuse,
    scatter_add_p,
    scatter_p,
    take_p,
)
from gradloom.ops.row_gradients import sparse_take
from gradloom.ops.rules import zeros_of
from gradloom.ops.sorting import argsort, searchsorted


def _check_options(
    name: str, max_norm: float | None, norm_type: float, scale_grad_by_freq: bool, sparse: bool
) -> None:
    check_flag(name, "sparse", sparse)
    absent = {
        "max_norm": (max_norm, None),
        "norm_type": (norm_type, 2.0),
        "scale_grad_by_freq": (scale_grad_by_freq, False),
    }
    for option, (given, default) in absent.items():
        if given != default:
            raise NotImplementedError(f"{name}: {option}={given!r} is not supported; leave it at {default}")


def _check_mode(name: str, mode: str) -> None:
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"{name}: expected the mode 'sum', 'mean' or 'max', got {mode!r}")


def _padding_row(name: str, padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise IndexError(f"{name}: expected a padding_idx from {-rows} to {rows - 1}, got {padding_idx}")
    return operator.index(padding_idx) % rows


def _look_up(name: str, input: TensorLike, table: Tensor, sparse: bool) -> tuple[Tensor, Tensor]:
    """The checked indices, and their rows."""
    message = (
        f"{name}: expected indices from 0 to {field(table.shape[0] - 1)}, got {{}}; check num_embeddings"
    )
    indices = bind(check_range_p, as_indices(name, input), low=0, high=table.shape[0], message=message)
    return indices, sparse_take(table, indices) if sparse else bind(take_p, table, indices)


@per_frame
def embedding(
    input: TensorLike,
    weight: TensorLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` at the indices `input`. The row at `padding_idx` gets no gradient.

    With `sparse`, the gradient of `weight` is a `gl.sparse.RowGradient`.
    """
    _check_options("embedding", max_norm, norm_type, scale_grad_by_freq, sparse)
    table = as_tensor(weight)
    indices, rows = _look_up("embedding", input, table, sparse)
    if padding_idx is None:
        return rows
    is_padding = indices == _padding_row("embedding", padding_idx, len(table))
    return where(is_padding.reshape((*indices.shape, *[1] * (table.ndim - 1))), rows.detach(), rows)


class _EvenBags:
    """The rows of a matrix of indices."""

    def total(self, x: Tensor) -> Tensor:
        return x.sum(1)

    def largest(self, rows: Tensor, counted: Tensor) -> Tensor:
        if not rows.shape[1]:
            return self.total(rows)
        rows = where(counted, rows, -math.inf)
        return pick_along("embedding_bag", rows, rows.argmax(1, keepdims=True), 1)[:, 0]


class _OffsetBags:
    """Runs of a vector of indices, each from one offset to the next."""

    def __init__(self, offsets: TensorLike, indices: Tensor, include_last_offset: bool) -> None:
        name, starts, size = "embedding_bag", as_indices("embedding_bag", offsets), indices.size
        if starts.ndim != 1 or (include_last_offset and not starts.size):
            raise ValueError(f"{name}: expected a vector of offsets, got shape {starts.shape}")
        refuse(starts[:1] != 0, f"{name}: expected the first offset to be 0")
        refuse(starts[1:] < starts[:-1], f"{name}: the offsets decrease, at {{}} of them")
        refuse(starts > size, f"{name}: offsets lie beyond the {field(size)} indices, {{}} in all")
        if include_last_offset:
            refuse(
                starts[-1] != size, f"{name}: expected the last offset to be {field(size)}, the indices' end"
            )
            starts = starts[:-1]
        self._count = starts.size
        self._owners = searchsorted(starts, positions(size, device_for(indices)), side="right") - 1

    def total(self, x: Tensor) -> Tensor:
        return bind(scatter_add_p, zeros_of(Type((self._count, x.shape[1]), x.dtype)), self._owners, x)

    def largest(self, rows: Tensor, counted: Tensor) -> Tensor:
        """Each column writes its positions to their bags, the best last. The first of equals is the best."""
        rows, width = where(counted, rows, -math.inf), rows.shape[1]
        order = argsort(rows, 0, descending=True)[::-1]
        places = bind(take_p, self._owners, order) * width + positions(width, device_for(rows))
        best = bind(scatter_p, zeros_of(Type((self._count * width,), int64)), places, order)
        return pick_along("embedding_bag", rows, best.reshape(self._count, width), 0)


def embedding_bag(
    input: TensorLike,
    weight: TensorLike,
    offsets: TensorLike | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: TensorLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """For each bag of indices, the sum, mean or max of those rows of `weight`. An empty bag gives zeros.

    A bag is a row of a matrix `input`, or a run of a vector that starts at one of the `offsets`.
    Indices that equal `padding_idx` are left out.
    """
    name, table = "embedding_bag", as_tensor(weight)
    _check_options(name, max_norm, norm_type, scale_grad_by_freq, sparse)
    _check_mode(name, mode)
    if table.ndim != 2:
        raise ValueError(f"{name}: expected a weight of shape (rows, features), got {table.shape}")
    indices, rows = _look_up(name, input, table, sparse)
    if indices.ndim != (2 if offsets is None else 1):
        raise ValueError(
            f"{name}: expected a matrix of indices, or a vector with offsets, "
            f"got shape {indices.shape} {'without' if offsets is None else 'with'} offsets"
        )
    bags = _EvenBags() if offsets is None else _OffsetBags(offsets, indices, include_last_offset)
    rows = widened(rows)
    if per_sample_weights is not None:
        factors = as_tensor(per_sample_weights, rows.dtype)
        if mode != "sum" or factors.shape != indices.shape:
            raise ValueError(
                f"{name}: per_sample_weights expects mode='sum' and the indices' shape {indices.shape}, "
                f"got {mode!r} and {factors.shape}"
            )
        rows = rows * factors[..., None]
    counted = ones_like(indices[..., None], bool)
    if padding_idx is not None:
        counted = indices[..., None] != _padding_row(name, padding_idx, len(table))
        rows = where(counted, rows, 0)
    if mode == "sum":
        return as_tensor(bags.total(rows), table.dtype)
    counts = bags.total(counted.astype(int64))
    if mode == "mean":
        return as_tensor(bags.total(rows) / maximum(counts, 1), table.dtype)
    return as_tensor(where(counts > 0, bags.largest(rows, counted), 0), table.dtype)


class _EmbeddingTable(Module):
    def __init__(
        self, rows: int, width: int, padding_idx: int | None, sparse: bool, device: str | None, dtype: Any
    ) -> None:
        self.num_embeddings, self.embedding_dim = rows, width
        self.padding_idx, self.sparse = padding_idx, sparse
        self.weight = Parameter(random.normal((rows, width), dtype=dtype))
        if padding_idx is not None:
            self.weight[_padding_row(type(self).__name__, padding_idx, rows)] = 0
        self._start_on(device)

    def extra_repr(self) -> str:
        sizes = f"{self.num_embeddings}, {self.embedding_dim}"
        return f"{sizes}, sparse=True" if self.sparse else sizes


class Embedding(_EmbeddingTable):
    """A table of `num_embeddings` vectors, standard normal at first but for zeros at `padding_idx`.

    With `sparse`, its gradient holds only the rows that were looked up.
    """

    sparse = False  # for one that was pickled without it

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        *,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        _check_options("Embedding", max_norm, norm_type, scale_grad_by_freq, sparse)
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse, device, dtype)

    def forward(self, input: TensorLike) -> Tensor:
        return embedding(input, self.weight, self.padding_idx, sparse=self.sparse)


class EmbeddingBag(_EmbeddingTable):
    """An `Embedding` that gives one vector for each bag of indices: see `embedding_bag`."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        _check_options("EmbeddingBag", max_norm, norm_type, scale_grad_by_freq, sparse)
        _check_mode("EmbeddingBag", mode)
        super().__init__(num_embeddings, embedding_dim, padding_idx, sparse, device, dtype)
        self.mode, self.include_last_offset = mode, include_last_offset

    def forward(
        self,
        input: TensorLike,
        offsets: TensorLike | None = None,
        per_sample_weights: TensorLike | None = None,
    ) -> Tensor:
        return embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            sparse=self.sparse,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=self.padding_idx,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"
