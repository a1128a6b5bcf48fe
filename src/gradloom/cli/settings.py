"""A run's settings, and the network that they describe."""

import dataclasses
import itertools
import math
import sys
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

from msgspec import Meta

from gradloom import nn, optim
from gradloom.data import Encoding, Pipeline
from gradloom.data.targets import Task
from gradloom.distributed import AllReduce, ParameterServer
from gradloom.models import LeNet
from gradloom.spatial import Network

Count = Annotated[int, Meta(ge=1)]

MPI = "mpi"
_BACKENDS = ("local", "ray", MPI)


class Model(StrEnum):
    lenet = "lenet"
    mlp = "mlp"
    statespace = "statespace"


class Precision(StrEnum):
    float32 = "float32"
    bfloat16 = "bfloat16"


@dataclass
class RunSettings:
    """The options of `gradloom train` that decide a run's results. A file of them is held to these types."""

    model: Model
    data: str | None = None
    target: str | None = None
    task: Task | None = None
    ignore: list[str] = field(default_factory=list)
    text: list[str] = field(default_factory=list)
    decimal: str | None = None
    size: Count | None = None
    held_out: Annotated[float, Meta(gt=0, lt=1)] = 0.2
    epochs: Count | None = None
    batch_size: Count = 64
    lr: Annotated[float, Meta(ge=0, le=sys.float_info.max)] | None = None
    patience: Count | None = None
    seed: int = 0
    threads: Count | None = None
    device: str = "cpu"
    cells: Annotated[int, Meta(ge=2)] = 2000
    hidden: list[Count] = field(default_factory=lambda: [128, 128])
    workers: Count | None = None
    sync: str | None = None
    every: str | None = None
    partition: str | None = None
    backend: str | None = None
    reduce: str | None = None
    staleness: int | None = None
    backup_workers: int | None = None
    model_averaging: bool | None = None
    address: str | None = None
    verbatim: list[str] = field(default_factory=list)
    header: bool | None = None
    precision: Precision = Precision.float32
    push_precision: Precision | None = None

    def strategy(self) -> AllReduce | ParameterServer | None:
        return AllReduce() if self.backend == MPI else self.server()

    def server(self) -> ParameterServer | None:
        """The parameter server, if there is one. This checks the workers' options, and starts nothing."""
        if self.backend not in (None, *_BACKENDS):
            raise ValueError(f"--backend: expected a backend among {_BACKENDS}, got {self.backend!r}")
        names = [field.name for field in dataclasses.fields(ParameterServer)]
        given = {name: value for name in names if (value := getattr(self, name, None)) is not None}
        if self.backend == MPI:
            if unused := [name for name in given if name not in ("workers", "backend")]:
                option = unused[0].replace("_", "-")
                raise ValueError(f"--{option}: is for a parameter server; leave it out with --backend mpi")
            return None
        if given and self.workers is None:
            raise ValueError(f"--{next(iter(given)).replace('_', '-')}: expected --workers too")
        if self.every and self.every.isdecimal():
            given["every"] = int(self.every)
        return ParameterServer(**given) if given else None


def build(settings: RunSettings, encoding: Encoding, blank: bool = False) -> tuple[Pipeline, optim.Optimizer]:
    """A `blank` one is to have weights loaded, so it need not be wired."""
    shape, outputs = encoding.features, encoding.outputs
    network: nn.Module
    if settings.model == Model.lenet:
        if len(shape) != 3:
            raise ValueError(f"lenet expects images, got examples of shape {shape}; train mlp or statespace")
        lenet = LeNet(outputs, shape=shape)
        lr = 0.01 if settings.lr is None else settings.lr
        return Pipeline(lenet, encoding, flattens=False), lenet.optimizer(lr)
    if settings.model == Model.statespace:
        network = Network(math.prod(shape), outputs, 2 if blank else settings.cells)
    else:
        pairs = itertools.pairwise([math.prod(shape), *settings.hidden, outputs])
        network = nn.Sequential(*[layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())][:-1])
    lr = 0.003 if settings.lr is None else settings.lr
    return Pipeline(network, encoding, flattens=True), optim.Adam(network, lr)
