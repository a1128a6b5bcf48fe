"""How much longer a step takes with more threads than cores, and beside busy processes."""

import contextlib
import subprocess
import sys
import time

import gradloom as gl
from benchmarks.contenders import gradloom as ours
from benchmarks.workloads import THREADS

SECONDS = 3
# The threads, and the busy processes beside them.
CROWDS = [(4 * THREADS, 0), (16 * THREADS, 0), (THREADS, 1), (THREADS, THREADS)]


@contextlib.contextmanager
def busy(count):
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def mean_seconds(call, threads, others):
    """The mean, since a median would hide the calls that wait for a thread which has lost its core."""
    gl.set_num_threads(threads)
    call()
    with busy(others):
        calls, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < SECONDS:
            call()
            calls += 1
    return elapsed / calls


def main():
    titles = [f"{others} busy beside it" if others else f"{threads} threads" for threads, others in CROWDS]
    print(f"\n| Times as long | {' | '.join(titles)} |\n|---|{'---|' * len(CROWDS)}")
    for name in ("lenet", "mlp", "lstm"):
        call = getattr(ours, name)()
        ratios = [mean_seconds(call, *crowd) / mean_seconds(call, THREADS, 0) for crowd in CROWDS]
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
