"""Object code for a processor, and loading it into this process."""

import contextlib
import functools
import itertools
import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from gradloom.backends import llvm, store
from gradloom.backends.cache import disk_cache
from gradloom.backends.cpu.target import Target

_library_numbers = itertools.count()
# The code of libraries that have died. A finalizer may run on any thread, so it must not wait for a lock.
_unused: list[Any] = []


def compile_object(source: str, target: Target) -> bytes:
    # Windows' linker aborts on a 32-bit relative address that has a negative addend or is out of reach.
    # Static code of the large model has absolute addresses alone, even in its jump tables.
    relocation, model = ("static", "large") if "windows" in target.triple else ("pic", "small")
    architecture = llvm.Architecture(target.triple, target.cpu, target.features, relocation, model)
    return llvm.compile_module(source, architecture, level=1, as_object=True)


@functools.cache
def _linker() -> Any:
    # JITLink keeps an object's sections together. The older linker aborts if they land 2 GiB apart.
    linker = llvm.bindings().create_lljit_compiler(use_jit_link=os.name != "nt", suppress_errors=True)
    linker._owned = True  # never disposed of, since pool threads run its code until the process ends
    return linker


class Library:
    """Loaded code. Its addresses are valid for as long as it lives."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int] | None = None) -> None:
        with llvm.lock:
            while _unused:
                _unused.pop().close()
            builder = llvm.bindings().JITLibraryBuilder().add_object_img(code).add_current_process()
            for name in exports:
                builder.export_symbol(name)
            for name, address in (imports or {}).items():
                builder.import_symbol(name, address)
            tracker = builder.link(_linker(), f"library{next(_library_numbers)}")
        self.addresses: list[int] = [tracker[name] for name in exports]
        weakref.finalize(self, _unused.append, tracker).atexit = False


def load(
    source: str, target: Target, exports: Sequence[str], imports: Mapping[str, int] | None = None
) -> Library:
    """The code for LLVM IR that is no kernel: from disk, or else compiled."""
    key, disk = store.key(repr(target), source), disk_cache("kernels")
    with llvm.lock:
        if (code := disk.get(key)) is not None:
            with contextlib.suppress(RuntimeError):
                return Library(code, exports, imports)
        code = compile_object(source, target)
        library = Library(code, exports, imports)
        disk.put(key, code)
        return library
