"""`gradloom train`."""

import json
import math
import os
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from gradloom import nn, optim, random
from gradloom.backends.cpu import get_num_threads, set_num_threads
from gradloom.datasets import load_mnist
from gradloom.formats.files import write_atomically
from gradloom.formats.weights import save
from gradloom.models import LeNet
from gradloom.spatial import Network
from gradloom.training import accuracy, fit

_METRICS_FILE, _WEIGHTS_FILE = "metrics.json", "weights.safetensors"


class Model(StrEnum):
    lenet = "lenet"
    statespace = "statespace"


def _build(
    model: Model, features: int, cells: int, lr: float | None
) -> tuple[str, nn.Module, optim.Optimizer]:
    if model is Model.lenet:
        lenet = LeNet()
        return "LeNet", lenet, lenet.optimizer(0.01 if lr is None else lr)
    network = Network(features, 10, cells)
    title = f"a state-space network of {network.hidden:,} hidden neurons"
    return title, network, optim.Adam(network, 0.003 if lr is None else lr)


def train(
    model: Annotated[Model, typer.Argument(help="The network to train.")],
    data: Annotated[
        Path | None,
        typer.Option(
            help="A folder with the four IDX files of MNIST or Fashion-MNIST, gzipped or not.",
            show_default="5,000 bundled digits",
        ),
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, help="Passes over the training images.")] = 8,
    batch_size: Annotated[int, typer.Option(min=1, help="Images in each step.")] = 64,
    lr: Annotated[
        float | None, typer.Option(min=0, help="The learning rate.", show_default="0.01; statespace 0.003")
    ] = None,
    seed: Annotated[int, typer.Option(help="Fixes the first weights, the shuffling and dropout.")] = 0,
    threads: Annotated[
        int | None, typer.Option(min=1, help="Threads to train on.", show_default="all cores")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help=f"A folder for {_METRICS_FILE} and {_WEIGHTS_FILE}.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier run in --out.")] = False,
    cells: Annotated[
        int, typer.Option(min=2, help="For statespace: cells to place, half of them neurons.")
    ] = 2000,
) -> None:
    """Train a network, and report its accuracy on held-out images."""
    if lr is not None and not math.isfinite(lr):
        raise ValueError(f"--lr: expected a finite number, got {lr}")
    if threads is not None:
        set_num_threads(threads)
    training, test = load_mnist(data)
    if out is not None:
        _prepare_folder(out, overwrite)
    if model is Model.statespace:
        training, test = ((images.reshape(len(images), -1), labels) for images, labels in (training, test))
    random.seed(seed)
    title, network, optimizer = _build(model, training[0][0].size, cells, lr)
    lr = optimizer.lr
    size = sum(parameter.size for parameter in network.parameters().values())
    threads = get_num_threads()
    print(
        f"Training {title} ({size:,} parameters) on {len(training[1]):,} images, "
        f"compiled for {threads} thread{'s' * (threads > 1)}",
        flush=True,
    )
    started = time.perf_counter()
    history = fit(
        network,
        nn.cross_entropy,
        optimizer,
        training,
        epochs=epochs,
        batch_size=batch_size,
        validation=test,
        metrics=[accuracy],
    )
    if not math.isfinite(history["val_loss"][-1]):
        raise ValueError(f"training diverged: the held-out loss is not finite; try a --lr below {lr}")
    seconds, score = time.perf_counter() - started, history["val_accuracy"][-1]
    print(f"Test accuracy: {score:.2%} on {len(test[1]):,} held-out images, after {seconds:.1f} s")
    if out is not None:
        metrics = {
            "model": model,
            "test_accuracy": round(score, 6),
            "test_loss": history["val_loss"][-1],
            "seconds": round(seconds, 2),
            "settings": {
                "epochs": epochs,
                "batch_size": batch_size,
                "lr": lr,
                "seed": seed,
                "threads": threads,
                **({"cells": cells} if model is Model.statespace else {}),
            },
            "history": history,
        }
        save(network.state_dict(), out / _WEIGHTS_FILE)
        write_atomically(out / _METRICS_FILE, json.dumps(metrics, indent=2).encode() + b"\n")
        print(f"Saved {_METRICS_FILE} and {_WEIGHTS_FILE} in {out}")


def _prepare_folder(out: Path, overwrite: bool) -> None:
    """Find out now, and not after the training, whether the results can be kept."""
    if out.exists() and not out.is_dir():
        raise NotADirectoryError(f"{out}: is a file; --out expects a folder")
    if not overwrite and any((out / name).exists() for name in (_METRICS_FILE, _WEIGHTS_FILE)):
        raise FileExistsError(f"{out}: holds an earlier run; choose another --out, or pass --overwrite")
    out.mkdir(parents=True, exist_ok=True)
    if not os.access(out, os.W_OK):
        raise PermissionError(f"{out}: cannot be written; choose another --out")
