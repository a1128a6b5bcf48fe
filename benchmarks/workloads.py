"""What is measured, by whom, and the inputs that all contenders share."""

import math
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.recurrences import LOSSES

THREADS = 2


class Workload(NamedTuple):
    target: float | None
    peers: tuple[str, ...]  # "module" or "module:variant"
    function: str = ""  # in each contender, where it is not the workload's name
    options: Mapping[str, Any] = {}
    environment: Mapping[str, str] = {}
    tolerance: float = 1e-4  # between contenders' results, as a share of the largest


_LENET_PEERS = ("torch", "torch:channels-last", "torch:compiled", "jax")
_AVX2_ALONE = {
    "GRADLOOM_CPU": "avx2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


_PRODUCTS = [(n, n, n) for n in (512, 1024, 2048)] + [(1024, 768, 3072), (1024, 3072, 768), (4096, 256, 256)]

_WIDE = {"width": 512}


def _gradients(target, name, images=False, tolerance=1e-4, **options):
    """All those of a function in `layers`."""
    peers = ("torch", "torch:compiled", *(("torch:channels-last", "torch:compiled-channels-last") * images))
    return Workload(target, peers, "gradients", {"name": name, **options}, tolerance=tolerance)


WORKLOADS = {
    "lenet": Workload(2.0, _LENET_PEERS),
    "mlp": Workload(3.0, ("torch", "jax")),
    "mlp-eager": Workload(1 / 3, ("torch", "torch:unfused"), "mlp", {"eager": True}),
    "statespace": Workload(5.0, ("torch",)),
    "lstm": Workload(3.0, ("torch", "torch:packed", "jax")),
    "while": Workload(10.0, ("torch", "jax"), "while_"),
    **{
        f"loop-{name}": Workload(1.5, ("jax",), "recurrence", {"name": name}, {"JAX_ENABLE_X64": "1"})
        for name in LOSSES
    },
    **{
        row: Workload(target, ("jax",), "scientific", {"name": name}, {"JAX_ENABLE_X64": "1"})
        for row, name, target in (
            ("filter", "kalman_filter", 5.0),
            ("process", "gaussian_process", 1.2),
            ("spectrum", "spectral_layer", 1.0),
        )
    },
    "jax-diffrax": Workload(2.0, ("jax",), "diffrax", environment={"JAX_ENABLE_X64": "1"}),
    "jax-blackjax": Workload(2.0, ("jax",), "blackjax", environment={"JAX_ENABLE_X64": "1"}),
    "embedding": Workload(1.5, ("torch",)),
    "reset": Workload(1.0, ("torch",)),
    "topk": Workload(5.0, ("torch", "jax")),
    "columns": Workload(1.0, ("torch", "jax", "numpy")),
    "reduce": Workload(1.0, ("torch", "jax", "numpy")),
    **{
        "matmul-{}x{}x{}".format(*sizes): Workload(1.0, ("torch", "numpy"), "matmul", {"sizes": sizes})
        for sizes in _PRODUCTS
    },
    **{f"attention-{n}": _gradients(1.5, "attention", length=n) for n in (256, 1024, 4096)},
    "rows-softmax": _gradients(1.2, "softmax"),
    "rows-layer-norm": _gradients(1.2, "layer_norm"),
    "rows-batch-norm": _gradients(1.2, "batch_norm", images=True),
    "rows-cross-entropy": _gradients(1.2, "cross_entropy"),
    **{f"depthwise-{n}": _gradients(1.5, "depthwise", images=True, size=n) for n in (3, 5, 7)},
    # Rounding decides which side of a kink an element falls on, and so moves its gradient.
    "depthwise-mobilenet": _gradients(1.5, "mobilenet", images=True, tolerance=1e-2),
    "depthwise-convnext": _gradients(1.5, "convnext", images=True),
    "networks-vit": _gradients(1.3, "vit"),
    "networks-efficientnet": _gradients(1.3, "efficientnet", images=True, tolerance=1e-3),
    "networks-llama": _gradients(1.3, "llama"),
    "bfloat16-gain": Workload(
        1.4, ("gradloom:float32",), "transformer", {**_WIDE, "narrow": True}, tolerance=1e-2
    ),
    "bfloat16-transformer": Workload(
        1.2, ("torch", "torch:compiled"), "transformer", {**_WIDE, "narrow": True}, tolerance=1e-2
    ),
    "bfloat16-resnet": Workload(
        1.2, ("torch", "torch:channels-last"), "resnet", {"narrow": True}, tolerance=1e-2
    ),
    "minilm": Workload(None, ("onnxruntime",)),
    "decoding": Workload(1.0, ("onnxruntime",)),
    "resnet": Workload(1.0, ("torch", "torch:channels-last", "jax")),
    "transformer": Workload(1.0, ("torch", "torch:compiled", "jax")),
    "gru": Workload(1.0, ("torch", "jax")),
    "lenet-1": Workload(1.0, _LENET_PEERS, "lenet", {"batch": 1}),
    "lenet-512": Workload(1.0, _LENET_PEERS, "lenet", {"batch": 512}),
    "lenet-avx2": Workload(1.0, _LENET_PEERS, "lenet", environment=_AVX2_ALONE),
    "lenet-cuda": Workload(2.0, ("torch", "torch:channels-last"), "lenet", {"device": "cuda"}),
    "deep": Workload(None, ("torch",), "transformer", {"layers": 24, "optimizer": "AdamW"}),
    "all-lengths": Workload(None, ("torch",), "lengths"),
}
ONLY_ON_REQUEST = {"lenet-cuda", "deep", "all-lengths"}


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


EMBEDDING_RATE = 1000.0  # the loss is a mean, so this moves a row by 1.5% of its error


def embedding_inputs():
    """A table of a million rows, batches of 4,096 indices to cycle through, and targets for their rows."""
    # So many batches that their rows do not stay in the cache. Half of each is shared with the one before.
    indices = np.random.default_rng(0).integers(1_000_000, size=257 * 2048)
    batches = [indices[start : start + 4096] for start in range(0, 256 * 2048, 2048)]
    return normal(1_000_000, 32), batches, normal(4096, 32)


def columns_inputs():
    """A, B and C of C += A @ B."""
    return normal(2048, 2048), normal(2048, 256), normal(2048, 256, seed=1)


def minilm_inputs():
    """The path of a sentence encoder, and its inputs for 8 texts of 64 tokens."""
    from huggingface_hub import hf_hub_download

    tokens = np.random.default_rng(0).integers(1000, 30000, (8, 64))
    feeds = {"input_ids": tokens, "attention_mask": tokens * 0 + 1, "token_type_ids": tokens * 0}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), feeds


