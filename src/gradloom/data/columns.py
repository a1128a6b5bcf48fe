"""A table as a network's inputs and targets. What is assumed or left out joins the table's `notes`."""

import os
from collections.abc import Callable, Collection

import numpy as np

from gradloom.data import cells
from gradloom.data.categories import distinct, is_text, numbered
from gradloom.data.encoding import Encoding, loses_precision
from gradloom.data.examples import Examples
from gradloom.data.tables import Table, read_table
from gradloom.data.targets import Task, choose_task, targets_of
from gradloom.data.wording import counted, quoted
from gradloom.ir import Array

_MOST_CATEGORIES, _FEW_CATEGORIES = 1000, 20


def table_encoding(table: Table, target: str, *, task: str | None = None) -> Encoding:
    """How to learn the column `target` from the others, scaled by all the table's rows.

    `task` is "classes" or "numbers". By default, texts and up to 20 different whole numbers are classes.
    """
    if task not in (None, *Task):
        raise ValueError(f"table_encoding: expected the task 'classes' or 'numbers', got {task!r}")
    encoding = input_encoding(table, target)
    _note(table, *choose_task(encoding, [_labels(table, encoding)], task, ()))
    encoding.scale_inputs_by(table_inputs(table, encoding))
    encoding.scale_targets_by(table_targets(table, encoding))
    return encoding


def input_encoding(table: Table, target: str) -> Encoding:
    """With the columns and their categories, but no classes or scaling yet."""
    target = table.spelling(target)
    columns = _input_columns(table, target, [*table.text, *table.verbatim])
    verbatim = [name for name in table if name in table.verbatim]
    return Encoding(
        [len(columns)], target, columns=columns, verbatim=verbatim, decimal=table.decimal, width=table.width
    )


def _note(table: Table, *notes: str) -> None:
    table.notes += [note for note in notes if note not in table.notes]


def _input_columns(table: Table, target: str, declared_text: Collection[str]) -> dict[str, list[str] | None]:
    """They go by their names, so that their order in the file does not matter."""
    found: dict[str, list[str] | None] = {}
    most = min(max(_FEW_CATEGORIES, len(table.row_numbers) // 2), _MOST_CATEGORIES)
    for name in sorted((name for name in table if name != target), key=cells.key):
        column = table[name]
        if is_text(column):
            count = len(set(column.tolist()))
            if count > most and name not in declared_text:
                _note(
                    table, f"Left out column {name!r}, which has {count:,} different texts; --text keeps it"
                )
            else:
                found[name] = distinct(column)
        elif np.isnan(column).all():
            _note(table, f"Left out column {name!r}, which is empty")
        else:
            found[name] = None
            if len(column) > _FEW_CATEGORIES and (np.diff(column) == 1).all():
                _note(table, f"Column {name!r} counts the rows; if it is only an id, pass --ignore for it")
            if loses_precision(column):
                _note(table, f"Column {name!r} is too far from zero for float32; subtract a constant from it")
    if not found:
        raise ValueError(f"{table.path}: has no column to learn {target!r} from")
    return found


def table_inputs(table: Table, encoding: Encoding) -> Array:
    """A float32 row for each of the table's, for a `Pipeline`. A text is its category's number, or -1."""
    matrix = np.empty((len(table.row_numbers), len(encoding.columns)), np.float32)
    for place, (name, categories) in enumerate(encoding.columns.items()):
        values = table[name]
        if is_text(values) != (categories is not None):
            expected, got = ("numbers", "texts") if categories is None else ("texts", "numbers")
            raise ValueError(
                f"{table.path}: expected {expected} in column {name!r}, as in training, got {got}; read "
                "the table with read_table_like"
            )
        if categories is None:
            matrix[:, place] = values
            if (missing := np.isnan(values)).any():
                count, first = counted(int(missing.sum()), "missing cell"), table.place(name, missing)
                _note(table, f"The training mean stands in for {count}, first in {first}")
        else:
            matrix[:, place] = codes = numbered(values, categories, name in encoding.verbatim)
            if (new := codes < 0).any():
                texts, first = quoted(distinct(values[new]), 3), table.place(name, new)
                _note(table, f"Training saw no {texts}, first in {first}; it counts as none of the others")
    return matrix


def table_targets(table: Table, encoding: Encoding) -> Array:
    """Each row's place among the classes, or a float32 column of numbers, less any offset."""
    return targets_of(_labels(table, encoding), encoding)


def table_examples(table: Table, encoding: Encoding, labelled: bool) -> Examples:
    labels = table[encoding.target] if labelled else None
    inputs, place = table_inputs(table, encoding), _place_in(table, encoding.target)
    return Examples(inputs, labels, place, table.row_numbers.tolist(), "row")


def _labels(table: Table, encoding: Encoding) -> Examples:
    return Examples(None, table[encoding.target], _place_in(table, encoding.target))


def _place_in(table: Table, name: str) -> Callable[[Array], str]:
    return lambda chosen: f"{table.path}: {table.place(name, chosen)}"


def read_table_like(
    path: str | os.PathLike[str], encoding: Encoding, *, labelled: bool = False, decimal: str | None = None
) -> Table:
    """New rows, with each column read as it was in training. The target is read only if it is `labelled`."""
    has_text = {name: bool(categories) for name, categories in encoding.columns.items()}
    if labelled:
        has_text[encoding.target] = encoding.text_labels
    try:
        table = read_table(
            path,
            text=[name for name in has_text if has_text[name]],
            numbers=[name for name in has_text if not has_text[name]],
            verbatim=[name for name in has_text if name in encoding.verbatim],
            others=False,
            decimal=decimal,
            usual_decimal=encoding.decimal,
            header=encoding.width is None,
        )
    except ValueError as error:
        if encoding.width is None:
            raise
        raise ValueError(f"{error}. {_same_places(encoding)}") from None
    if encoding.width is not None and table.width != encoding.width:
        lacks_last_target = encoding.target == str(encoding.width) and table.width == encoding.width - 1
        if not lacks_last_target:
            raise ValueError(f"{table.path}: has {table.width} columns. {_same_places(encoding)}")
    return table


def _same_places(encoding: Encoding) -> str:
    return (
        f"As in training, it must have no header and {encoding.width} columns, where the target's, number "
        f"{encoding.target}, may be empty"
    )
