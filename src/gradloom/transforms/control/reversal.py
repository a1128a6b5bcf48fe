"""Splitting the gradient of a loop's body into a forward trip that saves, and a backward trip that reads."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gradloom.core.scope import closure_of
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, IRGraph, Kind, Node, Type, Value, live_nodes
from gradloom.ir.graph import dependents
from gradloom.ir.sizes import for_tuning
from gradloom.ir.types import computed_dtype
from gradloom.ops.row_gradients import RowGradient, densified
from gradloom.ops.rules import or_zeros, placed
from gradloom.transforms.autodiff import graph_vjp
from gradloom.transforms.control.loop_rules import by_role

# Fused into a kernel that runs anyway, these cost less than storing their results and reading them back.
_CHEAP = {"abs", "add", "cast", "copy", "equal", "less", "less_equal", "maximum", "minimum", "multiply"}
_CHEAP |= {
    "bitwise_and",
    "bitwise_invert",
    "bitwise_or",
    "negative",
    "scale",
    "sign",
    "stop_gradient",
    "subtract",
    "where",
}
_CACHED_BYTES = 2**20


class Reversal(NamedTuple):
    """`forward` is the body with more results: what it saves. `backward` is the body of a loop that

    - carries the cotangents of the active carries, then the running totals for the active constants;
    - slices what was saved, then the first loop's slices, then the given cotangents of its stacked results;
    - has the first loop's constants, then `captured`; and stacks the cotangents of the active slices.

    An active constant that is flagged `in_rows` adds nothing to its total. The indices and values of its
    sparse gradient are stacked instead, last.
    """

    forward: IRGraph
    backward: IRGraph
    captured: list[Tensor]
    in_rows: list[bool]


def total_type(constant: Type | Tensor | Array) -> Type:
    """That of the running total of its cotangents. A narrow one would soon stop growing."""
    return Type(constant.shape, computed_dtype(constant.dtype))


def reverse(
    body: IRGraph,
    carried: int,
    sliced: int,
    active: Sequence[bool],
    seeded: Sequence[bool],
    sparse: bool = False,
) -> Reversal:
    """`active` tells which inputs get a cotangent, and `seeded` which of the stacked results have one.

    Only with `sparse`, which needs a known number of trips, can a constant be `in_rows`.
    """
    count, (carries, _, constants) = len(body.inputs), by_role(active, carried, sliced)
    own_carries, _, own_constants = by_role(body.inputs, carried, sliced)
    seeds = [*itertools.compress(own_carries, carries), *itertools.compress(body.outputs[carried:], seeded)]
    totals = [total_type(value.type) for value in itertools.compress(own_constants, constants)]
    in_rows: list[bool] = []

    def both(*inputs: Tensor) -> list[Tensor]:
        operands, given, running = by_role(inputs, count, len(seeds))
        cotangents = placed(given, [*carries, *seeded])
        results, found = graph_vjp(body.without_prints, operands, active, cotangents, sparse)
        pairs = by_role(list(zip(or_zeros(found, operands), active, strict=True)), carried, sliced)
        by_carry, by_slice, by_constant = ([x for x, is_active in role if is_active] for role in pairs)
        sums, rows = [], list[Tensor]()
        for total, part in zip(running, by_constant, strict=True):
            in_rows.append(isinstance(part, RowGradient))
            if isinstance(part, RowGradient):
                sums.append(total)
                rows += [part.indices, part.values]
            else:
                sums.append(total + part)
        return [*results, *densified(by_carry), *sums, *densified(by_slice), *rows]

    closure = closure_of(both, [*(value.type for value in (*body.inputs, *seeds)), *totals])
    joint, cut = closure.graph, len(body.outputs)
    inputs, (given, running, captured) = (
        joint.inputs[:count],
        by_role(joint.inputs[count:], len(seeds), len(totals)),
    )
    choose = functools.partial(_worth_saving, joint, inputs, carried, sliced, joint.outputs[cut:])
    saved = choose(lambda node: node.primitive.name in _CHEAP)
    if _bytes(saved) > _CACHED_BYTES:  # memory is then slower than an elementary function
        fewer = choose(
            lambda node: node.primitive.kind is Kind.POINTWISE and node.primitive.scalar is not None
        )
        saved = fewer if 3 * _bytes(fewer) <= 2 * _bytes(saved) else saved
    late = dependents(joint.nodes, joint.inputs[count:])
    early = [node for node in joint.nodes if late.isdisjoint(node.inputs)]
    forward = IRGraph(
        inputs, live_nodes(early, [*joint.outputs[:cut], *saved]), [*joint.outputs[:cut], *saved]
    )

    kept = set(saved)
    rest = [node for node in joint.nodes if kept.isdisjoint(node.outputs)]
    reports = {node for node in rest if node.has_effect and not late.isdisjoint(node.inputs)}
    roots = [*joint.outputs[cut:], *(value for node in reports for value in node.inputs)]
    needed = reports.union(live_nodes(rest, roots, effects=False))
    moved = sum(carries)
    order = [*given[:moved], *running, *saved, *inputs[carried : carried + sliced], *given[moved:]]
    backward = IRGraph(
        [*order, *inputs[carried + sliced :], *captured],
        [n for n in rest if n in needed],
        joint.outputs[cut:],
    )
    return Reversal(forward, backward, closure.operands, in_rows)


def _bytes(values: Iterable[Value]) -> int:
    return for_tuning(sum(value.type.nbytes for value in values))


def _worth_saving(
    joint: IRGraph,
    inputs: Sequence[Value],
    carried: int,
    sliced: int,
    results: Iterable[Value],
    recomputes: Callable[[Node], bool],
) -> list[Value]:
    """Few and small values from which the backward trip can cheaply get all that it needs of the forward."""
    late = dependents(joint.nodes, joint.inputs[len(inputs) :])
    free = set(inputs[carried:])
    varying = dependents(joint.nodes, inputs[: carried + sliced]) - late - free
    producers = {value: node for node in joint.nodes for value in node.outputs}
    read = {*results, *(v for node in joint.nodes if not late.isdisjoint(node.inputs) for v in node.inputs)}
    saved: dict[Value, None] = {}

    def is_cheap(node: Node | None) -> bool:
        return node is not None and (node.primitive.kind is Kind.VIEW or recomputes(node))

    def sources(value: Value) -> list[Value]:
        """What is not yet saved, of the values from which cheap ops alone lead to this one."""
        found, seen, waiting = [], {value}, [value]
        while waiting:
            if (one := waiting.pop()) in varying and one not in saved:
                if not is_cheap(producers.get(one)):
                    found.append(one)
                    continue
                waiting += [v for v in dict.fromkeys(producers[one].inputs) if v not in seen]
                seen.update(producers[one].inputs)
        return found

    def stored(value: Value) -> Value:
        while (node := producers.get(value)) and node.primitive.name in ("broadcast", "reshape", "transpose"):
            value = node.inputs[0]
        return value

    needed = [stored(v) for v in (*inputs, *producers) if v in read and v in varying]
    for value in sorted(needed, key=lambda v: is_cheap(producers.get(v))):
        earlier = sources(value)
        saved |= dict.fromkeys(earlier if _bytes(earlier) <= _bytes([value]) else [value])
    return list(saved)