def lenet_settings(batch):
    """A smaller batch needs a lower rate, or the steps would compute with NaN."""
    return {"lr": 0.01 * min(batch / 64, 1), "momentum": 0.9, "weight_decay": 5e-4}


def lenet_inputs(batch):
    """The weights by name in PyTorch's shapes, a batch of images, and labels to cycle through."""
    layers = {"conv1": (32, 1, 5, 5), "conv2": (64, 32, 5, 5), "fc1": (512, 3136), "fc2": (10, 512)}
    return _classifier(layers, (batch, 1, 28, 28), 16)


RESNET_SETTINGS = {"lr": 1e-4, "momentum": 0.9}
# Each block's name, its channels in and out, and its stride.
RESNET_BLOCKS = [
    (f"layer{layer}.{index}", width // stride, width, stride)
    for layer, width in enumerate((64, 128, 256, 512), 1)
    for index, stride in enumerate((1 + (layer > 1), 1))
]


def resnet_inputs():
    """The weights of the convolutions and the head, by torchvision's names; 8 images; and labels."""
    layers = {"conv1": (64, 3, 7, 7), "fc": (1000, 512)}
    for name, inputs, outputs, stride in RESNET_BLOCKS:
        layers |= {f"{name}.conv1": (outputs, inputs, 3, 3), f"{name}.conv2": (outputs, outputs, 3, 3)}
        layers |= {f"{name}.downsample.0": (outputs, inputs, 1, 1)} if stride > 1 else {}
    weights, images, labels = _classifier(layers, (8, 3, 224, 224), 16)
    return {name: x for name, x in weights.items() if x.ndim > 1 or name == "fc.bias"}, images, labels


LAYERS, WIDTH, HEADS, CONTEXT, VOCABULARY = 4, 128, 4, 64, 256


def transformer_inputs(layers, context=CONTEXT, width=WIDTH):
    """The matrices of a causal language model, 16 texts, and for each position labels to cycle through."""
    shapes = {
        "tokens.weight": (VOCABULARY, width),
        "places": (context, width),
        "head.weight": (VOCABULARY, width),
    }
    for layer in range(layers):
        sizes = {
            "self_attn.in_proj_": (3, 1),
            "self_attn.out_proj.": (1, 1),
            "linear1.": (4, 1),
            "linear2.": (1, 4),
        }
        shapes |= {f"layers.{layer}.{name}weight": (m * width, n * width) for name, (m, n) in sizes.items()}
        shapes |= {f"layers.{layer}.linear{n}.bias": (size * width,) for n, size in ((1, 4), (2, 1))}
    weights = {
        name: normal(*shape, seed=seed) / np.float32(math.sqrt(2 * width))
        for seed, (name, shape) in enumerate(shapes.items())
    }
    texts, *labels = np.random.default_rng(0).integers(VOCABULARY, size=(17, 16, CONTEXT))
    return weights, texts, [own.ravel() for own in labels]


LONGEST_TEXT = 128


def random_texts():
    """200 batches of 8 to 32 texts of 16 to 128 tokens, with a label for each token."""
    rng = np.random.default_rng(0)
    shapes = zip(rng.integers(8, 33, 200), rng.integers(16, LONGEST_TEXT + 1, 200), strict=True)
    return [tuple(rng.integers(VOCABULARY, size=(2, *shape))) for shape in shapes]


DECODER_LAYERS, DECODER_HEADS, DECODER_WIDTH, DECODER_VOCABULARY = 6, 12, 768, 50257


def decoder_path():
    """The file is made once, beside the compiled code that a run's contenders share."""
    path = Path(os.environ["GRADLOOM_CACHE_DIR"]) / "decoder.onnx"
    if not path.exists():
        subprocess.run([sys.executable, "-m", "benchmarks.decoder", path], check=True, stdout=sys.stderr)
    return path


def decoded(step):
    """The last logits after a prompt of 16 tokens and 64 more, one at a time. Each is drawn beforehand."""
    tokens = np.random.default_rng(0).integers(DECODER_VOCABULARY, size=(1, 80))
    cache = [np.zeros((1, DECODER_HEADS, 0, DECODER_WIDTH // DECODER_HEADS), np.float32)] * 2 * DECODER_LAYERS
    for part in np.split(tokens, range(16, 80), axis=1):
        logits, *cache = step(part, *cache)
    return logits


def gru_inputs():
    """The two weights and the bias of a 64→128 cell, 100 steps of 32 streams, and a cotangent."""
    return (
        (normal(64, 384) / 8, normal(128, 384) / 12, normal(384) / 8),
        normal(100, 32, 64),
        normal(100, 32, 128),
    )


def gru_cell(weights, h, x, sigmoid, tanh):
    from_input, from_hidden = x @ weights[0] + weights[2], h @ weights[1]
    reset, keep = (sigmoid(from_input[:, n : n + 128] + from_hidden[:, n : n + 128]) for n in (0, 128))
    return (1 - keep) * tanh(from_input[:, 256:] + reset * from_hidden[:, 256:]) + keep * h


def mlp_inputs():
    return _classifier({"0": (128, 784), "2": (10, 128)}, (32, 784), 16)
