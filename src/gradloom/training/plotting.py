"""Pictures of how well a model does. They need the `plot` extra."""

import io
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.formats.extras import require
from gradloom.formats.files import write_atomically
from gradloom.graphs.listing import printable
from gradloom.ir import Array

_MOST_LABELLED, _MOST_NUMBERED, _LONGEST_LABEL = 60, 20, 24


@contextmanager
def figure(path: str | os.PathLike[str] | None, width: float, height: float) -> Iterator[Any]:
    """Without a `path` it is pyplot's, to be shown. Its text is never read as mathematics."""
    require("matplotlib", "plot", "Plotting")
    import matplotlib.figure

    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        make: Any = import_module("matplotlib.pyplot").figure if path is None else matplotlib.figure.Figure
        yield (made := make(figsize=(width, height), layout="constrained"))
        if path is not None:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Glyph .* missing")  # the picture shows that well enough
                made.savefig(contents := io.BytesIO(), format=Path(path).suffix[1:] or "png", dpi=120)
            write_atomically(Path(path), contents.getvalue())


def _label(text: str) -> str:
    return printable(text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 1]}…")


def confusion(path: Path, counts: Array, classes: Sequence[str]) -> None:
    side, labels = min(3.5 + 0.35 * len(classes), 14), list(map(_label, classes))
    with figure(path, side + 0.5, side) as made:
        axes, shares = made.subplots(), counts / np.maximum(counts.sum(1, keepdims=True), 1)
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="predicted", ylabel="true", title="Held-out examples")
        if len(classes) <= _MOST_LABELLED:
            slanted = (
                {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
                if max(map(len, labels)) > 3
                else {}
            )
            axes.set_xticks(range(len(classes)), labels, **slanted)
            axes.set_yticks(range(len(classes)), labels)
        for true, predicted in np.argwhere(counts) if len(classes) <= _MOST_NUMBERED else ():
            colour = "white" if shares[true, predicted] > 0.5 else "black"
            axes.text(
                predicted, true, counts[true, predicted], ha="center", va="center", color=colour, size=9
            )


def scatter(path: Path, true: Array, predicted: Array, name: str) -> None:
    with figure(path, 5, 5) as made:
        axes = made.subplots()
        axes.scatter(true, predicted, s=10, alpha=0.5)
        ends = min(true.min(), predicted.min()), max(true.max(), predicted.max())
        axes.plot(ends, ends, color="grey", linewidth=1, label="a perfect prediction")
        axes.legend()
        axes.set(xlabel=f"true {_label(name)}", ylabel=f"predicted {_label(name)}", title="Held-out examples")
