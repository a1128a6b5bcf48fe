"""Turning LLVM IR into PTX, which the driver compiles for the card."""

import functools
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gradloom.backends import llvm

_TRIPLE = "nvptx64-nvidia-cuda"
# Compute capabilities to generate code for. A newer card runs the PTX of an older one.
ARCHITECTURES = (70, 80, 90)


def from_wheel(pattern: str) -> Path | None:
    """A file of NVIDIA's wheels, which all install into one namespace package."""
    package = find_spec("nvidia")
    roots = package.submodule_search_locations or () if package else ()
    return next((path for root in roots for path in sorted(Path(root).glob(pattern), reverse=True)), None)


@functools.cache
def _libdevice() -> bytes:
    path = from_wheel("*/nvvm/libdevice/libdevice.10.bc")
    if path is None:
        raise ModuleNotFoundError(
            "this op needs NVIDIA's libdevice on 'cuda'; install it with: pip install nvidia-nvvm"
        )
    return path.read_bytes()


def _link_libdevice(module: Any, context: Any) -> None:
    library = llvm.bindings().parse_bitcode(_libdevice(), context)
    library.triple, library.data_layout = module.triple, module.data_layout
    kernels = {function.name for function in module.functions if not function.is_declaration}
    module.link_in(library)
    for function in module.functions:
        if function.is_declaration and function.name.startswith("__nv_"):
            raise ValueError(
                f"a kernel calls {function.name.removeprefix('__nv_')}, which 'cuda' does not have"
            )
        if not function.is_declaration and function.name not in kernels:
            function.linkage = "internal"  # so that those it does not call are dropped


def translate(source: str, architecture: int) -> bytes:
    machine = llvm.Architecture(_TRIPLE, f"sm_{architecture}")
    link = _link_libdevice if "@__nv_" in source else None
    # The second level narrows the divisions of indices to 32 bits.
    return llvm.compile_module(source, machine, level=2, as_object=False, link=link)
