"""Connectionist temporal classification (Graves et al., 2006)."""

import math

from gradloom.core.convert import promote
from gradloom.core.dispatch import bind
from gradloom.core.placement import beside_operands
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.formulas import field
from gradloom.nn.losses import at_loss_precision, reduced
from gradloom.ops.arithmetic import maximum
from gradloom.ops.creation import iota, zeros
from gradloom.ops.cumulative import cumsum
from gradloom.ops.elementary import exp, log
from gradloom.ops.elementwise import where
from gradloom.ops.gather import as_indices, check_range_p, pick_along, refuse, take_p
from gradloom.ops.manipulation import broadcast_to, stack
from gradloom.ops.patterns import pad
from gradloom.ops.reduction import logsumexp
from gradloom.transforms.control import scan
from gradloom.transforms.control.nesting import runs_in_python


def _up_to(what: str, values: Tensor, most: int) -> Tensor:
    message = f"ctc_loss: expected {what} from 0 to {field(most)}, got {{}}"
    return bind(check_range_p, values, low=0, high=most + 1, message=message, error=ValueError)


def _lengths(what: str, given: TensorLike, batch: int, most: int) -> Tensor:
    lengths = as_indices("ctc_loss", given).ravel()
    if lengths.shape != (batch,):
        raise ValueError(f"ctc_loss: expected {batch} {what}, one for each sequence, got {lengths.size}")
    return _up_to(what, lengths, most)


def _as_rows(targets: Tensor, lengths: Tensor, given: TensorLike) -> Tensor:
    """Targets that lie end to end, as padded rows. Where `jit` hides the lengths, any may be the total."""
    refuse(
        lengths.sum() != targets.size,
        "ctc_loss: expected target_lengths that add up to the length of the concatenated targets",
    )
    longest = targets.size
    if isinstance(given, list | tuple) and all(isinstance(length, int) for length in given):
        longest = max(given, default=0)
    elif runs_in_python() and lengths.size:
        longest = int(lengths.max())
    return bind(take_p, targets, (cumsum(lengths) - lengths)[:, None] + iota(longest))


def _log_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """With one logarithm, where two of `logaddexp` take two."""
    largest = maximum(maximum(a, b), c).detach()
    shift = where(largest == -math.inf, 0, largest)
    return log(exp(a - shift) + exp(b - shift) + exp(c - shift)) + shift


def _log_likelihoods(
    log_probs: Tensor, frames: Tensor, labels: Tensor, lengths: Tensor, blank: int
) -> Tensor:
    """The forward algorithm. Its states are the labels, with a blank before each and after the last."""
    (times, batch, _), count = log_probs.shape, 2 * labels.shape[1] + 1
    pairs = stack([zeros(labels.shape, labels.dtype) + blank, labels], -1).reshape(batch, count - 1)
    symbols = pad(pairs, ((0, 0), (0, 1)), constant_values=blank)
    # A path may skip the blank between two labels only if they differ.
    may_skip = symbols != pad(symbols, ((0, 0), (2, 0)), constant_values=blank)[:, :count]
    emitted = pick_along("ctc_loss", log_probs, symbols[None], 2)

    def advance(alpha: Tensor, frame: tuple[Tensor, Tensor]) -> tuple[Tensor, None]:
        emission, is_real = frame
        earlier = pad(alpha, ((0, 0), (2, 0)), constant_values=-math.inf)
        skipping = where(may_skip, earlier[:, :count], -math.inf)
        following = _log_add(alpha, earlier[:, 1 : count + 1], skipping) + emission
        return where(is_real[:, None], following, alpha), None

    states = iota(count)
    start = broadcast_to(where(states == 0, 0, -math.inf).astype(log_probs.dtype), (batch, count))
    alpha, _ = scan(advance, start, (emitted, iota(times)[:, None] < frames))
    last = 2 * lengths[:, None]
    return logsumexp(where((states == last) | (states == last - 1), alpha, -math.inf), axis=1)


@beside_operands
@at_loss_precision
def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """The negative log-likelihood of the targets over all alignments with (time, batch, classes).

    Targets are padded rows, or lie end to end. "mean" first divides each loss by its target's length.
    """
    (x,), labels = promote(log_probs, floating=True), as_indices("ctc_loss", targets)
    batched = x.ndim == 3
    if x.ndim == 2:
        x, labels = x[:, None], labels[None] if labels.ndim == 1 else labels
    if x.ndim != 3 or labels.ndim not in (1, 2) or (labels.ndim == 2 and labels.shape[0] != x.shape[1]):
        raise ValueError(
            "ctc_loss: expected log_probs of shape (time, batch, classes), and targets as (batch, length) "
            f"or end to end, got {x.shape} and {labels.shape}; time comes first"
        )
    times, batch, classes = x.shape
    if not 0 <= blank < classes:
        raise ValueError(f"ctc_loss: expected a blank from 0 to {classes - 1}, got {blank}")
    frames = _lengths("input_lengths", input_lengths, batch, times)
    lengths = _lengths("target_lengths", target_lengths, batch, labels.shape[-1])
    if labels.ndim == 1:
        labels = _as_rows(labels, lengths, target_lengths)
    labels = _up_to("targets", where(iota(labels.shape[1]) < lengths[:, None], labels, blank), classes - 1)
    losses = -_log_likelihoods(x, frames, labels, lengths, blank)
    if zero_infinity:
        losses = where(losses == math.inf, 0, losses)
    if reduction == "mean":
        losses = losses / lengths.clip(1).astype(losses.dtype)
    return reduced("ctc_loss", losses if batched else losses[0], reduction)
