"""The CPU back end: vectorised, threaded kernels, generated as LLVM IR and run in one native call."""

from gradloom.backends.cpu.backend import CpuBackend
from gradloom.backends.cpu.target import Target, get_num_threads, own_threads, set_num_threads, settings

__all__ = ["CpuBackend", "Target", "get_num_threads", "own_threads", "set_num_threads", "settings"]
