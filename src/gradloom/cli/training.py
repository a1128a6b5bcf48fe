"""`gradloom train`."""

import contextlib
import math
import time
from collections.abc import Collection, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from gradloom import random
from gradloom.backends.cpu import get_num_threads, set_num_threads
from gradloom.cli import folders, on_mpi, pacing, records
from gradloom.cli.arrays import settled_target
from gradloom.cli.augmenting import FEW_IMAGES, needs_augmenting
from gradloom.cli.changes import check_unchanged, fingerprint
from gradloom.cli.options import DecimalMark
from gradloom.cli.records import Saved
from gradloom.cli.replacing import claimed, starting_afresh
from gradloom.cli.resuming import command_to_resume, resumed
from gradloom.cli.scores import Scores, scoring
from gradloom.cli.settings import MPI, Model, Precision, RunSettings, Schedule, Start, build, new_settings
from gradloom.cli.sources import Pair, Source, source_of, training_data
from gradloom.cli.terminal import note, say
from gradloom.data import Batches, Encoding, Pipeline, Rows
from gradloom.data.targets import Task
from gradloom.data.wording import counted, listed
from gradloom.distributed.ranks import Ranks
from gradloom.formats.weights import save
from gradloom.ir.devices import CPU, as_device
from gradloom.training import Checkpoint, EarlyStopping, History, Run, fit

_OVERFITTED = 1.25  # times the best held-out loss
# The options that only some networks, or some kinds of data, have a use for.
_USED_BY: dict[str, tuple[Model | Source, ...]] = {
    "hidden": (Model.mlp,),
    "cells": (Model.statespace,),
    "start": (Model.statespace,),
    "target": (Source.table, Source.arrays),
    "verbatim": (Source.table, Source.arrays),
    "task": (Source.table, Source.arrays, Source.images),
    "size": (Source.images,),
    **dict.fromkeys(("ignore", "text", "decimal", "header"), (Source.table,)),
}


def _option(panel: str, help: str, default: Any = False, **limits: Any) -> Any:
    return Option(help=help, show_default=default, rich_help_panel=panel, **limits)


