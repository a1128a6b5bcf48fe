"""ONNX's operators, in Gradloom's ops. Importing a module registers those in it."""

from gradloom.onnx.operators import (
    control,
    elementwise,
    indexing,
    layers,
    quantized,
    recurrent,
    reductions,
    resampling,
    sequences,
    shapes,
    signals,
    windows,
)
from gradloom.onnx.operators.registry import find, registry

__all__ = [
    "control", "elementwise", "find", "indexing", "layers", "quantized", "recurrent", "reductions",
    "registry", "resampling", "sequences", "shapes", "signals", "windows",
]  # fmt: skip
