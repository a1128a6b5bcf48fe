"""A convolutional network for small images."""

import math
from collections.abc import Sequence

from gradloom import nn, optim
from gradloom.core.tensor import Tensor, TensorLike


class LeNet(nn.Module):
    """Two stages of 5×5 convolution, ReLU and 2×2 pooling, then two linear layers with dropout between.

    It maps (batch, *shape) to logits (batch, classes). Weights start normal with variance 2 / fan-in,
    half that in the last layer, which no ReLU follows; biases start at zero.
    """

    def __init__(self, classes: int = 10, dropout: float = 0.5, shape: Sequence[int] = (1, 28, 28)) -> None:
        if len(shape) != 3 or min(shape[1:]) < 4:
            raise ValueError(
                f"LeNet: expected images of (channels, height, width), at least 4×4, got {shape}"
            )
        self.conv1 = nn.Conv2d(shape[0], 32, 5, padding=2)
        self.conv2 = nn.Conv2d(32, 64, 5, padding=2)
        self.fc1 = nn.Linear(64 * (shape[1] // 4) * (shape[2] // 4), 512)
        self.dropout = nn.Dropout(dropout)
        self.fc2 = nn.Linear(512, classes)
        for layer, gain in ((self.conv1, 2), (self.conv2, 2), (self.fc1, 2), (self.fc2, 1)):
            assert layer.bias is not None
            nn.init.normal_(layer.weight, std=math.sqrt(gain / layer.weight[0].size))
            nn.init.zeros_(layer.bias)

    def forward(self, images: TensorLike) -> Tensor:
        x = nn.max_pool2d(nn.relu(self.conv1(images)), 2)
        x = nn.max_pool2d(nn.relu(self.conv2(x)), 2)
        x = self.dropout(nn.relu(self.fc1(nn.Flatten()(x))))
        logits: Tensor = self.fc2(x)
        return logits

    def optimizer(self, lr: float = 0.01, momentum: float = 0.9, weight_decay: float = 5e-4) -> optim.SGD:
        """Its usual optimiser: Nesterov momentum, with weight decay on the weights but not on the biases."""
        parameters = self.parameters()
        weights = {name: p for name, p in parameters.items() if name.endswith("weight")}
        biases = {name: p for name, p in parameters.items() if name not in weights}
        groups = [{"params": weights, "weight_decay": weight_decay}, {"params": biases}]
        return optim.SGD(groups, lr=lr, momentum=momentum, nesterov=momentum > 0)
