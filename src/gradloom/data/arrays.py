"""Arrays in `.npy`, `.npz` and IDX files."""

import math
import os
import tokenize
import zipfile
import zlib
from pathlib import Path

import numpy as np

from gradloom.formats.idx import read_idx
from gradloom.ir import Array
from gradloom.ir.types import check_fits

_NPY, _ZIP = b"\x93NUMPY", b"PK"
_DAMAGE = (
    ValueError,
    EOFError,
    SyntaxError,
    RuntimeError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    """The arrays of an `.npz` file by name, or the one of an `.npy` or IDX file under the file's stem.

    An `.npy` file is memory-mapped, so it may be larger than memory. Nothing is ever unpickled.
    """
    path = Path(path).expanduser()
    with open(path, "rb") as file:
        start = file.read(len(_NPY))
    if not start.startswith((_NPY, _ZIP)) and path.suffix.lower() not in (".npy", ".npz"):
        if not start.startswith((b"\0\0", b"\x1f\x8b")):
            raise ValueError(f"{path}: is not an .npy, .npz or IDX file")
        return {path.stem: read_idx(path)}
    try:
        return (
            _unzipped(path) if start.startswith(_ZIP) else {path.stem: np.lib.format.open_memmap(path, "r")}
        )
    except _DAMAGE as error:
        raise ValueError(
            f"{path}: is damaged, or holds Python objects ({error}); write plain arrays with np.save or "
            "np.savez"
        ) from None


def _unzipped(path: Path) -> dict[str, Array]:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
        check_fits(sum(member.file_size for member in members), f"unpacking {path}")
        if not members:
            raise ValueError("it is a zip file with no array in it")
        return {member.filename.removesuffix(".npy"): _member(archive, member) for member in members}


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if math.prod(shape) * dtype.itemsize > member.file_size and not dtype.hasobject:
            raise ValueError(f"{member.filename} is too short for the shape {shape}")
        file.seek(0)
        array: Array = np.lib.format.read_array(file)
        return array
