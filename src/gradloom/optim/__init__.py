"""Optimisers, with PyTorch's arguments and update rules."""

from gradloom.optim.optimizer import Optimizer
from gradloom.optim.rules import SGD, Adam

__all__ = ["SGD", "Adam", "Optimizer"]
