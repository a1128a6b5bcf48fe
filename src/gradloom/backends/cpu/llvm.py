"""Turning LLVM IR into machine code and loading it. All use of llvmlite's compiler is here."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gradloom.backends.cpu.cache import DiskCache, default_directory
from gradloom.backends.cpu.target import Target
from gradloom.version import __version__

# Held around all use of LLVM. A fork waits for it, or the child would inherit llvmlite's own lock taken.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_loaded: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()
_library_numbers = itertools.count()


@functools.cache
def bindings() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


@functools.cache
def _machine(target: Target) -> Any:
    backend = bindings().Target.from_triple(target.triple)
    # Windows' linker aborts on a 32-bit relative address that has a negative addend or is out of reach.
    # Static code of the large model has absolute addresses alone, even in its jump tables.
    reloc, model = ("static", "large") if "windows" in target.triple else ("pic", "small")
    return backend.create_target_machine(target.cpu, target.features, opt=2, reloc=reloc, codemodel=model)


@functools.cache
def _linker() -> Any:
    # JITLink keeps an object's sections together. The older linker aborts if they land 2 GiB apart.
    linker = bindings().create_lljit_compiler(use_jit_link=os.name != "nt", suppress_errors=True)
    linker._owned = True  # never disposed of, since pool threads run its code until the process ends
    return linker


@functools.cache
def _disk_cache(directory: Path) -> DiskCache:
    return DiskCache(directory)


def disk_cache() -> DiskCache:
    return _disk_cache(default_directory())


def optimise(module: Any, machine: Any, level: int = 1) -> None:
    binding = bindings()
    tuning = binding.create_pipeline_tuning_options(speed_level=level)
    # Kernels arrive vectorised and unrolled, so these passes would only take time.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    with binding.create_pass_builder(machine, tuning) as builder:
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        binding.newpassmanagers.NewPassManager._dispose(passes)  # the one it inherits frees nothing


def compile_object(source: str, target: Target) -> bytes:
    binding, machine = bindings(), _machine(target)
    with lock, binding.create_context() as context, binding.parse_assembly(source, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        optimise(module, machine)
        code: bytes = machine.emit_object(module)
    return code


class Library:
    """Loaded code. Its addresses are valid for as long as it lives."""

    def __init__(self, code: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> None:
        builder = bindings().JITLibraryBuilder().add_object_img(code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        tracker = builder.link(_linker(), f"library{next(_library_numbers)}")
        self.addresses: list[int] = [tracker[name] for name in exports]
        weakref.finalize(self, _unload, tracker).atexit = False


def _unload(tracker: Any) -> None:
    with lock:
        tracker.close()


def fingerprint(source: str, *machine: str) -> str:
    import llvmlite

    identity = (__version__, llvmlite.__version__, *machine, source)
    return hashlib.sha256("\0".join(identity).encode()).hexdigest()


def cache_key(source: str, target: Target) -> str:
    return fingerprint(source, target.triple, target.cpu, target.features)


def load(
    source: str, target: Target, exports: Sequence[str], imports: Mapping[str, int] | None = None
) -> Library:
    """The code for `source`: from memory, else from disk, else compiled."""
    key, disk = cache_key(source, target), disk_cache()
    with lock:
        library = _loaded.get(key)
        if library is None and (code := disk.get(key)) is not None:
            with contextlib.suppress(RuntimeError):
                library = Library(code, exports, imports or {})
        if library is None:
            code = compile_object(source, target)
            library = Library(code, exports, imports or {})
            disk.put(key, code)
        _loaded[key] = library
        return library