def train(
    model: Annotated[Model, Argument(help="The network: lenet is for images, and the others take anything.")],
    data: Annotated[
        Path | None,
        _option(
            "Data",
            "A CSV or TSV table, an .npy or .npz file, a folder of MNIST's IDX files, or one with a "
            "folder of images for each class.",
            "5,000 bundled digits",
        ),
    ] = None,
    epochs: Annotated[
        int | None, _option("Training", "Passes over the data.", "8, or more for little data", min=1)
    ] = None,
    batch_size: Annotated[int | None, _option("Training", "Examples in each step.", "64", min=1)] = None,
    lr: Annotated[
        float | None,
        _option(
            "Training", "The learning rate, at its peak.", "lenet 0.01, mlp 0.003, statespace 0.005", min=0
        ),
    ] = None,
    seed: Annotated[
        int | None, _option("Training", "Fixes the split, the first weights and all draws.", "0")
    ] = None,
    threads: Annotated[int | None, _option("Training", "Threads to train on.", "all cores", min=1)] = None,
    out: Annotated[
        Path | None, _option("Run", "A folder for the model, its scores and its checkpoint.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an earlier run in --out.", rich_help_panel="Run")
    ] = False,
    cells: Annotated[
        int | None, _option("Network", "For statespace: cells to place, half of them neurons.", "2000", min=2)
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Go on with the run in --out, as it was set.", rich_help_panel="Run")
    ] = False,
    target: Annotated[
        str | None, _option("Data", "The column or array to predict, or a file of targets.", metavar="NAME")
    ] = None,
    task: Annotated[
        Task | None, _option("Data", "What the targets are.", "classes for text or up to 20 whole numbers")
    ] = None,
    ignore: Annotated[
        list[str] | None, _option("Data", "A column to leave out. Repeatable.", metavar="COLUMN")
    ] = None,
    text: Annotated[
        list[str] | None, _option("Data", "A column to read as categories. Repeatable.", metavar="COLUMN")
    ] = None,
    decimal: DecimalMark = None,
    size: Annotated[
        int | None, _option("Data", "The side to resize image files to.", "their own if small, or 32", min=4)
    ] = None,
    held_out: Annotated[
        float | None, _option("Data", "The share to test on, if the data has no test part.", "0.2")
    ] = None,
    patience: Annotated[
        int | None,
        _option(
            "Training",
            "Stop after this many epochs without a better held-out loss, and keep the best.",
            min=1,
        ),
    ] = None,
    hidden: Annotated[
        list[int] | None, _option("Network", "For mlp: a layer's width. Repeatable.", "128 twice", min=1)
    ] = None,
    workers: Annotated[
        int | None, _option("Workers", "Train with a parameter server and this many workers.", min=1)
    ] = None,
    sync: Annotated[str | None, _option("Workers", "When it steps: bsp, asp, ssp or backup.", "bsp")] = None,
    every: Annotated[
        str | None, _option("Workers", "When a worker pushes: batch, epoch or a count of batches.", "batch")
    ] = None,
    partition: Annotated[
        str | None, _option("Workers", "contiguous, round_robin, random or overlap.", "random")
    ] = None,
    backend: Annotated[
        str | None,
        _option("Workers", "local, for threads; ray; or mpi, for an all-reduce under mpiexec.", "local"),
    ] = None,
    reduce: Annotated[str | None, _option("Workers", "How pushes combine: mean or sum.", "mean")] = None,
    staleness: Annotated[
        int | None, _option("Workers", "For ssp: the pushes that one may be ahead.", "2")
    ] = None,
    backup_workers: Annotated[
        int | None, _option("Workers", "For backup: the workers not waited for.", "1")
    ] = None,
    model_averaging: Annotated[
        bool | None, Option("--model-averaging", help="Push whole models.", rich_help_panel="Workers")
    ] = None,
    address: Annotated[str | None, _option("Workers", "For ray: the cluster to join.", "a local one")] = None,
    device: Annotated[str | None, _option("Training", "cpu, or cuda for an NVIDIA GPU.", "cpu")] = None,
    verbatim: Annotated[
        list[str] | None,
        _option(
            "Data", "A text column in which case matters, and NA is a label. Repeatable.", metavar="COLUMN"
        ),
    ] = None,
    header: Annotated[
        bool | None,
        Option(
            "--header/--no-header",
            help="Whether a row of the table names its columns. Without one, they are called 1, 2 and so on.",
            show_default=False,
            rich_help_panel="Data",
        ),
    ] = None,
    precision: Annotated[
        Precision | None, _option("Training", "That of products. Weights stay float32.", "float32")
    ] = None,
    push_precision: Annotated[
        Precision | None, _option("Workers", "That of gradients on their way to the server.", "float32")
    ] = None,
    schedule: Annotated[
        Schedule | None,
        _option(
            "Training", "With cosine, the rate rises briefly and falls to 0.", "constant; statespace cosine"
        ),
    ] = None,
    start: Annotated[
        Start | None, _option("Network", "For statespace: the neurons' first activation.", "softplus")
    ] = None,
    augment: Annotated[
        bool | None,
        Option(
            "--augment/--no-augment",
            show_default="for statespace on few images",
            help="Shift, turn and zoom each training image a little.",
            rich_help_panel="Training",
        ),
    ] = None,
) -> None:
    """Train a network, and report how it does on held-out examples."""
    given = {
        name: x for name, x in locals().items() if name in RunSettings.__dataclass_fields__ and x is not None
    }
    out = out and out.expanduser()
    ranks = on_mpi.ranks_for(backend, out if resume else None)
    if ranks is not None and ranks.rank > 0:
        with on_mpi.following(ranks):
            _follow(ranks)
        return
    with ranks.together() if ranks else contextlib.nullcontext():
        _lead(_checked(given), out, resume, overwrite, ranks)


def _checked(given: dict[str, Any]) -> dict[str, Any]:
    """The options, with their paths settled."""
    lr, held_out, target = given.get("lr"), given.get("held_out"), given.get("target")
    if lr is not None and not math.isfinite(lr):
        raise ValueError(f"--lr: expected a finite number, got {lr}")
    if held_out is not None and not 0 < held_out < 1:
        raise ValueError(f"--held-out: expected a fraction between 0 and 1, got {held_out}")
    settled = dict(given)
    if "data" in given:
        path = given["data"].expanduser().absolute()
        settled["data"] = str(path)
        if target and source_of(path) is Source.arrays:
            settled["target"] = settled_target(path, target)
    return settled


def _lead(
    given: dict[str, Any], out: Path | None, resume: bool, overwrite: bool, ranks: Ranks | None
) -> None:
    if resume and (out is None or overwrite):
        raise ValueError("--resume: expected the run's folder as --out, and no --overwrite")
    with contextlib.ExitStack() as held:
        earlier, is_claimed = None, False
        if out is not None:
            if is_claimed := out.is_dir():
                held.enter_context(claimed(out))
            earlier = _earlier_run(out, resume, overwrite)
        settings = resumed(out, earlier.settings, given) if out and earlier else new_settings(given)
        _note_unused(settings, given)
        if settings.backend == MPI:
            _count_ranks(settings, ranks)
        if ranks is not None:
            ranks.from_first((settings, earlier))
        saved, training, test = _prepared(settings, earlier)
        if ranks is not None:
            ranks.from_first(saved.fingerprint)
        if out is not None and not is_claimed:  # made only now, so that a mistake leaves no folder behind
            held.enter_context(claimed(out))
            folders.check_folder(out, may_hold_run=overwrite)
        try:
            _run(saved, training, test, out, is_new=earlier is None)
        except FloatingPointError as error:
            raise ValueError(f"{str(error).partition(';')[0]}; try a lower --lr") from None


