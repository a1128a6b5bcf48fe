"""The file from which a run goes on. docs/training.md specifies its contents."""

import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.tensor import Tensor
from gradloom.formats.files import remove_partials
from gradloom.formats.weights import load, save
from gradloom.training.divergence import diverged

FORMAT_VERSION = 1
FILE_NAME = "checkpoint.safetensors"
_VERSION_KEY = "checkpoint_version"


class Checkpoint:
    """Where to keep a run, and how often: after each epoch, and within one by the clock or by the step count.

    A `path` that is a folder stands for the file `checkpoint.safetensors` in it.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        every_seconds: float | None = 60,
        every_steps: int | None = None,
    ) -> None:
        if any(every is not None and not every > 0 for every in (every_seconds, every_steps)):
            raise ValueError(
                f"Checkpoint: expected intervals above zero, got {every_seconds} and {every_steps}"
            )
        named = Path(path).expanduser().absolute()
        self.path = named / FILE_NAME if named.is_dir() or os.fspath(path).endswith(("/", os.sep)) else named
        self.every_seconds, self.every_steps = every_seconds, every_steps
        self._written: float | None = None

    def is_due(self, step: int) -> bool:
        self._written = self._written or time.monotonic()
        late = time.monotonic() - self._written >= (self.every_seconds or math.inf)
        return late or bool(self.every_steps and not step % self.every_steps)

    def prepare(self) -> None:
        """Find out now, and not after an epoch, whether it can be written."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(self.path.parent, os.W_OK):
            raise PermissionError(
                f"{self.path.parent}: cannot be written; choose another place for the checkpoint"
            )
        remove_partials(self.path)

    def read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        state = load(self.path)
        if _VERSION_KEY not in state:
            raise ValueError(
                f"{self.path}: is not a checkpoint, and will not be replaced; choose another path"
            )
        if state[_VERSION_KEY] != FORMAT_VERSION:
            raise ValueError(
                f"{self.path}: has checkpoint version {state[_VERSION_KEY]}; upgrade Gradloom to read it"
            )
        return state

    def write(self, state: Mapping[str, Any]) -> None:
        """Weights that hold NaN are refused, so that they cannot replace good ones."""
        for name, x in tree.named_leaves(state["model"]):
            if isinstance(x, Tensor | np.ndarray) and np.isnan(np.asarray(x)).any():
                raise diverged(f"{name} holds NaN after step {state['step']}")
        save({_VERSION_KEY: FORMAT_VERSION, **state}, self.path)
        self._written = time.monotonic()
