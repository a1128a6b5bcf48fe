"""Runs a command in a network namespace that has loopback alone: `python benchmarks/loopback.py COMMAND...`.

Left alone, Ray probes cloud metadata addresses and sends a usage notice. Wine runs under it too.
It needs Linux.
"""

import ctypes
import functools
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

PREFIX = (sys.executable, __file__)

_NEW_NETWORK, _NEW_USER = 0x40000000, 0x10000000
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1


@functools.cache
def obstacle():
    """Why it cannot be done here, or None."""
    done = subprocess.run([*PREFIX, sys.executable, "-c", ""], capture_output=True, text=True)
    if done.returncode == 0:
        return None
    lines = done.stderr.strip().splitlines()
    return lines[-1] if lines else "it failed"


def _leave_the_network():
    import fcntl

    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NETWORK | (_NEW_USER if user else 0)):
        raise OSError(ctypes.get_errno(), "no network namespace can be made")
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {user} 1")
        Path("/proc/self/gid_map").write_text(f"0 {group} 1")
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", _UP))


if __name__ == "__main__":
    _leave_the_network()
    with tempfile.TemporaryDirectory() as home:
        # With this file, Ray asks no metadata service.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        quiet = {
            "HOME": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | quiet).returncode)
