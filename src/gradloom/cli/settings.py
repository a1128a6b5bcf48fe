"""A run's settings, and the folder that holds them with its results."""

import dataclasses
import itertools
import json
import math
import os
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from gradloom import nn, optim
from gradloom.cli.encoding import Encoding, Pipeline
from gradloom.cli.terminal import note
from gradloom.distributed import ParameterServer
from gradloom.formats.files import write_atomically
from gradloom.formats.weights import load
from gradloom.models import LeNet
from gradloom.spatial import Network
from gradloom.training import checkpoints

FORMAT_VERSION = 1
SETTINGS, METRICS, WEIGHTS = "settings.json", "metrics.json", "weights.safetensors"
CURVES, CONFUSION, PREDICTIONS = "curves.png", "confusion.png", "predictions.png"
FILES = (checkpoints.FILE_NAME, METRICS, WEIGHTS, CURVES, CONFUSION, PREDICTIONS, SETTINGS)


class Model(StrEnum):
    lenet = "lenet"
    mlp = "mlp"
    statespace = "statespace"


class Task(StrEnum):
    classes = "classes"
    numbers = "numbers"


@dataclass
class Settings:
    """The options of `gradloom train` that decide a run's results."""

    model: str
    data: str | None = None
    target: str | None = None
    task: str | None = None
    ignore: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    decimal: str | None = None
    size: int | None = None
    held_out: float = 0.2
    epochs: int | None = None
    batch_size: int = 64
    lr: float | None = None
    patience: int | None = None
    seed: int = 0
    threads: int | None = None
    cells: int = 2000
    hidden: list[int] = field(default_factory=lambda: [128, 128])
    workers: int | None = None
    sync: str | None = None
    every: str | None = None
    partition: str | None = None
    backend: str | None = None
    reduce: str | None = None
    staleness: int | None = None
    backup_workers: int | None = None
    model_averaging: bool | None = None
    address: str | None = None

    def strategy(self) -> ParameterServer | None:
        names = [field.name for field in dataclasses.fields(ParameterServer)]
        given = {name: value for name in names if (value := getattr(self, name, None)) is not None}
        if given and self.workers is None:
            raise ValueError(f"--{next(iter(given)).replace('_', '-')}: expected --workers too")
        given |= {"every": int(self.every)} if self.every and self.every.isdecimal() else {}
        return ParameterServer(**given) if given else None


def build(settings: Settings, encoding: Encoding, blank: bool = False) -> tuple[Pipeline, optim.Optimizer]:
    """A `blank` one is to have weights loaded, so it need not be wired."""
    shape, outputs = encoding.features, encoding.outputs
    network: nn.Module
    if settings.model == Model.lenet:
        if len(shape) != 3:
            raise ValueError(f"lenet expects images, got examples of shape {shape}; train mlp or statespace")
        lenet = LeNet(outputs, shape=shape)
        return Pipeline(lenet, encoding, flattens=False), lenet.optimizer(
            0.01 if settings.lr is None else settings.lr
        )
    if settings.model == Model.statespace:
        network = Network(math.prod(shape), outputs, 2 if blank else settings.cells)
    else:
        pairs = itertools.pairwise([math.prod(shape), *settings.hidden, outputs])
        network = nn.Sequential(*[layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())][:-1])
    return Pipeline(network, encoding, flattens=True), optim.Adam(
        network, 0.003 if settings.lr is None else settings.lr
    )


@dataclass
class Saved:
    settings: Settings
    encoding: Encoding
    fingerprint: str | None  # of the data


def write_json(path: Path, contents: Any) -> None:
    write_atomically(path, json.dumps(contents, indent=2).encode() + b"\n")


def save_settings(folder: Path, saved: Saved) -> None:
    write_json(folder / SETTINGS, {"version": FORMAT_VERSION, **dataclasses.asdict(saved)})


def load_settings(folder: Path) -> Saved:
    path = folder / (SETTINGS if (folder / SETTINGS).exists() else METRICS)
    if not path.is_file():
        raise FileNotFoundError(f"{folder}: holds no run; pass the --out folder of gradloom train")
    try:
        contents = json.loads(path.read_bytes())
        if path.name == METRICS:  # a run of MNIST's kind, from before runs kept their settings apart
            digits = Encoding([1, 28, 28], classes=list(map(str, range(10))))
            return Saved(Settings(Model(contents["model"]), **contents["settings"]), digits, None)
        if contents["version"] == FORMAT_VERSION:
            return Saved(
                Settings(**contents["settings"]), Encoding(**contents["encoding"]), contents["fingerprint"]
            )
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path}: is damaged ({error!r})") from None
    raise ValueError(f"{path}: has version {contents['version']}; upgrade Gradloom to read it")


def load_pipeline(folder: Path, saved: Saved) -> Pipeline:
    pipeline = build(saved.settings, saved.encoding, blank=True)[0].eval()
    if (folder / WEIGHTS).exists():
        pipeline.network.load_state_dict(load(folder / WEIGHTS))
    elif state := checkpoints.Checkpoint(folder).read():
        note(
            [
                f"The run is unfinished, so these are its weights after step {state['step']:,}; train it "
                "on with --resume"
            ]
        )
        pipeline.load_state_dict(state["model"])
    else:
        raise FileNotFoundError(
            f"{folder}: holds no weights yet; finish the run with gradloom train --resume"
        )
    return pipeline


def check_folder(folder: Path, may_hold_run: bool) -> None:
    """Find out now, and not after the training, whether the results can be kept."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: is a file; --out expects a folder")
    if not may_hold_run and any((folder / name).exists() for name in FILES):
        raise FileExistsError(
            f"{folder}: holds an earlier run; choose another --out, or pass --resume or --overwrite"
        )
    if folder.exists() and not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder}: cannot be written; choose another --out")
