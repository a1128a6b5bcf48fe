"""One writer to a run's folder at a time, and no earlier run lost to one that replaces it.

The earlier run's files pass through `moving-…` on their way into and out of `replaced-…`. So wherever the
process is killed, the first holds files to move back, and the second holds a whole run.
"""

import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from gradloom.cli.folders import FILES, WEIGHTS
from gradloom.cli.records import SETTINGS
from gradloom.cli.terminal import note
from gradloom.training import checkpoints

LOCK = ".gradloom.lock"


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """The system ends the lock with the process, so a kill leaves none in force."""
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"{folder}: cannot be written; choose another --out")
    lock = FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise BlockingIOError(
            f"{folder}: another gradloom train is using it; wait for that to end, or choose another --out"
        ) from None
    try:
        _recover(folder)
        yield
    finally:
        lock.release()


def recover_if_idle(folder: Path) -> None:
    """For the commands that only read a run."""
    if not (_asides(folder, "moving") or _asides(folder, "replaced")):
        return
    with suppress(BlockingIOError, PermissionError), claimed(folder):
        return
    _name_replaced(folder)


@contextmanager
def starting_afresh(folder: Path) -> Iterator[None]:
    """An earlier run is set aside, and comes back if the new one ends before its first checkpoint."""
    aside = _set_aside(folder)
    try:
        yield
    finally:
        if not _has_weights(folder):
            (folder / SETTINGS).unlink(missing_ok=True)
            if aside:
                _bring_back(aside)
        elif aside:
            shutil.rmtree(aside)


def _has_weights(folder: Path) -> bool:
    return (folder / checkpoints.FILE_NAME).exists() or (folder / WEIGHTS).exists()


def _set_aside(folder: Path) -> Path | None:
    earlier = [name for name in FILES if (folder / name).exists()]
    if not earlier:
        return None
    tag = secrets.token_hex(4)
    moving = folder / f"moving-{tag}"
    moving.mkdir()
    for name in earlier:
        (folder / name).rename(moving / name)
    return moving.rename(folder / f"replaced-{tag}")


def _bring_back(aside: Path) -> None:
    moving = aside.rename(aside.with_name(aside.name.replace("replaced-", "moving-")))
    for name in FILES:
        if (moving / name).exists():
            (moving / name).replace(moving.parent / name)
    shutil.rmtree(moving)


def _asides(folder: Path, stage: str) -> list[Path]:
    """The latest is last. A folder that holds anything but a run's files is the user's own."""
    found = []
    for path in folder.glob(f"{stage}-*"):
        if re.fullmatch(rf"{stage}-[a-z0-9_]{{8}}", path.name) and path.is_dir():
            names = {file.name for file in path.glob("[!.]*")}
            if names and names.issubset(FILES):
                found.append(path)
    return sorted(found, key=lambda path: path.stat().st_mtime_ns)


def _recover(folder: Path) -> None:
    asides = _asides(folder, "moving")
    if not asides and not _has_weights(folder):
        asides = _asides(folder, "replaced")
        if asides:
            (folder / SETTINGS).unlink(missing_ok=True)
    if asides:
        _bring_back(asides[-1])
        note(
            [f"Brought the earlier run in {folder} back, since --overwrite ended before its first checkpoint"]
        )
    _name_replaced(folder)


def _name_replaced(folder: Path) -> None:
    for path in _asides(folder, "replaced"):
        note([f"{path} holds the run that --overwrite set aside; use it as any run's folder, or remove it"])
