"""All that the rest of Gradloom asks of the GPU. Importing this raises where there is none."""

from gradloom.backends.cuda.device import borrow, download, empty, upload, zeros
from gradloom.backends.cuda.eager import evaluate
from gradloom.backends.cuda.program import Program

__all__ = ["Program", "borrow", "download", "empty", "evaluate", "upload", "zeros"]
