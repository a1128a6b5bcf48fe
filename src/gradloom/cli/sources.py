"""Reading what `--data` names, be it a table, arrays, IDX files or folders of images."""

import functools
import math
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gradloom.cli import columns
from gradloom.cli.encoding import Encoding, moments
from gradloom.cli.settings import Settings, Task
from gradloom.cli.terminal import listed, note
from gradloom.data import Rows, cells, images, read_arrays, read_images, read_table, split
from gradloom.data.rows import lazily
from gradloom.datasets import load_mnist
from gradloom.ir import Array

Pair: TypeAlias = tuple[Any, Array]  # inputs, as an array or Rows, and targets

_MOST_NUMBERED_CLASSES, _MOST_CLASSES = 20, 10_000
_MOST_BYTES_HELD, _MOST_BYTES_SAMPLED = 2**29, 2**24
_TARGET_NAMES = ("y", "label", "labels", "target", "targets")
_TEST_NAMES = ("test", "val", "valid", "validation")


@dataclass
class Examples:
    inputs: Any
    labels: Array | None  # as the file has them: texts or numbers
    place: Callable[[Array], str]  # where the first of the chosen labels is
    names: Sequence[Any] = ()  # of the rows, to show beside predictions
    heading: str = "index"


def _by_position(path: Any) -> Callable[[Array], str]:
    return lambda chosen: f"{path}: the target at index {np.argmax(chosen)}"


