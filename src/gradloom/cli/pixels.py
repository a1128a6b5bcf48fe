"""Bringing arrays of images to the scale that a run was trained on, whatever their dtype."""

import math
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gradloom.cli.terminal import note
from gradloom.data import Encoding
from gradloom.data.rows import lazily
from gradloom.ir import Array

_NUMBERS_AT_ONCE = 2**22
_OVERSHOOT = 0.5  # resizing and noise take pixels a little beyond 0 and 1


class Scale(Enum):
    """What a run was trained on."""

    pixels = auto()  # bytes, divided by 255
    fractions = auto()  # other images, of numbers from 0 to 1
    numbers = auto()


class _Extent(NamedTuple):
    low: float
    high: float
    mean: float


def _extent(array: Array) -> _Extent:
    """Of the finite values. It reads piece by piece, since the array may be larger than memory."""
    rows = lazily(array)
    step = max(1, _NUMBERS_AT_ONCE // array[0].size)
    low, high, total = math.inf, -math.inf, 0.0
    for start in range(0, len(rows), step):
        piece = rows[start : start + step]
        if (known := piece[np.isfinite(piece)]).size:
            low = min(low, float(known.min()))
            high = max(high, float(known.max()))
            total += float(known.sum(dtype=np.float64))
    return _Extent(low, high, total / array.size)


def scale_of_array(array: Array) -> Scale:
    if array.ndim < 3:
        return Scale.numbers
    if array.dtype == np.uint8 and array[0].max() > 1:  # the usual case needs no pass over the file
        return Scale.pixels
    extent = _extent(array)
    if extent.low >= 0 and extent.high <= 1:  # a mask too, though it be bytes
        return Scale.fractions
    return Scale.pixels if array.dtype == np.uint8 else Scale.numbers


def scale_of_run(encoding: Encoding) -> Scale:
    if not encoding.mean:
        return Scale.pixels
    if len(encoding.shape) > 1 and 0 <= encoding.mean[0] <= 1 and encoding.scale[0] <= 0.5:
        return Scale.fractions
    return Scale.numbers


def divisor(path: Path, array: Array, scale: Scale) -> int:
    if scale is Scale.numbers or array.ndim < 3:
        return 1
    if scale is Scale.pixels and array.dtype == np.uint8:
        return 255
    low, high, mean = _extent(array)
    fits_bytes = low >= 0 and high <= 255
    if scale is Scale.fractions:
        if not (fits_bytes and mean > 1 + _OVERSHOOT):
            return 1
        note([f"Divided the pixels of {path} by 255, since those in training ran from 0 to 1"])
        return 255
    if array.dtype.kind in "bf" and low > -_OVERSHOOT and high < 1 + _OVERSHOOT:
        note([f"Took the pixels of {path} to run from 0 to 1"])
        return 1
    if not fits_bytes:
        raise ValueError(
            f"{path}: expected pixels from 0 to 255 or from 0 to 1, as in training, got values from "
            f"{low:g} to {high:g}; rescale them"
        )
    note([f"Took the pixels of {path} to run from 0 to 255"])
    return 255
