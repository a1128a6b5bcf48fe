"""Losses on margins and distances, with the arguments of `torch.nn.functional`."""

from collections.abc import Callable

from gradloom.core.checks import check_positive
from gradloom.core.convert import as_tensor, promote
from gradloom.core.narrow import rounds_once
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.linalg import vector_norm
from gradloom.nn.activations import logsigmoid, relu
from gradloom.nn.features import class_mask
from gradloom.nn.losses import at_loss_precision, binary_cross_entropy_with_logits, paired, reduced
from gradloom.nn.options import refuse_old_reduction
from gradloom.ops.arguments import common_shape
from gradloom.ops.arithmetic import minimum
from gradloom.ops.cumulative import cumsum
from gradloom.ops.elementary import sqrt
from gradloom.ops.elementwise import where
from gradloom.ops.gather import as_indices

_LEAST_SQUARE = 1e-12  # PyTorch adds it to a squared norm


def _hinge(x: Tensor) -> Tensor:
    """max(x, 0) with slope 1 at 0, as PyTorch's losses have it."""
    return where(x < 0, 0, x)


def _of_one_rank(name: str, *operands: TensorLike) -> list[Tensor]:
    tensors = promote(*operands, floating=True)
    if len({x.ndim for x in tensors}) > 1:
        raise ValueError(
            f"{name}: expected operands with one number of axes, got shapes {[x.shape for x in tensors]}; "
            "broadcasting would compare the wrong pairs, so reshape them"
        )
    common_shape(name, *(x.shape for x in tensors))
    return tensors


