"""`gradloom train --backend mpi`. Rank 0 does all that one process would, and the others help it train."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from typer import Exit

from gradloom.cli import records
from gradloom.cli.settings import MPI
from gradloom.cli.terminal import note
from gradloom.distributed.ranks import Ranks, connect, launched_processes


def ranks_for(backend: str | None, resumed: Path | None) -> Ranks | None:
    """The job's processes, if the run is on MPI. They must meet before any of them claims the folder."""
    if backend is None and resumed is not None:
        with contextlib.suppress(OSError, ValueError):  # what is wrong with it is reported later
            backend = records.load_settings(resumed).settings.backend
    if backend == MPI:
        return connect()
    if (count := launched_processes()) > 1:
        note([f"Each of the {count} launched processes trains alone; to train together, pass --backend mpi"])
    return None


@contextlib.contextmanager
def following(ranks: Ranks) -> Iterator[None]:
    """For the ranks after the first. They print nothing, unless they have an error that it never heard of."""
    try:
        with (
            open(os.devnull, "w", encoding="utf-8") as nowhere,
            contextlib.redirect_stdout(nowhere),
            contextlib.redirect_stderr(nowhere),
            ranks.together(),
        ):
            yield
    except Exception:
        if ranks.failure_is_known:
            raise Exit(1) from None
        raise
