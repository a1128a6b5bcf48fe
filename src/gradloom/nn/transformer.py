"""The transformer's layers and their stacks, with PyTorch's arguments and parameter names."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradloom.core.convert import as_tensor
from gradloom.core.module import Module
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.nn.activations import gelu, relu
from gradloom.nn.attention import MultiheadAttention
from gradloom.nn.containers import ModuleList
from gradloom.nn.dense import Linear
from gradloom.nn.dropouts import Dropout
from gradloom.nn.init import xavier_uniform_
from gradloom.nn.normalization import LayerNorm
from gradloom.ops.creation import full
from gradloom.ops.patterns import triu

Transform: TypeAlias = Callable[[Tensor], Tensor]
Mask: TypeAlias = "TensorLike | None"


class _TransformerLayer(Module):
    _attentions: tuple[str, ...]

    self_attn: MultiheadAttention
    linear1: Linear
    linear2: Linear
    norm1: LayerNorm
    norm2: LayerNorm
    dropout: Dropout
    activation: Transform
    norm_first: bool

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Transform = "relu",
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
                f"{type(self).__name__}: expected 'relu', 'gelu' or a function, got {activation!r}"
            )
        for name in self._attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
            )
            setattr(self, name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        for number in range(1, len(self._attentions) + 2):
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype))
        self.dropout, self.activation, self.norm_first = Dropout(dropout), function, norm_first

    def _feed_forward(self, x: Tensor) -> Any:
        return self.linear2(self.dropout(self.activation(self.linear1(x))))

    def _with_residuals(self, input: TensorLike, blocks: Sequence[tuple[Transform, LayerNorm]]) -> Tensor:
        x = as_tensor(input)
        for block, norm in blocks:
            x = x + self.dropout(block(norm(x))) if self.norm_first else norm(x + self.dropout(block(x)))
        return x


class TransformerEncoderLayer(_TransformerLayer):
    """Self-attention, then two linear layers, each with a residual connection and layer normalisation."""

    _attentions = ("self_attn",)

    def forward(
        self,
        src: TensorLike,
        src_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal)[0]

        return self._with_residuals(src, [(attend, self.norm1), (self._feed_forward, self.norm2)])


class TransformerDecoderLayer(_TransformerLayer):
    """An encoder's layer that also attends to `memory`, between its two blocks."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            return self.self_attn(x, x, x, tgt_key_padding_mask, False, tgt_mask, is_causal=tgt_is_causal)[0]

        def recall(x: Tensor) -> Any:
            return self.multihead_attn(
                x, memory, memory, memory_key_padding_mask, False, memory_mask, is_causal=memory_is_causal
            )[0]

        blocks = [(attend, self.norm1), (recall, self.norm2), (self._feed_forward, self.norm3)]
        return self._with_residuals(tgt, blocks)


class _LayerStack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        if not isinstance(layer, Module) or num_layers < 0:
            raise ValueError(
                f"{type(self).__name__}: expected a layer to copy and a count of zero or more, "
                f"got {type(layer).__name__} and {num_layers}"
            )
        self.layers = ModuleList(copy.deepcopy(layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def _through_layers(self, x: TensorLike, *others: TensorLike, **masks: Any) -> Any:
        for layer in self.layers:
            x = layer(x, *others, **masks)
        return x if self.norm is None else self.norm(x)


class TransformerEncoder(_LayerStack):
    """Copies of a layer, which all start with its weights, and then `norm`.

    `enable_nested_tensor` and `mask_check` choose among PyTorch's kernels, and change nothing here.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)

    def forward(
        self,
        src: TensorLike,
        mask: Mask = None,
        src_key_padding_mask: Mask = None,
        is_causal: bool | None = None,
    ) -> Any:
        return self._through_layers(
            src, src_mask=mask, src_key_padding_mask=src_key_padding_mask, is_causal=bool(is_causal)
        )


class TransformerDecoder(_LayerStack):
    """Copies of a layer, which all start with its weights, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: TensorLike,
        memory: TensorLike,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        return self._through_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder and a decoder (Vaswani et al., 2017), with no embeddings. Its matrices start as Xavier's."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Transform = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        def stacked(stack: type[_LayerStack], layer: type[_TransformerLayer], count: int) -> Module:
            options = activation, layer_norm_eps, batch_first, norm_first, bias, device, dtype
            first = layer(d_model, nhead, dim_feedforward, dropout, *options)
            return stack(first, count, LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype))

        if custom_encoder is None:
            custom_encoder = stacked(TransformerEncoder, TransformerEncoderLayer, num_encoder_layers)
        if custom_decoder is None:
            custom_decoder = stacked(TransformerDecoder, TransformerDecoderLayer, num_decoder_layers)
        self.encoder, self.decoder = custom_encoder, custom_decoder
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        for parameter in self.parameters().values():
            if parameter.ndim > 1:
                xavier_uniform_(parameter)

    def forward(
        self,
        src: TensorLike,
        tgt: TensorLike,
        src_mask: Mask = None,
        tgt_mask: Mask = None,
        memory_mask: Mask = None,
        src_key_padding_mask: Mask = None,
        tgt_key_padding_mask: Mask = None,
        memory_key_padding_mask: Mask = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Any:
        src, tgt, batch = as_tensor(src), as_tensor(tgt), 0 if self.batch_first else 1
        if src.ndim != tgt.ndim or (src.ndim == 3 and src.shape[batch] != tgt.shape[batch]):
            raise ValueError(
                f"Transformer: expected src and tgt with one batch size, got shapes {src.shape} and "
                f"{tgt.shape}; check batch_first"
            )
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        masks = tgt_mask, memory_mask, tgt_key_padding_mask, memory_key_padding_mask
        return self.decoder(tgt, memory, *masks, tgt_is_causal, memory_is_causal)

    @staticmethod
    def generate_square_subsequent_mask(sz: int, device: str | None = None, dtype: Any = None) -> Tensor:
        """A mask to add to the scores, which hides each position's future."""
        return triu(full((sz, sz), -math.inf, dtype, device=device), 1)
