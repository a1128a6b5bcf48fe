"""Peak memory of `fit`, over ten times the steps and over a memory-mapped file ten times the size."""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ROWS, FEATURES = 50_000, 784


def train(folder, epochs):
    import gradloom as gl
    from gradloom import nn, optim

    data = tuple(np.load(Path(folder, f"{name}.npy"), "r") for name in "xy")
    model, (training, held_out) = (
        nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, 10)),
        gl.data.split(data),
    )
    with tempfile.TemporaryDirectory() as run:
        gl.fit(
            model,
            nn.cross_entropy,
            optim.Adam(model),
            training,
            epochs=int(epochs),
            batch_size=100,
            validation=held_out,
            checkpoint=run,
            progress=False,
        )
    status = Path("/proc/self/status")  # its peak starts afresh with the program, and getrusage's does not
    peak = (
        status.read_text().split("VmHWM:")[1].split()[0]
        if status.exists()
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    )
    print(f"{float(peak) / 1024:.0f} MiB")


def write(folder, rows):
    x, rng = (
        np.lib.format.open_memmap(Path(folder, "x.npy"), "w+", np.float32, (rows, FEATURES)),
        np.random.default_rng(0),
    )
    for start in range(0, rows, 10_000):
        x[start : start + 10_000] = rng.random((10_000, FEATURES), np.float32)
    np.save(Path(folder, "y.npy"), rng.integers(10, size=rows))


def peak(folder, epochs):
    return subprocess.check_output(
        [sys.executable, "-m", "benchmarks.growth", folder, str(epochs)], text=True
    ).strip()


def main():
    print("\n| File | Epochs | Peak resident size |\n|---|---|---|")
    for rows, runs in ((ROWS, (1, 10)), (10 * ROWS, (1,))):
        with tempfile.TemporaryDirectory() as folder:
            write(folder, rows)
            if rows == ROWS:
                peak(folder, 1)  # fills the kernel cache
            for epochs in runs:
                print(
                    f"| {rows * FEATURES * 4 / 2**20:,.0f} MiB | {epochs} | {peak(folder, epochs)} |",
                    flush=True,
                )


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
