"""The primitive of a loop that takes a fixed number of trips."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, IRGraph, Kind, Node, Primitive, Type
from gradloom.ir.settings import Lineage, Scan
from gradloom.ops.row_gradients import coalesced
from gradloom.ops.rules import Tangents, or_zeros, placed, zeros_of
from gradloom.transforms.control import loop_rules
from gradloom.transforms.control.loop_rules import by_role, inputs_with_cotangents
from gradloom.transforms.control.reversal import reverse as reverse_trip
from gradloom.transforms.control.reversal import total_type


def _types(*_: Type, body: IRGraph, carried: int, length: int, **settings: Any) -> list[Type]:
    types = [value.type for value in body.outputs]
    return [*types[:carried], *(Type((length, *shape), dtype) for shape, dtype in types[carried:])]


def _scan(
    *arrays: Array, body: IRGraph, carried: int, sliced: int, length: int, reverse: bool, **_: Any
) -> list[Array]:
    state, rows, constants = by_role(arrays, carried, sliced)
    stacked = [np.empty(*type) for type in _types(body=body, carried=carried, length=length)[carried:]]
    for place in range(length)[:: -1 if reverse else 1]:
        results = body.evaluate(*state, *(x[place, ...] for x in rows), *constants)
        state = results[:carried]
        for whole, part in zip(stacked, results[carried:], strict=True):
            whole[place] = part
    return [*state, *stacked]


def _pull_back(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    """One loop goes forward again and saves, and another goes back. The compiler merges the first two."""
    settings, operands = Scan.of(node), [Tensor.of_value(value) for value in node.inputs]
    body, carried, sliced = settings.body, settings.carried, settings.sliced
    active, seeds = (
        inputs_with_cotangents(body, carried, wanted, cotangents),
        [c for c in cotangents[carried:] if c is not None],
    )
    if not any(active):
        return [None] * len(operands)
    seeded = [c is not None for c in cotangents[carried:]]
    reversal = reverse_trip(body, carried, sliced, active, seeded, sparse=True)
    again = settings | {"body": reversal.forward, "lineage": Lineage(settings.lineage)}
    saved = bind_all(scan_p, *operands, **again)[len(body.outputs) :]

    (carries, rows, constants), flags = by_role(operands, carried, sliced), by_role(active, carried, sliced)
    state = list(itertools.compress(or_zeros(cotangents[:carried], carries), flags[0]))
    totals = [zeros_of(total_type(x)) for x in itertools.compress(constants, flags[2])]
    found = bind_all(
        scan_p,
        *(*state, *totals, *saved, *rows, *seeds, *constants, *reversal.captured),
        body=reversal.backward,
        carried=len(state) + len(totals),
        sliced=len(saved) + sliced + len(seeds),
        length=settings.length,
        reverse=not settings.reverse,
        lineage=Lineage(),
    )
    by_carry, sums, stacked = by_role(found, len(state), len(totals))
    by_slice, lookups = stacked[: sum(flags[1])], iter(stacked[sum(flags[1]) :])
    by_constant: list[Any] = []
    for total, x, in_rows in zip(
        sums, itertools.compress(constants, flags[2]), reversal.in_rows, strict=True
    ):
        if in_rows:
            by_constant.append(coalesced([(next(lookups), next(lookups))], x.shape))
        else:
            by_constant.append(as_tensor(total, x.dtype))
    return placed([*by_carry, *by_slice, *by_constant], active)


scan_p: Primitive = Primitive(
    "scan",
    Kind.CONTROL,
    settings=Scan,
    shape=_types,
    reference=_scan,
    derivative=lambda tangents, _, *operands, **settings: loop_rules.push_forward(
        scan_p, tangents, operands, **settings
    ),
    pullback=_pull_back,
    batch=lambda batched, *operands, **settings: loop_rules.batch(scan_p, batched, operands, **settings),
)
