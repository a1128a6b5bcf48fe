"""A stack of wide linear layers on a few rows, as a language model makes tokens, against memory's speed.

That speed is the faster of Gradloom's and PyTorch's sum of as many bytes. All take turns, call by call.
"""

import time

import numpy as np
import torch

import gradloom as gl
from benchmarks.workloads import THREADS, normal

WIDTH, LAYERS, ROUNDS = 2048, 64, 9  # a gibibyte in float32, which no cache holds
TARGET, NARROW_TARGET = 0.8, 1.7


def stack(linear, x, weights):
    for weight in weights:
        x = linear(x, weight)
    return x


def medians(calls):
    seconds = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            time.sleep(0.05)  # the other library's threads stop spinning
            started = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - started)
    return {name: np.median(times[1:]) for name, times in seconds.items()}


def verdict(ratio, target):
    return f"{ratio:.2f}{'' if ratio >= target else ', missed'}"


def main():
    gl.set_num_threads(THREADS)
    torch.set_num_threads(THREADS)
    memory = np.stack([normal(WIDTH, WIDTH) / WIDTH**0.5] * LAYERS)
    ours, theirs = [*gl.asarray(memory)], [*torch.from_numpy(memory)]
    narrow, total = [weight.astype(gl.bfloat16) for weight in ours], gl.jit(gl.sum)
    print("\n| Rows | Gradloom | PyTorch | Memory | Share of memory's speed | Bfloat16's gain |")
    print("|---|---|---|---|---|---|")
    for rows in (1, 2, 4, 8):
        x, run = normal(rows, WIDTH), gl.jit(lambda x, weights: stack(gl.nn.linear, x, weights))
        calls = {
            "ours": lambda x=x, run=run: run(x, ours),
            "narrow": lambda x=x, run=run: run(x.astype(gl.bfloat16), narrow),
            "sum": lambda: total(memory),
            "theirs": lambda x=x: stack(torch.nn.functional.linear, torch.from_numpy(x), theirs),
            "their sum": lambda: torch.from_numpy(memory).sum(),
        }
        expected = calls["theirs"]().numpy()
        np.testing.assert_allclose(calls["ours"](), expected, atol=1e-3 * abs(expected).max())
        found = medians(calls)
        reading = min(found["sum"], found["their sum"])
        print(
            f"| {rows} | {found['ours'] * 1e3:.1f} ms | {found['theirs'] * 1e3:.1f} ms "
            f"| {memory.nbytes / reading / 1e9:.0f} GB/s | {verdict(reading / found['ours'], TARGET)} "
            f"| {verdict(found['ours'] / found['narrow'], NARROW_TARGET * (rows == 1))} |"
        )


if __name__ == "__main__":
    main()
