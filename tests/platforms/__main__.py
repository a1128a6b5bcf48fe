"""`python -m tests.platforms windows|arm [PYTEST ARGUMENTS]`. With arguments, LeNet is left out."""

import json
import shutil
import sys

from . import arm, windows
from .installing import ROOT

PLATFORMS = {"arm": arm, "windows": windows}
TOPICS = (
    "cache",
    "compiler",
    "control",
    "interrupts",
    "jit",
    "kernels",
    "portability",
    "random_programs",
    "safety",
    "small_loops",
    "splitting",
)


def train_lenet(platform):
    run = platform.FOLDER / "lenet"
    shutil.rmtree(run, ignore_errors=True)
    out = run.relative_to(ROOT)
    if platform.run_python("-m", "gradloom", "train", "lenet", *platform.lenet_options(), "--out", out):
        sys.exit("error: gradloom train lenet failed")
    accuracy = json.loads((run / "metrics.json").read_text())["test_accuracy"]
    if accuracy < platform.LEAST_ACCURACY:
        sys.exit(f"error: expected LeNet to reach an accuracy of {platform.LEAST_ACCURACY}, got {accuracy}")


def run_tests(platform, arguments):
    files = " ".join(f"tests/test_{topic}.py" for topic in TOPICS)
    # The arguments may replace each of these: files replace `testpaths`, and of two options the later holds.
    settings = ["-o", f"testpaths={files}", "-o", f"cache_dir={platform.FOLDER.name}/pytest"]
    settings += ["-n", "auto", "--maxprocesses", "4", "-m", "not slow"]
    settings += ["-k", f"not ({' or '.join(platform.LEFT_OUT)})"]
    return platform.run_python("-m", "pytest", *settings, *arguments)


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in PLATFORMS:
        sys.exit(__doc__)
    platform, arguments = PLATFORMS[sys.argv[1]], sys.argv[2:]
    platform.install()
    if not arguments:
        train_lenet(platform)
    sys.exit(run_tests(platform, arguments))


if __name__ == "__main__":
    main()
