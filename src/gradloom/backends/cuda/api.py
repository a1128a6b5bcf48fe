"""The GPU as `ir.devices.Gpu` describes it. Importing this raises where there is none."""

from gradloom.backends.cuda.device import array_at, borrow, download, empty, upload, zeros
from gradloom.backends.cuda.eager import evaluate

__all__ = ["array_at", "borrow", "download", "empty", "evaluate", "upload", "zeros"]
