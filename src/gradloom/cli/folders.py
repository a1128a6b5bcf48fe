"""The folder that holds a run's settings, checkpoint and results."""

import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from gradloom import nn
from gradloom.cli.records import METRICS, SETTINGS, Results, Saved, load_results, read_own, record_in
from gradloom.cli.settings import build
from gradloom.cli.terminal import note
from gradloom.data import Pipeline
from gradloom.formats.weights import load
from gradloom.training import checkpoints

WEIGHTS = "weights.safetensors"
CURVES, CONFUSION, PREDICTIONS = "curves.png", "confusion.png", "predictions.png"
FILES = (checkpoints.FILE_NAME, METRICS, WEIGHTS, CURVES, CONFUSION, PREDICTIONS, SETTINGS)


class TrainingState(msgspec.Struct):
    """The part of a checkpoint that commands read."""

    model: dict[str, Any]
    epoch: int
    step: int
    stopped: bool
    place: Any

    @property
    def epochs_begun(self) -> int:
        return self.epoch if self.place is None else self.epoch + 1


def read_checkpoint(folder: Path) -> TrainingState | None:
    try:
        return msgspec.convert(checkpoints.Checkpoint(folder).read(), TrainingState | None)
    except msgspec.ValidationError as error:
        raise ValueError(f"{folder / checkpoints.FILE_NAME}: is damaged ({error}); restore it") from None


def checksum(path: Path) -> str:
    return f"{zlib.crc32(path.read_bytes()):08x}"


def _unfinished(folder: Path, saved: Saved, results: Results) -> TrainingState | None:
    """The checkpoint, if it has come further than the weights, as when an extended run was interrupted."""
    if not (folder / WEIGHTS).exists():
        return read_checkpoint(folder)
    if results.history is None or len(results.history.loss) == saved.settings.epochs:
        return None
    state = read_checkpoint(folder)
    return state if state and state.epochs_begun > len(results.history.loss) else None


def load_pipeline(folder: Path, saved: Saved) -> Pipeline:
    try:
        pipeline = build(saved.settings, saved.encoding, blank=True)[0].eval()
    except ValueError as error:
        raise ValueError(f"{record_in(folder)}: describes no network ({error})") from None
    results, weights = load_results(folder), folder / WEIGHTS
    if state := _unfinished(folder, saved, results):
        note(
            [
                f"The run is unfinished, so these are its weights after step {state.step:,}; train it "
                "on with --resume"
            ]
        )
        _load_into(pipeline, state.model, folder / checkpoints.FILE_NAME)
    elif weights.exists():
        _load_into(pipeline.network, load(weights), weights)
        if results.weights_checksum not in (None, checksum(weights)):
            note([f"{weights} is not the file that this run saved, so its classes and scaling may not fit"])
    else:
        raise FileNotFoundError(
            f"{folder}: holds no weights yet; finish the run with gradloom train --resume"
        )
    return pipeline


def _load_into(module: nn.Module, state: Mapping[str, Any], path: Path) -> None:
    try:
        module.load_state_dict(state)
    except (ValueError, TypeError, LookupError) as error:
        reason = str(error).removeprefix("load_state_dict: ").partition("; ")[0]
        raise ValueError(
            f"{path}: does not fit the network that {record_in(path.parent)} describes ({reason}); if they "
            "are of different runs, put this run's own file back"
        ) from None


def check_folder(folder: Path, may_hold_run: bool) -> None:
    """Find out now, and not after the training, whether the results can be kept."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: is a file; --out expects a folder")
    if record_in(folder).exists():
        read_own(record_in(folder), "move it away, or choose another --out")
    if not may_hold_run and any((folder / name).exists() for name in FILES):
        raise FileExistsError(
            f"{folder}: holds an earlier run; choose another --out, or pass --resume or --overwrite"
        )
