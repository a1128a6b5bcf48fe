"""`gradloom evaluate`, `predict` and `export`, which use a run's folder."""

import csv
import dataclasses
import io
import json
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from gradloom import nn, training
from gradloom.cli.arrays import settled_target
from gradloom.cli.changes import check_unchanged, fingerprint
from gradloom.cli.folders import load_pipeline
from gradloom.cli.options import DecimalMark, Device, Overwrite
from gradloom.cli.records import Saved, load_settings
from gradloom.cli.replacing import recover_if_idle
from gradloom.cli.scores import Scores
from gradloom.cli.sources import Source, new_data, source_of, training_data
from gradloom.cli.terminal import check_free, for_spreadsheet, say
from gradloom.core.tensor import Tensor
from gradloom.data.targets import targets_of
from gradloom.data.wording import counted, listed
from gradloom.formats.files import write_atomically
from gradloom.graphs import trace
from gradloom.ir.types import float64

Folder = Annotated[Path, Argument(metavar="DIR", help="The --out folder of gradloom train.")]


def _open(folder: Path) -> Saved:
    recover_if_idle(folder)
    return load_settings(folder)


def evaluate(
    folder: Folder,
    data: Annotated[
        Path | None,
        Option(help="Labelled data of the kind it was trained on.", show_default="the held-out examples"),
    ] = None,
    target: Annotated[
        str | None, Option(metavar="NAME", help="For arrays: the targets' array or file.")
    ] = None,
    decimal: DecimalMark = None,
    device: Device = "cpu",
) -> None:
    """Show how well a trained model does."""
    saved = _open(folder)
    pipeline, encoding = load_pipeline(folder, saved).to_device(device), saved.encoding
    if data is not None:
        if target and source_of(data) is Source.arrays:
            target = settled_target(data, target)
        own = saved.settings.target if not Path(saved.settings.target or "").is_absolute() else None
        found = new_data(data, encoding, True, target or own, decimal)
        examples = found.inputs, targets_of(found, encoding)
    elif saved.fingerprint is None:
        raise ValueError(f"{folder}: does not say what it was trained on; pass that as --data")
    else:
        present, trained_on, examples = training_data(saved.settings, encoding)
        now = Saved(saved.settings, present, fingerprint(trained_on, examples))
        check_unchanged(now, saved, "pass new examples as --data")
    scores = Scores(pipeline, encoding, examples)
    say(f"Test {scores} on {counted(len(examples[1]), 'example' if data else 'held-out example')}")
    scores.show_classes()


def predict(
    folder: Folder,
    file: Annotated[Path, Argument(metavar="FILE", help="A table, arrays, an image or a folder of images.")],
    out: Annotated[
        Path | None, Option(metavar="OUT.csv", help="Where to write.", show_default="print them")
    ] = None,
    overwrite: Overwrite = False,
    decimal: DecimalMark = None,
    device: Device = "cpu",
) -> None:
    """Write a trained model's predictions as CSV."""
    if out is not None:
        if out.exists() and out.samefile(file):
            raise ValueError(f"{out}: is the file to predict from; choose another --out")
        check_free(out, overwrite)
    saved = _open(folder)
    encoding = saved.encoding
    examples = new_data(file, encoding, False, saved.settings.target, decimal)
    outputs = training.predict(load_pipeline(folder, saved).to_device(device), examples.inputs)
    if encoding.classes:
        chances, headings = np.asarray(nn.softmax(outputs)), [encoding.target, "probability"]
        rows = [[encoding.classes[own.argmax()], f"{own.max():.4f}"] for own in chances]
    else:
        headings = [encoding.target]
        if encoding.outputs > 1:
            headings = [f"{encoding.target}_{place}" for place in range(encoding.outputs)]
        digits = 15 if encoding.target_offset else 7
        rows = [
            [f"{number:.{digits}g}" for number in own] for own in encoding.with_offset(np.asarray(outputs))
        ]
    lines = [
        [examples.heading, *headings],
        *([str(name), *row] for name, row in zip(examples.names, rows, strict=True)),
    ]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(for_spreadsheet, line) for line in lines)
    if out is None:
        sys.stdout.write(text.getvalue())
    else:  # without the mark, Excel takes the file for Windows-1252
        write_atomically(out, text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig"))
        say(f"Saved {counted(len(rows), 'prediction')} in {out}")


def export(
    folder: Folder,
    out: Annotated[Path, Argument(metavar="OUT.onnx", help="The ONNX file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a trained model, with its scaling, as ONNX."""
    check_free(out, overwrite)
    saved, onnx = _open(folder), import_module("gradloom.onnx")
    pipeline, encoding = load_pipeline(folder, saved), saved.encoding

    def model(inputs: Tensor) -> dict[str, Tensor]:
        outputs = pipeline(inputs)
        if encoding.classes:
            return {"probabilities": nn.softmax(outputs)}
        if encoding.target_offset:
            outputs = outputs.astype(float64) + np.array(encoding.target_offset)
        return {"values": outputs}

    graph = trace(model, np.zeros((2, *encoding.shape), np.float32))
    onnx.save(graph, out, dynamic_batch=True, metadata={"encoding": json.dumps(dataclasses.asdict(encoding))})
    say(f"Saved {out}")
    names = [f"{name} (0 for {own[0]!r}, ...)" if own else name for name, own in encoding.columns.items()]
    if names:
        meaning = listed(names, 16)
    elif encoding.mean:
        meaning = "unscaled"
    else:
        meaning = "pixels from 0 to 1"
    say(f"  inputs: float32[batch, {', '.join(map(str, encoding.shape))}], {meaning}")
    say(
        f"  {graph.outputs[0]}: float{64 if encoding.target_offset else 32}[batch, {encoding.outputs}], "
        f"{listed(encoding.classes or [encoding.target], 10)}"
    )
