"""Attention and the transformer's encoder layer, with PyTorch's arguments and parameter names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from gradloom.core.checks import check_flag, check_probability
from gradloom.core.convert import as_tensor, as_tensor_beside, promote
from gradloom.core.module import Module
from gradloom.core.narrow import rounds_once
from gradloom.core.parameter import Parameter
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Shape
from gradloom.nn.activations import gelu, relu
from gradloom.nn.dense import Linear, linear
from gradloom.nn.dropouts import Dropout, dropout
from gradloom.nn.init import xavier_uniform_
from gradloom.nn.normalization import LayerNorm
from gradloom.ops.creation import iota, zeros
from gradloom.ops.elementary import exp
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import broadcast_to
from gradloom.ops.reduction import stable_shift


def _masked(scores: Tensor, mask: TensorLike | None, hides: bool) -> Tensor:
    """A float mask is added. A bool mask hides the scores where it equals `hides`."""
    if mask is None:
        return scores
    mask = as_tensor_beside(mask, scores)
    if mask.dtype.kind not in "bf":
        raise TypeError(
            f"attention: expected a bool or floating-point mask, got {mask.dtype}; convert it with astype()"
        )
    mask = broadcast_to(mask, scores.shape)
    if mask.dtype.kind == "b":
        return where(mask == hides, -math.inf, scores)
    return scores + as_tensor(mask, scores.dtype)


def _unflattened(what: str, mask: Tensor, axes: str, expected: Shape, shape: Shape) -> Tensor:
    """The mask in `shape`. Only axes of size 1 may differ from `expected`, since others would scramble it."""
    if [size for size in mask.shape if size != 1] != [size for size in expected if size != 1]:
        raise ValueError(
            f"MultiheadAttention: expected {what} of shape ({axes}), here {expected}, got {mask.shape}; "
            "masks have the batch first whatever batch_first is, so check that setting or transpose the mask"
        )
    return mask.reshape(shape)


@rounds_once
def _weights(scores: Tensor, is_causal: bool, dropout_p: float) -> Tensor:
    """The softmax, but zeros for a query that may see no key."""
    if is_causal:
        scores = where(iota(scores.shape[-2])[:, None] < iota(scores.shape[-1]), -math.inf, scores)
    weights = exp(scores - stable_shift(scores, -1))
    totals = weights.sum(-1, keepdims=True)
    return dropout(weights * (1 / where(totals == 0, 1, totals)), dropout_p, training=bool(dropout_p))


@beside_operands
@rounds_once
def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """softmax(scale * query @ key.mT) @ value. A bool mask is true where a query may look."""
    query, key, value = promote(query, key, value, floating=True)
    check_probability("scaled_dot_product_attention", "dropout_p", dropout_p)
    if min(query.ndim, key.ndim) < 2 or query.shape[-1] != key.shape[-1]:
        raise ValueError(
            "scaled_dot_product_attention: expected a query and a key of shape (..., length, features), "
            f"with the same features, got {query.shape} and {key.shape}"
        )
    scores = query @ key.mT * (max(query.shape[-1], 1) ** -0.5 if scale is None else scale)
    return _weights(_masked(scores, attn_mask, hides=False), is_causal, dropout_p) @ value


class MultiheadAttention(Module):
    """Attention in `num_heads` parts of the features. Here a bool mask is true where a query may not look."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        if embed_dim < 1:
            raise ValueError(f"MultiheadAttention: expected an embed_dim of at least 1, got {embed_dim}")
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: expected num_heads that divides {embed_dim}, got {num_heads}"
            )
        check_probability("MultiheadAttention", "dropout", dropout)
        check_flag("MultiheadAttention", "batch_first", batch_first)
        self.embed_dim, self.num_heads = embed_dim, num_heads
        self.dropout, self.batch_first = dropout, batch_first

        def projection(*shape: int) -> Parameter:
            return Parameter(xavier_uniform_(zeros(shape, dtype, device=device)))

        widths = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.in_proj_weight = projection(3 * embed_dim, embed_dim) if len(set(widths)) == 1 else None
        if self.in_proj_weight is None:
            self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
                projection(embed_dim, n) for n in widths
            )
        self.in_proj_bias = Parameter(zeros(3 * embed_dim, dtype, device=device)) if bias else None
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        if self.out_proj.bias is not None:
            self.out_proj.bias[...] = 0

    def _heads(self, x: Tensor, role: int) -> Tensor:
        """Project (batch, length, features) as query, key or value to (batch, head, length, features)."""
        rows, joint = slice(role * self.embed_dim, (role + 1) * self.embed_dim), self.in_proj_weight
        weight = getattr(self, f"{'qkv'[role]}_proj_weight") if joint is None else joint[rows]
        projected = linear(x, weight, None if self.in_proj_bias is None else self.in_proj_bias[rows])
        heads = projected.reshape((*x.shape[:2], self.num_heads, self.embed_dim // self.num_heads))
        return heads.swapaxes(1, 2)

    def _with_masks(self, scores: Tensor, attn_mask: TensorLike | None, padding: TensorLike | None) -> Tensor:
        batch, heads, queries, keys = scores.shape
        if attn_mask is not None:
            mask = as_tensor_beside(attn_mask, scores)
            if mask.ndim == 3:
                axes, expected = "batch * heads, queries, keys", (batch * heads, queries, keys)
                mask = _unflattened("an attn_mask", mask, axes, expected, scores.shape)
            elif mask.ndim == 2 and (len(mask) not in (1, queries) or mask.shape[1] not in (1, keys)):
                raise ValueError(
                    "MultiheadAttention: expected an attn_mask of shape (queries, keys), here "
                    f"{(queries, keys)}, got {mask.shape}; a mask for each sequence is a key_padding_mask"
                )
            scores = _masked(scores, mask, hides=True)
        if padding is not None:
            expected_padding, shape = (batch, keys), (batch, 1, 1, keys)
            mask = _unflattened(
                "a key_padding_mask",
                as_tensor_beside(padding, scores),
                "batch, keys",
                expected_padding,
                shape,
            )
            scores = _masked(scores, mask, hides=True)
        return scores

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        inputs = [as_tensor(x) for x in (query, key, value)]
        if {x.ndim for x in inputs} not in ({2}, {3}):
            raise ValueError(
                f"MultiheadAttention: expected three inputs of 2 or 3 axes, got {[x.shape for x in inputs]}"
            )
        batched = inputs[0].ndim == 3
        if not batched:
            inputs = [x[None] for x in inputs]
        elif not self.batch_first:
            inputs = [x.swapaxes(0, 1) for x in inputs]
        batch = inputs[0].shape[0]
        if inputs[1].shape[1] != inputs[2].shape[1] or any(x.shape[0] not in (1, batch) for x in inputs):
            raise ValueError(
                "MultiheadAttention: expected one batch size, and a key and a value of one length, got "
                f"(batch, length) of {[x.shape[:2] for x in inputs]}; check batch_first"
            )
        queries, keys, values = (self._heads(x, role) for role, x in enumerate(inputs))
        scores = queries @ keys.mT * queries.shape[-1] ** -0.5
        scores = self._with_masks(scores, attn_mask, key_padding_mask)
        weights = _weights(scores, is_causal, self.dropout if self.training else 0.0)
        output = self.out_proj(
            (weights @ values).swapaxes(1, 2).reshape((*inputs[0].shape[:2], self.embed_dim))
        )
        if not batched:
            output = output[0]
        elif not self.batch_first:
            output = output.swapaxes(0, 1)
        if not need_weights:
            return output, None
        weights = weights.mean(1) if average_attn_weights else weights
        return output, weights if batched else weights[0]


class TransformerEncoderLayer(Module):
    """Self-attention, then two linear layers, each with a residual connection and layer normalisation."""

    self_attn: MultiheadAttention
    linear1: Linear
    linear2: Linear
    norm1: LayerNorm
    norm2: LayerNorm
    dropout: Dropout
    activation: Callable[[Tensor], Tensor]
    norm_first: bool

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        function = {"relu": relu, "gelu": gelu}.get(activation) if isinstance(activation, str) else activation
        if not callable(function):
            raise ValueError(
                f"TransformerEncoderLayer: expected 'relu', 'gelu' or a function, got {activation!r}"
            )
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
        )
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm1, self.norm2 = (
            LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype) for _ in range(2)
        )
        self.dropout, self.activation, self.norm_first = Dropout(dropout), function, norm_first

    def forward(
        self,
        src: TensorLike,
        src_mask: TensorLike | None = None,
        src_key_padding_mask: TensorLike | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0]

        def feed_forward(x: Tensor) -> Any:
            return self.linear2(self.dropout(self.activation(self.linear1(x))))

        x = as_tensor(src)
        for block, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            x = x + self.dropout(block(norm(x))) if self.norm_first else norm(x + self.dropout(block(x)))
        return x
