"""Layers, activations and losses, with PyTorch's names and arguments."""

from gradloom.core.module import Module, Parameter
from gradloom.nn.functional import dropout, linear, log_softmax, relu, sigmoid, softmax
from gradloom.nn.layers import Conv2d, Dropout, Flatten, Linear, MaxPool2d, ReLU, Sequential
from gradloom.nn.losses import cross_entropy, mse_loss
from gradloom.ops.convolution import conv2d
from gradloom.ops.elementwise import tanh
from gradloom.ops.pooling import max_pool2d

__all__ = [
    "Conv2d",
    "Dropout",
    "Flatten",
    "Linear",
    "MaxPool2d",
    "Module",
    "Parameter",
    "ReLU",
    "Sequential",
    "conv2d",
    "cross_entropy",
    "dropout",
    "linear",
    "log_softmax",
    "max_pool2d",
    "mse_loss",
    "relu",
    "sigmoid",
    "softmax",
    "tanh",
]
