"""MNIST and its look-alikes, such as Fashion-MNIST."""

import os
from pathlib import Path
from typing import TypeAlias

import numpy as np

from gradloom.formats.idx import read_idx
from gradloom.ir import Array

# Float32 images of shape (count, 1, 28, 28) from 0 to 1, and int64 labels of shape (count,).
Split: TypeAlias = tuple[Array, Array]

_BUNDLED = Path(__file__).with_name("digits")
_CLASSES = 10


def load_mnist(directory: str | os.PathLike[str] | None = None) -> tuple[Split, Split]:
    """The training and test splits from four IDX files; by default, 4,000 and 1,000 bundled digits."""
    folder = _BUNDLED if directory is None else Path(os.path.expanduser(directory))
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise NotADirectoryError(
            f"{folder}: {problem}; expected the folder that holds MNIST's four IDX files"
        )
    paths = [
        (_find(folder, f"{split}-images", 3), _find(folder, f"{split}-labels", 1))
        for split in ("train", "t10k")
    ]
    return _split(*paths[0]), _split(*paths[1])


def _find(folder: Path, stem: str, rank: int) -> Path:
    # Some archives put a dot before "idx", and some unpack each file into a folder of its own name.
    names = [f"{stem}{joint}idx{rank}-ubyte{suffix}" for joint in "-." for suffix in ("", ".gz")]
    for path in (*(folder / name for name in names), *(folder / names[0] / name for name in names)):
        if path.is_file():
            return path
    raise FileNotFoundError(f"{folder / names[0]}: missing, with or without .gz")


def _split(images_path: Path, labels_path: Path) -> Split:
    images, labels = read_idx(images_path), read_idx(labels_path)
    if images.shape[1:] != (28, 28) or images.dtype != np.uint8:
        raise ValueError(
            f"{images_path}: expected 28×28 images of uint8, found {images.dtype} of shape {images.shape}"
        )
    if not len(images):
        raise ValueError(f"{images_path}: holds no images")
    if labels.ndim != 1 or labels.dtype.kind == "f":
        raise ValueError(
            f"{labels_path}: expected a list of integer labels, found {labels.dtype} of shape {labels.shape}"
        )
    if len(labels) != len(images):
        raise ValueError(
            f"{labels_path}: holds {len(labels):,} labels, "
            f"but {images_path.name} holds {len(images):,} images"
        )
    if (wrong := np.flatnonzero((labels < 0) | (labels >= _CLASSES))).size:
        raise ValueError(
            f"{labels_path}: expected labels from 0 to {_CLASSES - 1}, "
            f"found {labels[wrong[0]]} at position {wrong[0]}"
        )
    return np.divide(images[:, None], 255, dtype=np.float32), labels.astype(np.int64)
