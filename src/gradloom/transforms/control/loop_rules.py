"""The rules that `scan` and `while` share.

A loop's operands are its carries, then what it slices, then constants. Its body takes one of each, and gives
the next carries, then what is stacked.
"""

import itertools
from collections.abc import Sequence
from typing import Any, TypeVar

from gradloom.core.dispatch import bind_all
from gradloom.core.scope import closure_of
from gradloom.core.tensor import Tensor
from gradloom.ir import IRGraph, Node, Primitive, Type
from gradloom.ir.graph import dependents
from gradloom.ir.settings import Lineage
from gradloom.ir.types import is_inexact
from gradloom.ops.batching import as_batched, is_batched, run_batched
from gradloom.ops.manipulation import moveaxis
from gradloom.ops.rules import Tangents, batch_size, or_zeros, placed
from gradloom.transforms.autodiff import active_nodes, graph_jvp

Item = TypeVar("Item")


def by_role(items: Sequence[Item], carried: int, sliced: int) -> tuple[list[Item], list[Item], list[Item]]:
    return list(items[:carried]), list(items[carried : carried + sliced]), list(items[carried + sliced :])


def spread_over_trips(
    body: IRGraph, nodes: Sequence[Node], carried: int, flags: Sequence[bool]
) -> list[bool]:
    """The flagged inputs, and the carries that they reach through `nodes` in any number of trips."""
    flags = list(flags)
    while True:
        reached = dependents(nodes, itertools.compress(body.inputs, flags))
        carries = [
            flag or value in reached for flag, value in zip(flags, body.outputs[:carried], strict=False)
        ]
        if carries == flags[:carried]:
            return flags
        flags[:carried] = carries


def active_inputs(body: IRGraph, carried: int, flags: Sequence[bool]) -> list[bool]:
    """The inputs that have a tangent on some trip, given the operands that have one."""
    reached = spread_over_trips(body, active_nodes(body.nodes, body.outputs)[0], carried, flags)
    return [flag and is_inexact(value.type.dtype) for flag, value in zip(reached, body.inputs, strict=True)]


def inputs_with_cotangents(
    body: IRGraph, carried: int, wanted: Sequence[bool], cotangents: Tangents
) -> list[bool]:
    """The active inputs that the `cotangents` of the loop's results reach."""
    seeded = [cotangent is not None for cotangent in cotangents]
    while True:
        sources = set(active_nodes(body.nodes, itertools.compress(body.outputs, seeded))[1])
        carries = [
            flag or value in sources for flag, value in zip(seeded, body.inputs[:carried], strict=False)
        ]
        if carries == seeded[:carried]:
            reached = [*carries, *(value in sources for value in body.inputs[carried:])]
            return [a and b for a, b in zip(reached, active_inputs(body, carried, wanted), strict=True)]
        seeded[:carried] = carries


def push_forward(
    primitive: Primitive,
    tangents: Tangents,
    operands: Sequence[Tensor],
    *,
    body: IRGraph,
    carried: int,
    sliced: int,
    lineage: Lineage,
    **settings: Any,
) -> Tangents:
    """A loop in which each operand that has a tangent is joined by it, in the same role."""
    active = active_inputs(body, carried, [tangent is not None for tangent in tangents])
    roles = [
        [(p, False) for p in role] + [(p, True) for p in role if active[p]]
        for role in by_role(range(len(active)), carried, sliced)
    ]
    order, stacked = list(itertools.chain(*roles)), list[bool]()

    def trip(*inputs: Tensor) -> list[Tensor]:
        given = dict(zip(order, inputs, strict=True))
        places = range(len(active))
        results, slopes = graph_jvp(
            body.without_prints, [given[p, False] for p in places], [given.get((p, True)) for p in places]
        )
        stacked.extend(slope is not None for slope in slopes[carried:])
        return [
            *results[:carried],
            *itertools.compress(or_zeros(slopes, results), active[:carried] + stacked),
        ]

    closure = closure_of(trip, [body.inputs[place].type for place, _ in order])
    both = operands, or_zeros(tangents, operands)
    settings |= {
        "body": closure.graph,
        "carried": len(roles[0]),
        "sliced": len(roles[1]),
        "lineage": Lineage(),
    }
    found = bind_all(
        primitive, *(both[is_tangent][p] for p, is_tangent in order), *closure.operands, **settings
    )
    return placed(found[carried:], active[:carried] + stacked)


def batch(
    primitive: Primitive,
    batched: Sequence[bool],
    operands: Sequence[Tensor],
    *,
    body: IRGraph,
    **settings: Any,
) -> list[Tensor]:
    """All examples take their trips together."""
    size, carried, sliced = batch_size(batched, operands), settings["carried"], settings["sliced"]
    varies = spread_over_trips(body, body.nodes, carried, batched)

    def trip(*inputs: Tensor) -> list[Tensor]:
        found = zip(run_batched(body, inputs), body.outputs, strict=True)
        return [as_batched(x, v, size) if p < carried and varies[p] else x for p, (x, v) in enumerate(found)]

    types = [
        Type((size,) * flag + v.type.shape, v.type.dtype) for flag, v in zip(varies, body.inputs, strict=True)
    ]
    graph = closure_of(trip, types).graph
    carries, rows, constants = by_role(list(zip(operands, body.inputs, varies, strict=True)), carried, sliced)
    found = bind_all(
        primitive,
        *(as_batched(x, value, size) if flag else x for x, value, flag in carries),
        *(moveaxis(x, 0, 1) if flag else x for x, _, flag in rows),
        *(x for x, _, _ in constants),
        body=graph,
        **settings,
    )
    stacked = list(zip(found, graph.outputs, body.outputs, strict=True))[carried:]
    return [
        *found[:carried],
        *(moveaxis(x, 1, 0) if is_batched(new.type, old) else x for x, new, old in stacked),
    ]
