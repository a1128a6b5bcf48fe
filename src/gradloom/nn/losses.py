"""Losses, with the arguments of `torch.nn.functional`."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, cast

from gradloom.core import tree
from gradloom.core.checks import check_not_negative, check_positive, check_probability
from gradloom.core.convert import as_tensor, as_tensor_beside, promote
from gradloom.core.narrow import rounds_once, widened
from gradloom.core.tensor import Function, Tensor, TensorLike
from gradloom.core.tracing import state
from gradloom.ir.types import NARROW, kind_of
from gradloom.nn.activations import log_softmax, logsigmoid
from gradloom.nn.counting import divisor_of_mean
from gradloom.nn.features import class_mask
from gradloom.nn.options import refuse_old_reduction, refuse_options
from gradloom.ops.arguments import common_shape
from gradloom.ops.elementary import exp, log, log1p, sqrt
from gradloom.ops.elementwise import where
from gradloom.ops.gather import as_indices, refuse
from gradloom.ops.logic import isfinite
from gradloom.ops.manipulation import broadcast_to, moveaxis
from gradloom.sequence.packed import Packed, by_frame

_LEAST_SPREAD = 9.999999960041972e-13  # PyTorch's: 1e-12 in float32


def reduced(name: str, losses: Tensor, reduction: str, count: Tensor | None = None) -> Tensor:
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if reduction == "mean":
        return losses.mean() if count is None else losses.sum() / count
    raise ValueError(f"{name}: expected the reduction 'mean', 'sum' or 'none', got {reduction!r}")


def at_loss_precision(loss: Function) -> Function:
    """A loss computes in float32 at least. Under `autocast`, its result stays so."""
    rounding = rounds_once(loss)

    @functools.wraps(loss)
    def at_precision(*args: Any, **kwargs: Any) -> Any:
        if state.autocast is None:
            return rounding(*args, **kwargs)
        return loss(*map(_widened, args), **{key: _widened(x) for key, x in kwargs.items()})

    return cast(Function, at_precision)


def _widened(x: Any) -> Any:
    return tree.map(lambda y: widened(as_tensor(y)), x) if getattr(x, "dtype", None) in NARROW else x


def _over_frames(loss: Function) -> Function:
    """Let a loss take packed sequences. Their real frames are then its batch."""
    signature = inspect.signature(loss)

    @functools.wraps(loss)
    def either(input: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, Packed):
            return loss(input, target, *args, **kwargs)
        input.check_alike(loss.__name__, target)
        call = signature.bind(input.rows, target.rows, *args, **kwargs)
        call.apply_defaults()
        given, reduction = call.arguments, call.arguments["reduction"]
        if "ignore_index" in given and kind_of(target.dtype) != "f":  # only the loss knows how labels weigh
            real = by_frame(input.mask.reshape(-1), given["target"])
            given["target"] = where(real, given["target"].astype(int), given["ignore_index"])
            return input.map_frames(lambda _: loss(**given)) if reduction == "none" else loss(**given)
        losses = input.map_frames(lambda _: loss(**given | {"reduction": "none"}))
        if reduction == "none":
            return losses
        frames = input.mask.sum()
        if reduction == "batchmean":
            return losses.data.sum() / frames
        return reduced(loss.__name__, losses.data, reduction, frames * math.prod(losses.data.shape[2:]))

    return at_loss_precision(cast(Function, either))


def paired(name: str, input: TensorLike, target: TensorLike) -> list[Tensor]:
    prediction, target = promote(input, target, floating=True)
    if prediction.shape != target.shape:
        raise ValueError(
            f"{name}: expected a target of the input's shape {prediction.shape}, got {target.shape}; "
            "broadcasting would compare the wrong pairs, so reshape one of them"
        )
    return [prediction, target]


def _with_observations(name: str, input: TensorLike, target: TensorLike) -> list[Tensor]:
    """`paired`, for a likelihood. One observation may meet several predictions."""
    prediction, target = promote(input, target, floating=True)
    if common_shape(name, prediction.shape, target.shape) == prediction.shape:
        target = broadcast_to(target, prediction.shape)
    return paired(name, prediction, target)


def _weighted(name: str, what: str, terms: Tensor, weight: TensorLike | None) -> Tensor:
    if weight is None:
        return terms
    weight = as_tensor(weight, terms.dtype)
    if math.prod(common_shape(name, terms.shape, weight.shape)) > terms.size:
        raise ValueError(
            f"{name}: expected a {what} that broadcasts to the input's shape {terms.shape}, got "
            f"{weight.shape}, which would count each loss several times; reshape it"
        )
    return terms * weight


def _refuse_weight(name: str, weight: None) -> None:
    refuse_options(name, "pass reduction='none', and weigh what that gives", weight=weight)


@_over_frames
def mse_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: None = None,
) -> Tensor:
    """The squared difference."""
    refuse_old_reduction("mse_loss", size_average, reduce)
    _refuse_weight("mse_loss", weight)
    prediction, target = paired("mse_loss", input, target)
    return reduced("mse_loss", (prediction - target) ** 2, reduction)


@rounds_once
def rmse_loss(input: TensorLike, target: TensorLike) -> Tensor:
    """The root of `mse_loss`. It is a norm, so its slope at 0 is 0."""
    square = mse_loss(input, target)
    return where(square == 0, 0, sqrt(square))


@_over_frames
def l1_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    weight: None = None,
) -> Tensor:
    """The absolute difference."""
    refuse_old_reduction("l1_loss", size_average, reduce)
    _refuse_weight("l1_loss", weight)
    prediction, target = paired("l1_loss", input, target)
    return reduced("l1_loss", abs(prediction - target), reduction)


@_over_frames
def huber_loss(
    input: TensorLike, target: TensorLike, reduction: str = "mean", delta: float = 1.0, weight: None = None
) -> Tensor:
    """Half the squared difference up to `delta`, and a straight line beyond."""
    _refuse_weight("huber_loss", weight)
    check_positive("huber_loss", "a delta", delta)
    prediction, target = paired("huber_loss", input, target)
    error = prediction - target
    return reduced(
        "huber_loss", where(abs(error) < delta, error**2 / 2, delta * (abs(error) - delta / 2)), reduction
    )


@_over_frames
def smooth_l1_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` divided by its `delta`, here `beta`."""
    refuse_old_reduction("smooth_l1_loss", size_average, reduce)
    check_not_negative("smooth_l1_loss", "a beta", beta)
    prediction, target = paired("smooth_l1_loss", input, target)
    error = abs(prediction - target)
    return reduced("smooth_l1_loss", where(error < beta, error**2 / (2 * beta), error - beta / 2), reduction)


