"""Data sets to train on."""

from gradloom.datasets.mnist import Split, load_mnist

__all__ = ["Split", "load_mnist"]
