"""Showing how training goes: a live bar on a terminal, and a line for each epoch everywhere."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_SECONDS_BETWEEN_REDRAWS = 0.1


class Progress:
    def __init__(self, epochs: int, batches: int | None, shown: bool) -> None:
        self._epochs, self._batches, self._shown = epochs, batches, shown
        self._bar: Any = None
        self._started = self._drawn = 0.0
        self._title = ""

    @contextmanager
    def epoch(self, number: int) -> Iterator[None]:
        self._title = f"epoch {number:{len(str(self._epochs))}}/{self._epochs}"
        self._started = time.perf_counter()
        if not (self._shown and sys.stdout.isatty()):
            yield
            return
        from rich import progress  # only a terminal needs it

        columns = (
            "{task.description}",
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            "{task.fields[status]}",
        )
        # Drawn from `advance`, because a refreshing thread would compete with the kernels for a core.
        self._bar = progress.Progress(
            *columns, progress.TimeRemainingColumn(), auto_refresh=False, transient=True
        )
        self._task = self._bar.add_task(self._title, total=self._batches, status="")
        with self._bar:
            yield

    def advance(self, batches: int, rows: int, loss: float) -> None:
        now = time.perf_counter()
        if self._bar is not None and now - self._drawn >= _SECONDS_BETWEEN_REDRAWS:
            self._drawn = now
            status = f"loss {loss:#.3g}  {rows / (now - self._started):,.0f} examples/s"
            self._bar.update(self._task, completed=batches, status=status, refresh=True)

    def summarise(self, scores: Mapping[str, float]) -> None:
        if self._shown:
            figures = "  ".join(f"{name} {score:#.3g}" for name, score in scores.items())
            print(f"{self._title}  {figures}  {time.perf_counter() - self._started:.1f}s", flush=True)
