"""LeNet on workers of one thread each.

It gives the examples a second with one and two, the time of a round on MPI, and what a push costs the server.
"""

import functools
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import loopback
from benchmarks.workloads import lenet_settings, normal

BATCH, STEPS, EPOCHS, ROUNDS = 64, 15, 4, 3
MEASURED_RANKS, CALCULATED_MACHINES = (2, 4, 8), (2, 4, 8, 16, 32, 64, 128, 256)
NETWORKS = {"10 Gbit/s": (10e9 / 8, 50e-6), "100 Gbit/s": (100e9 / 8, 5e-6)}  # bytes a second, and latency
SMALL_COLLECTIVES = 4  # in a step: two meetings, each of the lengths and then the messages


def data(workers):
    rows = workers * BATCH * STEPS
    return normal(rows, 1, 28, 28), np.random.default_rng(0).integers(10, size=rows)


def rate(ends, workers):
    """From the ends of the epochs. The first, which starts processes and compiles, does not count."""
    return workers * BATCH * STEPS / median(np.diff(ends))


def gradloom(backend, workers):
    import gradloom as gl

    gl.set_num_threads(workers)
    model, ends = gl.models.LeNet(), []
    if backend == "mpi":
        strategy = gl.distributed.AllReduce()
        gl.set_num_threads(1)
    else:
        strategy = gl.distributed.ParameterServer(workers, backend=backend)
    gl.fit(
        model,
        gl.nn.cross_entropy,
        model.optimizer(**lenet_settings(BATCH)),
        data(workers),
        epochs=EPOCHS,
        batch_size=BATCH,
        callbacks=[lambda run: ends.append(time.perf_counter())],
        strategy=strategy,
        progress=False,
    )
    if backend != "mpi" or strategy.rank == 0:
        print(rate(ends, workers))


def mpi_round(workers):
    """The median seconds of a step whose gradients are ready: the meetings, the sum and the update."""
    import gradloom as gl
    from gradloom.distributed.flat import FlatGradients

    gl.set_num_threads(1)
    FlatGradients.compute = lambda self, batch: {"loss": 0.0}
    strategy, model, ends = gl.distributed.AllReduce(), gl.models.LeNet(), []

    class Clock(gl.Callback):
        def on_step(self, run):
            ends.append(time.perf_counter())

    rows = np.zeros(workers * STEPS * EPOCHS)
    options = {"batch_size": 1, "callbacks": [Clock()], "strategy": strategy, "progress": False}
    gl.fit(model, gl.nn.cross_entropy, model.optimizer(**lenet_settings(BATCH)), (rows, rows), **options)
    if strategy.rank == 0:
        print(median(np.diff(ends)))


def calculated_step(machines, alone, shared_round, size, network):
    """Seconds with one rank on each machine.

    To a step `alone` it adds what a second rank adds to a round through shared memory, and the network's
    part of a reduce-scatter and an all-gather: log2(n) messages each, which carry (n - 1) / n of the bytes.
    """
    bandwidth, latency = network
    part = 2 * (machines - 1) / machines
    messages = (2 + SMALL_COLLECTIVES) * math.ceil(math.log2(machines))
    return alone + part * (shared_round + size / bandwidth) + messages * latency


def rounds_on_mpi(alone):
    """`alone` is one rank's seconds for a whole step."""
    import gradloom as gl

    rounds = {n: median(measure("round on MPI", n) for _ in range(ROUNDS)) for n in (1, *MEASURED_RANKS)}
    size = sum(np.asarray(x).nbytes for x in gl.models.LeNet().parameters().values())
    cores = len(os.sched_getaffinity(0))
    print(f"\n| Ranks on {cores} cores | A round of {size / 1e6:.2f} MB, with the update |\n|---|---|")
    for ranks, seconds in rounds.items():
        print(f"| {ranks} | {seconds * 1e3:.1f} ms{', taking turns on the cores' if ranks > cores else ''} |")
    print(f"\nCalculated, not measured, from a step of {alone * 1e3:.1f} ms and the rounds of 1 and 2 ranks:")
    print(f"\n| Machines | {' | '.join(f'Examples a second at {name}' for name in NETWORKS)} |")
    print("|---" * (1 + len(NETWORKS)) + "|")
    for machines in CALCULATED_MACHINES:
        steps = [
            calculated_step(machines, alone, max(rounds[2] - rounds[1], 0), size, network)
            for network in NETWORKS.values()
        ]
        figures = [f"{machines * BATCH / step:,.0f} ({alone / step:.0%} of linear)" for step in steps]
        print(f"| {machines} | {' | '.join(figures)} |")


