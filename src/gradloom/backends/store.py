"""Programs and compiled kernels as entries of the disk cache: a line of JSON, then raw bytes."""

import builtins
import dataclasses
import functools
import hashlib
import json
import secrets
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gradloom.backends.cache import disk_cache
from gradloom.backends.interface import Code
from gradloom.compiler import Program
from gradloom.compiler.fingerprints import GraphFingerprint
from gradloom.version import __version__

_PACKAGE, _IMPORTED_AT = Path(__file__).parents[1], time.time()


@functools.cache
def _compiler() -> str:
    """Stands for all that decides what the compiler makes. NumPy folds its constants."""
    import llvmlite

    digest = hashlib.sha256(f"{__version__} {llvmlite.__version__} {np.__version__}".encode())
    for path in sorted(_PACKAGE.rglob("*.py")):
        try:
            text = path.read_bytes()
            is_running = not _IMPORTED_AT <= path.stat().st_mtime <= time.time()
        except OSError:
            is_running = False
        if not is_running:  # it has changed since it was imported, so no other process may trust our entries
            return secrets.token_hex()
        digest.update(text)
    return digest.hexdigest()


def key(*parts: str) -> str:
    return hashlib.sha256("\0".join([_compiler(), *parts]).encode()).hexdigest()


def _read(folder: str, key: str) -> tuple[Any, bytes] | None:
    if (entry := disk_cache(folder).get(key)) is None:
        return None
    header, _, payload = entry.partition(b"\n")
    try:
        return json.loads(header), payload
    except ValueError:
        return None


def _write(folder: str, key: str, header: Any, payload: bytes) -> None:
    disk_cache(folder).put(key, json.dumps(header, separators=(",", ":")).encode() + b"\n" + payload)


def named(failures: Sequence[tuple[type[Exception], str]]) -> list[tuple[str, str]]:
    """A class of the user's is known by its identity, in this process alone."""
    return [
        (error.__name__ if _is_built_in(error) else f"{id(error)}", message) for error, message in failures
    ]


def _is_built_in(error: type[Exception]) -> bool:
    return getattr(builtins, error.__name__, None) is error


def write_code(key: str, code: Code) -> None:
    if all(_is_built_in(error) for error, _ in code.failures):
        _write("kernels", key, [code.steps, code.shared_bytes, named(code.failures), code.note], code.binary)


def read_code(key: str) -> Code | None:
    if (entry := _read("kernels", key)) is None:
        return None
    (steps, shared_bytes, failures, note), binary = entry
    return Code(binary, steps, shared_bytes, [(getattr(builtins, n), text) for n, text in failures], note)


def write_program(
    graph: GraphFingerprint, machine: str, program: Program, kernels: list[str], guards: list[str]
) -> None:
    """The graph's own constants may be large or private, so an entry only says which they are."""
    places = {id(array): place for place, array in enumerate(graph.constants)}
    constants = [places.get(id(array), [array.dtype.name, array.shape]) for array in program.constants]
    payload = b"".join(array.tobytes() for array in program.constants if id(array) not in places)
    fields = vars(dataclasses.replace(program, constants=[]))
    _write("programs", key(machine, graph.digest), [fields, constants, kernels, guards], payload)


def read_program(graph: GraphFingerprint, machine: str) -> tuple[Program, list[str], list[str]] | None:
    """The program, the keys of its kernels, and what it assumes of the sizes."""
    if (entry := _read("programs", key(machine, graph.digest))) is None:
        return None
    ((fields, constants, kernels, guards), payload), offset = entry, 0
    program = Program(**fields)
    for constant in constants:
        if isinstance(constant, int):
            program.constants.append(graph.constants[constant])
        else:
            array = np.ndarray(constant[1], constant[0], payload, offset).copy()
            program.constants.append(array)
            offset += array.nbytes
    return program, kernels, guards