def _is_table(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in {".npy", ".npz", *images.SUFFIXES}:
        return False
    path.stat()  # for the usual error
    return not re.search(r"idx\d|\.idx|ubyte", path.name.lower())


def _holds_idx(folder: Path) -> bool:
    """So does an empty folder, for the error that says what is missing."""
    return any(folder.glob("*-ubyte*")) or not any(
        path.is_dir() or path.suffix.lower() in images.SUFFIXES for path in folder.iterdir()
    )


def _table(path: Path, table: Any, encoding: Encoding, labelled: bool) -> Examples:
    def place(chosen: Array) -> str:
        return f"{path}: {table.place(encoding.target, chosen)}"

    labels = table[encoding.target] if labelled else None
    return Examples(columns.matrix_of(table, encoding.columns), labels, place, table.row_numbers, "row")


def _as_floats(path: Path, array: Array) -> Rows:
    """Images become (channels, height, width), and their bytes run from 0 to 1."""
    if array.dtype.kind not in "biuf" or not array.ndim or not array.size:
        raise ValueError(f"{path}: expected rows of numbers, got {array.dtype} of shape {array.shape}")
    channels_last = array.ndim == 4 and array.shape[3] in (1, 3, 4) and array.shape[1] not in (1, 3, 4)
    source = lazily(array)

    def read(rows: Array) -> Array:
        with np.errstate(over="ignore"):
            batch: Array = source[rows].astype(np.float32)
        if (bad := ~np.isfinite(batch).reshape(len(rows), math.prod(array.shape[1:])).all(1)).any():
            raise ValueError(
                f"{path}: the example at index {rows[bad][0]} holds NaN or infinity; mend or remove it"
            )
        batch = batch / 255 if array.dtype == np.uint8 and array.ndim > 2 else batch
        return (
            batch.transpose(0, 3, 1, 2)
            if channels_last
            else batch[:, None]
            if array.ndim in (1, 3)
            else batch
        )

    return Rows(len(array), read)


def _arrays(path: Path, target: str | None, labelled: bool) -> tuple[list[Examples], bool]:
    """One set, or two where names such as x_train and x_test say so; and whether they are pixels."""
    arrays, sets = read_arrays(path), []
    groups = {
        part: {
            re.sub(rf"_?{part}_?", "", name, flags=re.I): x
            for name, x in arrays.items()
            if part in name.lower()
        }
        for part in ("train", *_TEST_NAMES)
    }
    tests = [group for part, group in groups.items() if group and part != "train"]
    for group in [groups["train"], tests[0]] if groups["train"] and tests else [arrays]:
        group = dict(group)
        wanted = [re.sub("_?train_?", "", target.lower()), target.lower()] if target else _TARGET_NAMES
        key = next((name for name in group if name.lower() in wanted), None) if len(group) > 1 else None
        if key is None and labelled and not (target and Path(target).is_file()):
            raise ValueError(
                f"{path}: has {listed(list(arrays))}; with --target, name the targets' array or their file"
            )
        labels = (
            group.pop(key) if key else next(iter(read_arrays(str(target)).values())) if labelled else None
        )
        if len(group) != 1:
            raise ValueError(
                f"{path}: expected one array of inputs, got {listed(list(group))}; save it with the "
                "targets alone"
            )
        (inputs,) = group.values()
        rows = _as_floats(path, inputs)
        if labels is not None and (
            labels.shape[:1] != (len(rows),) or labels.ndim > 2 or labels.dtype.kind not in "biufSU"
        ):
            raise ValueError(
                f"{path}: expected a target for each of {len(rows):,} examples, got {labels.dtype} of "
                f"shape {labels.shape}"
            )
        labels = labels if labels is None else labels.astype(str if labels.dtype.kind in "SU" else np.float64)
        sets.append(Examples(rows, labels, _by_position(path), range(len(rows))))
    return sets, inputs.dtype == np.uint8 and inputs.ndim > 2


def _image_folders(folder: Path) -> list[Path]:
    inside = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    tests = [inside[name] for name in _TEST_NAMES if name in inside]
    return [inside["train"], *tests[:1]] if "train" in inside and tests else [folder]


def _images(folder: Path, size: Any, channels: int | None) -> Examples:
    found = read_images(folder, size, channels)
    labels = np.array(found.classes, object)[found.labels]
    return Examples(found.images, labels, lambda chosen: str(found.paths[np.argmax(chosen)]))


def _idx(folder: Path | None) -> list[Examples]:
    return [Examples(x, y.astype(np.float64), _by_position(folder)) for x, y in load_mnist(folder)]


def training_data(settings: Settings) -> tuple[Encoding, Pair, Pair]:
    """The encoding that the data calls for, and the encoded parts to train and to test on."""
    path, is_scaled = Path(settings.data) if settings.data else None, True
    if path is None or (path.is_dir() and _holds_idx(path)):
        sets, encoding = _idx(path), Encoding([1, 28, 28], classes=list(map(str, range(10))))
    elif not path.exists():
        raise FileNotFoundError(f"{path}: does not exist")
    elif path.is_dir():
        first, *others = _image_folders(path)
        sets = [_images(first, settings.size, None)]
        encoding = Encoding(list(sets[0].inputs[0].shape))
        sets += [_images(other, tuple(encoding.shape[1:]), encoding.shape[0]) for other in others]
    elif _is_table(path):
        if settings.target is None:
            raise ValueError(f"{path}: name the column to predict with --target")
        table = read_table(
            path,
            expect=[settings.target],
            text=settings.text,
            ignore=settings.ignore,
            decimal=settings.decimal,
        )
        note(table.notes)
        inputs = columns.input_columns(table, settings.target, settings.text)
        target = next(name for name in table if cells.key(name) == cells.key(str(settings.target)))
        encoding, is_scaled = Encoding([len(inputs)], target, columns=inputs), False
        sets = [_table(path, table, encoding, labelled=True)]
    else:
        sets, is_scaled = _arrays(path, settings.target, labelled=True)
        encoding = Encoding(list(sets[0].inputs[0].shape), "target")
    if encoding.classes is None:
        _choose_task(encoding, sets, settings.task)
    pairs = [(_held(_checked(own, encoding, path)), targets_of(own, encoding)) for own in sets]
    if len(pairs[0][1]) < 2:
        raise ValueError(f"{path}: has one example, and training needs at least two")
    training, test = pairs if len(pairs) == 2 else split(pairs[0], settings.held_out, seed=settings.seed)
    if not is_scaled:
        _choose_scaling(encoding, training[0])
    if encoding.classes is None:
        encoding.target_mean, encoding.target_scale = moments(training[1])
    return encoding, training, test


def _choose_task(encoding: Encoding, sets: Sequence[Examples], task: str | None) -> None:
    labels = np.concat([own.labels for own in sets if own.labels is not None])
    encoding.text_labels = columns.is_text(labels)
    if encoding.text_labels:
        if task == Task.numbers:
            raise ValueError(
                f"{sets[0].place(np.ones(1))} is {labels.flat[0]!r}, but --task numbers needs numbers"
            )
        encoding.classes = [name for name in columns.distinct(labels.ravel()) if name]
    elif labels.size == len(labels):
        values = np.unique(labels[np.isfinite(labels)])
        few_whole = len(values) <= _MOST_NUMBERED_CLASSES and (values == values.round()).all()
        if task == Task.classes or (task is None and few_whole):
            encoding.classes = list(map(_class_name, values))
    elif task == Task.classes:
        raise ValueError(
            f"expected one class for each example, got targets of shape {labels.shape}; take their argmax"
        )
    if encoding.classes is not None and not 2 <= len(encoding.classes) <= _MOST_CLASSES:
        raise ValueError(
            f"expected from 2 to {_MOST_CLASSES:,} classes in {encoding.target!r}, got "
            f"{len(encoding.classes):,}: "
            f"{listed(encoding.classes, 3)}"
        )


def _class_name(number: float) -> str:
    return f"{number + 0.0:.15g}"


def targets_of(examples: Examples, encoding: Encoding) -> Array:
    labels = examples.labels
    assert labels is not None
    rows = labels.reshape(len(labels), -1)
    missing = np.asarray((rows == "" if columns.is_text(labels) else ~np.isfinite(rows)).any(1))
    if missing.any():
        raise ValueError(f"{examples.place(missing)} is missing or infinite; fill it in, or remove the row")
    if encoding.classes is None:
        return rows.astype(np.float32)
    names = labels.ravel()
    if not columns.is_text(labels):
        values, places = np.unique(names, return_inverse=True)
        names = np.array(list(map(_class_name, values)), object)[places]
    codes = columns.numbered(names, encoding.classes)
    if (codes < 0).any():
        raise ValueError(
            f"{examples.place(codes < 0)} is of the class {names[codes < 0][0]!r}, "
            f"but the run knows only {listed(encoding.classes)}"
        )
    return codes


def _choose_scaling(encoding: Encoding, inputs: Any) -> None:
    """From a sample, if the examples are many."""
    step = max(1, 4 * len(inputs) * math.prod(encoding.shape) // _MOST_BYTES_SAMPLED)
    encoding.mean, encoding.scale = moments(inputs[::step], 0 if len(encoding.shape) == 1 else None)
    for place, categories in enumerate(encoding.columns.values()):
        if categories:
            encoding.mean[place], encoding.scale[place] = 0, 1


def _held(inputs: Any) -> Any:
    """In memory, if they are small. That also finds a damaged one before the training starts."""
    return inputs[:] if len(inputs) * inputs[0].nbytes <= _MOST_BYTES_HELD else inputs


def _checked(examples: Examples, encoding: Encoding, path: Path | None) -> Any:
    if (shape := examples.inputs[0].shape) != tuple(encoding.shape):
        raise ValueError(
            f"{path}: expected examples of shape {tuple(encoding.shape)}, as in training, got {shape}"
        )
    return examples.inputs


def fingerprint(*pairs: Pair) -> str:
    """Of all targets, and of all inputs that are in memory."""
    parts = [np.ascontiguousarray(x[:1] if isinstance(x, Rows) else x).data for pair in pairs for x in pair]
    return f"{functools.reduce(lambda total, part: zlib.crc32(part, total), parts, 0):08x}"


def new_data(
    path: Path, encoding: Encoding, labelled: bool, target: str | None, decimal: str | None
) -> Examples:
    """Other data for a finished run. Where it has a test part, that part."""
    if bool(encoding.columns) != _is_table(path):
        expected = (
            f"a table with the columns {listed(list(encoding.columns))}"
            if encoding.columns
            else "images or arrays"
        )
        raise ValueError(f"{path}: expected {expected}, as in training")
    if encoding.columns:
        kinds = {name: bool(own) for name, own in encoding.columns.items()}
        kinds |= {encoding.target: encoding.text_labels} if labelled else {}
        text, numbers = ([name for name in kinds if kinds[name] == wanted] for wanted in (True, False))
        table = read_table(path, text=text, numbers=numbers, others=False, decimal=decimal)
        note(table.notes)
        return _table(path, table, encoding, labelled)
    if path.is_dir() and any(path.glob("*-ubyte*")):
        examples = _idx(path)[1]
        examples.names = range(len(examples.inputs))
    elif not path.is_dir() and path.suffix.lower() not in images.SUFFIXES:
        examples = _arrays(path, target, labelled)[0][-1]
    elif encoding.mean or encoding.shape[0] not in (1, 3) or len(encoding.shape) != 3:
        raise ValueError(f"{path}: expected arrays, as in training, got images")
    elif labelled:
        examples = _images(_image_folders(path)[-1], tuple(encoding.shape[1:]), encoding.shape[0])
    elif paths := images.image_paths(path) if path.is_dir() else [path]:
        examples = Examples(images.pixels(paths, encoding.shape), None, _by_position(path), paths, "file")
    else:
        raise ValueError(f"{path}: holds no images")
    _checked(examples, encoding, path)
    return examples
