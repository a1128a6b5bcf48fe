"""Attention, with PyTorch's arguments and parameter names."""

from __future__ import annotations

import math
from typing import Any

from gradloom.core.checks import check_flag, check_probability
from gradloom.core.convert import as_tensor, as_tensor_beside
from gradloom.core.module import Module
from gradloom.core.narrow import promote_factors, rounds_once, widened
from gradloom.core.parameter import Parameter
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Shape
from gradloom.ir.types import float32, kind_of
from gradloom.nn.dense import Linear, linear
from gradloom.nn.init import xavier_uniform_
from gradloom.nn.options import refuse_options
from gradloom.ops import generator
from gradloom.ops.arguments import common_shape
from gradloom.ops.attention import Attending, Extras, attend, attention_weights
from gradloom.ops.composite import keeps_whole
from gradloom.ops.creation import zeros
from gradloom.ops.manipulation import broadcast_to


def _with_mask(extras: Extras, mask: TensorLike | None, query: Tensor, shape: Shape, hides: bool) -> Extras:
    """A float mask is added to the scores, of `shape`. A bool mask hides those where it equals `hides`."""
    if mask is None:
        return extras
    mask = as_tensor_beside(mask, query)
    if kind_of(mask.dtype) not in "bf":
        raise TypeError(
            f"attention: expected a bool or floating-point mask, got {mask.dtype}; convert it with astype()"
        )
    broadcast_to(mask, shape)  # for its error
    if mask.dtype.kind == "b":
        shown = ~mask if hides else mask
        return extras._replace(mask=shown if extras.mask is None else extras.mask & shown)
    bias = as_tensor(mask, query.dtype)
    return extras._replace(bias=bias if extras.bias is None else extras.bias + bias)


def _with_dropout(extras: Extras, p: float, shape: Shape) -> Extras:
    """It draws what `dropout` would for the weights."""
    return (
        extras._replace(state=generator.reserve(math.prod(shape)), rate=as_tensor(p, float32))
        if p
        else extras
    )


def _rescaled(x: Tensor, p: float) -> Tensor:
    """To make up for dropout."""
    return x / (1 - p + (p == 1)) if p else x


def _settings(scale: float, is_causal: bool) -> dict[str, Any]:
    return {"scale": scale, "fill": -math.inf, "causal": bool(is_causal), "zeros": True}


def _unflattened(what: str, mask: Tensor, axes: str, expected: Shape, shape: Shape) -> Tensor:
    """The mask in `shape`. Only axes of size 1 may differ from `expected`, since others would scramble it."""
    if [size for size in mask.shape if size != 1] != [size for size in expected if size != 1]:
        raise ValueError(
            f"MultiheadAttention: expected {what} of shape ({axes}), here {expected}, got {mask.shape}; "
            "masks have the batch first whatever batch_first is, so check that setting or transpose the mask"
        )
    return mask.reshape(shape)


def _in_groups(x: Tensor, groups: int) -> Tensor:
    """With its heads as (group, head in that group)."""
    if x.ndim < 3 or x.shape[-3] == 1:
        return x[..., None, :, :] if x.ndim >= 3 else x
    return x.reshape((*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:]))


def _groups_of(query: Tensor, key: Tensor, value: Tensor) -> int:
    if min(query.ndim, key.ndim, value.ndim) >= 3:
        heads, groups = query.shape[-3], key.shape[-3]
        if groups and value.shape[-3] == groups and heads % groups == 0:
            return groups
    raise ValueError(
        "scaled_dot_product_attention: with enable_gqa, expected (..., heads, length, features), where key "
        f"and value have one number of heads that divides the query's, got {query.shape}, {key.shape} "
        f"and {value.shape}"
    )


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
    enable_gqa: bool = False,
) -> Tensor:
    """softmax(scale * query @ key.mT) @ value. A bool mask is true where a query may look.

    A query that may look nowhere gives zeros. With `enable_gqa`, groups of heads share a key and a value.
    """
    query, key, value = promote_factors(query, key, value, floating=True)
    return _scaled_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)


