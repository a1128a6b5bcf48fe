"""Reading the graphs of SameDiff and libnd4j."""

from gradloom.core.namespaces import showing
from gradloom.formats.extras import require

require("flatbuffers", "onnx", "gl.samediff")

from gradloom.samediff.loading import load  # noqa: E402

__all__ = ["load"]
__dir__ = showing(__all__)
