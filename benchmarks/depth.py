"""How the time to compile a training step grows with the layers. Each figure is from a new process."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import gradloom as gl
from gradloom import nn, optim

RUNS = 3


def transformer(layers):
    options = {"dropout": 0.0, "batch_first": True}
    stack = (nn.TransformerEncoderLayer(64, 4, 256, **options) for _ in range(layers))
    return nn.Sequential(*stack), gl.ones((8, 32, 64))


def equal(layers):
    return nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(layers))), gl.ones(
        (8, 16)
    )


def distinct(layers):
    """No two have the same shape."""
    stack = (nn.Sequential(nn.Linear(16 + n, 17 + n), nn.Tanh()) for n in range(layers))
    return nn.Sequential(*stack), gl.ones((8, 16))


MODELS = {
    "Transformer layers": (transformer, 4),
    "Small equal layers": (equal, 100),
    "Small layers, all different": (distinct, 10),
}


def compile_seconds(name, layers):
    model, x = MODELS[name][0](layers)
    optimizer = optim.Adam(model)
    step = gl.jit(lambda x: optimizer.step(gl.grad(lambda model: (model(x) ** 2).mean())(model)))
    started = time.perf_counter()
    step.prepare((x,), {})
    return time.perf_counter() - started


def cold_and_warm(name, layers):
    command = [sys.executable, "-m", "benchmarks.depth", name, str(layers)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"GRADLOOM_CACHE_DIR": cache}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def main():
    print("\n| Model | Layers | Cold | Warm | Ten times the layers, cold | Warm |\n|---|---|---|---|---|---|")
    for name, (_, layers) in MODELS.items():
        runs = [[*cold_and_warm(name, layers), *cold_and_warm(name, 10 * layers)] for _ in range(RUNS)]
        cold, warm, deep_cold, deep_warm = map(median, zip(*runs, strict=True))
        deep = f"{deep_cold:.2f} s, {deep_cold / cold:.1f}× | {deep_warm:.2f} s, {deep_warm / warm:.1f}×"
        print(f"| {name} | {layers} | {cold:.2f} s | {warm:.2f} s | {deep} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(compile_seconds(sys.argv[1], int(sys.argv[2])))
    else:
        main()
