"""The losses as modules. Each keeps its function's options as attributes, and its weights as buffers."""

from collections.abc import Callable
from typing import Any

from gradloom.core.module import Module
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.nn import losses, margins
from gradloom.nn.ctc import ctc_loss
from gradloom.nn.options import refuse_old_reduction


class _Criterion(Module):
    _function: Any

    def __init__(self, size_average: None = None, reduce: None = None, reduction: str = "mean") -> None:
        self._keep(reduction, size_average, reduce)

    def _keep(self, reduction: str, size_average: None = None, reduce: None = None, **options: Any) -> None:
        refuse_old_reduction(type(self).__name__, size_average, reduce)
        self.reduction, self._options = reduction, ("reduction", *options)
        for name, value in options.items():
            if name in ("weight", "pos_weight"):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, *operands: Any, **named: Any) -> Any:
        options = {name: getattr(self, name) for name in self._options}
        return type(self)._function(*operands, **named, **options)


class L1Loss(_Criterion):
    _function = losses.l1_loss


class MSELoss(_Criterion):
    _function = losses.mse_loss


class HuberLoss(_Criterion):
    _function = losses.huber_loss

    def __init__(self, reduction: str = "mean", delta: float = 1.0) -> None:
        self._keep(reduction, delta=delta)


class SmoothL1Loss(_Criterion):
    _function = losses.smooth_l1_loss

    def __init__(
        self, size_average: None = None, reduce: None = None, reduction: str = "mean", beta: float = 1.0
    ) -> None:
        self._keep(reduction, size_average, reduce, beta=beta)


class CrossEntropyLoss(_Criterion):
    _function = losses.cross_entropy

    def __init__(
        self,
        weight: TensorLike | None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        self._keep(
            reduction,
            size_average,
            reduce,
            weight=weight,
            ignore_index=ignore_index,
            label_smoothing=label_smoothing,
        )


class NLLLoss(_Criterion):
    _function = losses.nll_loss

    def __init__(
        self,
        weight: TensorLike | None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        self._keep(reduction, size_average, reduce, weight=weight, ignore_index=ignore_index)


class BCELoss(_Criterion):
    _function = losses.binary_cross_entropy

    def __init__(
        self,
        weight: TensorLike | None = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        self._keep(reduction, size_average, reduce, weight=weight)


class BCEWithLogitsLoss(_Criterion):
    _function = losses.binary_cross_entropy_with_logits

    def __init__(
        self,
        weight: TensorLike | None = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        pos_weight: TensorLike | None = None,
    ) -> None:
        self._keep(reduction, size_average, reduce, weight=weight, pos_weight=pos_weight)


class KLDivLoss(_Criterion):
    _function = losses.kl_div

    def __init__(
        self,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
        log_target: bool = False,
    ) -> None:
        self._keep(reduction, size_average, reduce, log_target=log_target)


class PoissonNLLLoss(_Criterion):
    _function = losses.poisson_nll_loss

    def __init__(
        self,
        log_input: bool = True,
        full: bool = False,
        size_average: None = None,
        eps: float = 1e-8,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        self._keep(reduction, size_average, reduce, log_input=log_input, full=full, eps=eps)


class GaussianNLLLoss(_Criterion):
    _function = losses.gaussian_nll_loss

    def __init__(self, *, full: bool = False, eps: float = 1e-6, reduction: str = "mean") -> None:
        self._keep(reduction, full=full, eps=eps)


class CTCLoss(_Criterion):
    _function = ctc_loss

    def __init__(self, blank: int = 0, reduction: str = "mean", zero_infinity: bool = False) -> None:
        self._keep(reduction, blank=blank, zero_infinity=zero_infinity)


class SoftMarginLoss(_Criterion):
    _function = margins.soft_margin_loss


class MultiLabelSoftMarginLoss(_Criterion):
    _function = margins.multilabel_soft_margin_loss

    def __init__(
        self,
        weight: TensorLike | None = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        self._keep(reduction, size_average, reduce, weight=weight)


class HingeEmbeddingLoss(_Criterion):
    _function = margins.hinge_embedding_loss

    def __init__(
        self, margin: float = 1.0, size_average: None = None, reduce: None = None, reduction: str = "mean"
    ) -> None:
        self._keep(reduction, size_average, reduce, margin=margin)


class MarginRankingLoss(_Criterion):
    _function = margins.margin_ranking_loss

    def __init__(
        self, margin: float = 0.0, size_average: None = None, reduce: None = None, reduction: str = "mean"
    ) -> None:
        self._keep(reduction, size_average, reduce, margin=margin)


class CosineEmbeddingLoss(_Criterion):
    _function = margins.cosine_embedding_loss

    def __init__(
        self, margin: float = 0.0, size_average: None = None, reduce: None = None, reduction: str = "mean"
    ) -> None:
        self._keep(reduction, size_average, reduce, margin=margin)


class MultiMarginLoss(_Criterion):
    _function = margins.multi_margin_loss

    def __init__(
        self,
        p: int = 1,
        margin: float = 1.0,
        weight: TensorLike | None = None,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        self._keep(reduction, size_average, reduce, p=p, margin=margin, weight=weight)


class MultiLabelMarginLoss(_Criterion):
    _function = margins.multilabel_margin_loss


class TripletMarginLoss(_Criterion):
    _function = margins.triplet_margin_loss

    def __init__(
        self,
        margin: float = 1.0,
        p: float = 2.0,
        eps: float = 1e-6,
        swap: bool = False,
        size_average: None = None,
        reduce: None = None,
        reduction: str = "mean",
    ) -> None:
        self._keep(reduction, size_average, reduce, margin=margin, p=p, eps=eps, swap=swap)


class TripletMarginWithDistanceLoss(_Criterion):
    _function = margins.triplet_margin_with_distance_loss

    def __init__(
        self,
        *,
        distance_function: Callable[[Tensor, Tensor], Tensor] | None = None,
        margin: float = 1.0,
        swap: bool = False,
        reduction: str = "mean",
    ) -> None:
        self._keep(reduction, distance_function=distance_function, margin=margin, swap=swap)
