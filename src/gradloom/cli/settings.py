"""A run's settings, and the network that they describe."""

import dataclasses
import itertools
import math
import sys
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta

from gradloom import nn, optim
from gradloom.cli.augmenting import AugmentedPipeline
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


class Schedule(StrEnum):
    constant = "constant"
    cosine = "cosine"


class Start(StrEnum):
    softplus = "softplus"
    tanh = "tanh"


@dataclass
class RunSettings:
    """The options of `gradloom train` that decide a run's results. A file of them is held to these types.

    The defaults are what a file means by leaving a setting out. A new run's are those of `new_settings`.
    """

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
    schedule: Schedule = Schedule.constant
    start: Start = Start.tanh
    augment: bool | None = False  # None until the data is known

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


def new_settings(given: dict[str, Any]) -> RunSettings:
    if given["model"] == Model.statespace:
        given = {"schedule": Schedule.cosine, "start": Start.softplus, "augment": None, **given}
    return RunSettings(**given)


def build(settings: RunSettings, encoding: Encoding, blank: bool = False) -> tuple[Pipeline, optim.Optimizer]:
    """A `blank` one is to have weights loaded, so it need not be wired."""
    shape, outputs = encoding.features, encoding.outputs
    if settings.augment and len(shape) != 3:
        raise ValueError(f"--augment: expected images, got examples of shape {shape}; leave it out")
    pipeline = AugmentedPipeline if settings.augment else Pipeline
    network: nn.Module
    if settings.model == Model.lenet:
        if len(shape) != 3:
            raise ValueError(f"lenet expects images, got examples of shape {shape}; train mlp or statespace")
        lenet = LeNet(outputs, shape=shape)
        lr = 0.01 if settings.lr is None else settings.lr
        return pipeline(lenet, encoding, flattens=False), lenet.optimizer(lr)
    if settings.model == Model.statespace:
        network = Network(
            math.prod(shape), outputs, 2 if blank else settings.cells, init=settings.start.value
        )
    else:
        pairs = itertools.pairwise([math.prod(shape), *settings.hidden, outputs])
        network = nn.Sequential(*[layer for pair in pairs for layer in (nn.Linear(*pair), nn.ReLU())][:-1])
    usual = 0.005 if (settings.model, settings.schedule) == (Model.statespace, Schedule.cosine) else 0.003
    lr = usual if settings.lr is None else settings.lr
    return pipeline(network, encoding, flattens=True), optim.Adam(network, lr)