def _follow(ranks: Ranks) -> None:
    """Read the data and train, with rank 0's settings."""
    settings, earlier = ranks.from_first(None)
    saved, training, test = _prepared(settings, earlier)
    if ranks.from_first(None) != saved.fingerprint:
        raise ValueError(f"{settings.data}: is not what rank 0 has read; give every machine the same data")
    _Training(saved, training, test).fit(None)


def _count_ranks(settings: RunSettings, ranks: Ranks | None) -> None:
    if ranks is None:  # its settings were set aside when `ranks_for` looked
        raise ValueError("--resume: the run is on MPI; pass --backend mpi")
    if settings.workers not in (None, ranks.count):
        raise ValueError(
            f"--backend mpi: the run has {counted(settings.workers or 0, 'rank')}, but MPI has started "
            f"{ranks.count}; start it with mpiexec -n {settings.workers}"
        )
    settings.workers = ranks.count


def _earlier_run(out: Path, resume: bool, overwrite: bool) -> Saved | None:
    """The one to go on with."""
    earlier = records.load_settings(out) if resume and (out / records.SETTINGS).exists() else None
    folders.check_folder(out, may_hold_run=overwrite or earlier is not None)
    if earlier and (out / folders.WEIGHTS).exists() and not Checkpoint(out).path.exists():
        raise FileNotFoundError(f"{Checkpoint(out).path}: is missing, so the run cannot go on")
    if resume and not earlier:
        note([f"{out} holds no run to resume, so a new one starts"])
    return earlier


def _note_unused(settings: RunSettings, given: Collection[str]) -> None:
    own = {settings.model, source_of(Path(settings.data) if settings.data else None)}
    note(
        f"--{name} has no effect here; it is for {' or '.join(users)}"
        for name, users in _USED_BY.items()
        if name in given and own.isdisjoint(users)
    )


def _check_held_out_loss(run: Run) -> None:
    if not math.isfinite(run.scores["val_loss"]):
        raise FloatingPointError("training diverged: the held-out loss is not finite")


@contextlib.contextmanager
def _kept_in(out: Path, saved: Saved, is_new: bool) -> Iterator[None]:
    with starting_afresh(out) if is_new else contextlib.nullcontext():
        records.save_settings(out, saved)
        try:
            yield
        except KeyboardInterrupt:
            if Checkpoint(out).path.exists():
                note([f"To go on: {command_to_resume(saved.settings, out)}"])
            raise


def _prepared(settings: RunSettings, earlier: Saved | None) -> tuple[Saved, Pair, Pair]:
    """The run's record, and its parts to train and to test on. Bad options are refused before the data."""
    as_device(settings.device)
    set_num_threads(settings.threads or get_num_threads())
    if settings.workers and settings.backend != MPI:  # a file's rows may be sorted by class
        settings.partition = settings.partition or "random"
    settings.server()
    encoding, training, test = training_data(settings, earlier.encoding if earlier else None)
    saved = Saved(settings, encoding, fingerprint(training, test))
    if earlier:
        check_unchanged(saved, earlier, "restore it, or start another run")
        saved.encoding = earlier.encoding
    return saved, training, test


class _Training:
    """The network and its training. It settles the settings that were left to their defaults."""

    def __init__(self, saved: Saved, training: Pair, test: Pair) -> None:
        self._settings = settings = saved.settings
        rows = len(training[1])
        settings.epochs = self.epochs = settings.epochs or pacing.usual_epochs(settings, rows)
        steps = self.epochs * pacing.steps_in_epoch(settings, rows)
        if settings.augment is None:
            settings.augment = needs_augmenting(saved.encoding, rows, steps)
            if settings.augment:
                note([f"With under {FEW_IMAGES:,} images, --augment is on; --no-augment turns it off"])
        random.seed(settings.seed)
        self.pipeline, self._optimizer = build(settings, saved.encoding)
        self.pipeline.to_device(settings.device)
        prefetch = 2 if isinstance(training[0], Rows) else 0
        self._batches = Batches(training, settings.batch_size, shuffle=True, prefetch=prefetch)
        self._test = test
        settings.lr, settings.threads = self._optimizer.lr, settings.threads or get_num_threads()
        self._optimizer.lr = pacing.rate(settings.schedule, self._optimizer.lr, steps)
        self.stopping = EarlyStopping(patience=settings.patience or 0, restore_best_weights=True)

    def fit(self, out: Path | None) -> History:
        settings = self._settings
        return fit(
            self.pipeline,
            optimizer=self._optimizer,
            data=self._batches,
            **scoring(self.pipeline),
            epochs=self.epochs,
            batch_size=settings.batch_size,
            validation=self._test,
            callbacks=[_check_held_out_loss, self.stopping] if settings.patience else [_check_held_out_loss],
            strategy=settings.strategy(),
            precision=settings.precision,
            checkpoint=out and Checkpoint(out),
        )


