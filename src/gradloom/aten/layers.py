"""Rules for layers and losses. Most are functions of `nn`, which have PyTorch's arguments already."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradloom import nn
from gradloom.aten.registry import Casting, rule
from gradloom.core.tensor import Tensor
from gradloom.nn import recurrent
from gradloom.ops.products import einsum

_REDUCTIONS = "none", "mean", "sum"

for _name in ("linear", "layer_norm", "rms_norm", "group_norm", "batch_norm"):
    rule(_name)(getattr(nn, _name))
rule("softmax.int", "_softmax", casting=Casting.RESULT)(lambda x, dim: nn.softmax(x, dim))
rule("log_softmax.int", "_log_softmax", casting=Casting.RESULT)(lambda x, dim: nn.log_softmax(x, dim))
rule("scaled_dot_product_attention")(nn.scaled_dot_product_attention)
rule("one_hot", when=lambda num_classes, **_: num_classes >= 0)(nn.one_hot)


rule("instance_norm")(nn.instance_norm)
rule("im2col")(nn.unfold)
rule("col2im")(nn.fold)


@rule("bilinear")
def _bilinear(x: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product = einsum("...i,oij,...j->...o", x, weight, input2)
    return product if bias is None else product + bias


@rule("embedding")
def _embedding(weight: Tensor, indices: Tensor, padding_idx: int, sparse: bool) -> Tensor:
    return nn.embedding(indices, weight, None if padding_idx < 0 else padding_idx, sparse=sparse)


@rule("embedding_bag", also=("sparse", "per_sample_weights", "include_last_offset", "padding_idx"))
def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, mode: int, **options: Any) -> Tensor:
    """PyTorch's other results serve only its own gradient."""
    return nn.embedding_bag(indices, weight, offsets, mode=("sum", "mean", "max")[mode], **options)


@rule("grid_sampler", "grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    mode = ("bilinear", "nearest", "bicubic")[interpolation_mode]
    return nn.grid_sample(x, grid, mode, ("zeros", "border", "reflection")[padding_mode], align_corners)


def _with_plain_lists(function: Callable[..., Any], **fixed: Any) -> Callable[..., Any]:
    """ATen has a list for what `nn` takes as one number for all axes, and an empty one for no value."""

    @functools.wraps(function)
    def call(x: Tensor, **arguments: Any) -> Any:
        for name, value in arguments.items():
            if isinstance(value, list) and len(value) < 2:
                arguments[name] = value[0] if value else None
        return function(x, **arguments, **fixed)

    return call


for _rank in (1, 2, 3):
    for _name in ("conv", "conv_transpose", "max_pool", "avg_pool", "adaptive_avg_pool"):
        rule(f"{_name}{_rank}d")(_with_plain_lists(getattr(nn, f"{_name}{_rank}d")))
    for _name, _op in (("max_pool", "_with_indices"), ("adaptive_max_pool", "")):
        _function = _with_plain_lists(getattr(nn, f"{_name}{_rank}d"), return_indices=True)
        rule(f"{_name}{_rank}d{_op}")(_function)


def _interpolation(mode: str) -> Callable[..., Tensor]:
    def call(x: Tensor, output_size: Any, scale_factors: Any, align_corners: bool | None = None) -> Tensor:
        return nn.interpolate(x, output_size, scale_factors, mode, align_corners)

    return call


for _name in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d", "bicubic2d"):
    rule(f"upsample_{_name}.vec")(_interpolation(_name[:-2]))


def _loss(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(function)
    def call(x: Tensor, reduction: int, **arguments: Any) -> Tensor:
        return function(x, reduction=_REDUCTIONS[reduction], **arguments)

    return call


rule("cross_entropy_loss")(_loss(nn.cross_entropy))
rule("nll_loss_nd", "nll_loss", "nll_loss2d")(_loss(nn.nll_loss))
for _name in ("ctc_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"):
    rule(_name)(_loss(getattr(nn, _name)))
for _name in ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"):
    rule(_name, when=lambda self, target, **_: self.shape == target.shape)(_loss(getattr(nn, _name)))


def _layers(
    update: recurrent.Update,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Tensor]:
    count = len(params) // num_layers // (1 + bidirectional)
    names = [name for name in recurrent.CellWeights._fields if has_biases or not name.startswith("bias")]
    cells = [
        recurrent.CellWeights(**dict(zip(names, params[first : first + count], strict=False)))
        for first in range(0, len(params), count)
    ]
    layers = [cells[first : first + 1 + bidirectional] for first in range(0, len(cells), 1 + bidirectional)]
    x, initial = input.swapaxes(0, 1) if batch_first else input, tuple(hx) if isinstance(hx, list) else (hx,)
    output, final = recurrent.run_layers(update, layers, x, initial, dropout if train else 0.0)
    return [output.swapaxes(0, 1) if batch_first else output, *final]


_RECURRENT: dict[Any, recurrent.Update] = {
    torch.ops.aten.lstm.input: recurrent.lstm_update,
    torch.ops.aten.gru.input: recurrent.gru_update,
    torch.ops.aten.rnn_tanh.input: functools.partial(recurrent.elman_update, "tanh"),
    torch.ops.aten.rnn_relu.input: functools.partial(recurrent.elman_update, "relu"),
}
for _op, _update in _RECURRENT.items():
    rule(_op.__name__)(functools.partial(_layers, _update))


def _recurrent_results(
    input: Any, hx: Any, bidirectional: bool, batch_first: bool, **_: Any
) -> tuple[Any, ...]:
    states = hx if isinstance(hx, list) else [hx]
    steps, batch = input.shape[:2][:: -1 if batch_first else 1]
    output = input.new_empty(steps, batch, states[0].shape[-1] * (1 + bidirectional))
    return output.transpose(0, 1) if batch_first else output, *(x.new_empty(x.shape) for x in states)


def _ctc_result(log_probs: Any, reduction: int, **_: Any) -> Any:
    return log_probs.new_empty(() if reduction else log_probs.shape[1:-1])


# Fake results for the ops where PyTorch's own would unroll a loop, which pins its length, or read values.
FAKE_RESULTS: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_RECURRENT, _recurrent_results),
    **dict.fromkeys((torch.ops.aten.ctc_loss.Tensor, torch.ops.aten.ctc_loss.IntList), _ctc_result),
}
