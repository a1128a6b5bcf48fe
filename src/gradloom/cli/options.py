"""The options that several commands share."""

from typing import Annotated

from typer import Option

Overwrite = Annotated[bool, Option("--overwrite", help="Replace the file if it exists.")]
Device = Annotated[str, Option(help="cpu, or cuda for an NVIDIA GPU.")]
DecimalMark = Annotated[
    str | None,
    Option(
        help="A table's decimal mark, '.' or ',', where its numbers leave that open.",
        metavar="MARK",
        show_default=False,
        rich_help_panel="Data",
    ),
]
