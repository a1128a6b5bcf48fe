"""Labels as a network's targets: classes, or numbers."""

from collections.abc import Collection, Sequence
from enum import StrEnum

import numpy as np

from gradloom.data import cells
from gradloom.data.categories import distinct, is_text, numbered
from gradloom.data.encoding import Encoding, loses_precision
from gradloom.data.examples import Examples
from gradloom.data.wording import listed
from gradloom.ir import Array

_MOST_NUMBERED_CLASSES, _MOST_CLASSES = 20, 10_000


class Task(StrEnum):
    classes = "classes"
    numbers = "numbers"


def are_classes(numbers: Array, task: str | None) -> bool:
    values = np.unique(numbers[np.isfinite(numbers)])
    few_whole = len(values) <= _MOST_NUMBERED_CLASSES and bool((values == values.round()).all())
    return task == Task.classes or (task is None and few_whole)


def choose_task(
    encoding: Encoding, sets: Sequence[Examples], task: str | None, known: Collection[str]
) -> list[str]:
    """Settles the classes or the offsets, and gives notes.

    The `known` texts are classes, even if they look like missing values.
    """
    notes = []
    labels = np.concat([own.labels for own in sets if own.labels is not None])
    encoding.text_labels = is_text(labels)
    if encoding.text_labels:
        if task == Task.numbers:
            raise ValueError(
                f"{sets[0].place(np.ones(1))} is {str(labels.flat[0])!r}, but --task numbers needs numbers"
            )
        encoding.classes = [name for name in distinct(labels.ravel()) if name]
        if encoding.target not in encoding.verbatim:
            for own in sets:
                _refuse_missing(own, encoding.target, known)
            if doubtful := [
                name for name in encoding.classes if cells.is_missing(name) and name not in known
            ]:
                notes.append(
                    f"{doubtful[0]!r} counts as a class; if it means a missing target, remove its rows"
                )
    elif labels.size == len(labels):
        if are_classes(labels, task):
            encoding.classes = list(map(_class_name, np.unique(labels[np.isfinite(labels)])))
    elif task == Task.classes:
        raise _several_classes(labels)
    if encoding.classes is None:
        encoding.target_offset = _offsets(labels.reshape(len(labels), -1))
    elif not 2 <= len(encoding.classes) <= _MOST_CLASSES:
        raise ValueError(
            f"expected from 2 to {_MOST_CLASSES:,} classes in {encoding.target!r}, got "
            f"{len(encoding.classes):,}: {listed(encoding.classes, 3)}"
        )
    return notes


def _several_classes(labels: Array) -> ValueError:
    remedy = "keep one column" if is_text(labels) else "take their argmax"
    return ValueError(f"expected one class for each example, got targets of shape {labels.shape}; {remedy}")


def _offsets(rows: Array) -> list[float]:
    offsets = [float(np.median(own[np.isfinite(own)])) if loses_precision(own) else 0.0 for own in rows.T]
    return offsets if any(offsets) else []


def _class_name(number: float) -> str:
    return f"{number + 0.0:.15g}"


def _refuse_missing(examples: Examples, target: str, known: Collection[str]) -> None:
    assert examples.labels is not None
    rows = examples.labels.reshape(len(examples.labels), -1)
    remedy = "fill it in, or remove the row"
    if not is_text(rows):
        if (missing := np.asarray(~np.isfinite(rows).all(1))).any():
            raise ValueError(f"{examples.place(missing)} is missing or infinite; {remedy}")
        return
    marks = [
        text for text in set(rows.ravel().tolist()) if cells.is_missing_label(text) and text not in known
    ]
    if marks:
        missing = np.isin(rows, marks)
        if first := str(rows[missing][0]):
            remedy += f". If {first!r} is a class, train with --verbatim {target!r}"
        raise ValueError(f"{examples.place(np.asarray(missing.any(1)))} is missing; {remedy}")


def targets_of(examples: Examples, encoding: Encoding) -> Array:
    labels = examples.labels
    assert labels is not None
    _refuse_missing(examples, encoding.target, encoding.classes or ())
    if encoding.classes is None:
        if is_text(labels):
            raise ValueError(
                f"{examples.place(np.ones(1))} is {str(labels.flat[0])!r}, but the run predicts numbers"
            )
        rows = labels.reshape(len(labels), -1)
        if encoding.outputs not in (0, rows.shape[1]):
            raise ValueError(f"expected {encoding.outputs} targets for each example, got {rows.shape[1]}")
        return np.asarray(rows - np.array(encoding.target_offset or 0.0), np.float32)
    if labels.size != len(labels):
        raise _several_classes(labels)
    names = labels.ravel()
    if not is_text(labels):
        values, places = np.unique(names, return_inverse=True)
        names = np.array(list(map(_class_name, values)), object)[places]
    codes = numbered(names, encoding.classes, encoding.target in encoding.verbatim)
    if (codes < 0).any():
        raise ValueError(
            f"{examples.place(codes < 0)} is of the class {str(names[codes < 0][0])!r}, "
            f"but the run knows only {listed(encoding.classes)}"
        )
    return codes
