"""Programs and code on disk, by key. Whatever goes wrong with it costs a recompile and nothing else."""

import contextlib
import functools
import hashlib
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

_LIMITS = {"kernels": 96 * 2**20, "programs": 32 * 2**20}  # bytes, by folder
_SUFFIX = ".kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size
# Someone may have left a link or a pipe under an entry's name.
_READ_FLAGS = os.O_RDONLY | sum(getattr(os, flag, 0) for flag in ("O_NOFOLLOW", "O_NONBLOCK", "O_BINARY"))


def _is_private(status: os.stat_result) -> bool:
    """Entries are executed, so nobody else may have been able to write them."""
    return not hasattr(os, "geteuid") or (status.st_uid == os.geteuid() and not status.st_mode & 0o022)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


class DiskCache:
    """One file for each key: a checksum, then the code. The least recently used go first when it is full."""

    def __init__(self, directory: Path, limit_bytes: int = _LIMITS["kernels"]) -> None:
        self.directory = directory
        self.limit_bytes = limit_bytes
        self._room_bytes = 0  # how much this process may add before it measures the directory again

    def get(self, key: str) -> bytes | None:
        path = self.directory / (key + _SUFFIX)
        try:
            descriptor = os.open(path, _READ_FLAGS)
            try:
                status = os.fstat(descriptor)
                if not (stat.S_ISREG(status.st_mode) and _is_private(status)):
                    return None
                stored = os.read(descriptor, min(status.st_size, self.limit_bytes))
            finally:
                os.close(descriptor)
        except OSError:
            return None
        checksum, code = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
        if checksum != _checksum(key, code):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return code

    def put(self, key: str, code: bytes) -> None:
        entry = _checksum(key, code) + code
        with contextlib.suppress(OSError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _is_private(self.directory.stat()) or len(entry) > self.limit_bytes // 4:
                return
            if len(entry) > self._room_bytes:
                self._make_room()
            self._room_bytes -= len(entry)
            # The suffix lets eviction find what a killed writer leaves behind.
            descriptor, partial = tempfile.mkstemp(_SUFFIX, "partial-", self.directory)
            try:
                with open(descriptor, "wb") as file:
                    file.write(entry)
                os.replace(partial, self.directory / (key + _SUFFIX))
            finally:
                Path(partial).unlink(missing_ok=True)

    def _make_room(self) -> None:
        """Leave a quarter of the limit free."""
        entries = []
        for path in self.directory.glob("*" + _SUFFIX):
            with contextlib.suppress(OSError):  # another process may be evicting too
                status = path.lstat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        self._room_bytes, kept = self.limit_bytes // 4, 0
        for _, size, path in sorted(entries, reverse=True):
            kept += size
            if kept > self.limit_bytes - self._room_bytes:
                with contextlib.suppress(OSError):
                    path.unlink()


def disk_cache(folder: str) -> DiskCache:
    root = os.environ.get("GRADLOOM_CACHE_DIR") or platformdirs.user_cache_dir("gradloom")
    return _disk_cache(os.path.expanduser(root), folder)


@functools.cache
def _disk_cache(root: str, folder: str) -> DiskCache:
    return DiskCache(Path(root, folder), _LIMITS[folder])
