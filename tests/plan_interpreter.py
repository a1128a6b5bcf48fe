"""Runs a plan on NumPy. Without LLVM, the passes can be tried on many more programs."""

import numpy as np

from gradloom.compiler.layouts import changes_first_operand, reads_in_step
from gradloom.core.memory import geometry


class InterpretedProgram:
    """Stands in for the CPU back end's `Program`."""

    def __init__(self, plan, slots, target, threads):
        self.plan = plan

    def __call__(self, arrays):
        slots, arena = (*arrays, *self.plan.constants), np.full(self.plan.arena_bytes, 255, np.uint8)

        def view(access):
            buffer, (shape, strides, offset), dtype, _ = access
            if buffer is None:
                return offset + np.tensordot(np.array(strides, dtype), np.indices(shape), 1)
            memory = arena[buffer.offset :] if buffer.slot is None else slots[buffer.slot]
            if 0 in shape:
                return np.empty(shape, dtype)
            start = memory[:1] if buffer.slot is None else memory[(*[slice(1)] * memory.ndim, ...)]
            first = np.lib.stride_tricks.as_strided(
                start, [dtype.itemsize // start.itemsize], [start.itemsize]
            )
            moved = np.lib.stride_tricks.as_strided(first.view(dtype), [2], [offset * dtype.itemsize])[1:]
            return np.lib.stride_tricks.as_strided(moved, shape, [s * dtype.itemsize for s in strides])

        for kernel in self.plan.kernels:
            reads, writes = (
                {v: view(a) for v, a in accesses.items()} for accesses in (kernel.reads, kernel.writes)
            )
            _check_hazards(kernel, reads, writes)
            kernel.evaluate(reads, writes)


def _check_hazards(kernel, reads, writes):
    """Real kernels write as they go, so they may read an element that they write only at that very point."""
    for node in kernel.nodes:
        for position, value in enumerate(node.inputs):
            if value in reads and not (position == 0 and changes_first_operand(node)):
                for written in writes.values():
                    if np.shares_memory(reads[value], written):
                        assert reads_in_step(node, position) and geometry(reads[value]) == geometry(written)
