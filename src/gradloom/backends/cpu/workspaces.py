"""The working memory of calls. All programs share one pool, with a workspace for each concurrent call."""

import contextlib
import ctypes
import weakref

import numpy as np

from gradloom.backends.cpu import status
from gradloom.compiler.arena import ALIGNMENT
from gradloom.core.memory import address
from gradloom.ir import Array
from gradloom.ir.types import int64

# Tapes up to this size stay for the next call, which then needs no fresh pages.
_MOST_KEPT_TAPE_BYTES = 2**25


class Workspace:
    """It starts with the status block. The runtime allocates the tapes, and notes them in `records`."""

    def __init__(self, nbytes: int, tapes: int) -> None:
        self.nbytes, self.tapes = nbytes, tapes
        words = np.empty((nbytes + ALIGNMENT) // 8, int64)
        self.words = words[-address(words) % ALIGNMENT // 8 :]
        self.address = address(self.words)
        self._records = np.zeros((tapes, 2), int64)
        self.words[status.TAPE_RECORDS] = address(self._records)
        weakref.finalize(self, _free, self._records).atexit = False

    def trim_tapes(self) -> None:
        if sum(self._records[:, 1].tolist()) > _MOST_KEPT_TAPE_BYTES:
            _free(self._records)


def _free(records: Array) -> None:
    addresses, records[:] = (
        records[:, 0].tolist(),
        0,
    )  # so that an interrupt cannot leave one to be freed twice
    for memory in filter(None, addresses):
        ctypes.pythonapi.PyMem_RawFree(ctypes.c_void_p(memory))


idle: list[Workspace] = []


def take(nbytes: int, tapes: int) -> Workspace:
    """The last to become idle, or a larger one in its place. Append it to `idle` after the call."""
    try:
        workspace = idle.pop()
    except IndexError:
        return Workspace(nbytes, tapes)
    if workspace.nbytes >= nbytes and workspace.tapes >= tapes:
        return workspace
    nbytes, tapes = max(nbytes, workspace.nbytes), max(tapes, workspace.tapes)
    del workspace  # so that the two never exist together
    return Workspace(nbytes, tapes)


def release(nbytes: int) -> None:
    """A program that needed so much has died. Free the workspaces that grew for it."""
    for workspace in list(idle):
        if workspace.nbytes == nbytes:
            with contextlib.suppress(ValueError):  # another thread has taken it since
                idle.remove(workspace)
