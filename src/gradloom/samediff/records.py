"""The variables and nodes of a file, in either layout: A is that of May 2018, and B that of 2019 onward."""

import itertools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradloom.graphs.program import Declared, UnsupportedError
from gradloom.ir import Array, DType
from gradloom.ir.types import as_dtype, float32
from gradloom.samediff.tables import File, FlatTable

_BOOL, _FLOAT16, _BFLOAT16, _TEXT = 1, 3, 17, 50
_STORED = {_BOOL: "u1", _FLOAT16: "f2", 5: "f4", 6: "f8", _BFLOAT16: "u2"}
_STORED |= dict(enumerate(["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"], 7))
_ORDERS: dict[int, Any] = {99: "C", 102: "F"}
_EMPTY_FLAG, _NODE_RESULT, _MOST_AXES = 8, 2, 32
_OP_NAME_SLOT = 16  # which only layout B has


class Port(NamedTuple):
    """A variable, or one output of a node."""

    id: int
    output: int = 0


@dataclass(frozen=True)
class VariableRecord:
    port: Port
    name: str
    declared: Declared
    value: Array | None
    is_result: bool
    text: str | None = None  # in place of a value, for an array of strings


@dataclass(frozen=True, eq=False)
class NodeRecord:
    layout: str
    id: int
    name: str
    type: int
    number: int
    op_name: str
    inputs: tuple[Port, ...]
    floats: list[float]
    integers: list[int]
    flags: list[bool]
    dimensions: list[int]
    scalar: Any
    message: str = ""  # of an assertion


def dtype_of(code: int) -> DType:
    if code == _TEXT:
        raise UnsupportedError("Gradloom supports strings only as the stored text of an assertion")
    if code not in _STORED:
        raise ValueError(f"{code} is the code of no dtype")
    if code == _BOOL:
        return as_dtype(bool)
    return float32 if code in (_FLOAT16, _BFLOAT16) else as_dtype(_STORED[code])


def read(contents: bytes) -> tuple[list[VariableRecord], list[NodeRecord], list[Port]]:
    """The variables, the nodes and the declared outputs."""
    graph = File(contents).root
    nodes = graph.tables(2)
    layouts = {"B" if node.has(_OP_NAME_SLOT) else "A" for node in nodes}
    if len(layouts) != 1:
        raise ValueError("its nodes are of both layouts" if layouts else "no nodes lie where those keep them")
    layout = layouts.pop()
    variables = [_variable(table, layout) for table in graph.tables(1)]
    return variables, [_node(table, layout) for table in nodes], list(map(_port, graph.tables(3)))


def _port(table: FlatTable | None) -> Port:
    if table is None:
        raise ValueError("a variable has no id")
    return Port(table.number(0, "<i4"), table.number(1, "<i4"))


def _variable(table: FlatTable, layout: str) -> VariableRecord:
    newer = layout == "B"
    port, name, stored = _port(table.table(0)), table.text(1), table.table(4 if newer else 3)
    if newer and table.number(6, "i1") == _NODE_RESULT:
        return VariableRecord(port, name, Declared(), None, is_result=True)
    if stored is not None and stored.number(2, "i1") == _TEXT:
        return VariableRecord(port, name, Declared(), None, is_result=False, text=_text(stored))
    if stored is not None:
        value = _array(stored, layout)
        return VariableRecord(port, name, Declared(value.dtype), value, is_result=False)
    slot = 3 if newer else 2
    sizes = [size if size >= 0 else None for size in table.vector(slot, "<i8").tolist()]
    if len(sizes) > _MOST_AXES:
        raise ValueError(f"the variable {name!r} has {len(sizes)} axes")
    dtype = dtype_of(table.number(2, "i1")) if newer else float32
    return VariableRecord(
        port, name, Declared(dtype, tuple(sizes) if table.has(slot) else None), None, is_result=False
    )


def _array(table: FlatTable, layout: str) -> Array:
    info, code, byte_order = table.vector(0, "<i8").tolist(), table.number(2, "i1"), table.number(3, "i1")
    rank, dtype, contents = info[0] if info else -1, dtype_of(code), table.vector(1, "u1")
    if (
        not 0 <= rank <= _MOST_AXES
        or len(info) != 2 * rank + 4
        or info[-1] not in _ORDERS
        or byte_order not in (0, 1)
    ):
        raise ValueError(f"an array has the shape information {info[:12]} and the byte order {byte_order}")
    shape, stored = info[1 : rank + 1], np.dtype("<>"[byte_order] + _STORED[code])
    if layout == "B" and info[-3] & _EMPTY_FLAG and 0 not in shape:
        shape, contents = [0], contents[:0]
    if min(shape, default=0) < 0 or math.prod(shape) * stored.itemsize != len(contents):
        raise ValueError(
            f"an array of shape {shape} and {stored.itemsize}-byte elements has {len(contents):,} bytes"
        )
    array = contents.view(stored).reshape(shape, order=_ORDERS[info[-1]])
    if code == _BFLOAT16:  # the upper half of a float32
        return np.asarray(array.astype(np.uint32) << 16).view(float32)
    with np.errstate(invalid="ignore"):  # a signalling NaN
        return array.astype(dtype, order="C")


def _text(table: FlatTable) -> str:
    """An array's strings, joined. Their offsets come before their bytes, and the end is one of them.

    Some exporters put the count first, and some write little-endian offsets whatever order they declare.
    """
    info, contents = table.vector(0, "<i8").tolist(), table.vector(1, "u1").tobytes()
    count = math.prod(info[1 : info[0] + 1]) if info and 0 <= info[0] <= _MOST_AXES else -1
    for skipped, order in itertools.product((0, 1), "><"):
        start = 8 * (skipped + count + 1)
        if count < 0 or start > len(contents):
            continue
        offsets = np.frombuffer(contents, f"{order}i8", count + 1, 8 * skipped).tolist()
        if offsets[0] == 0 and offsets[-1] == len(contents) - start and offsets == sorted(offsets):
            strings = (contents[start + first : start + end] for first, end in itertools.pairwise(offsets))
            return b" ".join(strings).decode(errors="replace")
    raise ValueError(f"an array of strings has offsets that do not fit its {len(contents):,} bytes")


def _node(table: FlatTable, layout: str) -> NodeRecord:
    newer = layout == "B"
    scalar = table.table(18) if newer else None
    return NodeRecord(
        layout,
        id=table.number(0, "<i4"),
        name=table.text(1),
        type=table.number(2, "i1"),
        number=table.number(3, "<i8"),
        op_name=table.text(_OP_NAME_SLOT),
        inputs=tuple(map(_port, table.tables(6))),
        floats=table.vector(8 if newer else 9, "<f8").tolist(),
        integers=table.vector(9 if newer else 10, "<i8").tolist(),
        flags=(table.vector(10, "u1") != 0).tolist() if newer else [],
        dimensions=table.vector(11, "<i4").tolist(),
        scalar=(_array(scalar, layout).item() if scalar else 0) if newer else table.number(13, "<f4"),
    )
