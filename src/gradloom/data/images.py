"""Images in a folder for each class."""

import functools
import os
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gradloom.data.rows import Rows
from gradloom.formats.extras import require
from gradloom.ir import Array
from gradloom.ir.types import float32, int64

_JPEG_SUFFIXES = {".jfif", ".jpe", ".jpeg", ".jpg"}
_OTHER_SUFFIXES = {".avif", ".bmp", ".gif", ".pbm", ".pgm", ".png", ".pnm", ".ppm", ".tif", ".tiff", ".webp"}
_REFUSED_SUFFIXES = {".heic", ".heif", ".jp2", ".jxl", ".tga"}  # listed, so that they do not go missing
SUFFIXES = _JPEG_SUFFIXES | _OTHER_SUFFIXES | _REFUSED_SUFFIXES
_FORMATS = ("AVIF", "BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")  # others may run outside programs
_CLUTTER = {"thumbs.db", "desktop.ini"}
_GREY_MODES = {"1", "L", "LA", "I", "I;16", "I;16B", "F"}
_ORIENTATION = 274  # its tag in EXIF
_LARGEST_KEPT, _USUAL_SIDE = 64, 32


class Images(NamedTuple):
    """`images` are float32 from 0 to 1, of `shape` (channels, height, width), and are read when needed."""

    images: Rows
    labels: Array
    classes: list[str]
    paths: list[Path]
    shape: tuple[int, int, int]


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _files(folder: Path) -> Iterator[Path]:
    """All below the folder, in order, but for hidden ones."""
    for path in _visible(folder):
        if not path.is_dir():
            yield path
        elif not folder.resolve().is_relative_to(path.resolve()):  # a link back up would never end
            yield from _files(path)


def image_paths(folder: Path) -> list[Path]:
    return [path for path in _files(folder) if path.suffix.lower() in SUFFIXES]


def left_out(folder: Path, used: Collection[Path]) -> list[Path]:
    """The files below the folder that were not `used`, but for the system's own."""
    known = set(used)
    return [path for path in _files(folder) if path not in known and path.name.lower() not in _CLUTTER]


def read_images(
    folder: str | os.PathLike[str], size: int | tuple[int, int] | None = None, channels: int | None = None
) -> Images:
    """The images in each sub-folder, whose name is their class. It needs Pillow.

    Without a `size`, images that all have one size of up to 64×64 keep it, and others are resized to 32×32.
    Without `channels`, they have 1 if all are grey, and else 3.
    """
    folder = Path(folder).expanduser()
    by_class = {
        unicodedata.normalize("NFC", path.name): image_paths(path)
        for path in _visible(folder)
        if path.is_dir()
    }
    empty = [folder / name for name, paths in by_class.items() if not paths]
    if empty or not by_class:
        place = empty[0] if empty else folder
        raise ValueError(f"{place}: expected a folder for each class, with images such as PNG or JPEG in it")
    classes = sorted(by_class)
    paths = [path for name in classes for path in by_class[name]]
    sizes, modes = set(), set()
    for path in paths:
        with _opened(path) as image:
            is_transposed = "exif" in image.info and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
            sizes.add(image.size if is_transposed else image.size[::-1])
            modes.add(image.mode)
    if size is None:
        size = sizes.pop() if len(sizes) == 1 and max(map(max, sizes)) <= _LARGEST_KEPT else _USUAL_SIDE
    height, width = (size, size) if isinstance(size, int) else size
    shape = channels or (1 if modes <= _GREY_MODES else 3), height, width
    if shape[0] not in (1, 3) or min(shape) < 1:
        raise ValueError(f"read_images: expected 1 or 3 channels and a positive size, got {shape}")
    labels = np.repeat(np.arange(len(classes), dtype=int64), [len(by_class[name]) for name in classes])
    return Images(pixels(paths, shape), labels, classes, paths, shape)


def pixels(paths: Sequence[Path], shape: Sequence[int]) -> Rows:
    return Rows(len(paths), functools.partial(_decoded, paths, shape))


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    require("PIL", "images", "Reading images")
    from PIL import Image

    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]  # an older Pillow lacks AVIF
    try:
        with Image.open(path, formats=formats) as image:
            yield image
    except (OSError, ValueError, SyntaxError, RuntimeError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"{path}: cannot be read as an image ({error}); save it as PNG or JPEG, or remove it"
        ) from None


def _decoded(paths: Sequence[Path], shape: Sequence[int], rows: Array) -> Array:
    batch = np.empty((len(rows), *shape), float32)
    for place, row in enumerate(rows):
        with _opened(paths[row]) as image:
            batch[place] = np.atleast_3d(_fitted(image, shape)).transpose(2, 0, 1)
    return batch / 255


def _fitted(image: Any, shape: Sequence[int]) -> Any:
    from PIL import Image, ImageOps

    if image.mode == "F":
        raise ValueError("its pixels are floats, whose range is unknown")
    image.draft(None, (max(shape[1:]),) * 2)  # a JPEG can be decoded small, which is many times quicker
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if shape[0] == 1 else "RGB").resize(
        (shape[2], shape[1]), Image.Resampling.BILINEAR
    )
