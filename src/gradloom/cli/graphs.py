"""`gradloom inspect`, `run` and `convert`."""

import contextlib
import io
import zipfile
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gradloom.cli.options import Device, Overwrite
from gradloom.cli.terminal import check_free, say
from gradloom.core import tree
from gradloom.core.tracing import making_on
from gradloom.data import read_arrays
from gradloom.formats.files import write_atomically
from gradloom.graphs import Graph
from gradloom.ir import Array, Type
from gradloom.ir.devices import as_device

GraphFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="An ONNX file, or a SameDiff file whose name ends in .fb.")
]
Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--output", metavar="NAME", help="A value to give, in place of the graph's outputs. Repeatable."
    ),
]

_MOST_NUMBERS_SHOWN = 100


def inspect(file: GraphFile) -> None:
    """List a graph: its inputs, variables and nodes, with branches and loops as nested scopes."""
    print(_load(file))


def run(
    file: GraphFile,
    inputs: Annotated[
        list[str] | None,
        typer.Option(
            "--input", metavar="NAME=X.npy", help="The value of an input or a variable. Repeatable."
        ),
    ] = None,
    outputs: Outputs = None,
    out: Annotated[Path | None, typer.Option(metavar="Y.npz", help="Save the results, by name.")] = None,
    overwrite: Overwrite = False,
    device: Device = "cpu",
) -> None:
    """Run a graph once, and show its results."""
    if out is not None:
        check_free(out, overwrite)
    graph = _load(file).to_device(device)
    with _as_user_error(), making_on(as_device(device)):
        found = graph.run(dict(_feed(graph, given) for given in inputs or ()), outputs or None)
    results = {
        name: np.asarray(x)
        for name, x in tree.named_leaves(dict(zip(outputs or graph.outputs, found, strict=True)))
        if x is not None
    }
    for name, array in results.items():
        say(f"{name}: {Type(array.shape, array.dtype)}")
        print(np.array2string(array, threshold=_MOST_NUMBERS_SHOWN))
    if out is not None:
        write_atomically(out, _archive(results))


def convert(
    file: GraphFile,
    out: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="The ONNX file to write.")],
    outputs: Outputs = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a graph, or a part of it, as ONNX."""
    if out.suffix.lower() == ".fb":
        raise ValueError(f"{out}: only ONNX can be written; end the name in .onnx")
    check_free(out, overwrite)
    graph = _load(file)
    with _as_user_error():
        graph = graph.extract(outputs) if outputs else graph
        import_module("gradloom.onnx").save(graph, out)
    say(f"Saved {out}: {graph.extra_repr()}")


def _load(file: Path) -> Graph:
    reader = import_module("gradloom.samediff" if file.suffix.lower() == ".fb" else "gradloom.onnx")
    graph: Graph = reader.load(file)
    return graph


@contextlib.contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError) as error:
        raise ValueError(" ".join(str(error.args[0]).split())) from None


def _feed(graph: Graph, given: str) -> tuple[str, Array]:
    name, separator, path = given.partition("=")
    if not separator and len(graph.inputs) != 1:
        raise ValueError(
            f"--input: expected NAME=X.npy with a name among {list(graph.inputs or graph.variables)}, got "
            f"{given!r}"
        )
    name, path = (name, path) if separator else (graph.inputs[0], given)
    if len(arrays := read_arrays(path)) != 1:
        raise ValueError(f"{path}: expected one array, got {list(arrays)}; save it alone with np.save")
    return name, np.array(*arrays.values())


def _archive(arrays: dict[str, Any]) -> bytes:
    """As `np.savez` writes it, which cannot take every name."""
    contents = io.BytesIO()
    with zipfile.ZipFile(contents, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array)
    return contents.getvalue()
