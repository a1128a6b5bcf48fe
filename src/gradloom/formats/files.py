"""Reading a file of bounded size, and writing one so that a crash or a full disk leaves the old one whole."""

import os
import secrets
from pathlib import Path


def read_whole(path: Path, largest: int) -> bytes:
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device may never end
        raise ValueError("expected a regular file")
    if path.stat().st_size > largest:
        raise ValueError(f"expected at most {largest:,} bytes in this format, got {path.stat().st_size:,}")
    return path.read_bytes()


def write_atomically(path: Path, *contents: bytes | memoryview) -> None:
    path = path.resolve()  # write through a link, not over it
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            file.writelines(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            partial.chmod(path.stat().st_mode)
        os.replace(partial, path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None
    finally:
        if partial.exists():
            partial.unlink()
