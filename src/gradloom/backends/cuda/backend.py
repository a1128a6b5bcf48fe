"""The GPU's side of `interface.Backend`. Importing this raises where there is no GPU to use."""

from collections.abc import Sequence

from gradloom.backends.cuda import device, kernels, ptx
from gradloom.backends.cuda.executable import GpuExecutable, actions_of
from gradloom.backends.interface import Callee
from gradloom.compiler import Options, Program


class GpuBackend:
    identity = f"sm_{device.architecture}"
    options = Options()
    summary = f"sm_{device.architecture}", "launched from the host", "CuPy"

    generate = staticmethod(kernels.generate)
    load = staticmethod(actions_of)
    empty = staticmethod(device.empty)

    def translate(self, source: str) -> bytes:
        return ptx.translate(source, device.architecture)

    def link(self, program: Program, callees: Sequence[Callee]) -> GpuExecutable:
        return GpuExecutable(program, callees)
