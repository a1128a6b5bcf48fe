"""Installing the emulators, and a Python of another platform with the project's dependencies."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"  # so that pip's bytecode is valid there


def _is_installed(package):
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout == "installed"


def install_debian_packages(*packages):
    if not shutil.which("apt-get"):
        sys.exit(f"error: this needs Debian or a system like it, for the packages {', '.join(packages)}")
    missing = [package for package in packages if not _is_installed(package)]
    if not missing:
        return
    install = ["apt-get", "install", "--yes", "--quiet=2", "--no-install-recommends", *missing]
    if os.getuid() != 0:
        sys.exit(f"error: packages are missing; install them with: sudo {' '.join(install)}")
    subprocess.run(["apt-get", "update", "--quiet=2"], check=True)
    subprocess.run(install, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"}, check=True)


def _requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    runners = [name for name in project["optional-dependencies"]["test"] if name.startswith("pytest")]
    return [*project["dependencies"], *runners]


def install_python(prefix, conda_platform, site_packages, wheel_platforms, extra_requirements=()):
    """Fill `prefix` anew, unless it was completed with the same requirements."""
    requirements = [*_requirements(), *extra_requirements]
    record, wanted = prefix / "installed.txt", "\n".join([PYTHON_VERSION, *requirements])
    if record.exists() and record.read_text() == wanted:
        return
    if not shutil.which("micromamba"):
        sys.exit(f"error: a Python for {conda_platform} comes from conda-forge; put micromamba on the PATH")
    print(f"Installing Python {PYTHON_VERSION} for {conda_platform} into {prefix}", flush=True)
    if prefix.exists():
        shutil.rmtree(prefix)
    create = ["micromamba", "create", "--yes", "--quiet", "--override-channels", "--channel=conda-forge"]
    create += [f"--prefix={prefix}", f"--platform={conda_platform}"]
    subprocess.run([*create, f"python={PYTHON_VERSION}"], check=True)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-warn-conflicts"]
    install += [f"--target={prefix / site_packages}", "--only-binary=:all:"]
    install += [f"--platform={tag}" for tag in wheel_platforms]
    subprocess.run([*install, *requirements], check=True)
    record.write_text(wanted)
