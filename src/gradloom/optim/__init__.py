"""Optimisers, with PyTorch's arguments and update rules; schedules; and gradient clipping."""

from gradloom.core.namespaces import showing
from gradloom.optim.backtracking import Armijo
from gradloom.optim.clipping import clip_grad_norm, clip_grad_value
from gradloom.optim.optimizer import Optimizer
from gradloom.optim.quasi_newton import LBFGS
from gradloom.optim.rules import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam
from gradloom.optim.schedules import CosineDecay, ExponentialDecay, Plateau, StepDecay, Warmup

__all__ = [
    "LBFGS",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Armijo",
    "CosineDecay",
    "ExponentialDecay",
    "Optimizer",
    "Plateau",
    "RMSprop",
    "SparseAdam",
    "StepDecay",
    "Warmup",
    "clip_grad_norm",
    "clip_grad_value",
]
__dir__ = showing(__all__)
