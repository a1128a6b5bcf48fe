"""The arrays of an `.npz`, `.npy` or IDX file as examples."""

import math
import re
import zipfile
from pathlib import Path

import numpy as np

from gradloom.cli import pixels
from gradloom.cli.pixels import Scale
from gradloom.cli.terminal import note
from gradloom.data import Rows, read_arrays
from gradloom.data.examples import Examples, by_position
from gradloom.data.rows import lazily
from gradloom.data.wording import listed
from gradloom.ir import Array

TEST_NAMES = ("test", "validation", "valid", "val")  # a longer name comes before one that it contains
_TARGET_NAMES = ("y", "label", "labels", "target", "targets")


def training_sets(path: Path, target: str | None, scale: Scale | None) -> tuple[list[Examples], Scale]:
    """One set, or two where names such as x_train and x_test say so. The first decides an open `scale`."""
    arrays = read_arrays(path)
    parts = _parts(arrays)
    _note_unused(path, arrays, parts)
    pairs = [_pair(path, arrays, part, target, labelled=True) for part in parts]
    scale = scale or pixels.scale_of_array(pairs[0][0])
    return [_examples(path, inputs, labels, scale) for inputs, labels in pairs], scale


def new_set(path: Path, target: str | None, labelled: bool, scale: Scale) -> Examples:
    """Where the file has a test part, that part."""
    arrays = read_arrays(path)
    part = _parts(arrays)[-1]
    _note_unused(path, arrays, [part])
    return _examples(path, *_pair(path, arrays, part, target, labelled), scale)


def _parts(arrays: dict[str, Array]) -> list[dict[str, str]]:
    """For each part, its arrays' names, by what is left of them without the part's own."""

    def named(part: str) -> dict[str, str]:
        return {re.sub(rf"_?{part}_?", "", name, flags=re.I): name for name in arrays if part in name.lower()}

    training = named("train")
    test = next(filter(None, map(named, TEST_NAMES)), None)
    return [training, test] if training and test else [{name: name for name in arrays}]


def _note_unused(path: Path, arrays: dict[str, Array], parts: list[dict[str, str]]) -> None:
    used = [name for part in parts for name in part.values()]
    if unused := [name for name in arrays if name not in used]:
        note([f"Of {path}, used {listed(used)}, and left out {listed(unused)}"])


def _target_key(part: dict[str, str], target: str | None) -> str | None:
    wanted = [re.sub("_?train_?", "", target.lower()), target.lower()] if target else _TARGET_NAMES
    return next((name for name in part if name.lower() in wanted), None) if len(part) > 1 else None


def settled_target(path: Path, target: str) -> str:
    """An absolute path if `target` means a file. An array of that name in `path` comes first."""
    if not Path(target).is_file():
        return target
    is_array = zipfile.is_zipfile(path) and _target_key(_parts(read_arrays(path))[0], target) is not None
    return target if is_array else str(Path(target).absolute())


def _pair(
    path: Path, arrays: dict[str, Array], part: dict[str, str], target: str | None, labelled: bool
) -> tuple[Array, Array | None]:
    group = {short: arrays[name] for short, name in part.items()}
    labels = None
    if (key := _target_key(part, target)) is not None:
        labels = group.pop(key)
    elif labelled and target and Path(target).is_absolute():
        labels = next(iter(read_arrays(target).values()))
    elif labelled:
        lacked = f", but no {target!r}" if target else ""
        raise ValueError(
            f"{path}: has {listed(list(arrays))}{lacked}; with --target, name the targets' array or "
            "their file"
        )
    if len(group) != 1:
        raise ValueError(
            f"{path}: expected one array of inputs, got {listed(list(group))}; save it with the targets alone"
        )
    (inputs,) = group.values()
    if inputs.dtype.kind not in "biuf" or not inputs.ndim or not inputs.size:
        raise ValueError(f"{path}: expected rows of numbers, got {inputs.dtype} of shape {inputs.shape}")
    return inputs, labels


def _examples(path: Path, inputs: Array, labels: Array | None, scale: Scale) -> Examples:
    if labels is not None:
        if labels.shape[:1] != (len(inputs),) or labels.ndim > 2 or labels.dtype.kind not in "biufSU":
            raise ValueError(
                f"{path}: expected a target for each of {len(inputs):,} examples, got {labels.dtype} of "
                f"shape {labels.shape}"
            )
        labels = labels.astype(str if labels.dtype.kind in "SU" else np.float64)
    rows = _as_floats(path, inputs, pixels.divisor(path, inputs, scale))
    return Examples(rows, labels, by_position(path), range(len(rows)))


def _as_floats(path: Path, array: Array, divisor: int) -> Rows:
    """Images become (channels, height, width)."""
    channels_last = array.ndim == 4 and array.shape[3] in (1, 3, 4) and array.shape[1] not in (1, 3, 4)
    source = lazily(array)

    def read(rows: Array) -> Array:
        with np.errstate(over="ignore"):
            batch: Array = source[rows].astype(np.float32)
        if (bad := ~np.isfinite(batch).reshape(len(rows), math.prod(array.shape[1:])).all(1)).any():
            raise ValueError(
                f"{path}: the example at index {rows[bad][0]} holds NaN or infinity; mend or remove it"
            )
        batch /= divisor
        if channels_last:
            return batch.transpose(0, 3, 1, 2)
        return batch[:, None] if array.ndim in (1, 3) else batch

    return Rows(len(array), read)
