"""What `--resume` may change in a run."""

import dataclasses
import os
import shlex
import subprocess
from pathlib import Path
from typing import Any

from gradloom.cli.folders import TrainingState, read_checkpoint
from gradloom.cli.settings import MPI, RunSettings
from gradloom.cli.terminal import note

# The data may move, since its contents are checked.
_FREE = ("epochs", "patience", "threads", "device", "backend", "address", "data")


def resumed(folder: Path, earlier: RunSettings, given: dict[str, Any]) -> RunSettings:
    for name, value in given.items():
        own = getattr(earlier, name)
        is_free = name in _FREE and not (name == "backend" and MPI in (own, value))
        if not is_free and value != own:
            raise ValueError(
                f"--resume: the run has {name.replace('_', '-')} {_shown(own)}, not {_shown(value)}; leave "
                "that out, or start another run"
            )
    settings = dataclasses.replace(earlier, **given)
    is_changed = settings.epochs != earlier.epochs or settings.patience != earlier.patience
    if is_changed and (state := read_checkpoint(folder)):
        _check_length(settings, earlier, state)
    return settings


def _shown(setting: Any) -> str:
    if isinstance(setting, bool):
        return "on" if setting else "off"
    values = setting if isinstance(setting, list) else [setting]
    return " and ".join(str(value) for value in values if value is not None) or "unset"


def _check_length(settings: RunSettings, earlier: RunSettings, state: TrainingState) -> None:
    begun = state.epochs_begun
    if settings.epochs is not None and settings.epochs < begun:
        raise ValueError(
            f"--resume: the run has reached epoch {begun}, so --epochs cannot be {settings.epochs}; raise "
            "it, or start another run"
        )
    if state.stopped and (settings.patience or 0) <= (earlier.patience or 0):
        raise ValueError(
            f"--resume: the run stopped early, after epoch {begun}, with --patience {earlier.patience}; "
            "pass a larger --patience to go on"
        )
    if settings.patience and not earlier.patience:
        note([f"--patience counts only the epochs after {state.epoch}, since no earlier weights were kept"])


def command_to_resume(settings: RunSettings, folder: Path) -> str:
    words = ["gradloom", "train", settings.model, "--out", str(folder), "--resume"]
    if settings.backend == MPI:
        words = ["mpiexec", "-n", str(settings.workers), *words, "--backend", MPI]
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)
