"""`gl.save` and `gl.load`: nested dicts as safetensors.

Each tensor is stored under its keys joined by dots, so any reader of safetensors can use the file. The
metadata entry "gradloom" holds JSON: {"version": 1, "tree": node}. A node is {"tensor": name},
{"value": a number, string, bool or null}, {"list": nodes}, {"tuple": nodes} or {"dict": [[key, node], ...]}.
A complex tensor is {"complex": name}, and is stored with its two parts along a last axis.
"""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Tensor
from gradloom.formats.files import write_atomically
from gradloom.ir import Array
from gradloom.ir.types import computed_dtype
from gradloom.ops.complex_parts import as_reals, from_reals

FORMAT_VERSION = 1
_METADATA_KEY = "gradloom"
_READABLE = {
    "BOOL",
    "BF16",
    "F16",
    "F32",
    "F64",
    *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)),
}


def save(state: Mapping[Any, Any], path: str | os.PathLike[str]) -> None:
    """Write nested dicts, lists and tuples of tensors, numbers and strings, atomically."""
    if not isinstance(state, Mapping):
        raise TypeError(
            f"save: expected a dict and then a path, got {type(state).__name__} first; "
            "for a model or an optimiser, pass its state_dict()"
        )
    arrays: dict[str, Array] = {}
    metadata = {_METADATA_KEY: json.dumps({"version": FORMAT_VERSION, "tree": _encode(state, (), arrays)})}
    write_atomically(Path(path), safetensors.numpy.save(arrays, metadata))


def _encode(node: Any, keys: tuple[Any, ...], arrays: dict[str, Array]) -> dict[str, Any]:
    name = ".".join(map(str, keys))
    if hasattr(node, "__dlpack__"):  # a tensor or an array, of any library
        node = as_tensor(node)
        while name in arrays or name == "__metadata__":  # {"a.b": x} and {"a": {"b": y}} can meet
            name += "'"
        arrays[name] = np.asarray(as_reals(node), order="C")
        return {"complex" if node.dtype.kind == "c" else "tensor": name}
    if isinstance(node, Mapping) and all(isinstance(key, str | int) for key in node):
        return {"dict": [[key, _encode(child, (*keys, key), arrays)] for key, child in node.items()]}
    if isinstance(node, list | tuple):
        children = [_encode(child, (*keys, place), arrays) for place, child in enumerate(node)]
        return {"list" if isinstance(node, list) else "tuple": children}
    value = node.item() if isinstance(node, np.generic) else node
    if value is None or isinstance(value, int | float | str):
        return {"value": value}
    raise TypeError(
        f"save: expected tensors, numbers, strings, lists and dicts with string or integer keys, "
        f"got {type(node).__name__} at {name!r}; for a model or an optimiser, pass its state_dict()"
    )


def load(path: str | os.PathLike[str], *, widen: bool = True) -> dict[Any, Any]:
    """Read what `save` wrote. Any other safetensors file gives a flat dict.

    Float16 and bfloat16 become float32, unless `widen` is false.
    """
    Path(path).open("rb").close()  # for the usual errors, with the path in them
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            tensors = {name: _read(file, name, widen) for name in file.keys()}  # noqa: SIM118
            metadata = (file.metadata() or {}).get(_METADATA_KEY)
        if metadata is None:
            return tensors
        header = json.loads(metadata)
        if header["version"] != FORMAT_VERSION:
            raise _Unsupported(f"it has format version {header['version']}; upgrade Gradloom to read it")
        return dict(_decode(header["tree"], tensors))
    except _Unsupported as error:
        raise ValueError(f"load: cannot read {path}: {error}") from None
    except (
        safetensors.SafetensorError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        RecursionError,
    ) as error:
        raise ValueError(f"load: {path} is damaged, or is not a safetensors file ({error})") from None


class _Unsupported(Exception):
    """The file is sound, but holds something that this release cannot read."""


def _read(file: Any, name: str, widen: bool) -> Tensor:
    if (dtype := file.get_slice(name).get_dtype()) not in _READABLE:
        raise _Unsupported(f"{name!r} is {dtype}; convert it to float32 first")
    array = file.get_tensor(name)
    return as_tensor(np.require(array, computed_dtype(array.dtype) if widen else None, ["W", "A"]))


def _decode(node: dict[str, Any], tensors: Mapping[str, Tensor]) -> Any:
    ((kind, content),) = node.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "complex":
        if tensors[content].shape[-1:] != (2,):
            raise ValueError(f"{content!r} does not hold pairs")
        return from_reals(tensors[content])
    if kind == "dict":
        return {key: _decode(child, tensors) for key, child in content}
    if kind == "value":
        return content
    return {"list": list, "tuple": tuple}[kind](_decode(child, tensors) for child in content)
