"""The primitive that runs one of several graphs. Its last operand says which."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.core.dispatch import bind, bind_all
from gradloom.core.scope import Closure, closure_of, inline
from gradloom.core.tensor import Tensor
from gradloom.ir import IRGraph, Kind, Node, Primitive, Value
from gradloom.ir.graph import dependents
from gradloom.ir.settings import Cond
from gradloom.ir.types import int64, is_inexact
from gradloom.ops.batching import as_batched, run_batched
from gradloom.ops.creation import iota
from gradloom.ops.elementwise import where
from gradloom.ops.gather import take_p
from gradloom.ops.rules import Tangents, batch_size, or_zeros, placed, repeated, zeros_of
from gradloom.transforms.autodiff import graph_jvp, graph_vjp

_HARMLESS = (Kind.VIEW, Kind.POINTWISE, Kind.REDUCE, Kind.UPDATE)


def with_common_inputs(
    first: Sequence[Value], closures: Sequence[Closure]
) -> tuple[list[Tensor], tuple[IRGraph, ...]]:
    """Operands for all the closures, which start with `first`, and graphs that each take all of them."""
    values = [*first, *{v: None for closure in closures for v in closure.captured if v not in first}]

    def call(closure: Closure, *inputs: Tensor) -> list[Tensor]:
        inner = dict(zip(values, inputs, strict=True))
        return inline(closure.graph, [inner[value] for value in closure.captured])

    types = [value.type for value in values]
    graphs = tuple(closure_of(functools.partial(call, closure), types).graph for closure in closures)
    return [Tensor.of_value(value) for value in values], graphs


def _choose(
    index: Tensor, calls: Sequence[Callable[[], Sequence[Tensor]]], carried: Sequence[Tensor] = ()
) -> list[Tensor]:
    operands, branches = with_common_inputs(
        [x._value() for x in carried], [closure_of(call, []) for call in calls]
    )
    return bind_all(cond_p, *operands, index, branches=branches, carried=len(carried))


def _push_forward(
    tangents: Tangents, _: Any, *operands: Tensor, branches: Sequence[IRGraph], carried: int
) -> Tangents:
    active = [is_inexact(value.type.dtype) for value in branches[0].outputs]

    def call(branch: IRGraph) -> list[Tensor]:
        results, slopes = graph_jvp(branch.without_prints, operands[:-1], tangents[:-1])
        return list(itertools.compress(or_zeros(slopes, results), active))

    return placed(_choose(operands[-1], [functools.partial(call, branch) for branch in branches]), active)


def _pull_back(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    """It runs the chosen branch again, so nothing is kept for a branch that was not taken."""
    *operands, index = map(Tensor.of_value, node.inputs)

    def call(branch: IRGraph) -> list[Tensor]:
        found = graph_vjp(branch.without_prints, operands, wanted[:-1], cotangents)[1]
        return list(itertools.compress(or_zeros(found, operands), wanted))

    return placed(_choose(index, [functools.partial(call, branch) for branch in node.graphs]), wanted)


def _batch(
    batched: Sequence[bool], *operands: Tensor, branches: Sequence[IRGraph], carried: int
) -> list[Tensor]:
    size, (*inputs, index) = batch_size(batched, operands), operands
    if batched[-1]:
        results = _for_chosen(branches[0], inputs, batched, index == 0)
        for place, branch in enumerate(branches[1:], 1):
            chosen = index == place
            pairs = zip(_for_chosen(branch, inputs, batched, chosen), results, strict=True)
            results = [where(chosen.reshape(size, *[1] * (new.ndim - 1)), new, old) for new, old in pairs]
        return results
    reached = [dependents(branch.nodes, itertools.compress(branch.inputs, batched)) for branch in branches]
    varies = [
        any(branch.outputs[place] in found for branch, found in zip(branches, reached, strict=True))
        for place in range(len(branches[0].outputs))
    ]

    def call(branch: IRGraph) -> list[Tensor]:
        found = zip(run_batched(branch, inputs), branch.outputs, varies, strict=True)
        return [as_batched(x, value, size) if has_axis else x for x, value, has_axis in found]

    in_place = inputs[:carried] if list(batched[:carried]) == varies[:carried] else []
    return _choose(index, [functools.partial(call, branch) for branch in branches], in_place)


def _for_chosen(
    branch: IRGraph, inputs: Sequence[Tensor], batched: Sequence[bool], chosen: Tensor
) -> list[Tensor]:
    """The branch's results for a whole batch, of which only those of the `chosen` examples matter."""
    size = chosen.shape[0]

    def run(operands: Sequence[Tensor]) -> list[Tensor]:
        return [
            as_batched(*pair, size)
            for pair in zip(run_batched(branch, operands), branch.outputs, strict=True)
        ]

    def skip() -> list[Tensor]:
        return [repeated(zeros_of(value.type), size) for value in branch.outputs]

    def run_safely() -> list[Tensor]:
        rows = where(chosen, iota(size), chosen.argmax())
        return run(
            [bind(take_p, x, rows) if has_axis else x for x, has_axis in zip(inputs, batched, strict=False)]
        )

    if not size:
        return skip()
    # The others could index out of range, loop for ever or feed NaN to a product, so a chosen one stands in.
    risky = any(node.has_effect or node.primitive.kind not in _HARMLESS for node in branch.nodes)
    return _choose(chosen.any().astype(int64), [skip, run_safely]) if risky else run(inputs)


cond_p = Primitive(
    "cond",
    Kind.CONTROL,
    settings=Cond,
    shape=lambda *_, branches, carried: [value.type for value in branches[0].outputs],
    reference=lambda *arrays, branches, carried: branches[int(arrays[-1])].evaluate(*arrays[:-1]),
    derivative=_push_forward,
    pullback=_pull_back,
    batch=_batch,
)
