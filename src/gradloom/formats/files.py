"""Writing a file so that a crash or a full disk leaves the old one whole."""

import os
import secrets
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    path = path.resolve()  # write through a link, not over it
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with open(partial, "xb") as file:
            file.write(content)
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
