"""Windows on x86-64, under Wine. Wine runs only in a network of loopback alone."""

import os
import shutil
import subprocess
import sys

from benchmarks import loopback

from .installing import ROOT, install_debian_packages, install_python

FOLDER = ROOT / ".venv-windows"
LEAST_ACCURACY = 0.95
LEFT_OUT = ["passes_alone", "aarch64"]  # they run no kernel
_PYTHON, _WINE_PREFIX = FOLDER / "python", FOLDER / "wine"

# Wine 8 lacks this library, from which Rust programs such as safetensors take random bytes.
_BCRYPT_PRIMITIVES = "LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng = advapi32.SystemFunction036\n"


def _on_drive_z(path):
    return "Z:" + str(path).replace("/", "\\")


def _run_wine(*command):
    environment = os.environ | {
        "WINEPREFIX": str(_WINE_PREFIX),
        "WINEDEBUG": "-all",
        "LC_ALL": "C.UTF-8",  # English, so the code page is 1252
        # No installers, menus or debugger; and Microsoft's C library, which comes with Python, not Wine's.
        "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe,winedbg.exe=;ucrtbase=n,b",
        "WINEPATH": _on_drive_z(_PYTHON / "Library" / "bin"),
        "PYTHONPATH": _on_drive_z(ROOT / "src"),
    }
    # Wine's server would outlive the command. This ends the one of our prefix alone.
    script = 'trap "wineserver --kill" EXIT; trap "exit 130" INT TERM; wine "$@"'
    # Python under Wine starts only if its standard streams are pipes.
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    guarded = [*loopback.PREFIX, "sh", "-c", script, "sh", *command]
    with subprocess.Popen(guarded, cwd=ROOT, env=environment, **pipes) as wine:
        wine.stdin.close()
        while output := wine.stdout.read1():
            print(output.decode("cp1252", "replace"), end="", flush=True)
    return wine.returncode


def install():
    if reason := loopback.obstacle():
        sys.exit(f"error: Wine is run only in a network of loopback alone, and there can be none: {reason}")
    install_debian_packages("wine", "wine64", "binutils-mingw-w64-x86-64")
    # pip reads a dependency's conditions as they hold here, so it would leave out those for Windows alone.
    install_python(_PYTHON, "win-64", "Lib/site-packages", ["win_amd64"], ["colorama", "tzdata"])
    definition = _PYTHON / "bcryptprimitives.def"
    definition.write_text(_BCRYPT_PRIMITIVES)
    link = ["x86_64-w64-mingw32-ld", "--shared", "--entry=0", "-o", definition.with_suffix(".dll")]
    subprocess.run([*link, definition], check=True)
    if not (configured := _WINE_PREFIX / "configured").exists():
        shutil.rmtree(_WINE_PREFIX, ignore_errors=True)
        if _run_wine("winecfg", "-v", "win10"):
            sys.exit(f"error: Wine could not set up {_WINE_PREFIX}")
        configured.touch()


def lenet_options():
    return []


def run_python(*arguments):
    return _run_wine(_PYTHON / "python.exe", *arguments)
