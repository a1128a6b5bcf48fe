"""LeNet's examples a second with one and two workers of one thread each, and what a push costs the server."""

import functools
import subprocess
import sys
import tempfile
import time
from statistics import median

import numpy as np

from benchmarks import loopback
from benchmarks.workloads import lenet_settings, normal

BATCH, STEPS, EPOCHS, ROUNDS = 64, 15, 4, 3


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
    gl.fit(
        model,
        gl.nn.cross_entropy,
        model.optimizer(**lenet_settings(BATCH)),
        data(workers),
        epochs=EPOCHS,
        batch_size=BATCH,
        callbacks=[lambda run: ends.append(time.perf_counter())],
        strategy=gl.distributed.ParameterServer(workers, backend=backend),
        progress=False,
    )
    print(rate(ends, workers))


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


CONTENDERS = {
    "Gradloom, local": functools.partial(gradloom, "local"),
    "Gradloom, Ray": functools.partial(gradloom, "ray"),
    "PyTorch DistributedDataParallel, gloo": torch_ddp,
}


def main():
    if reason := loopback.obstacle():
        sys.exit(f"workers: left out, since Ray needs a network of loopback alone: {reason}")
    rates = {(name, workers): [] for name in CONTENDERS for workers in (1, 2)}
    for name, workers in ROUNDS * list(rates):
        command = [*loopback.PREFIX, sys.executable, "-m", "benchmarks.workers", name, str(workers)]
        rates[name, workers].append(float(subprocess.check_output(command, text=True).split()[-1]))
    print("\n| Examples a second | One worker | Two workers |\n|---|---|---|")
    for name in CONTENDERS:
        print(f"| {name} | {median(rates[name, 1]):,.0f} | {median(rates[name, 2]):,.0f} |")
    server_costs()


if __name__ == "__main__":
    CONTENDERS[sys.argv[1]](int(sys.argv[2])) if sys.argv[1:] else main()
