"""A random order of any length in bounded memory, which can be entered at any place."""

import numpy as np

from gradloom.ir import Array
from gradloom.ir.types import int64, uint64

_MOST_LISTED = 2**16
_ROUNDS = 6


class Shuffle:
    """`shuffle(places)` gives the rows at those places. A long one is a Feistel network on their bits."""

    def __init__(self, count: int, *seed: int) -> None:
        generator = np.random.default_rng([part % 2**64 for part in seed])
        self._count, self._half = count, ((count - 1).bit_length() + 1) // 2
        self._listed = generator.permutation(count) if count <= _MOST_LISTED else None
        self._keys = generator.integers(2**64, size=_ROUNDS, dtype=uint64)

    def __call__(self, places: Array) -> Array:
        if self._listed is not None:
            return self._listed[places]
        rows = self._mixed(places.astype(uint64))
        while (beyond := rows >= self._count).any():  # each one's cycle leads back into the range
            rows[beyond] = self._mixed(rows[beyond])
        return rows.astype(int64)

    def _mixed(self, rows: Array) -> Array:
        high, low = rows >> self._half, rows & (2**self._half - 1)
        for key in self._keys:
            bits = (low + key) * 0x9E3779B97F4A7C15
            bits = (bits ^ bits >> 32) * 0xBF58476D1CE4E5B9
            high, low = low, high ^ bits >> (64 - self._half)
        return np.asarray(high << self._half | low)
