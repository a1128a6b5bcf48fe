"""Writing SameDiff files from the specification, with the flatbuffers package's own builder."""

import itertools

import flatbuffers
import numpy as np

from gradloom.samediff.numbering import name_hash

CODES = {
    "bool": 1,
    "float16": 3,
    "float32": 5,
    "float64": 6,
    "int8": 7,
    "int32": 9,
    "int64": 10,
    "uint16": 12,
}
CONTROL = {"switch": 30, "merge": 60, "loop_cond": 70, "next_iteration": 80, "exit": 90, "enter": 100}
_NUMBERS = {"i1": "Int8", "i4": "Int32", "i8": "Int64", "f4": "Float32"}


def _encode(builder, item):
    """A dict is a table by slot, a NumPy scalar a number in it, and a list a vector of tables."""
    if isinstance(item, str):
        return builder.CreateString(item)
    if isinstance(item, np.ndarray):
        return builder.CreateNumpyVector(item)
    if isinstance(item, list):
        known = {id(part): None for part in item}
        for part in item:
            known[id(part)] = known[id(part)] or _encode(builder, part)
        builder.StartVector(4, len(item), 4)
        for part in reversed(item):
            builder.PrependUOffsetTRelative(known[id(part)])
        return builder.EndVector()
    parts = {slot: _encode(builder, x) for slot, x in item.items() if not isinstance(x, np.generic)}
    builder.StartObject(20)
    for slot, value in item.items():
        if slot in parts:
            builder.PrependUOffsetTRelativeSlot(slot, parts[slot], 0)
        else:
            getattr(builder, f"Prepend{_NUMBERS[value.dtype.str[1:]]}Slot")(slot, value.item(), 0)
    return builder.EndObject()


def pair(port):
    id, output = port if isinstance(port, tuple) else (port, 0)
    return {0: np.int32(id), 1: np.int32(output)}


class Writer:
    def __init__(self, layout="B", big_endian=True, order="C"):
        self.newer, self.big_endian, self.order = layout == "B", big_endian, order
        self.variables, self.nodes, self.ids = [], [], itertools.count(1)

    def array(self, value):
        value = np.asarray(value)
        info = [value.ndim, *value.shape, *[1] * value.ndim, 0, 1, ord(self.order.lower())]
        contents = value.astype(value.dtype.newbyteorder(">" if self.big_endian else "<")).tobytes(self.order)
        code = CODES[value.dtype.name]
        return {
            0: np.array(info),
            1: np.frombuffer(contents, "u1"),
            2: np.int8(code),
            3: np.int8(self.big_endian),
        }

    def variable(self, value, name=None):
        id, value = next(self.ids), np.asarray(value, None if self.newer else np.float32)
        self.variables.append({0: pair(id), 1: name or f"v{id}", 3 + self.newer: self.array(value)})
        return id

    def text(self, *strings, counted=True, order=">"):
        id, encoded = self.variable(np.zeros(len(strings))), [string.encode() for string in strings]
        header = [0, *itertools.accumulate(map(len, encoded))]
        header = [len(strings), *header] if counted else header
        contents = np.array(header, f"{order}i8").tobytes() + b"".join(encoded)
        self.variables[-1][3 + self.newer] |= {1: np.frombuffer(contents, "u1"), 2: np.int8(50)}
        return id

    def placeholder(self, name, shape, dtype="float32"):
        id, code = next(self.ids), np.int8(CODES[dtype])
        self.variables.append({0: pair(id), 1: name, 2: code, 3: np.array(shape, "i8"), 6: np.int8(3)})
        return id

    def node(
        self, op, *inputs, id=None, name=None, integers=(), floats=(), flags=(), dimensions=(), scalar=None
    ):
        """`op` is a name, or a legacy op's type and number."""
        id, named = id or next(self.ids), 21 if self.newer else 11
        type, number = (
            op if isinstance(op, tuple) else (119, CONTROL[op]) if op in CONTROL else (named, name_hash(op))
        )
        node = {0: np.int32(id), 1: name or f"n{id}", 2: np.int8(type), 3: np.int64(number)}
        node |= {6: list(map(pair, inputs)), 11: np.array(dimensions, "i4")}
        node |= {9 - self.newer: np.array(floats, "f8"), 10 - self.newer: np.array(integers, "i8")}
        if self.newer:
            node |= {10: np.array(flags, "u1"), 16: op if isinstance(op, str) else "legacy"}
        if scalar is not None:
            node |= {18: self.array(np.float32(scalar))} if self.newer else {13: np.float32(scalar)}
        self.nodes.append(node)
        return id

    def cond(self, flag, if_true, if_false, operands):
        switches = [self.node("switch", x, flag) for x in operands]
        true, false = (way([(x, side) for x in switches]) for way, side in ((if_true, 1), (if_false, 0)))
        return [self.node("merge", *ports) for ports in zip(false, true, strict=True)]

    def while_loop(self, test, body, initial):
        frame, backs = next(self.ids), [next(self.ids) for _ in initial]
        enters = [self.node("enter", x, integers=[frame]) for x in initial]
        merges = [self.node("merge", *ports) for ports in zip(enters, backs, strict=True)]
        flag = self.node("loop_cond", test(merges))
        switches = [self.node("switch", merge, flag) for merge in merges]
        for back, port in zip(backs, body([(x, 1) for x in switches]), strict=True):
            self.node("next_iteration", port, id=back)
        return [self.node("exit", switch) for switch in switches]

    def contents(self):
        builder = flatbuffers.Builder()
        builder.Finish(_encode(builder, {1: self.variables, 2: self.nodes}))
        return bytes(builder.Output())

    def save(self, folder):
        (folder / "graph.fb").write_bytes(self.contents())
        return folder / "graph.fb"
