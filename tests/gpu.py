"""The GPU that tests use: the real one under `make test-gpu`, and else the stand-in in `simulated/`."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from gradloom.backends.cuda import ptx

IS_REAL = bool(os.environ.get("GRADLOOM_TEST_GPU"))
STAND_IN = str(Path(__file__).parent / "simulated")
_assembled = set()


def start():
    if not IS_REAL and STAND_IN not in sys.path:
        sys.path.insert(0, STAND_IN)


def assemble_new_kernels():
    """With NVIDIA's assembler, for two generations of cards."""
    sources = set() if IS_REAL or "cupy" not in sys.modules else set(sys.modules["cupy"].cuda.sources)
    if (ptxas := ptx.from_wheel("*/bin/ptxas")) is None and sources:
        pytest.skip("the kernels ran, but the nvidia-cuda-nvcc wheel is not there to assemble them")
    for source in sources - _assembled:
        for architecture in (80, 90):
            command = [ptxas, f"-arch=sm_{architecture}", "--warning-as-error", "-o", os.devnull, "-"]
            done = subprocess.run(command, input=ptx.translate(source, architecture), capture_output=True)
            assert done.returncode == 0, done.stderr.decode()
        _assembled.add(source)
