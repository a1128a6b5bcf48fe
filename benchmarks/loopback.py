"""Runs a command in a network namespace that has loopback alone: `python benchmarks/loopback.py COMMAND...`.

Left alone, Ray probes cloud metadata addresses and sends a usage notice. It needs Linux.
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
    return (done.stderr.strip().splitlines() or ["it failed"])[-1] if done.returncode else None


def _leave_the_network():
    import fcntl

    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(_NEW_NETWORK | (_NEW_USER if user else 0)):
        raise OSError(ctypes.get_errno(), "no network namespace can be made")
    for name, text in (
        {"setgroups": "deny", "uid_map": f"0 {user} 1", "gid_map": f"0 {group} 1"}.items() if user else ()
    ):
        Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sh22x", b"lo", _UP))


if __name__ == "__main__":
    _leave_the_network()
    with tempfile.TemporaryDirectory() as home:
        Path(home, "ray_bootstrap_config.yaml").write_text(
            "{}"
        )  # with this file, Ray asks no metadata service
        quiet = {
            "HOME": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        sys.exit(subprocess.run(sys.argv[1:], env=os.environ | quiet).returncode)
