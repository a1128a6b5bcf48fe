"""Reading a file of bounded size, and writing one so that a crash or a full disk leaves the old one whole."""

import contextlib
import os
import secrets
import zlib
from pathlib import Path


def read_whole(path: Path, largest: int) -> bytes:
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device may never end
        raise ValueError("expected a regular file")
    if path.stat().st_size > largest:
        raise ValueError(f"expected at most {largest:,} bytes in this format, got {path.stat().st_size:,}")
    return path.read_bytes()


def write_atomically(path: Path, *contents: bytes | memoryview) -> None:
    path = path.resolve()  # write through a link, not over it
    partial = path.with_name(f"{_partial_prefix(path)}{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            file.writelines(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            partial.chmod(path.stat().st_mode)
        os.replace(partial, path)
        _sync_folder(path.parent)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()


def _partial_prefix(path: Path) -> str:
    return f".{zlib.crc32(os.fsencode(path.name)):08x}"  # the name itself may be as long as a name can be


def _sync_folder(folder: Path) -> None:
    """So that the new name outlasts a power cut, on the systems that can promise it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_partials(path: Path) -> None:
    """What writers of `path` left when they were killed."""
    path = path.resolve()
    for partial in path.parent.glob(f"{_partial_prefix(path)}*.partial"):
        partial.unlink(missing_ok=True)
