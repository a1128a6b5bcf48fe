"""IDX, the format of MNIST: two zero bytes, a type code, the rank, big-endian sizes, then the elements."""

import gzip
import io
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from gradloom.ir import Array
from gradloom.ir.types import check_fits

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_MOST_AXES = 8
_PIECE_BYTES = 2**22


def read_idx(path: Path) -> Array:
    """The array in an IDX file, gzipped or not, whatever its name. A fault raises ValueError naming it."""
    with open(path, "rb") as file:
        try:
            return _parse(gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == _GZIP_MAGIC else file)
        except EOFError:
            raise ValueError(
                f"{path}: truncated: its gzip data ends early; copy or download it again"
            ) from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path}: damaged gzip data ({error}); copy or download it again") from None
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None


def _parse(file: io.BufferedIOBase) -> Array:
    magic = _read(file, 4, "header")
    if magic[:2] != b"\0\0" or magic[2] not in _DTYPES or not 1 <= magic[3] <= _MOST_AXES:
        raise ValueError(
            f"not an IDX file: it starts with {magic.hex(' ')}, where MNIST's start with 00 00 08"
        )
    dtype = np.dtype(_DTYPES[magic[2]])
    shape = struct.unpack(f">{magic[3]}I", _read(file, 4 * magic[3], "header"))
    what, nbytes = f"{'×'.join(map(str, shape))} elements", math.prod(shape) * dtype.itemsize
    try:
        check_fits(math.prod(max(extent, 1) for extent in shape) * dtype.itemsize, what)
    except MemoryError:
        raise ValueError(f"its header declares {what}, more than this machine's memory holds") from None
    data = _read(file, nbytes, what)
    if file.read(1):  # this also makes gzip verify its checksum
        raise ValueError(f"holds more data than the {what} that its header declares")
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _read(file: io.BufferedIOBase, nbytes: int, what: str) -> bytearray:
    """Reads in pieces, so that memory follows what the file holds and not what it claims."""
    data = bytearray()
    while len(data) < nbytes:
        if not (piece := file.read(min(_PIECE_BYTES, nbytes - len(data)))):
            raise ValueError(
                f"truncated: expected {nbytes:,} bytes for its {what}, found {len(data):,}; "
                "copy or download it again"
            )
        data += piece
    return data
