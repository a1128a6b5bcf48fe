"""Optimising LLVM IR and turning it into code for a target, on several threads at once."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

# Held while anything is compiled or loaded, by the thread that asked for it and on behalf of those that help
# it. A fork waits for it, or the child would inherit locks of llvmlite's and LLVM's own taken.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Architecture(NamedTuple):
    """What LLVM makes a target machine from."""

    triple: str
    cpu: str
    features: str = ""
    relocation: str = "default"
    code_model: str = "jitdefault"


# A target machine keeps state as it works, so no two threads may use one together.
_idle_machines: dict[Architecture, list[Any]] = {}
_starting = threading.Lock()


def bindings() -> Any:
    with _starting:
        return _started()


@functools.cache
def _started() -> Any:
    from llvmlite import binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


def _unlocked(name: str) -> Any:
    """A function of llvmlite's library, without the one lock that llvmlite holds around every call.

    LLVM is safe from several threads that each have their own context and target machine.
    """
    return getattr(bindings().ffi.lib, name)._cfn


@contextlib.contextmanager
def _machine(architecture: Architecture) -> Iterator[Any]:
    idle = _idle_machines.setdefault(architecture, [])
    try:
        machine = idle.pop()
    except IndexError:
        triple, cpu, features, relocation, model = architecture
        target = bindings().Target.from_triple(triple)
        machine = target.create_target_machine(cpu, features, opt=2, reloc=relocation, codemodel=model)
    yield machine
    idle.append(machine)


def _optimise(module: Any, machine: Any, level: int) -> None:
    binding = bindings()
    tuning = binding.create_pipeline_tuning_options(speed_level=level)
    # Kernels arrive vectorised and unrolled, so these passes would only take time.
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
    with binding.create_pass_builder(machine, tuning) as builder:
        passes = builder.getModulePassManager()
        _unlocked("LLVMPY_RunNewModulePassManager")(passes, module, builder)
        binding.newpassmanagers.NewPassManager._dispose(passes)  # the one it inherits frees nothing


def _emit(module: Any, machine: Any, as_object: bool) -> bytes:
    ffi = bindings().ffi
    with ffi.OutputString() as error:
        buffer = _unlocked("LLVMPY_TargetMachineEmitToMemory")(machine, module, int(as_object), error)
        if not buffer:
            raise RuntimeError(f"LLVM could not generate code: {error}")
    try:
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer))
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def compile_module(
    source: str,
    architecture: Architecture,
    level: int,
    as_object: bool,
    link: Callable[[Any, Any], None] | None = None,
) -> bytes:
    """Object code, or assembly. `link(module, context)` may add a library first."""
    binding = bindings()
    with (
        _machine(architecture) as machine,
        binding.create_context() as context,
        binding.parse_assembly(source, context) as module,
    ):
        module.triple, module.data_layout = architecture.triple, str(machine.target_data)
        if link is not None:
            link(module, context)
        module.verify()
        _optimise(module, machine, level)
        return _emit(module, machine, as_object)
