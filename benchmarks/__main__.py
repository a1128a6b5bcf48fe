"""Runs the workloads named on the command line, or all, and prints a table of ratios."""

import argparse
import compileall
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from statistics import median

import numpy as np

from benchmarks.workloads import ONLY_ON_REQUEST, THREADS, WORKLOADS

OURS = "gradloom"
OWN_SCRIPTS = ("crowding", "depth", "few-rows", "growth", "sizes", "tables", "torch-models", "workers")
ROUNDS = 7
STARTS = 5
HOPELESS = 3  # a peer that takes this many times as long as another gets no more rounds


def environment_for(threads):
    # The two OpenBLAS settings, where a machine sets them, hold NumPy to older kernels.
    kept = {k: v for k, v in os.environ.items() if k not in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")}
    return kept | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))


class Contender:
    """A library in a process of its own."""

    def __init__(self, name, workload, cache):
        environment = environment_for(THREADS) | {"GRADLOOM_CACHE_DIR": cache, "JAX_PLATFORMS": "cpu"}
        environment |= WORKLOADS[workload].environment
        command = [sys.executable, "-m", "benchmarks.worker", name, workload]
        self.name = name
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True
        )

    def ask(self, request):
        print(request, file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise ChildProcessError(f"{self.name} failed")
        return json.loads(answer)

    def close(self):
        self.process.communicate()


def step_times(name):
    """Median seconds by contender. They take turns, so that a drift in the machine's speed hits all alike."""
    with tempfile.TemporaryDirectory() as cache, contextlib.ExitStack() as stack:
        contenders, expected = [], None
        for who in (OURS, *WORKLOADS[name].peers):
            contender = stack.enter_context(contextlib.closing(Contender(who, name, cache)))
            try:
                results = np.array(contender.ask("check"))
            except ChildProcessError:
                if "compiled" not in who:
                    raise
                print("  torch.compile failed, perhaps for want of a C++ compiler, and is left out")
                continue
            expected = results if expected is None else expected
            tolerance = WORKLOADS[name].tolerance * np.abs(expected).max()
            np.testing.assert_allclose(results, expected, atol=tolerance, err_msg=who)
            contenders.append(contender)
        times = {contender.name: [] for contender in contenders}
        running = contenders
        for _ in range(ROUNDS):
            for contender in running:
                time.sleep(0.3)  # the last one's threads stop spinning
                times[contender.name] += contender.ask("round")
            best = min(median(times[peer.name]) for peer in contenders[1:])
            running = [c for c in running if c.name == OURS or median(times[c.name]) < HOPELESS * best]
        medians = {who: median(seconds) for who, seconds in times.items()}
        print(
            f"{name}:",
            ", ".join(f"{c.name} {c.ask('version')}: {medians[c.name] * 1e3:.3g} ms" for c in contenders),
            flush=True,
        )
        return medians


def first_step(who, workload, cache):
    """Seconds from a new process to the end of its first step, that step's loss, and the peak bytes."""
    started = time.perf_counter()
    with contextlib.closing(Contender(who, workload, cache)) as contender:
        loss = contender.ask("step")
        return time.perf_counter() - started, loss, contender.ask("peak")


def peak_bytes(who, cache):
    """Of a process that takes 100 lenet steps."""
    with contextlib.closing(Contender(who, "lenet", cache)) as contender:
        contender.ask("step")
        return contender.ask("memory")


def row(name, measured, scale, unit, target):
    ours = measured.pop(OURS)
    peer = min(measured, key=measured.get)
    ratio = measured[peer] / ours
    figures = f"{ours * scale:.3g} {unit} | {peer}, {measured[peer] * scale:.3g} {unit}"
    goal = "None" if target is None else f"{target:.2g}×{'' if ratio >= target else ', missed'}"
    return f"| {name} | {figures} | {ratio:.2f}× | {goal} |"


def start_rows(title, workload, cold_target, warm_target, memory_target=None):
    cold, warm, peer = [], [], []
    for _ in range(STARTS):
        with tempfile.TemporaryDirectory() as cache:
            steps = [first_step(who, workload, cache) for who in (OURS, OURS, "torch")]
        for times, (seconds, loss, _) in zip((cold, warm, peer), steps, strict=True):
            times.append(seconds)
            if workload != "lenet":  # whose dropout cannot agree
                np.testing.assert_allclose(loss, steps[-1][1], rtol=1e-4)
    yield row(f"{title}, cold cache", {OURS: median(cold), "torch": median(peer)}, 1, "s", cold_target)
    yield row(f"{title}, warm cache", {OURS: median(warm), "torch": median(peer)}, 1, "s", warm_target)
    if memory_target:
        yield row(f"{title}, memory", {OURS: steps[0][2], "torch": steps[2][2]}, 2**-20, "MiB", memory_target)


def memory_row():
    with tempfile.TemporaryDirectory() as cache:
        peaks = {who: peak_bytes(who, cache) for who in (OURS, "torch", "torch:channels-last")}
    return row("memory", peaks, 2**-20, "MiB", 1.5)


def attention_memory_rows():
    """Every length has as many tokens in all, so memory that is linear in the length stays the same."""
    for name in (name for name in WORKLOADS if name.startswith("attention-")):
        with tempfile.TemporaryDirectory() as cache:
            peaks = {}
            for who in (OURS, "torch"):
                with contextlib.closing(Contender(who, name, cache)) as contender:
                    contender.ask("round")
                    peaks[who] = contender.ask("peak")
        yield row(f"{name}, memory", peaks, 2**-20, "MiB", None)


def import_row():
    def seconds(module):
        script = f"import time; t = time.perf_counter(); import {module}; print(time.perf_counter() - t)"
        return float(subprocess.check_output([sys.executable, "-c", script]))

    rounds = [[seconds(who) for who in (OURS, "torch")] for _ in range(STARTS)]
    return row("import", dict(zip((OURS, "torch"), np.median(rounds, 0), strict=True)), 1, "s", 3)


def wiring_row():
    """It has no peer, so the ratio is to the minute that it may take."""
    import gradloom as gl

    gl.seed(0)
    started = time.perf_counter()
    edges = gl.spatial.Network(784, 10, cells=100_000).weight.nnz
    print(f"wiring: {edges:,} edges")
    return row("wiring", {OURS: time.perf_counter() - started, "the limit": 60}, 1, "s", 1)


def main():
    known = [*WORKLOADS, "start", "deep-start", "lengths", "import", "memory", "wiring", *OWN_SCRIPTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"any of these, or a first word: {', '.join(known)}")
    chosen = parser.parse_args().workloads or set(known) - ONLY_ON_REQUEST
    groups = {name.partition("-")[0] for name in WORKLOADS} - set(known)
    chosen = {*chosen, *(name for name in WORKLOADS if name.partition("-")[0] in groups & set(chosen))}
    if unknown := chosen - set(known) - groups:
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    if hasattr(os, "sched_setaffinity"):  # the only way to hold XLA to a number of cores
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    # As installed: pip compiles a package's bytecode, but not that of an editable one.
    compileall.compile_dir(importlib.util.find_spec(OURS).submodule_search_locations[0], quiet=1)
    rows = [
        row(name, step_times(name), 1e3, "ms", WORKLOADS[name].target) for name in WORKLOADS if name in chosen
    ]
    rows += start_rows("start", "lenet", 1, 2) if "start" in chosen else []
    rows += start_rows("deep start", "deep", 1.2, 2) if "deep-start" in chosen else []
    rows += start_rows("lengths", "all-lengths", 1.2, 1.4, 1) if "lengths" in chosen else []
    rows += attention_memory_rows() if "attention-4096" in chosen else []
    rows += [import_row()] if "import" in chosen else []
    rows += [memory_row()] if "memory" in chosen else []
    rows += [wiring_row()] if "wiring" in chosen else []
    if rows:
        print(
            "\n| Workload | Gradloom | Best peer | Ratio | Target |\n|---|---|---|---|---|", *rows, sep="\n"
        )
    for name in OWN_SCRIPTS:
        if name in chosen:
            module, threads = name.replace("-", "_"), THREADS if name in ("few-rows", "torch-models") else 1
            subprocess.run(
                [sys.executable, "-m", f"benchmarks.{module}"], env=environment_for(threads), check=True
            )


main()
