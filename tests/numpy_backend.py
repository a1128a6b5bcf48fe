"""A back end that runs programs on NumPy. Without LLVM, the passes can be tried on many more of them."""

import itertools

import numpy as np

from gradloom.backends.cpu import get_num_threads
from gradloom.backends.cpu.callbacks import array_at
from gradloom.backends.interpreter import Interpreter, decoded
from gradloom.compiler import Options
from gradloom.compiler.layouts import reads_elementwise, replacements
from gradloom.core.memory import address, geometry


class NumPyBackend:
    """It has code for no kernel."""

    identity, empty = "NumPy", staticmethod(np.empty)

    def __init__(self, device):
        self.options = Options(get_num_threads())

    def generate(self, kernel):
        return None

    def link(self, program, callees):
        constants = [np.asarray(array, order="C") for array in program.constants]

        def run(arrays, sizes=()):
            sized = program.at_sizes(sizes)
            _Call(sized, callees, [*arrays, *constants]).run(decoded(sized))

        return run


def interpret(monkeypatch):
    monkeypatch.setattr("gradloom.transforms.jit.variant._backend", NumPyBackend)


class _Call(Interpreter):
    def __init__(self, program, kernels, arrays):
        self.kernels, self.tapes = kernels, {}
        self.arena = np.full(program.arena_bytes, 255, np.uint8)  # NaN, if it is read before it is written
        super().__init__(program, list(map(address, arrays)), address(self.arena))

    def call(self, kernel, addresses):
        kernel, remaining = self.kernels[kernel], iter(addresses)
        sizes = dict(zip(kernel.symbols, addresses[kernel.arity :], strict=True))
        reads, writes = (
            {v: array_at(next(remaining), a.layout_at(sizes), a.dtype) for v, a in own.items() if a.buffer}
            for own in (kernel.reads, kernel.writes)
        )
        _check_hazards(kernel, reads, writes)
        kernel.evaluate(addresses, array_at)

    def load(self, address, dtype):
        return int(np.ctypeslib.as_ctypes_type(dtype).from_address(address).value)

    def store(self, address, value):
        np.ctypeslib.as_ctypes_type(np.int64).from_address(address).value = value

    def reserve(self, tape, nbytes):
        """It moves at every trip, so an address that is kept too long shows."""
        old, new = self.tapes.get(tape, np.empty(0, np.uint8)), np.empty(nbytes, np.uint8)
        new[: old.size], old[:] = old[:nbytes], 255
        self.tapes[tape] = new
        return address(new)


def _check_hazards(kernel, reads, writes):
    """Real kernels write as they go, so they may read an element that they write only at that very point."""
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(writes.values(), 2))
    for node in kernel.nodes:
        for position, value in enumerate(node.inputs):
            if value in reads and position >= len(replacements(node)):
                for written in writes.values():
                    if np.shares_memory(reads[value], written):
                        assert reads_elementwise(node, position) and geometry(reads[value]) == geometry(
                            written
                        )
