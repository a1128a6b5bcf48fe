"""A network with the scaling and the categories of its data."""

import numpy as np

from gradloom import nn
from gradloom.core.tensor import Tensor
from gradloom.data.encoding import Encoding
from gradloom.ir.types import float32
from gradloom.ops.creation import asarray
from gradloom.ops.elementwise import where
from gradloom.ops.gather import take
from gradloom.ops.logic import isnan


class Pipeline(nn.Module):
    """The network between its scalings, so that they are compiled and exported with it.

    It gives each category a feature of 0 or 1, and a missing number its column's mean.
    """

    def __init__(self, network: nn.Module, encoding: Encoding, flattens: bool = False) -> None:
        self.network, self.flattens = network, flattens
        self.mean, self.scale, self.target_mean, self.target_scale = (
            asarray(np.array(values, float32))
            for values in (encoding.mean, encoding.scale, encoding.target_mean, encoding.target_scale)
        )
        # For each feature: its column, and the category that it stands for, or -1 for a number.
        pairs = [
            (place, code)
            for place, categories in enumerate(encoding.columns.values())
            for code in (range(len(categories)) if categories else [-1])
        ]
        self.sources, self.codes = (asarray(own.copy()) for own in np.array(pairs, np.int64).reshape(-1, 2).T)

    def forward(self, inputs: Tensor) -> Tensor:
        x = (inputs - self.mean) / self.scale if self.mean.size else inputs
        if self.sources.size:
            x = take(x, self.sources, 1)
            x = where(self.codes < 0, where(isnan(x), 0, x), (x == self.codes).astype(float32))
        y: Tensor = self.network(nn.Flatten()(x) if self.flattens else x)
        return y * self.target_scale + self.target_mean if self.target_mean.size else y