@rounds_once
def _scaled_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: TensorLike | None,
    dropout_p: float,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    name, key, value = "scaled_dot_product_attention", widened(key), widened(value)
    check_probability(name, "dropout_p", dropout_p)
    if min(query.ndim, key.ndim) < 2 or query.shape[-1] != key.shape[-1]:
        raise ValueError(
            f"{name}: expected a query and a key of shape (..., length, features), "
            f"with the same features, got {query.shape} and {key.shape}"
        )
    if value.ndim == 1:  # as in any product with a vector
        options = attn_mask, dropout_p, is_causal, scale, enable_gqa
        return _scaled_attention(query, key, value[:, None], *options)[..., 0]
    if value.shape[-2:-1] != key.shape[-2:-1]:
        raise ValueError(
            f"{name}: expected a key and a value of one length, got {key.shape} and {value.shape}"
        )
    groups = _groups_of(query, key, value) if enable_gqa else 0
    if groups:
        batch = (*common_shape(name, *(x.shape[:-3] for x in (query, key, value))), query.shape[-3])
    else:
        batch = common_shape(name, *(x.shape[:-2] for x in (query, key, value)))
    shape = (*batch, query.shape[-2], key.shape[-2])
    extras = _with_mask(Extras(), attn_mask, query, shape, hides=False)
    if groups:
        query, key, value = (_in_groups(x, groups) for x in (query, key, value))
        extras = Extras(**{role: _in_groups(x, groups) for role, x in extras.present().items()})
    depth, _ = int(query.shape[-1]), int(value.shape[-1])  # pinned, since a kernel's tiles depend on them
    factor: Any = max(depth, 1) ** -0.5 if scale is None else scale
    if type(factor) is not float:  # it may be a run-time value
        query, factor = query * factor, 1.0
    output = attend(
        query, key, value, _with_dropout(extras, dropout_p, shape), **_settings(factor, is_causal)
    )
    return _rescaled(output.reshape((*shape[:-1], value.shape[-1])), dropout_p)


@rounds_once
def _attention_in_heads(
    query: Tensor, key: Tensor, value: Tensor, extras: Extras, p: float, is_causal: bool, need_weights: bool
) -> list[Tensor]:
    """The output and, if they are needed, the weights. Compiled, those cost nothing unless they are used."""
    key, value, settings = widened(key), widened(value), _settings(query.shape[-1] ** -0.5, is_causal)
    extras = extras._replace(bias=None if extras.bias is None else widened(extras.bias))
    extras = _with_dropout(extras, p, (*query.shape[:-1], key.shape[-2]))
    if not need_weights:
        return [_rescaled(attend(query, key, value, extras, **settings), p)]
    weights = attention_weights(query, key, extras, Attending(**settings, extras=()))[0]
    is_compiled = keeps_whole([query, key, value])
    output = attend(query, key, value, extras, **settings) if is_compiled else weights @ value
    return [_rescaled(output, p), _rescaled(weights, p)]


class MultiheadAttention(Module):
    """Attention in `num_heads` parts of the features. Here a bool mask is true where a query may not look."""

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        remedy = "append the extra key and value to the inputs"
        refuse_options(
            "MultiheadAttention", remedy, False, add_bias_kv=add_bias_kv, add_zero_attn=add_zero_attn
        )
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

    def _masks(
        self, query: Tensor, keys: int, attn_mask: TensorLike | None, padding: TensorLike | None
    ) -> Extras:
        batch, heads, queries = query.shape[:3]
        extras, scores = Extras(), (batch, heads, queries, keys)
        if attn_mask is not None:
            mask = as_tensor_beside(attn_mask, query)
            if mask.ndim == 3:
                axes, expected = "batch * heads, queries, keys", (batch * heads, queries, keys)
                mask = _unflattened("an attn_mask", mask, axes, expected, scores)
            elif mask.ndim == 2 and (len(mask) not in (1, queries) or mask.shape[1] not in (1, keys)):
                raise ValueError(
                    "MultiheadAttention: expected an attn_mask of shape (queries, keys), here "
                    f"{(queries, keys)}, got {mask.shape}; a mask for each sequence is a key_padding_mask"
                )
            extras = _with_mask(extras, mask, query, scores, hides=True)
        if padding is not None:
            expected_padding, shape = (batch, keys), (batch, 1, 1, keys)
            mask = _unflattened(
                "a key_padding_mask",
                as_tensor_beside(padding, query),
                "batch, keys",
                expected_padding,
                shape,
            )
            extras = _with_mask(extras, mask, query, scores, hides=True)
        return extras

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
        extras = self._masks(queries, keys.shape[2], attn_mask, key_padding_mask)
        p = self.dropout if self.training else 0.0
        found = _attention_in_heads(queries, keys, values, extras, p, is_causal, need_weights)
        output = self.out_proj(found[0].swapaxes(1, 2).reshape((*inputs[0].shape[:2], self.embed_dim)))
        if not batched:
            output = output[0]
        elif not self.batch_first:
            output = output.swapaxes(0, 1)
        if not need_weights:
            return output, None
        weights = found[1].mean(1) if average_attn_weights else found[1]
        return output, weights if batched else weights[0]