def _announce(settings: RunSettings, pipeline: Pipeline) -> None:
    size = sum(parameter.size for parameter in pipeline.parameters().values())
    if settings.workers:
        where = f" on {counted(settings.workers, 'rank' if settings.backend == MPI else 'worker')}"
    elif as_device(settings.device) == CPU:
        where = f", compiled for {counted(get_num_threads(), 'thread')}"
    else:
        where = ", compiled for the GPU"
    say(f"Training {settings.model} ({size:,} parameters){where}")


def _run(saved: Saved, training: Pair, test: Pair, out: Path | None, is_new: bool) -> None:
    _describe(saved.encoding, training, test)
    job = _Training(saved, training, test)
    settings, pipeline, stopping = saved.settings, job.pipeline, job.stopping
    _announce(settings, pipeline)
    started = time.perf_counter()
    with _kept_in(out, saved, is_new) if out else contextlib.nullcontext():
        history = job.fit(out)
    scores, seconds = Scores(pipeline, saved.encoding, test), time.perf_counter() - started
    if (done := len(history["loss"])) < job.epochs:
        say(f"Stopped early, after epoch {done}; with a larger --patience, it would go on")
    if stopping.best_epoch:
        since = "" if stopping.best <= min(history["val_loss"]) else " since --patience was given"
        say(f"Kept the weights of epoch {stopping.best_epoch}, whose held-out loss was lowest{since}")
    elif history["val_loss"][-1] > _OVERFITTED * min(history["val_loss"]):
        epoch, patience = pacing.best_epoch_and_patience(history["val_loss"])
        advice = f"--patience {patience} would keep that model"
        note([f"The held-out loss was lowest after epoch {epoch}; {advice}"])
    say(f"Test {scores} on {counted(len(test[1]), 'held-out example')}, after {seconds:.1f} s")
    if out is None:
        note(["Nothing was saved; pass --out FOLDER to keep the model"])
    else:
        save(pipeline.network.state_dict(), out / folders.WEIGHTS)
        _save_results(out, settings, scores, history, seconds)


def _describe(encoding: Encoding, training: Pair, test: Pair) -> None:
    say(f"Data:    {counted(len(training[1]), 'example')} to train on, and {len(test[1]):,} held out")
    if encoding.columns:
        names = [
            f"{name} ({counted(len(own), 'text')})" if own else name for name, own in encoding.columns.items()
        ]
        say(f"Inputs:  {listed(names, 16)}")
    else:
        say(f"Inputs:  {'×'.join(map(str, encoding.shape))} {'numbers' if encoding.mean else 'pixels'}")
    if encoding.classes:
        say(f"Predict: {encoding.target}, one of {len(encoding.classes):,}: {listed(encoding.classes, 10)}")
    else:
        say(f"Predict: {encoding.target}, {counted(encoding.outputs, 'number')}")


def _save_results(out: Path, settings: RunSettings, scores: Scores, history: History, seconds: float) -> None:
    shown = ["epochs", "batch_size", "lr", "seed", "threads", "schedule", "augment"]
    if settings.model == Model.statespace:
        shown += ["cells", "start"]
    metrics = {
        "model": settings.model,
        **{f"test_{name}": score for name, score in scores.figures.items()},
        "seconds": round(seconds, 2),
        "settings": {name: getattr(settings, name) for name in shown},
        "history": history,
        "weights_checksum": folders.checksum(out / folders.WEIGHTS),
    }
    records.write_json(out / records.METRICS, metrics)
    if find_spec("matplotlib"):
        history.plot(out / folders.CURVES)
        scores.draw(out)
    else:
        note(["For learning curves and other pictures: pip install 'gradloom[plot]'"])
    say(f"Saved in {out}: {', '.join(name for name in folders.FILES[::-1] if (out / name).exists())}")
