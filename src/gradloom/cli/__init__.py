"""The `gradloom` command."""

import io
import sys
from typing import Annotated

import typer

from gradloom.cli.graphs import convert, inspect, run
from gradloom.cli.settings import Model
from gradloom.cli.training import train
from gradloom.cli.using import evaluate, export, predict
from gradloom.graphs.listing import printable
from gradloom.ir.devices import DeviceError
from gradloom.version import __version__

__all__ = ["Model", "app", "main", "train"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (train, evaluate, predict, export, inspect, run, convert):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"gradloom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Deep learning compiled to native code, with no compiler to install."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # the user's texts may have letters that the terminal lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="gradloom")
    except (OSError, ValueError, MemoryError, FloatingPointError, ModuleNotFoundError, DeviceError) as error:
        sys.exit(printable(f"error: {_message(error)}"))


def _message(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}"
    return str(getattr(error, "cause", error))  # Ray wraps a worker's error in its traceback
