"""Reading what `--data` names, be it a table, arrays, IDX files or folders of images."""

import functools
import re
from enum import StrEnum
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from gradloom.cli import arrays
from gradloom.cli.pixels import Scale, scale_of_run
from gradloom.cli.settings import RunSettings
from gradloom.cli.terminal import note
from gradloom.data import (
    Encoding,
    Table,
    cells,
    images,
    read_images,
    read_table,
    read_table_like,
    split,
)
from gradloom.data.columns import input_encoding, table_examples
from gradloom.data.examples import Examples, by_position
from gradloom.data.targets import are_classes, choose_task, targets_of
from gradloom.data.wording import counted, listed
from gradloom.datasets import load_mnist
from gradloom.ir import Array

Pair: TypeAlias = tuple[Any, Array]  # inputs, as an array or Rows, and targets

_MOST_BYTES_HELD = 2**29


class Source(StrEnum):
    """What `--data` can be, in a note's words."""

    table = "a table"
    arrays = "arrays"
    images = "folders of images"
    idx = "MNIST's files"


def source_of(path: Path | None) -> Source:
    if path is None or (path.is_dir() and _holds_idx(path)):
        return Source.idx
    if not path.exists():
        raise FileNotFoundError(f"{path}: does not exist")
    if path.is_dir():
        return Source.images
    return Source.table if is_table(path) else Source.arrays


def is_table(path: Path) -> bool:
    if path.is_dir() or path.suffix.lower() in {".npy", ".npz", *images.SUFFIXES}:
        return False
    path.stat()  # for the usual error
    return not re.search(r"idx\d|\.idx|ubyte", path.name.lower())


def _holds_idx(folder: Path) -> bool:
    """So does an empty folder, for the error that says what is missing."""
    return any(folder.glob("*-ubyte*")) or not any(
        path.is_dir() or path.suffix.lower() in images.SUFFIXES for path in folder.iterdir()
    )


def _training_table(path: Path, settings: RunSettings, earlier: Encoding | None) -> tuple[Encoding, Examples]:
    if settings.target is None:
        raise ValueError(f"{path}: name the column to predict with --target")
    if cells.key(settings.target) in map(cells.key, settings.ignore):
        raise ValueError(f"--ignore: {settings.target!r} is the --target, so it cannot be left out")
    read = functools.partial(
        read_table,
        path,
        expect=[settings.target],
        verbatim=settings.verbatim,
        ignore=settings.ignore,
        decimal=settings.decimal,
        header=settings.header,
    )
    table = read(text=settings.text)
    target = table.spelling(settings.target)
    may_be_text = earlier is None or earlier.text_labels
    if may_be_text and target in table.zero_padded and are_classes(table[target], settings.task):
        table = read(text=[*settings.text, target])  # so that 007 stays 007
    encoding = input_encoding(table, target)
    return encoding, _table_examples(table, encoding, labelled=True)


def _new_table(path: Path, encoding: Encoding, labelled: bool, decimal: str | None) -> Examples:
    table = read_table_like(path, encoding, labelled=labelled, decimal=decimal)
    return _table_examples(table, encoding, labelled)


def _table_examples(table: Table, encoding: Encoding, labelled: bool) -> Examples:
    examples = table_examples(table, encoding, labelled)
    note(table.notes)
    return examples


def _note_left_out(folder: Path, used: list[Path]) -> None:
    if paths := images.left_out(folder, used):
        note([f"Left out {counted(len(paths), 'file')} in {folder}, first {paths[0].relative_to(folder)}"])


def _image_folders(folder: Path) -> list[Path]:
    inside = {path.name.lower(): path for path in folder.iterdir() if path.is_dir()}
    tests = [inside[name] for name in arrays.TEST_NAMES if name in inside]
    return [inside["train"], *tests[:1]] if "train" in inside and tests else [folder]


def _images(folder: Path, size: Any, channels: int | None) -> Examples:
    found = read_images(folder, size, channels)
    labels = np.array(found.classes, object)[found.labels]
    return Examples(
        found.images, labels, lambda chosen: str(found.paths[np.argmax(chosen)]), found.paths, "file"
    )


def _idx(folder: Path | None) -> list[Examples]:
    return [Examples(x, y.astype(np.float64), by_position(folder)) for x, y in load_mnist(folder)]


