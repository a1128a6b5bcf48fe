"""Showing how training goes: a live bar on a terminal, and a line for each epoch everywhere."""

import shutil
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LINES = 30  # within an epoch, where there is no terminal
_BAR_WIDTH, _LEAST_COLUMNS_FOR_BAR = 16, 80


def _figure(score: float) -> str:
    return f"{score:,.0f}" if 99.5 <= abs(score) < 1e9 else f"{score:#.3g}"


def _duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60}h {minutes % 60:02}m"
    return f"{minutes}m {whole:02}s" if minutes else f"{whole}s"


class Progress:
    def __init__(self, epochs: int, batches: int | None, shown: bool) -> None:
        self._epochs, self.batches, self._shown = epochs, batches, shown
        self._bar: Any = None
        self._room = 0  # for the figures beside the bar
        self._started = self._drawn = self._lined = 0.0
        self._title, self._number = "", 0
        self._first: tuple[float, int, int] | None = None

    @contextmanager
    def epoch(self, number: int) -> Iterator[None]:
        self._title = f"epoch {number:{len(str(self._epochs))}}/{self._epochs}"
        self._started, self._number, self._first = time.perf_counter(), number, None
        if not (self._shown and sys.stdout.isatty()):
            yield
            return
        from rich import console, progress  # only a terminal needs it

        width = shutil.get_terminal_size().columns
        has_bar = width >= _LEAST_COLUMNS_FOR_BAR
        columns: list[Any] = ["{task.description}", progress.MofNCompleteColumn(), "{task.fields[status]}"]
        if has_bar:
            columns.insert(1, progress.BarColumn(bar_width=_BAR_WIDTH))
        self._room = width - len(f"{self._title} {self.batches}/{self.batches} ")
        self._room -= _BAR_WIDTH + 1 if has_bar else 0
        # Drawn from `advance`, because a refreshing thread would compete with the kernels for a core.
        # rich's shared console remembers what stdout was when anyone first used it.
        self._bar = progress.Progress(*columns, console=console.Console(), auto_refresh=False, transient=True)
        self._task = self._bar.add_task(self._title, total=self.batches, status="")
        with self._bar:
            yield

    def advance(self, batches: int, rows: int, loss: float | None) -> None:
        now = time.perf_counter()
        if self._first is None:  # speed is counted from here, past compiling and what an earlier process did
            self._first, self._lined = (now, batches, rows), now
        since, batches_before, rows_before = self._first
        seconds = max(now - since, 1e-9)
        figures = [] if loss is None else [f"loss {_figure(loss)}"]
        if self.batches and batches > batches_before:
            remaining = self.batches * (self._epochs - self._number + 1) - batches
            figures.append(f"{_duration(remaining * seconds / (batches - batches_before))} left")
        speed = f"{(rows - rows_before) / seconds:,.0f} examples/s"
        if now > since and self._fits([*figures, speed]):
            figures.insert(0 if loss is None else 1, speed)
        while figures and not self._fits(figures):
            figures.pop()
        status = "  ".join(figures)
        if self._bar is not None and now - self._drawn >= _SECONDS_BETWEEN_REDRAWS:
            self._drawn = now
            self._bar.update(self._task, completed=batches, status=status, refresh=True)
        elif self._bar is None and self._shown and now - self._lined >= _SECONDS_BETWEEN_LINES:
            self._lined = now
            print(
                f"{self._title}  batch {batches}{f'/{self.batches}' if self.batches else ''}  {status}",
                flush=True,
            )

    def _fits(self, figures: list[str]) -> bool:
        return self._bar is None or len("  ".join(figures)) <= self._room

    def say(self, text: str) -> None:
        if self._shown:
            print(text, flush=True)

    def summarise(self, scores: Mapping[str, float]) -> None:
        if self._shown:
            figures = "  ".join(f"{name} {_figure(score)}" for name, score in scores.items())
            print(f"{self._title}  {figures}  {time.perf_counter() - self._started:.1f}s", flush=True)