@_over_frames
def binary_cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of probabilities. As in PyTorch, logarithms stop at -100 and slopes are finite."""
    name = "binary_cross_entropy"
    refuse_old_reduction(name, size_average, reduce)
    chance, target = paired(name, input, target)
    for what, x in (("inputs", chance), ("targets", target)):
        refuse(
            (x < 0) | (x > 1),
            f"{name}: expected {what} from 0 to 1, got {{}} outside; for logits, use {name}_with_logits",
        )
    # At the very ends the value is detached, and the slope is the one just inside them.
    fixed = chance.detach()
    spread = fixed * (1 - fixed)
    edge = spread < _LEAST_SPREAD
    p = where(edge, fixed, chance)
    losses = -(target * log(p).clip(-100) + (1 - target) * log1p(-p).clip(-100))
    losses = losses + where(edge, (chance - fixed) * (fixed - target) / _LEAST_SPREAD, 0)
    return reduced(name, _weighted(name, "weight", losses, weight), reduction)


@_over_frames
def binary_cross_entropy_with_logits(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    pos_weight: TensorLike | None = None,
) -> Tensor:
    """The cross-entropy of sigmoid(input) with probabilities. `pos_weight` scales the positive term."""
    name = "binary_cross_entropy_with_logits"
    refuse_old_reduction(name, size_average, reduce)
    logits, target = paired(name, input, target)
    positive = _weighted(name, "pos_weight", target, pos_weight)
    losses = -(positive * logsigmoid(logits) + (1 - target) * logsigmoid(-logits))
    return reduced(name, _weighted(name, "weight", losses, weight), reduction)


@_over_frames
def kl_div(
    input: TensorLike,
    target: TensorLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """The divergence of `target` from the log-probabilities `input`. "batchmean" gives its mean over rows."""
    refuse_old_reduction("kl_div", size_average, reduce)
    predicted, target = paired("kl_div", input, target)
    shares, logs = (exp(target), target) if log_target else (target, log(target))
    losses = where(shares == 0, 0, shares * (logs - predicted))
    if reduction == "batchmean":
        return losses.sum() / (losses.shape[0] if losses.ndim else 1)
    return reduced("kl_div", losses, reduction)


@at_loss_precision
def poisson_nll_loss(
    input: TensorLike,
    target: TensorLike,
    log_input: bool = True,
    full: bool = False,
    size_average: None = None,
    eps: float = 1e-8,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of counts, given their rates. `full` adds Stirling's log(target!)."""
    name = "poisson_nll_loss"
    refuse_old_reduction(name, size_average, reduce)
    x, counts = _with_observations(name, input, target)
    losses = exp(x) - counts * x if log_input else x - counts * log(x + eps)
    if full:
        losses = losses + where(counts > 1, counts * log(counts) - counts + log(2 * math.pi * counts) / 2, 0)
    return reduced(name, losses, reduction)


