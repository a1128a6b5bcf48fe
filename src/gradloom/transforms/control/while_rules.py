"""The primitive of a loop that runs while its first carry is true, and the primitive of its gradient.

Only compiling turns the gradient into two loops with a tape between them. Transforms never meet a tape: they
work from the loop that the gradient is of, so every type in the IR keeps a static shape.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind_all
from gradloom.core.scope import closure_of, inline
from gradloom.core.tensor import Tensor
from gradloom.ir import Array, IRGraph, Kind, Node, Primitive, Type
from gradloom.ir.settings import Lineage, Nested, While
from gradloom.ir.types import int64
from gradloom.ops.batching import as_batched, run_batched
from gradloom.ops.rules import Tangents, all_batched, batch_size, or_zeros, placed, zeros_of
from gradloom.transforms.autodiff import forward_from_pullback, graph_jvp, graph_vjp
from gradloom.transforms.control import loop_rules
from gradloom.transforms.control.cond_rules import cond_p
from gradloom.transforms.control.loop_rules import by_role, inputs_with_cotangents, spread_over_trips
from gradloom.transforms.control.reversal import reverse, total_type

# What a `while` stacks goes on a tape, and what it slices comes off one, last item first. In the graph, a
# tape is the address of its last item, the distance in bytes to the item before, and the number of items.
TAPE = Type((3,), int64)


def _while(*arrays: Array, body: IRGraph, carried: int, **_: Any) -> list[Array]:
    state = list(arrays[:carried])
    while state[0]:
        state = body.evaluate(*state, *arrays[carried:])
    return state


def _batch(batched: Sequence[bool], *operands: Tensor, **settings: Any) -> list[Tensor]:
    body, carried, size = settings["body"], settings["carried"], batch_size(batched, operands)
    if not spread_over_trips(body, body.nodes, carried, batched)[0]:
        return loop_rules.batch(while_p, batched, operands, **settings)
    # It runs until the last example stops, and those that have stopped take a branch that changes nothing.
    branches = IRGraph(body.inputs, [], body.inputs[:carried]), body

    def trip(_: Tensor, *inputs: Tensor) -> list[Tensor]:
        assert cond_p.batch is not None
        flags = [*[True] * carried, *batched[carried:], True]
        state = cond_p.batch(flags, *inputs, inputs[0].astype(int64), branches=branches, carried=carried)
        return [state[0].any(), *state]

    state = [as_batched(x, value, size) for x, value in zip(operands, body.inputs[:carried], strict=False)]
    inputs = [state[0].any(), *state, *operands[carried:]]
    graph = closure_of(trip, [x.type for x in inputs]).graph
    return bind_all(while_p, *inputs, body=graph, carried=carried + 1, sliced=0, lineage=Lineage())[1:]


def _pull_back(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    body, carried = While.of(node).body, While.of(node).carried
    operands, active = (
        [Tensor.of_value(value) for value in node.inputs],
        inputs_with_cotangents(body, carried, wanted, cotangents),
    )
    if not any(active):
        return [None] * len(operands)
    forward, backward, captured, _ = reverse(body, carried, 0, active, [])
    seeds = itertools.compress(or_zeros(cotangents, operands[:carried]), active)
    loop = closure_of(lambda *x: bind_all(while_p, *x, **node.settings), [x.type for x in operands]).graph
    settings = {
        "loop": loop.without_prints,
        "forward": forward,
        "backward": backward,
        "active": tuple(active),
    }
    return placed(bind_all(while_vjp_p, *operands, *seeds, *captured, **settings), active)


while_p: Primitive = Primitive(
    "while",
    Kind.CONTROL,
    settings=While,
    shape=lambda *_, body, carried, **settings: [
        v.type if p < carried else TAPE for p, v in enumerate(body.outputs)
    ],
    reference=_while,
    derivative=lambda tangents, _, *operands, **settings: loop_rules.push_forward(
        while_p, tangents, operands, **settings
    ),
    pullback=_pull_back,
    batch=_batch,
)


class _WhileGradient(Nested):
    loop: IRGraph
    forward: IRGraph
    backward: IRGraph
    active: tuple[bool, ...]


def _parts(
    items: Sequence[Any], loop: IRGraph, active: Sequence[bool]
) -> tuple[list[Any], list[Any], list[Any]]:
    """The loop's own operands, the cotangents of its active carries, and what the backward trip captures."""
    return by_role(items, len(active), sum(active[: len(loop.outputs)]))


