"""The package as a user gets it: outside the checkout, with no extras and no compiler."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def _run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_training_works_once_installed(source, tmp_path):
    if source == "wheel":
        _run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists() and shutil.which("git"):
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")
    programs, own = tmp_path / "venv" / "bin", {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    _run(sys.executable, "-m", "venv", programs.parent)
    _run(programs / "pip", "install", package, env=own)
    bare = {"cwd": tmp_path, "env": {"PATH": str(programs), "HOME": str(tmp_path)}}
    _run("gradloom", "train", "lenet", "--epochs", "2", "--out", "run", **bare)
    assert json.loads((tmp_path / "run" / "metrics.json").read_text())["test_accuracy"] > 0.85
    refused = subprocess.run(
        ["gradloom", "export", "run", "out.onnx"], capture_output=True, text=True, **bare
    )
    assert (
        refused.stderr
        == "error: gl.onnx needs the onnx package; install it with: pip install 'gradloom[onnx]'\n"
    )
