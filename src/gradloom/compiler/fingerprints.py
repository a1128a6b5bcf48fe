"""Describing graphs and kernels by their structure, so that equal work is compiled once.

A description covers all that the passes and the schedules may look at. Where that is more than data, as with
the rules of a user's primitive, there is none.
"""

import hashlib
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.compiler.plan import Kernel
from gradloom.ir import Array, IRGraph, Kind, Layout, Value
from gradloom.ir.polynomials import Size
from gradloom.ir.primitive import built_in, built_ins_are_intact
from gradloom.ir.ranges import SymbolicRange
from gradloom.ir.settings import Lineage, Token

_PLAIN = frozenset({int, float, bool, str, range, type(None)})


class _NotData(Exception):
    pass


def _plain(setting: Any) -> Any:
    """The setting as nested tuples whose `_text` tells it from all others."""
    if type(setting) in _PLAIN:
        return setting
    if isinstance(setting, tuple):
        return setting if _PLAIN.issuperset(map(type, setting)) else tuple(map(_plain, setting))
    if isinstance(setting, Size | SymbolicRange):
        return setting
    if isinstance(setting, np.dtype):
        return setting.str
    if isinstance(setting, type) and setting.__module__ == "builtins":
        return setting.__name__
    raise _NotData


def _spelled(thing: Any) -> dict[str, Any]:
    if isinstance(thing, SymbolicRange):
        return {"range": [thing.start, thing.length, thing.step]}
    return {"size": thing.text} if isinstance(thing, Size) else {"other": repr(thing)}


_text = json.JSONEncoder(default=_spelled, check_circular=False).encode


def kernel_structure(kernel: Kernel) -> Hashable:
    """A tuple that is equal for kernels which can share their code, or else the kernel itself.

    Where a kernel works is no part of it, since its code takes pointers.
    """
    if kernel.inlined is not None:
        program, _, inner, _, in_locals = kernel.inlined
        if not all(isinstance(structure, tuple) for structure in inner):
            return kernel
        return tuple(program.words), tuple(inner), tuple(in_locals.items()), kernel.arity
    if kernel.stages:
        return _structure_of_stages(kernel)
    numbers: dict[Value, int] = {value: number for number, value in enumerate(kernel.reads)}
    nodes = []
    for node in kernel.nodes:
        if node.primitive not in built_in:
            return kernel
        settings = ""
        if node.settings and node.primitive.kind is not Kind.UPDATE:  # whose slice is in its access
            try:
                settings = _text([(name, _plain(setting)) for name, setting in node.settings.items()])
            except _NotData:
                return kernel
        nodes.append((node.primitive.name, settings, *[numbers[value] for value in node.inputs]))
        for value in node.outputs:
            numbers[value] = len(numbers)
    buffers: dict[object, int] = {}
    accesses = [
        (
            numbers[value],
            layout.shape,
            layout.strides,
            dtype.str,
            (layout.offset,) if buffer is None else buffers.setdefault(buffer, len(buffers)),
            None if number is None else np.array(number, dtype).tobytes(),
        )
        for value, (buffer, layout, dtype, number) in (*kernel.reads.items(), *kernel.writes.items())
    ]
    return kernel.domain, kernel.serial, len(kernel.reads), tuple(nodes), tuple(accesses), *kernel.symbols


def _structure_of_stages(kernel: Kernel) -> Hashable:
    in_memory = [value for value, access in (kernel.reads | kernel.writes).items() if access.buffer]
    places: dict[object, int] = {thing: n for n, thing in enumerate([*in_memory, *kernel.private])}
    stages = []
    for inner, *split in kernel.stages:
        if not isinstance(structure := kernel_structure(inner), tuple):
            return kernel
        accesses = (inner.reads | inner.writes).items()
        wiring = tuple(places.get(access.buffer, places.get(value)) for value, access in accesses)
        stages.append((structure, wiring, *split))
    return kernel.serial, len(in_memory), tuple(buffer.nbytes for buffer in kernel.private), tuple(stages)


def kernel_fingerprint(structure: Hashable) -> str | None:
    """Text that stands for the structure in any process."""
    return _text(structure) if isinstance(structure, tuple) and built_ins_are_intact() else None


class GraphFingerprint(NamedTuple):
    digest: str
    constants: list[Array]  # the graph's own, in an order that is the same wherever the digest is


def graph_fingerprint(
    graph: IRGraph, layouts: Sequence[Layout], overwrites: Mapping[int, int], equalities: str = ""
) -> GraphFingerprint | None:
    if not built_ins_are_intact():
        return None
    describer = _Describer()
    try:
        description = describer.graph(graph), list(layouts), sorted(overwrites.items()), equalities
    except _NotData:
        return None
    digest = hashlib.sha256(_text(description).encode())
    for array in describer.constants:
        digest.update(array.tobytes())
    return GraphFingerprint(digest.hexdigest(), describer.constants)


class _Describer:
    """Values, graphs and tokens are numbered as they are met, which keeps what is shared among them."""

    def __init__(self) -> None:
        self.constants: list[Array] = []
        self._numbers: dict[object, int] = {}

    def _new(self, thing: object) -> int:
        return self._numbers.setdefault(thing, len(self._numbers))

    def _declared(self, value: Value) -> tuple[int, Any, str]:
        if value.array is not None:
            self.constants.append(value.array)
        return self._new(value), value.type.shape, value.type.dtype.str

    def _values(self, values: Sequence[Value]) -> list[Any]:
        numbers = self._numbers
        return [numbers[value] if value in numbers else self._declared(value) for value in values]

    def graph(self, graph: IRGraph) -> list[Any]:
        description: list[Any] = [self._new(graph), [self._declared(value) for value in graph.inputs]]
        for node in graph.nodes:
            if node.primitive not in built_in:
                raise _NotData
            # The types of its results follow from these.
            description += node.primitive.name, self._values(node.inputs)
            for name, setting in node.settings.items():
                description += name, self._setting(setting)
            description += [self._new(value) for value in node.outputs]
        description.append(self._values(graph.outputs))
        return description

    def _setting(self, setting: Any) -> Any:
        if isinstance(setting, IRGraph):
            return self._numbers[setting] if setting in self._numbers else self.graph(setting)
        if isinstance(setting, Lineage):
            return self._new(setting), self._setting(setting.parent)
        if isinstance(setting, Token):
            return self._new(setting)
        if type(setting) is tuple and setting and isinstance(setting[0], IRGraph):
            return list(map(self._setting, setting))
        return _plain(setting)
