"""AArch64 Linux, under qemu's emulation of single programs."""

import os
import shlex
import subprocess

import numpy as np

import gradloom as gl

from .installing import PYTHON_VERSION, ROOT, install_debian_packages, install_python

FOLDER = ROOT / ".venv-arm"
LEAST_ACCURACY = 0.7
# For time: schedules for other processors, two of three thread counts, and tests that run no kernel.
LEFT_OUT = ["512-bit", "128-bit", "repeatable_results[1]", "repeatable_results[7]", "passes_alone", "aarch64"]
# qemu 7.2 fails an assertion of its own, in cpu_exec, in the forked child of a process with threads.
LEFT_OUT += ["a_forked_child"]
_PYTHON = FOLDER / "bin" / "emulated-python"


def install():
    install_debian_packages("qemu-user", "libc6-arm64-cross", "libstdc++6-arm64-cross")
    tags = ["manylinux2014_aarch64", *(f"manylinux_2_{minor}_aarch64" for minor in range(17, 35))]
    install_python(FOLDER, "linux-aarch64", f"lib/python{PYTHON_VERSION}/site-packages", tags)
    # With -0, Python takes this script for `sys.executable`, so its own subprocesses are emulated too.
    qemu = 'qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -0 "$0"'
    _PYTHON.write_text(f'#!/bin/sh\nexec {qemu} {shlex.quote(str(FOLDER / "bin" / "python"))} "$@"\n')
    _PYTHON.chmod(0o755)


def lenet_options():
    """qemu computes each float in software. An epoch of all digits at full size would take a quarter hour."""
    images, labels = (np.asarray(part) for part in gl.datasets.load_mnist()[0])
    chosen = np.random.default_rng(0).permutation(len(labels))[:600]
    halved = images[chosen].reshape(-1, 1, 14, 2, 14, 2).mean((3, 5))
    np.savez(FOLDER / "digits.npz", x=halved, y=labels[chosen])
    return ["--data", FOLDER / "digits.npz", "--epochs", "1", "--batch-size", "16"]


def run_python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    return subprocess.run([_PYTHON, *arguments], cwd=ROOT, env=environment).returncode
