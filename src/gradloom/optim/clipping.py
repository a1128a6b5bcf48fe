"""Limiting gradients before a step."""

import math
from typing import Any

from gradloom.core import tree
from gradloom.core.checks import check_not_negative
from gradloom.core.convert import as_tensor
from gradloom.core.narrow import rounds_once
from gradloom.core.tensor import Tensor
from gradloom.ir.types import float64, promote_types, real_dtype
from gradloom.ops.arithmetic import clip, minimum
from gradloom.ops.creation import zeros
from gradloom.ops.manipulation import stack


def clip_grad_norm(grads: Any, max_norm: float, norm_type: float = 2.0) -> tuple[Any, Tensor]:
    """The gradients scaled so that their joint norm is at most `max_norm`, and that norm before scaling."""
    check_not_negative("clip_grad_norm", "a max_norm", max_norm)
    if not norm_type > 0:
        raise ValueError(f"clip_grad_norm: expected a norm_type above zero, got {float(norm_type)}")
    leaves = [leaf for leaf in map(as_tensor, tree.leaves(grads)) if leaf.size]
    if not leaves:
        return grads, zeros(())
    # In float64, because the squares of exploding float32 gradients overflow.
    sizes = [abs(as_tensor(leaf, promote_types(leaf.dtype, float64))) for leaf in leaves]
    if norm_type == math.inf:
        norm = stack([size.max() for size in sizes]).max()
    else:
        norm = stack([(size**norm_type).sum() for size in sizes]).sum() ** (1 / norm_type)
    factor = minimum(max_norm / (norm + 1e-6), 1)
    return tree.map(rounds_once(lambda g: g * factor.astype(as_tensor(g).dtype)), grads), norm.astype(
        real_dtype(leaves[0].dtype)
    )


def clip_grad_value(grads: Any, clip_value: float) -> Any:
    """The gradients with each element held within ±`clip_value`."""
    check_not_negative("clip_grad_value", "a clip_value", clip_value)
    return tree.map(lambda gradient: clip(gradient, -clip_value, clip_value), grads)
