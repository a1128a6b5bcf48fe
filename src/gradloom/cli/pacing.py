"""How long a run is, and how its learning rate changes on the way."""

import math
from collections.abc import Sequence

from gradloom import optim
from gradloom.cli.settings import MPI, Model, RunSettings, Schedule
from gradloom.optim import groups

_USUAL_EPOCHS, _MOST_EPOCHS = 8, 100
_LEAST_STEPS = {Model.lenet: 500, Model.mlp: 500, Model.statespace: 1500}
_USUAL_PATIENCE = 10
_WARMUP = 0.05  # of the steps


def usual_epochs(settings: RunSettings, rows: int) -> int:
    ranks = (settings.workers or 1) if settings.backend == MPI else 1
    steps = math.ceil(rows / (settings.batch_size * ranks))
    return min(max(_USUAL_EPOCHS, math.ceil(_LEAST_STEPS[settings.model] / steps)), _MOST_EPOCHS)


def steps_in_epoch(settings: RunSettings, rows: int) -> int:
    """Those of the optimiser that the run saves. A parameter server's steps once on several batches."""
    server, workers = settings.server(), settings.workers or 1
    share = rows if settings.partition == "overlap" else math.ceil(rows / workers)
    batches = math.ceil(share / settings.batch_size)
    if server is None or server.model_averaging:
        return batches
    in_push = {"batch": 1, "epoch": batches}[server.every] if isinstance(server.every, str) else server.every
    pushes = math.ceil(batches / in_push)
    return pushes * workers if server.sync in ("asp", "ssp") else pushes


def rate(schedule: Schedule, lr: float, steps: int) -> float | groups.Schedule:
    """The learning rate for a run of so many steps."""
    if schedule == Schedule.constant or lr == 0:
        return lr
    rising = math.floor(_WARMUP * steps)
    falling = optim.CosineDecay(lr, steps - rising)
    return optim.Warmup(falling, rising) if rising else falling


def best_epoch_and_patience(losses: Sequence[float]) -> tuple[int, int]:
    """The epoch with the lowest loss, and a patience with which a run would have reached it."""
    best_epoch, patience = 1, _USUAL_PATIENCE
    for epoch, loss in enumerate(losses, 1):
        if loss < losses[best_epoch - 1]:
            best_epoch, patience = epoch, max(patience, epoch - best_epoch)
    return best_epoch, patience
