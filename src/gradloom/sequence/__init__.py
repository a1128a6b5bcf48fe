"""Sequences of unequal length, packed so that several share one stream."""

from gradloom.core.namespaces import showing
from gradloom.sequence.delays import future_value, history, past_value
from gradloom.sequence.packed import Packed
from gradloom.sequence.packing import pack
from gradloom.sequence.recurrence import recur
from gradloom.sequence.summaries import first, last, max, mean, softmax, spread, sum

__all__ = [
    "Packed",
    "first",
    "future_value",
    "history",
    "last",
    "max",
    "mean",
    "pack",
    "past_value",
    "recur",
    "softmax",
    "spread",
    "sum",
]
__dir__ = showing(__all__)
