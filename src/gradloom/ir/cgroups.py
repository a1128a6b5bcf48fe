"""The limits that Linux's control groups put on this process: a container's, a batch job's or a service's."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _folders(controller: str) -> Iterator[Path]:
    """Those of its group and all above it, in either version. A container sees only the last."""
    with contextlib.suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = PurePosixPath(path.lstrip("/"))
                yield from (MOUNT / controllers / part for part in (group, *group.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """None are given for a file that is absent, or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []


def cores() -> int | None:
    quotas = (
        _numbers(x, "cpu.max") or _numbers(x, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for x in _folders("cpu")
    )
    return min((math.ceil(quota[0] / quota[1]) for quota in quotas if quota and quota[0] > 0), default=None)


def available_cores() -> int:
    """Those that the affinity and the quota allow."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, cores() or allowed)


def memory_bytes() -> int | None:
    limits = (_numbers(x, "memory.max") or _numbers(x, "memory.limit_in_bytes") for x in _folders("memory"))
    return min((limit[0] for limit in limits if limit), default=None)
