"""Checking the tensors of a state dict against those that they are to fill."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gradloom.core.checks import require
from gradloom.core.dlpack import borrowed, holds_bfloat16
from gradloom.core.parameter import fitted
from gradloom.core.tensor import Tensor
from gradloom.ir import Type
from gradloom.ir.types import kind_of


def converted(name: str, target: Type, value: Any) -> Tensor:
    """`value` in the target's type. The conversion may round a float, and change nothing else."""
    if not isinstance(value, Tensor):
        value = borrowed(value) if holds_bfloat16(value) else np.asanyarray(value)
    if kind_of(value.dtype) not in "biufc":
        raise TypeError(f"{name}: expected numbers, got {value.dtype}")
    if value.dtype.kind == "c" and target.dtype.kind != "c":
        raise ValueError(f"{name}: expected {target.dtype}, got {value.dtype}; take its real part first")
    result = fitted(name, target, value)
    if value.dtype == target.dtype:
        return result
    source = fitted(name, Type(target.shape, value.dtype.newbyteorder("=")), value)
    if kind_of(target.dtype) in "fc":
        kept = (abs(result) != np.inf) | (result.astype(source.dtype) == source)
    else:
        kept = (result.astype(source.dtype) == source) & ((result > 0) == (source > 0))
    require(
        kept,
        f"{name}: expected values that {target.dtype} can hold, got {value.dtype} ones that it cannot; "
        "convert them yourself, or give the model the dtype that it was saved with",
    )
    return result


def check_tied(names: Iterable[str], values: Mapping[str, Tensor]) -> None:
    """`names` stand for one tensor of the model."""
    first, *others = names
    for name in others:
        a, b = values[first], values[name]
        require(
            a.shape == b.shape and (a == b) | ((a != a) & (b != b)),
            f"load_state_dict: expected equal values for {first} and {name}, which are one tensor in this "
            "model, got different ones; untie them, or leave one of the names out",
        )
