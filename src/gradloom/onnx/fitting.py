"""Freeing sizes that Python has pinned, by comparing exports for several of them.

The exports must have the same ops. A constant that differs is fitted as a sum of products of the sizes, from
two values of each size, and the fit is checked at a far one and a small one.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradloom.graphs.evaluation import MISUSE
from gradloom.graphs.program import Declared
from gradloom.ir import Array
from gradloom.ir.types import float64, int64, kind_of
from gradloom.onnx.emitting import Block, EmittedNode, Emitter, comparable

MOST_SYMBOLS = 4  # each doubles the number of traces
_FAR = 1021  # past the sizes at which code is likely to change its ways


def generalised(export: Callable[[Mapping[str, int]], Block], example: Mapping[str, int]) -> Block:
    """One block for all sizes. Those that `export` gives have the symbols in the shapes of their inputs."""
    if len(example) > MOST_SYMBOLS:
        raise ValueError(f"expected at most {MOST_SYMBOLS} symbolic sizes, got {list(example)}")
    at = functools.cache(lambda sizes: export(dict(zip(example, sizes, strict=True))))
    first = tuple(max(2, size) for size in example.values())  # ops treat a size of 1 apart, to broadcast it

    def other(place: int, candidates: Sequence[int]) -> int:
        for size in [size for size in candidates if size > 1]:
            with contextlib.suppress(*MISUSE, MemoryError):
                at((*first[:place], size, *first[place + 1 :]))
                return size
        raise _misfit(f"it fails where {list(example)[place]!r} is any of {list(candidates)}")

    at(first)
    second = [other(place, [size + 1, size - 1]) for place, size in enumerate(first)]
    third = tuple(
        other(
            place,
            [n for n in (size + _FAR, 4 * size + 3, size + 3, size // 2, size - 2) if n != second[place]],
        )
        for place, size in enumerate(first)
    )
    points = [*itertools.product(*zip(first, second, strict=True)), third]
    for place, size in enumerate(first):  # a slice such as x[-8:] acts otherwise on what is shorter
        with contextlib.suppress(ValueError):
            small = other(place, [n for n in (3, 4, size // 2) if 2 < n < size])
            points.append((*first[:place], small, *first[place + 1 :]))
    return _Fit(list(example), points, [at(point) for point in points]).result


def _misfit(reason: str) -> ValueError:
    return ValueError(
        f"the graph cannot be saved for every size: {reason}. Save it with fixed sizes, or change the code "
        "that uses the size: no Python loop over it, no slice of a fixed length, no size that is divided"
    )


class _Fit:
    def __init__(
        self, symbols: Sequence[str], points: Sequence[Sequence[int]], blocks: Sequence[Block]
    ) -> None:
        self._symbols, self._points = symbols, np.array(points)
        self._terms = [list(flags) for flags in itertools.product([False, True], repeat=len(symbols))]
        self._products = np.array([self._points[:, flags].prod(1) for flags in self._terms], float64).T
        self.result = Block(blocks[0].inputs)
        self._emitter = emitter = Emitter(self.result, prefix="size")
        emitter.read_symbols(symbols)
        self._fill(self.result, blocks)

    def _fill(self, merged: Block, blocks: Sequence[Block]) -> Block:
        outer, self._emitter.block, shapes = self._emitter.block, merged, dict[str, Array]()
        for ops in itertools.zip_longest(*(block.ops for block in blocks)):
            if None in ops or len(set(map(_outline, ops))) > 1:
                kinds = " or ".join(dict.fromkeys(op.type for op in ops if op))
                raise _misfit(f"the ops change with the size, first at {kinds}")
            op = ops[0]
            if op.type == "Constant":
                values = np.stack([own.attributes["value"] for own in ops])
                if any(value.tobytes() != values[0].tobytes() for value in values):
                    shapes[op.outputs[0]] = values
                    op = EmittedNode("Identity", [self._formula(values)], op.outputs, {})
            elif op.type == "Reshape" and op.inputs[1] in shapes and not op.attributes:
                values = shapes[op.inputs[1]]
                if (varies := (values != values[0]).any(0)).sum() == 1:  # a runtime can infer more from -1
                    op = replace(
                        op, inputs=[op.inputs[0], self._emitter.number(np.where(varies, -1, values[0]))]
                    )
            inner = {
                key: self._fill(Block(x.inputs), [own.attributes[key] for own in ops])
                for key, x in op.attributes.items()
                if isinstance(x, Block)
            }
            merged.ops.append(replace(op, attributes=op.attributes | inner))
        merged.outputs = {
            name: self._declared([b.outputs[name] for b in blocks]) for name in blocks[0].outputs
        }
        self._emitter.block = outer
        return merged

    def _declared(self, found: Sequence[Declared]) -> Declared:
        symbols = dict(zip(map(tuple, self._points.T.tolist()), self._symbols, strict=True))
        columns = zip(*(declared.shape or () for declared in found), strict=True)
        return Declared(found[0].dtype, tuple(x[0] if len(set(x)) == 1 else symbols.get(x) for x in columns))

    def _formula(self, values: Array) -> str:
        if (found := self._polynomial(values)) is not None:
            return found
        if kind_of(values.dtype) == "f" and values.all():  # a mean's slope is the reciprocal of a count
            with np.errstate(all="ignore"):
                counts = np.round(1 / values.astype(float64))
            if np.allclose(counts * values, 1, rtol=1e-6) and (found := self._polynomial(counts)):
                return self._emitter.cast(self._emitter.op("Reciprocal", found), values.dtype)
        seen = ", ".join(f"{x} at {size.tolist()}" for x, size in zip(values, self._points, strict=True))
        raise _misfit(f"a constant does not grow in step with {list(self._symbols)}, being {seen[:300]}")

    def _polynomial(self, values: Array) -> str | None:
        emitter, exact = self._emitter, kind_of(values.dtype) != "f"
        wide = values.astype(int64 if exact else float64).reshape(len(values), -1)
        if not np.isfinite(wide).all():
            return None
        changes = wide - wide[0]
        weights = np.round(
            np.linalg.solve(self._products[: len(self._terms)], changes[: len(self._terms)]),
            0 if exact else 9,
        )
        if not np.allclose(self._products @ weights, changes, rtol=0 if exact else 1e-5, atol=0):
            return None
        weights = weights.astype(wide.dtype).reshape(-1, *values.shape[1:])
        total = emitter.number(weights[0] + values[0].astype(wide.dtype), wide.dtype)
        for flags, weight in zip(self._terms[1:], weights[1:], strict=True):
            if weight.any():
                sizes = [
                    size if exact else emitter.cast(size, float64)
                    for size in itertools.compress(emitter.symbols, flags)
                ]
                term = functools.reduce(
                    functools.partial(emitter.op, "Mul"), sizes, emitter.number(weight, wide.dtype)
                )
                total = emitter.op("Add", total, term)
        return total if values.dtype == wide.dtype else emitter.cast(total, values.dtype)


def _outline(op: EmittedNode) -> tuple[object, ...]:
    """All of an op that may not change with the size."""
    settings = [(key, _attribute_outline(x)) for key, x in op.attributes.items()]
    return op.type, *op.inputs, *op.outputs, *settings


def _attribute_outline(value: object) -> object:
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape
    return None if isinstance(value, Block) else comparable(value)


def are_equal(first: Block, second: Block) -> bool:
    return len(first.ops) == len(second.ops) and all(
        _outline(a) == _outline(b)
        and comparable(a.attributes.get("value")) == comparable(b.attributes.get("value"))
        and all(map(are_equal, a.blocks, b.blocks))
        for a, b in zip(first.ops, second.ops, strict=True)
    )
