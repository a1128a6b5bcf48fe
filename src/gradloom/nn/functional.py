"""Activations and other layers without state, with the arguments of `torch.nn.functional`."""

from gradloom import random
from gradloom.core.convert import as_tensor, promote
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ops.arguments import as_axis
from gradloom.ops.elementwise import exp, log, where
from gradloom.ops.reduction import stable_shift


def _deliver(result: Tensor, input: Tensor, inplace: bool) -> Tensor:
    if not inplace:
        return result
    input[...] = result
    return input


def linear(input: TensorLike, weight: TensorLike, bias: TensorLike | None = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape (outputs, inputs)."""
    x, weight = promote(input, weight)
    if x.shape[-1:] != weight.shape[-1:]:
        raise ValueError(
            f"linear: a weight of shape {weight.shape} expects an input whose last size is "
            f"{weight.shape[-1]}, got shape {x.shape}; flatten the input or change in_features"
        )
    return x @ weight.T if bias is None else x @ weight.T + bias


def relu(input: TensorLike, inplace: bool = False) -> Tensor:
    """max(x, 0), with slope 0 at 0."""
    x = as_tensor(input)
    return _deliver(where(x <= 0, 0, x), x, inplace)


def sigmoid(input: TensorLike) -> Tensor:
    """1 / (1 + exp(-x)), in a form that overflows neither in value nor in slope."""
    (x,) = promote(input, floating=True)
    small = exp(where(x < 0, x, -x))
    return where(x < 0, small, 1) / (1 + small)


def _shifted(name: str, input: TensorLike, dim: int, axis: int | None) -> tuple[Tensor, int]:
    (x,) = promote(input, floating=True)
    axis = as_axis(name, dim if axis is None else axis, x.ndim)
    return x - stable_shift(x, axis), axis


def softmax(input: TensorLike, dim: int = -1, *, axis: int | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis, given as PyTorch's `dim` or as `axis`."""
    shifted, axis = _shifted("softmax", input, dim, axis)
    weights = exp(shifted)
    return weights / weights.sum(axis, keepdims=True)


def log_softmax(input: TensorLike, dim: int = -1, *, axis: int | None = None) -> Tensor:
    shifted, axis = _shifted("log_softmax", input, dim, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def check_probability(name: str, what: str, p: float) -> None:
    # A traced number is left alone, since looking at it would compile the function for each value.
    if not isinstance(p, Tensor) and not 0 <= p <= 1:
        raise ValueError(f"{name}: expected {what} from 0 to 1, got {p}")


def dropout(input: TensorLike, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by 1 - p."""
    check_probability("dropout", "a probability p", p)
    x = as_tensor(input)
    if not training:
        return x
    return _deliver(where(random.bernoulli(x.shape, p), 0, x / (1 - p)), x, inplace)