@at_loss_precision
def gaussian_nll_loss(
    input: TensorLike,
    target: TensorLike,
    var: TensorLike,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """The negative log-likelihood of `target`, given means and variances. `full` adds the constant term."""
    name = "gaussian_nll_loss"
    mean, target = _with_observations(name, input, target)
    variance = as_tensor(var, mean.dtype)
    if variance.shape == mean.shape[:-1]:
        variance = variance[..., None]
    if variance.ndim not in (0, mean.ndim):
        raise ValueError(
            f"{name}: expected a var for each element or each row of shape {mean.shape}, got {variance.shape}"
        )
    refuse(variance < 0, f"{name}: expected a var of zero or more, got {{}} below")
    # As in PyTorch, a variance that is raised to `eps` keeps its gradient.
    variance = where(variance < eps, variance - variance.detach() + eps, variance)
    losses = (log(variance) + _weighted(name, "var", (mean - target) ** 2, 1 / variance)) / 2
    return reduced(name, losses + math.log(2 * math.pi) / 2 if full else losses, reduction)


@_over_frames
def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits (batch, classes, ...) with class indices or with probabilities."""
    refuse_old_reduction("cross_entropy", size_average, reduce)
    check_probability("cross_entropy", "label_smoothing", label_smoothing)
    return _class_loss(
        "cross_entropy", log_softmax, input, target, weight, ignore_index, reduction, label_smoothing
    )


@_over_frames
def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: None = None,
    ignore_index: int = -100,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy`, for log-probabilities."""
    refuse_old_reduction("nll_loss", size_average, reduce)
    return _class_loss("nll_loss", as_tensor, input, target, weight, ignore_index, reduction, 0.0)


def _class_loss(
    name: str,
    to_logarithms: Callable[[Tensor], Tensor],
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Tensor:
    (logits,) = promote(input, floating=True)
    target = as_tensor_beside(target, logits)
    class_axis = 1 if logits.ndim > 1 else 0
    without_classes = logits.shape[:class_axis] + logits.shape[class_axis + 1 :]
    if not logits.ndim or target.shape != (logits.shape if kind_of(target.dtype) == "f" else without_classes):
        raise ValueError(
            f"{name}: for logits of shape {logits.shape}, expected integer classes of shape "
            f"{without_classes} or probabilities of shape {logits.shape}, got {target.type}; "
            "convert or reshape the target"
        )
    surprise = -to_logarithms(moveaxis(logits, class_axis, -1))
    classes = surprise.shape[-1]
    scale = 1 if weight is None else as_tensor(weight, logits.dtype)
    if isinstance(scale, Tensor) and scale.shape != (classes,):
        raise ValueError(f"{name}: expected a weight for each of {classes} classes, got shape {scale.shape}")

    if kind_of(target.dtype) == "f":
        if ignore_index >= 0:
            raise ValueError(
                f"{name}: expected integer classes with ignore_index={ignore_index}, got probabilities, "
                "which have no label to ignore; pass classes, or leave ignore_index out"
            )
        shares = moveaxis(as_tensor(target, logits.dtype), class_axis, -1)
        # A class that has no share costs nothing, even where its logit is -inf.
        losses = (where((shares == 0) & (surprise == float("inf")), 0, surprise) * shares * scale).sum(-1)
        counted, count = None, None
    else:
        labels = as_indices(name, target.astype(int) if target.dtype.kind == "b" else target)
        counted = labels != ignore_index
        chosen = counted[..., None] & class_mask(name, where(counted, labels, 0), classes)
        losses = where(chosen, surprise * scale, 0).sum(-1)
        count = (counted.astype(logits.dtype) if weight is None else where(chosen, scale, 0)).sum()
    if isinstance(label_smoothing, Tensor) or label_smoothing:
        uniform = (surprise * scale).mean(-1)
        uniform = uniform if counted is None else where(counted, uniform, 0)
        losses = _portion(1 - label_smoothing, losses) + _portion(label_smoothing, uniform)
    if reduction == "mean" and count is not None:
        count = divisor_of_mean(count)
        # Dividing first has the count taken beforehand, so each row's gradient can follow its loss.
        return losses.sum() / count if losses.size == 0 else (losses / count).sum()
    return reduced(name, losses, reduction)


def _portion(share: float | Tensor, losses: Tensor) -> Tensor:
    """A share of zero adds nothing, even of an infinite loss."""
    if isinstance(share, Tensor) or share == 0:
        losses = where(isfinite(losses) | (share != 0), losses, 0)
    return losses * share
