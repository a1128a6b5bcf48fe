"""The folder that holds a run's settings, checkpoint and results."""

import dataclasses
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradloom.cli.encoding import Encoding, Pipeline
from gradloom.cli.settings import Model, Settings, build
from gradloom.cli.terminal import note
from gradloom.formats.files import write_atomically
from gradloom.formats.weights import load
from gradloom.training import checkpoints

FORMAT_VERSION = 1
SETTINGS, METRICS, WEIGHTS = "settings.json", "metrics.json", "weights.safetensors"
CURVES, CONFUSION, PREDICTIONS = "curves.png", "confusion.png", "predictions.png"
FILES = (checkpoints.FILE_NAME, METRICS, WEIGHTS, CURVES, CONFUSION, PREDICTIONS, SETTINGS)


@dataclass
class Saved:
    settings: Settings
    encoding: Encoding
    fingerprint: str | None  # of the data


def write_json(path: Path, contents: Any) -> None:
    write_atomically(path, json.dumps(contents, indent=2).encode() + b"\n")


def save_settings(folder: Path, saved: Saved) -> None:
    write_json(folder / SETTINGS, {"version": FORMAT_VERSION, **dataclasses.asdict(saved)})


def _record(folder: Path) -> Path:
    return folder / (SETTINGS if (folder / SETTINGS).exists() else METRICS)


def _read_own(path: Path, remedy: str) -> dict[str, Any]:
    """Other programs write files of the same names."""
    try:
        contents: dict[str, Any] = json.loads(path.read_bytes())
        is_own = isinstance(contents["settings"], dict) and "model" in contents | contents["settings"]
    except (ValueError, LookupError, TypeError):
        is_own = False
    if not is_own:
        raise ValueError(f"{path}: was not written by gradloom train, or is damaged; {remedy}")
    return contents


def load_settings(folder: Path) -> Saved:
    path = _record(folder)
    remedy = "pass the --out folder of gradloom train"
    if not path.is_file():
        raise FileNotFoundError(f"{folder}: holds no run; {remedy}")
    contents = _read_own(path, remedy)
    try:
        if path.name == METRICS:  # a run with no settings.json is of MNIST's kind
            return Saved(
                Settings(Model(contents["model"]), **contents["settings"]), Encoding.of_mnist(), None
            )
        if contents["version"] == FORMAT_VERSION:
            settings = Settings(**contents["settings"])
            encoding = Encoding(**contents["encoding"])
            encoding.decimal = encoding.decimal or settings.decimal
            return Saved(settings, encoding, contents["fingerprint"])
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{path}: is damaged ({error!r})") from None
    raise ValueError(f"{path}: has version {contents['version']}; upgrade Gradloom to read it")


def _unfinished(folder: Path, saved: Saved) -> dict[str, Any] | None:
    """The checkpoint, if it has come further than the weights, as when an extended run was interrupted."""
    checkpoint = checkpoints.Checkpoint(folder)
    if not (folder / WEIGHTS).exists():
        return checkpoint.read()
    if not (checkpoint.path.exists() and (folder / METRICS).exists()):
        return None
    finished = len(_read_own(folder / METRICS, "remove it")["history"]["loss"])
    state = None if finished == saved.settings.epochs else checkpoint.read()
    return state if state and epochs_begun(state) > finished else None


def epochs_begun(state: dict[str, Any]) -> int:
    return int(state["epoch"]) + (state["place"] is not None)


def load_pipeline(folder: Path, saved: Saved) -> Pipeline:
    pipeline = build(saved.settings, saved.encoding, blank=True)[0].eval()
    if state := _unfinished(folder, saved):
        note(
            [
                f"The run is unfinished, so these are its weights after step {state['step']:,}; train it "
                "on with --resume"
            ]
        )
        pipeline.load_state_dict(state["model"])
    elif (folder / WEIGHTS).exists():
        pipeline.network.load_state_dict(load(folder / WEIGHTS))
    else:
        raise FileNotFoundError(
            f"{folder}: holds no weights yet; finish the run with gradloom train --resume"
        )
    return pipeline


def check_folder(folder: Path, may_hold_run: bool) -> None:
    """Find out now, and not after the training, whether the results can be kept."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder}: is a file; --out expects a folder")
    if _record(folder).exists():
        _read_own(_record(folder), "move it away, or choose another --out")
    if not may_hold_run and any((folder / name).exists() for name in FILES):
        raise FileExistsError(
            f"{folder}: holds an earlier run; choose another --out, or pass --resume or --overwrite"
        )
    if folder.exists() and not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder}: cannot be written; choose another --out")


@contextmanager
def starting_afresh(folder: Path) -> Iterator[None]:
    """An earlier run is set aside, and comes back if the new one ends before its first checkpoint."""
    folder.mkdir(parents=True, exist_ok=True)
    earlier = [name for name in FILES if (folder / name).exists()]
    aside = Path(tempfile.mkdtemp(prefix="replaced-", dir=folder)) if earlier else folder
    for name in earlier:
        (folder / name).rename(aside / name)
    try:
        yield
    finally:
        if not (folder / checkpoints.FILE_NAME).exists():
            (folder / SETTINGS).unlink(missing_ok=True)
            for name in earlier:
                (aside / name).replace(folder / name)
        if earlier:
            shutil.rmtree(aside)
