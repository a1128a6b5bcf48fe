"""Streams, as far as capturing goes: a launch that is captured runs only when its graph does."""

import threading
from functools import partial
from types import SimpleNamespace

_current = threading.local()


def capturing():
    return getattr(_current, "launches", None) is not None


def capturable(launch):
    def queue(grid, block, args):
        if capturing():
            _current.launches.append(partial(launch, grid, block, tuple(args)))
        else:
            launch(grid, block, args)

    return queue


class Stream:
    def __init__(self, non_blocking=False):
        assert non_blocking, "other threads' work on the default stream would break a capture"

    def __enter__(self):
        return self

    def __exit__(self, *error):
        assert not capturing()

    def begin_capture(self):
        _current.launches = []

    def end_capture(self):
        launches, _current.launches = _current.launches, None
        return SimpleNamespace(launch=lambda: [launch() for launch in launches])