def training_data(settings: RunSettings, earlier: Encoding | None = None) -> tuple[Encoding, Pair, Pair]:
    """The encoding that the data calls for, and the encoded parts to train and to test on.

    The choices of a run's `earlier` encoding stand, so that the same data gives the same examples.
    """
    path, is_scaled = Path(settings.data) if settings.data else None, True
    known_classes = list(earlier.classes or []) if earlier else []
    source = source_of(path)
    if path is None or source is Source.idx:
        sets, encoding = _idx(path), Encoding.of_mnist()
    elif source is Source.images:
        first, *others = _image_folders(path)
        sets = [_images(first, settings.size, None)]
        encoding = Encoding(list(sets[0].inputs[0].shape))
        sets += [_images(other, tuple(encoding.shape[1:]), encoding.shape[0]) for other in others]
        _note_left_out(path, [name for own in sets for name in own.names])
        known_classes += [name for own in sets if own.labels is not None for name in set(own.labels)]
    elif source is Source.table:
        encoding, examples = _training_table(path, settings, earlier)
        sets, is_scaled = [examples], False
    else:
        was_pixels = earlier is not None and not earlier.mean
        sets, scale = arrays.training_sets(path, settings.target, Scale.pixels if was_pixels else None)
        is_scaled = scale is Scale.pixels
        encoding = Encoding(list(sets[0].inputs[0].shape), "target")
        encoding.verbatim = [encoding.target] if settings.verbatim else []
    if encoding.classes is None:
        note(choose_task(encoding, sets, settings.task, set(known_classes)))
    if earlier:
        encoding.target_offset = earlier.target_offset
    pairs = [(_held(_checked(own, encoding, path)), targets_of(own, encoding)) for own in sets]
    if len(pairs[0][1]) < 2:
        raise ValueError(f"{path}: has one example, and training needs at least two")
    training, test = pairs if len(pairs) == 2 else split(pairs[0], settings.held_out, seed=settings.seed)
    if not is_scaled:
        encoding.scale_inputs_by(training[0])
    encoding.scale_targets_by(training[1])
    return encoding, training, test


def _held(inputs: Any) -> Any:
    """In memory, if they are small. That also finds a damaged one before the training starts."""
    return inputs[:] if len(inputs) * inputs[0].nbytes <= _MOST_BYTES_HELD else inputs


def _checked(examples: Examples, encoding: Encoding, path: Path | None) -> Any:
    if (shape := examples.inputs[0].shape) != tuple(encoding.shape):
        raise ValueError(
            f"{path}: expected examples of shape {tuple(encoding.shape)}, as in training, got {shape}"
        )
    return examples.inputs


def new_data(
    path: Path, encoding: Encoding, labelled: bool, target: str | None, decimal: str | None
) -> Examples:
    """Other data for a finished run. Where it has a test part, that part."""
    if bool(encoding.columns) != is_table(path):
        expected = (
            f"a table with the columns {listed(list(encoding.columns))}"
            if encoding.columns
            else "images or arrays"
        )
        raise ValueError(f"{path}: expected {expected}, as in training")
    if encoding.columns:
        return _new_table(path, encoding, labelled, decimal)
    scale = scale_of_run(encoding)
    if path.is_dir() and any(path.glob("*-ubyte*")):
        if scale is Scale.numbers:
            raise ValueError(f"{path}: expected arrays, as in training, got a folder of IDX files")
        note([f"Of {path}, used the t10k files alone"])
        examples = _idx(path)[1]
        examples.names = range(len(examples.inputs))
    elif not path.is_dir() and path.suffix.lower() not in images.SUFFIXES:
        examples = arrays.new_set(path, target, labelled, scale)
    elif encoding.mean or encoding.shape[0] not in (1, 3) or len(encoding.shape) != 3:
        raise ValueError(f"{path}: expected arrays, as in training, got images")
    elif labelled:
        examples = _images(_image_folders(path)[-1], tuple(encoding.shape[1:]), encoding.shape[0])
    elif paths := images.image_paths(path) if path.is_dir() else [path]:
        examples = Examples(images.pixels(paths, encoding.shape), None, by_position(path), paths, "file")
    else:
        raise ValueError(f"{path}: holds no images")
    if examples.heading == "file" and path.is_dir():
        _note_left_out(path, list(examples.names))
    _checked(examples, encoding, path)
    return examples