def _gradient(
    *arrays: Array, loop: IRGraph, forward: IRGraph, backward: IRGraph, active: Sequence[bool]
) -> list[Array]:
    (operands, seeds, captured), carried, tape = _parts(arrays, loop, active), len(loop.outputs), []
    state, constants = operands[:carried], operands[carried:]
    while state[0]:
        results = forward.evaluate(*state, *constants)
        state = results[:carried]
        tape.append(results[carried:])
    state = [*seeds, *(np.zeros(*total_type(x)) for x in itertools.compress(constants, active[carried:]))]
    while tape:
        state = backward.evaluate(*state, *tape.pop(), *constants, *captured)
    return [x.astype(own.dtype) for x, own in zip(state, itertools.compress(operands, active), strict=True)]


def _expand_gradient(
    *tensors: Tensor, loop: IRGraph, forward: IRGraph, backward: IRGraph, active: Sequence[bool]
) -> list[Tensor]:
    (operands, seeds, captured), (node,), carried = (
        _parts(tensors, loop, active),
        loop.nodes,
        len(loop.outputs),
    )
    # The flag goes on a tape too, so that one counts the trips even where nothing else is saved.
    saving = IRGraph(forward.inputs, forward.nodes, [*forward.outputs, forward.inputs[0]])
    settings = node.settings | {"body": saving, "lineage": Lineage(While.of(node).lineage)}
    *tapes, counter = bind_all(while_p, *operands, **settings)[carried:]
    state = [
        *seeds,
        *(zeros_of(total_type(x)) for x in itertools.compress(operands[carried:], active[carried:])),
    ]

    def trip(_: Tensor, left: Tensor, *inputs: Tensor) -> list[Tensor]:
        return [left > 1, left - 1, *inline(backward, inputs)]

    control = [counter[2] > 0, counter[2]]
    body = closure_of(trip, [*(x.type for x in control), *(value.type for value in backward.inputs)]).graph
    settings = {"body": body, "carried": 2 + len(state), "sliced": len(tapes), "lineage": Lineage()}
    found = bind_all(while_p, *control, *state, *tapes, *operands[carried:], *captured, **settings)[2:]
    return [
        as_tensor(x, own.dtype) for x, own in zip(found, itertools.compress(operands, active), strict=True)
    ]


def _pull_back_gradient(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Tangents:
    """The gradient is J(x)ᵀc. Its product with a cotangent v is c·J(x)v, and J(x)v is a plain loop."""
    loop, active = _WhileGradient.of(node).loop, _WhileGradient.of(node).active
    operands, seeds, captured = _parts([Tensor.of_value(value) for value in node.inputs], loop, active)
    given = iter(cotangents)
    directions = [next(given) if is_active else None for is_active in active]

    def slopes(*inputs: Tensor) -> list[Tensor]:
        results, found = graph_jvp(loop, inputs, directions)
        return list(itertools.compress(or_zeros(found, results), active))

    closure = closure_of(slopes, [x.type for x in operands])
    flags = [*wanted[: len(operands)], *[False] * len(closure.captured)]
    by_seed, found = graph_vjp(closure.graph, [*operands, *closure.operands], flags, seeds)
    return [*found[: len(operands)], *by_seed, *[None] * len(captured)]


def _push_forward_gradient(tangents: Tangents, _: Any, *operands: Tensor, **settings: Any) -> Tangents:
    node = Node.create(while_vjp_p, [x._value() for x in operands], settings)
    return forward_from_pullback(node, tangents, [zeros_of(value.type) for value in node.outputs])[0]


def _batch_gradient(
    batched: Sequence[bool], *tensors: Tensor, loop: IRGraph, active: Sequence[bool], **_: IRGraph
) -> list[Tensor]:
    """Each example gets its own copy of what is active, and so its own part of the loop's gradient."""
    size, own = batch_size(batched, tensors), tensors[: len(active)]
    spread, seeds = _parts(all_batched(batched, tensors), loop, active)[:2]
    operands = [whole if is_active else x for x, whole, is_active in zip(own, spread, active, strict=True)]

    def run(*inputs: Tensor) -> list[Tensor]:
        return [as_batched(*pair, size) for pair in zip(run_batched(loop, inputs), loop.outputs, strict=True)]

    graph = closure_of(run, [x.type for x in operands]).graph
    found = graph_vjp(graph, operands, active, placed(seeds, active[: len(loop.outputs)]))[1]
    return list(itertools.compress(or_zeros(found, operands), active))


# The cotangents of a loop's active operands.
while_vjp_p: Primitive = Primitive(
    "while_vjp",
    Kind.OPAQUE,
    settings=_WhileGradient,
    shape=lambda *types, active, **_: list(itertools.compress(types, active)),
    reference=_gradient,
    expand=_expand_gradient,
    derivative=_push_forward_gradient,
    pullback=_pull_back_gradient,
    batch=_batch_gradient,
    takes_narrow=True,
)
