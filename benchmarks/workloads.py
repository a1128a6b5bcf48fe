"""What is measured, by whom, and the inputs that all contenders share."""

import math
from typing import NamedTuple

import numpy as np

THREADS = 2
LENET_SETTINGS = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}


class Workload(NamedTuple):
    target: float | None
    peers: tuple[str, ...]  # "module" or "module:variant"


WORKLOADS = {
    "lenet": Workload(1.7, ("torch", "torch:channels-last", "torch:compiled", "jax")),
    "mlp": Workload(2.5, ("torch", "jax")),
    "statespace": Workload(4.0, ("torch",)),
    "lstm": Workload(3.0, ("torch", "torch:packed", "jax")),
    "while": Workload(5.0, ("torch", "jax")),
    "reset": Workload(1.0, ("torch",)),
    "topk": Workload(2.0, ("torch", "jax")),
    "columns": Workload(1.0, ("torch", "jax", "numpy")),
    "reduce": Workload(1.0, ("torch", "jax", "numpy")),
    "matmul": Workload(0.9, ("torch", "jax", "numpy")),
    "minilm": Workload(None, ("onnxruntime",)),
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


NEURONS, STATESPACE_STEPS = 10_000, 8


def statespace_inputs():
    """Values, columns and row pointers; the bias and the activation's five parameters; inputs and targets."""
    rng = np.random.default_rng(0)
    columns = np.array([np.sort(rng.choice(NEURONS, 32, replace=False)) for _ in range(NEURONS)], np.int32)
    weight = normal(columns.size) / 5, columns.ravel(), np.arange(NEURONS + 1, dtype=np.int32) * 32
    starts = np.array([[0], [2.1], [0.5], [0], [2.1], [-1]], np.float32)
    return weight, starts + normal(6, NEURONS) / 20, normal(64, 100), normal(64, 10)


def lstm_inputs():
    """The weights by name, 64 sequences, and a cotangent for each output frame."""
    shapes = {
        "weight_ih_l0": (512, 64),
        "weight_hh_l0": (512, 128),
        "bias_ih_l0": (512,),
        "bias_hh_l0": (512,),
    }
    weights = {name: normal(*shape, seed=seed) / 16 for seed, (name, shape) in enumerate(shapes.items())}
    lengths = np.random.default_rng(0).permutation(np.linspace(10, 200, 64).round().astype(int))
    return weights, [normal(n, 64) for n in lengths], [normal(n, 128) for n in lengths]


def padded(sequences):
    """(steps, batch, features), with zeros after each sequence."""
    longest = max(map(len, sequences))
    return np.stack([np.pad(x, ((0, longest - len(x)), (0, 0))) for x in sequences], 1)


WHILE_TOLERANCE, WHILE_BOUND = 1e-4, 128


def while_inputs():
    """W and u of h = 0.9 h + 0.1 tanh(h W + u)."""
    return normal(32, 32) / 16, normal(16, 32)


def reset_inputs():
    """100 steps of 10 streams of 100 features, and the lengths of the sequences that fill them."""
    return normal(100, 10, 100), [length for cut in range(5, 55, 5) for length in (cut, 100 - cut)]


def topk_inputs():
    """Rows to choose 32 of, and a cotangent for those."""
    return normal(256, 4096), normal(256, 32)


def columns_inputs():
    """A, B and C of C += A @ B."""
    return normal(2048, 2048), normal(2048, 256), normal(2048, 256, seed=1)


def minilm_inputs():
    """The path of a sentence encoder, and its inputs for 8 texts of 64 tokens."""
    from huggingface_hub import hf_hub_download

    tokens = np.random.default_rng(0).integers(1000, 30000, (8, 64))
    feeds = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds


def lenet_inputs():
    """The weights by name in PyTorch's shapes, a batch of images, and labels to cycle through."""
    layers = {"conv1": (32, 1, 5, 5), "conv2": (64, 32, 5, 5), "fc1": (512, 3136), "fc2": (10, 512)}
    return _classifier(layers, (64, 1, 28, 28), 16)


def mlp_inputs():
    return _classifier({"0": (128, 784), "2": (10, 128)}, (32, 784), 16)
