"""What is measured, by whom, and the inputs that all contenders share."""

import math
from typing import NamedTuple

import numpy as np

THREADS = 2
LENET_SETTINGS = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}


class Workload(NamedTuple):
    target: float
    peers: tuple[str, ...]  # "module" or "module:variant"


WORKLOADS = {
    "lenet": Workload(1.7, ("torch", "torch:channels-last", "torch:compiled", "jax")),
    "mlp": Workload(2.5, ("torch", "jax")),
    "topk": Workload(2.0, ("torch", "jax")),
    "columns": Workload(1.0, ("torch", "jax", "numpy")),
    "reduce": Workload(1.0, ("torch", "jax", "numpy")),
    "matmul": Workload(0.9, ("torch", "jax", "numpy")),
}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def _classifier(layers, batch_shape, batches):
    weights = {}
    for name, shape in layers.items():
        weights[f"{name}.weight"] = normal(*shape) * np.float32(math.sqrt(1 / math.prod(shape[1:])))
        weights[f"{name}.bias"] = np.zeros(shape[0], np.float32)
    # Each input recurs with other labels. A model that fitted its data would compute with subnormals.
    inputs, labels = (
        normal(*batch_shape),
        np.random.default_rng(0).integers(10, size=(batches, batch_shape[0])),
    )
    return weights, inputs, list(labels)


def topk_inputs():
    """Rows to choose 32 of, and a cotangent for those."""
    return normal(256, 4096), normal(256, 32)


def columns_inputs():
    """A, B and C of C += A @ B."""
    return normal(2048, 2048), normal(2048, 256), normal(2048, 256, seed=1)


def lenet_inputs():
    """The weights by name in PyTorch's shapes, a batch of images, and labels to cycle through."""
    layers = {"conv1": (32, 1, 5, 5), "conv2": (64, 32, 5, 5), "fc1": (512, 3136), "fc2": (10, 512)}
    return _classifier(layers, (64, 1, 28, 28), 16)


def mlp_inputs():
    return _classifier({"0": (128, 784), "2": (10, 128)}, (32, 784), 16)
