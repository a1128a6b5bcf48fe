"""Runs a plan on NumPy. Without LLVM, the passes can be tried on many more programs."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import as_strided

from gradloom.compiler.layouts import reads_in_step, replacements
from gradloom.core.memory import geometry


class InterpretedProgram:
    """Stands in for the CPU back end's `Program`."""

    def __init__(self, plan, slots, target, threads):
        self.plan, self.tapes = plan, []

    def __call__(self, arrays):
        self._run(self.plan, arrays, np.empty(self.plan.arena_bytes, np.uint8))

    def _run(self, plan, arrays, arena):
        slots, arena[: plan.arena_bytes] = (*arrays, *plan.constants), 255
        for kernel in plan.kernels:
            reads, writes = (
                {v: _view(a, slots, arena) for v, a in accesses.items()}
                for accesses in (kernel.reads, kernel.writes)
            )
            _check_hazards(kernel, reads, writes)
            if kernel.plans:
                (node,), start = kernel.nodes, kernel.workspace.offset
                carried, results = node.settings["carried"], [writes[value] for value in node.outputs]
                ends = results[:carried], [reads[value] for value in node.inputs[carried:]], results[carried:]
                size = kernel.workspace.nbytes // kernel.parts
                for part in range(kernel.parts):
                    own = _part_of(kernel, part, ends) if kernel.parts > 1 else ends
                    for nested, bound in getattr(self, f"_{node.primitive.name}")(
                        kernel.plans, *own, **node.settings
                    ):
                        self._run(nested, bound, arena[start + part * size :][:size])
            else:
                kernel.evaluate(reads, writes)

    def _cond(self, plans, carries, others, results, **_):
        yield plans[int(others[-1])], [*carries, *others[:-1], *results]

    def _scan(self, plans, carries, others, results, sliced, length, reverse, **_):
        for trip in range(length)[:: -1 if reverse else 1]:
            rows, stacked = ([x[trip, ...] for x in part] for part in (others[:sliced], results))
            yield plans[0], [*carries, *rows, *others[sliced:], *stacked]

    def _while(self, plans, carries, others, results, sliced, body, **_):
        saved = []
        for back in itertools.takewhile(lambda _: carries[0], itertools.count(1)):
            saved.append([np.empty(*value.type) for value in body.outputs[len(carries) :]])
            items = [self.tapes[tape[0]][-back] for tape in others[:sliced]]
            yield plans[0], [*carries, *items, *others[sliced:], *saved[-1]]
        for place, tape in enumerate(results):
            tape[:] = len(self.tapes), 0, len(saved)
            self.tapes.append([items[place] for items in saved])


def _part_of(kernel, part, ends):
    """Arrays that start where the part's do. A plan looks only at their first elements."""
    strides = iter(kernel.part_strides)
    return [
        [as_strided(x, (2, *x.shape), (part * next(strides), *x.strides))[1, ...] for x in role]
        for role in ends
    ]


def _view(access, slots, arena):
    buffer, (shape, strides, offset), dtype, _ = access
    if buffer is None:
        return np.asarray(offset + np.tensordot(np.array(strides, dtype), np.indices(shape), 1))
    memory = arena[buffer.offset :] if buffer.slot is None else slots[buffer.slot]
    if 0 in shape:
        return np.empty(shape, dtype)
    start = memory[:1] if buffer.slot is None else memory[(*[slice(1)] * memory.ndim, ...)]
    first = as_strided(start, [dtype.itemsize // start.itemsize], [start.itemsize])
    moved = as_strided(first.view(dtype), [2], [offset * dtype.itemsize])[1:]
    return as_strided(moved, shape, [s * dtype.itemsize for s in strides])


def _check_hazards(kernel, reads, writes):
    """Real kernels write as they go, so they may read an element that they write only at that very point."""
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(writes.values(), 2))
    for node in kernel.nodes:
        for position, value in enumerate(node.inputs):
            if value in reads and position >= len(replacements(node)):
                for written in writes.values():
                    if np.shares_memory(reads[value], written):
                        assert reads_in_step(node, position) and geometry(reads[value]) == geometry(written)