def _torch_process(rank, workers, folder):
    import torch
    from torch import distributed, nn

    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=workers)
    stages = [
        layer
        for sizes in ((1, 32), (32, 64))
        for layer in (nn.Conv2d(*sizes, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2))
    ]
    head = nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Dropout(), nn.Linear(512, 10)
    network = nn.Sequential(*stages, *head).to(memory_format=torch.channels_last)
    model = nn.parallel.DistributedDataParallel(network, gradient_as_bucket_view=True, static_graph=True)
    optimizer, ends = (
        torch.optim.SGD(model.parameters(), **lenet_settings(BATCH), nesterov=True, fused=True),
        [],
    )
    images, labels = (torch.tensor(x[rank::workers]) for x in data(workers))
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[rows]), labels[rows]).backward()
            optimizer.step()
        ends.append(time.perf_counter())
    distributed.destroy_process_group()
    if rank == 0:
        print(rate(ends, workers))


def torch_ddp(workers):
    import torch

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_torch_process, (workers, folder), workers)


def server_costs():
    """The server's own seconds for one push that it applies alone, and the bytes in and out."""
    import pickle

    import gradloom as gl
    from gradloom.distributed.protocol import Position, Push
    from gradloom.distributed.replicas import ModuleReplica
    from gradloom.distributed.server import RunPlan, Server, Work
    from gradloom.training.scoring import Means, scorer

    gl.set_num_threads(1)
    model = gl.models.LeNet()
    replica = ModuleReplica(model, model.optimizer(), scorer(gl.nn.cross_entropy, None, ()))
    plan = RunPlan(1, "asp", 1, sums=False, averages_models=False, staleness=0, backups=0, epochs=1, seed=0)
    server, batch = (
        Server(plan, replica, None, {"step": 0, "epoch": 0}, None),
        tuple(x[:BATCH] for x in data(1)),
    )
    work, computing, serving = None, [], []
    for step in range(STEPS):
        started = time.perf_counter()
        work = Work(replica.gradients(batch)[1], {}, Means({}, BATCH, BATCH))
        computing.append((between := time.perf_counter()) - started)
        order = server.push(Push(0, Position(0, step), 1, step, work))
        serving.append(time.perf_counter() - between)
    sizes = [f"{len(pickle.dumps(message)) / 1e6:.2f} MB" for message in (work, order)]
    print(f"\nA push is {sizes[0]} and its answer {sizes[1]}. ", end="")
    print(
        f"A worker computes it in {median(computing) * 1e3:.1f} ms, and the server applies it in "
        f"{median(serving) * 1e3:.1f} ms."
    )


PEER = "PyTorch DistributedDataParallel, gloo"
CONTENDERS = {
    "Gradloom, local": functools.partial(gradloom, "local"),
    "Gradloom, Ray": functools.partial(gradloom, "ray"),
    "Gradloom, MPI": functools.partial(gradloom, "mpi"),
    PEER: torch_ddp,
}
JOBS = CONTENDERS | {"round on MPI": mpi_round}
TARGETS = {"MPI": 1.2, "Ray": 1}


def mpiexec():
    """The extra's own, or else the system's."""
    return shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")


def measure(name, workers):
    launcher = [mpiexec(), "-n", str(workers)] if name.endswith("MPI") else []
    command = [*loopback.PREFIX, *launcher, sys.executable, "-m", "benchmarks.workers", name, str(workers)]
    return float(subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True).split()[-1])


def main():
    if reason := loopback.obstacle():
        sys.exit(f"workers: left out, since Ray and MPI need a network of loopback alone: {reason}")
    if mpiexec() is None:
        sys.exit("workers: found no mpiexec; install the mpi extra")
    runs = {(name, workers): [] for name in CONTENDERS for workers in (1, 2)}
    for name, workers in ROUNDS * list(runs):
        runs[name, workers].append(measure(name, workers))
    rates = {key: median(found) for key, found in runs.items()}
    print("\n| Examples a second | One worker | Two workers |\n|---|---|---|")
    for name in CONTENDERS:
        print(f"| {name} | {rates[name, 1]:,.0f} | {rates[name, 2]:,.0f} |")
    print("\n| Workload | Gradloom | Best peer | Ratio | Target |\n|---|---|---|---|---|")
    for backend, target in TARGETS.items():
        ours, peer = (2 * BATCH / rates[name, 2] for name in (f"Gradloom, {backend}", PEER))
        figures = f"{ours * 1e3:.3g} ms | DistributedDataParallel, {peer * 1e3:.3g} ms | {peer / ours:.2f}×"
        print(
            f"| workers, {backend} | {figures} | {target:g}×{'' if peer / ours >= target else ', missed'} |"
        )
    rounds_on_mpi(BATCH / rates["Gradloom, MPI", 1])
    server_costs()


if __name__ == "__main__":
    JOBS[sys.argv[1]](int(sys.argv[2])) if sys.argv[1:] else main()
