"""The `gradloom` command."""

import sys
from typing import Annotated

import typer

from gradloom.cli.graphs import convert, inspect, run
from gradloom.cli.training import Model, train
from gradloom.graphs.listing import printable
from gradloom.version import __version__

__all__ = ["Model", "app", "main", "train"]

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
for _command in (train, inspect, run, convert):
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
    try:
        app(prog_name="gradloom")
    except (OSError, ValueError, MemoryError, FloatingPointError, ModuleNotFoundError) as error:
        from_system = isinstance(error, OSError) and error.filename is not None
        message = (
            f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and from_system else error
        )
        sys.exit(printable(f"error: {message}"))
