"""Functions that shape and compare features, with the arguments of `torch.nn.functional`."""

from collections.abc import Sequence

from gradloom.core.checks import check_not_negative, check_option
from gradloom.core.convert import as_tensor, promote
from gradloom.core.dispatch import bind
from gradloom.core.frames import per_frame
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir.formulas import field
from gradloom.ir.types import int64
from gradloom.linalg import vector_norm
from gradloom.nn.options import refuse_options
from gradloom.ops import patterns
from gradloom.ops.arguments import integers
from gradloom.ops.arithmetic import clip
from gradloom.ops.creation import iota
from gradloom.ops.gather import as_indices, check_range_p
from gradloom.ops.manipulation import broadcast_together

_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@per_frame
def pad(input: TensorLike, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    """Widths come in pairs, from the last axis backwards. A negative one crops."""
    x, widths = as_tensor(input), integers(pad)
    if len(widths) % 2 or len(widths) > 2 * x.ndim or mode not in _PAD_MODES:
        raise ValueError(
            f"pad: expected up to {x.ndim} pairs of widths in a flat tuple, and a mode among "
            f"{list(_PAD_MODES)}, got {pad} and {mode!r}"
        )
    pairs = [(0, 0)] * (x.ndim - len(widths) // 2) + list(zip(widths[::2], widths[1::2], strict=True))[::-1]
    if value is not None and mode != "constant":
        check_option("pad", f"no value with the mode {mode!r}, which would ignore it", value == 0, value)
    if any(size + before + after < 0 for size, (before, after) in zip(x.shape, pairs, strict=True)):
        raise ValueError(f"pad: expected widths that crop no more than the shape {x.shape} has, got {pad}")
    grown = [(max(before, 0), max(after, 0)) for before, after in pairs]
    kept = tuple(slice(-before if before < 0 else 0, after if after < 0 else None) for before, after in pairs)
    if mode == "circular":  # as in PyTorch, it alone repeats what is left after cropping
        return patterns.pad(x[kept], grown or 0, "wrap")
    return patterns.pad(x, grown or 0, _PAD_MODES[mode], constant_values=0 if value is None else value)[kept]


def class_mask(name: str, labels: Tensor, classes: int) -> Tensor:
    """For each label, a vector of bools that marks its class."""
    message = (
        f"{name}: expected classes from 0 to {field(classes - 1)}, got {{}}; "
        "check the labels and the last layer's size"
    )
    return bind(check_range_p, labels, low=0, high=classes, message=message)[..., None] == iota(classes)


@per_frame
def one_hot(tensor: TensorLike, num_classes: int = -1) -> Tensor:
    """Integers with a new last axis. Under `jit`, pass `num_classes`: it decides the shape."""
    labels = as_indices("one_hot", tensor)
    classes = int(labels.max()) + 1 if num_classes < 0 else num_classes
    return class_mask("one_hot", labels, classes).astype(int64)


@per_frame
@rounds_once
def normalize(
    input: TensorLike, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12, out: None = None
) -> Tensor:
    """Each vector along `dim` divided by its norm, or by `eps` if that is larger."""
    refuse_options("normalize", "assign the result, as in out[...] = y", out=out)
    check_not_negative("normalize", "eps", eps)
    return as_tensor(input) / clip(vector_norm(input, axis=dim, keepdims=True, ord=p), eps)


@rounds_once
def cosine_similarity(x1: TensorLike, x2: TensorLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    check_not_negative("cosine_similarity", "eps", eps)
    a, b = (normalize(x, 2, dim, eps) for x in broadcast_together("cosine_similarity", promote(x1, x2)))
    return (a * b).sum(dim)
