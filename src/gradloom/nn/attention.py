"""Attention and the transformer's encoder layer, with PyTorch's arguments and parameter names."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor, promote
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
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
    mask = as_tensor(mask)
    if mask.dtype.kind not in "bf":
        raise TypeError(
            f"attention: expected a bool or floating-point mask, got {mask.dtype}; convert it with astype()"
        )
    mask = broadcast_to(mask, scores.shape)
    return (
        where(mask == hides, -math.inf, scores)
        if mask.dtype.kind == "b"
        else scores + as_tensor(mask, scores.dtype)
    )


def _weights(scores: Tensor, is_causal: bool, dropout_p: float) -> Tensor:
    """The softmax, but zeros for a query that may see no key."""
    if is_causal:
        scores = where(iota(scores.shape[-2])[:, None] < iota(scores.shape[-1]), -math.inf, scores)
    weights = exp(scores - stable_shift(scores, -1))
    totals = weights.sum(-1, keepdims=True)
    return dropout(weights * (1 / where(totals == 0, 1, totals)), dropout_p, training=bool(dropout_p))


@beside_operands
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
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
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
        if num_heads < 1 or embed_dim % num_heads:
            raise ValueError(
                f"MultiheadAttention: expected num_heads that divides {embed_dim}, got {num_heads}"
            )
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
        inputs = [x[None] if not batched else x if self.batch_first else x.swapaxes(0, 1) for x in inputs]
        queries, keys, values = (self._heads(x, role) for role, x in enumerate(inputs))
        scores = queries @ keys.mT * queries.shape[-1] ** -0.5
        if attn_mask is not None and np.ndim(attn_mask) == 3:
            attn_mask = as_tensor(attn_mask).reshape(scores.shape)
        if key_padding_mask is not None:
            key_padding_mask = as_tensor(key_padding_mask).reshape(len(scores), 1, 1, scores.shape[-1])
        scores = _masked(_masked(scores, attn_mask, hides=True), key_padding_mask, hides=True)
        weights = _weights(scores, is_causal, self.dropout if self.training else 0.0)
        output = self.out_proj(
            (weights @ values).swapaxes(1, 2).reshape((*inputs[0].shape[:2], self.embed_dim))
        )
        output = output[0] if not batched else output if self.batch_first else output.swapaxes(0, 1)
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
