"""Data sets to train on."""

from gradloom.core.namespaces import showing
from gradloom.datasets.mnist import Split, load_mnist

__all__ = ["Split", "load_mnist"]
__dir__ = showing(__all__)
