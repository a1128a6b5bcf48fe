"""Reading and writing ONNX files."""

from gradloom.core.namespaces import showing
from gradloom.formats.extras import require

require("onnx", "onnx", "gl.onnx")

from gradloom.onnx import backend  # noqa: E402
from gradloom.onnx.loading import load  # noqa: E402
from gradloom.onnx.saving import save  # noqa: E402

__all__ = ["backend", "load", "save"]
__dir__ = showing(__all__)