@rounds_once
def pairwise_distance(
    x1: TensorLike, x2: TensorLike, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """The norm of `x1 - x2 + eps` along the last axis."""
    a, b = promote(x1, x2, floating=True)
    return vector_norm(a - b + eps, axis=-1, keepdims=keepdim, ord=p)


@at_loss_precision
def soft_margin_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """The logistic loss, for targets of 1 or -1."""
    refuse_old_reduction("soft_margin_loss", size_average, reduce)
    scores, signs = paired("soft_margin_loss", input, target)
    return reduced("soft_margin_loss", -logsigmoid(scores * signs), reduction)


@at_loss_precision
def multilabel_soft_margin_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """`binary_cross_entropy_with_logits`, averaged over the last axis first."""
    name = "multilabel_soft_margin_loss"
    refuse_old_reduction(name, size_average, reduce)
    logits, target = paired(name, input, target)
    losses = binary_cross_entropy_with_logits(logits, target, weight, reduction="none")
    return reduced(name, losses.mean(-1), reduction)


@at_loss_precision
def hinge_embedding_loss(
    input: TensorLike,
    target: TensorLike,
    margin: float = 1.0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """The distance `input` where the target is 1, and what it lacks of `margin` where that is -1."""
    name = "hinge_embedding_loss"
    refuse_old_reduction(name, size_average, reduce)
    distances, signs = paired(name, input, target)
    losses = where(signs != -1, distances, 0) + where(signs != 1, _hinge(margin - distances), 0)
    return reduced(name, losses, reduction)


@at_loss_precision
def margin_ranking_loss(
    input1: TensorLike,
    input2: TensorLike,
    target: TensorLike,
    margin: float = 0.0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """What `input1` lacks of leading by `margin` where the target is 1, and `input2` where it is -1."""
    name = "margin_ranking_loss"
    refuse_old_reduction(name, size_average, reduce)
    first, second, signs = _of_one_rank(name, input1, input2, target)
    return reduced(name, _hinge(margin - signs * (first - second)), reduction)


@at_loss_precision
def cosine_embedding_loss(
    input1: TensorLike,
    input2: TensorLike,
    target: TensorLike,
    margin: float = 0.0,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """One less the rows' cosine where the target is 1, and its excess over `margin` where that is -1."""
    name = "cosine_embedding_loss"
    refuse_old_reduction(name, size_average, reduce)
    (a, b), signs = _of_one_rank(name, input1, input2), as_tensor(target)
    if a.ndim != signs.ndim + 1:
        raise ValueError(
            f"{name}: expected a target for each row of the inputs {a.shape}, got shape {signs.shape}"
        )
    cosines = (a * b).sum(-1) / sqrt(((a * a).sum(-1) + _LEAST_SQUARE) * ((b * b).sum(-1) + _LEAST_SQUARE))
    losses = where(signs == 1, 1 - cosines, 0) + where(signs == -1, _hinge(cosines - margin), 0)
    return reduced(name, losses, reduction)


@at_loss_precision
def triplet_margin_with_distance_loss(
    anchor: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    *,
    distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
    margin: float = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Tensor:
    """What `negative` lacks of being `margin` farther from `anchor` than `positive` is."""
    name, distance = "triplet_margin_loss", distance_function or pairwise_distance
    check_positive(name, "a margin", margin)
    anchor, positive, negative = _of_one_rank(name, anchor, positive, negative)
    far = distance(anchor, negative)
    if swap:
        far = minimum(far, distance(positive, negative))
    return reduced(name, _hinge(margin + distance(anchor, positive) - far), reduction)


def triplet_margin_loss(
    anchor: TensorLike,
    positive: TensorLike,
    negative: TensorLike,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """`triplet_margin_with_distance_loss`, by `pairwise_distance`."""
    refuse_old_reduction("triplet_margin_loss", size_average, reduce)
    return triplet_margin_with_distance_loss(
        anchor,
        positive,
        negative,
        distance_function=lambda a, b: pairwise_distance(a, b, p, eps),
        margin=margin,
        swap=swap,
        reduction=reduction,
    )


@beside_operands
@at_loss_precision
def multi_margin_loss(
    input: TensorLike,
    target: TensorLike,
    p: int = 1,
    margin: float = 1.0,
    weight: TensorLike | None = None,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """The mean over the classes of what the target's score lacks of leading theirs by `margin`."""
    name = "multi_margin_loss"
    refuse_old_reduction(name, size_average, reduce)
    (scores,), labels = promote(input, floating=True), as_indices(name, target)
    if scores.ndim == 1 and labels.size == 1:
        labels = labels.reshape(())
    if scores.ndim not in (1, 2) or labels.shape != scores.shape[:-1] or p not in (1, 2):
        raise ValueError(
            f"{name}: expected scores (batch, classes), a class for each row, and a p of 1 or 2, "
            f"got {scores.shape}, {labels.shape} and {p}"
        )
    chosen = class_mask(name, labels, scores.shape[-1])
    shortfalls = relu(margin - where(chosen, scores, 0).sum(-1, keepdims=True) + scores)
    losses = where(chosen, 0, shortfalls**p).mean(-1)
    if weight is not None:
        weight = as_tensor(weight, scores.dtype)
        if weight.shape != scores.shape[-1:]:
            raise ValueError(f"{name}: expected a weight of shape {scores.shape[-1:]}, got {weight.shape}")
        losses = losses * where(chosen, weight, 0).sum(-1)
    return reduced(name, losses, reduction)


@beside_operands
@at_loss_precision
def multilabel_margin_loss(
    input: TensorLike,
    target: TensorLike,
    size_average: None = None,
    reduce: None = None,
    reduction: str = "mean",
) -> Tensor:
    """`multi_margin_loss` for each class that a row of `target` lists before its first -1."""
    name = "multilabel_margin_loss"
    refuse_old_reduction(name, size_average, reduce)
    (scores,), labels = promote(input, floating=True), as_indices(name, target)
    if scores.ndim not in (1, 2) or labels.shape != scores.shape:
        raise ValueError(
            f"{name}: expected scores (batch, classes) and a target of that shape, "
            f"got {scores.shape} and {labels.shape}"
        )
    listed = cumsum(labels < 0, axis=-1) == 0
    counts = (listed[..., None] & class_mask(name, where(listed, labels, 0), scores.shape[-1])).sum(-2)
    shortfalls = relu(1 - scores[..., :, None] + scores[..., None, :]) * counts[..., :, None]
    is_rival = (counts[..., :, None] > 0) & (counts[..., None, :] == 0)
    return reduced(name, where(is_rival, shortfalls, 0).sum(-2).mean(-1), reduction)
