"""`scan` and `while_loop`."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.dispatch import bind, bind_all
from gradloom.core.errors import TracingError
from gradloom.core.frames import Framed
from gradloom.core.placement import beside_operands
from gradloom.core.scope import Scope, inline
from gradloom.core.tape import recording
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import active_trace
from gradloom.ir import IRGraph, Primitive, Type
from gradloom.ir.formulas import field
from gradloom.ir.invariants import split_invariants
from gradloom.ir.polynomials import Size, as_index
from gradloom.ir.settings import Lineage
from gradloom.ir.types import bool_, int64
from gradloom.ops.creation import zeros
from gradloom.ops.gather import check_range_p
from gradloom.ops.manipulation import stack
from gradloom.transforms.control.guarding import inline_guarded
from gradloom.transforms.control.loop_rules import by_role
from gradloom.transforms.control.nesting import UNKNOWN, Nesting, rehearse, runs_in_python, scalar_flag
from gradloom.transforms.control.scan_rules import scan_p
from gradloom.transforms.control.while_rules import while_p


class _Widened(Exception):
    """A Python number in the initial carry has met a wider dtype, so the body must be traced again."""


class _Carry:
    def __init__(self, name: str, init: Any) -> None:
        self._name, self.nesting, self._trips = name, Nesting(name, "the initial carry", init), 0

    def initial(self) -> list[Tensor]:
        return [x.copy() for x in self.nesting.tensors()]

    def settle(self, trip: Callable[[], Any], if_rounded: bool = False) -> None:
        """Trace trips until the Python numbers have their dtypes: always, or if float32 would change one."""
        numbers = [x for x in self.nesting.leaves.values() if isinstance(x, float) and math.isfinite(x)]
        while not if_rounded or any(abs(x) > 1e38 or float(np.float32(x)) != x for x in numbers):
            with contextlib.suppress(_Widened):
                rehearse(trip)
                return

    def widened(self, initial: Sequence[Tensor]) -> list[Tensor]:
        """The initial carry, with its Python numbers in the dtypes that they turned out to need."""
        return [
            old if old.dtype == new.dtype else new
            for old, new in zip(initial, self.nesting.tensors(), strict=True)
        ]

    def following(self, old: Sequence[Tensor], returned: Any, traced: bool = False) -> list[Tensor]:
        """The tensors of the carry that a body returned, which the next trip may write."""
        new = Nesting(self._name, "the carry that the body returns", returned)
        if (traced or not self._trips) and self.nesting.widen(new) and traced:
            raise _Widened
        self._trips += 1
        self.nesting.check(new)
        return [x if x is same else x.copy() for x, same in zip(new.tensors(self.nesting), old, strict=True)]


@beside_operands
def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` along the first axis of `xs`, and give the last carry and all the ys.

    Without `xs`, it takes `length` steps. With `reverse`, it starts from the end; the ys keep their places.
    """
    if any(isinstance(part, Framed) for part in tree.parts(xs)):
        raise TypeError(
            "scan: expected tensors to slice, got a Packed; run a step over it with gl.sequence.recur"
        )
    carry, sequence = _Carry("scan", init), Nesting("scan", "xs", xs)
    length, rows, outputs = _length(sequence, length), sequence.tensors(), list[Nesting]()

    def trip(
        state: Sequence[Tensor], slices: Sequence[Tensor], traced: bool = True
    ) -> tuple[list[Tensor], list[Tensor]]:
        returned = step(carry.nesting.rebuilt(state), sequence.rebuilt(slices))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(
                f"scan: expected the step to return a pair (carry, y), got {type(returned).__name__}; "
                "with nothing to stack, return (carry, None)"
            )
        following, y = carry.following(state, returned[0], traced), Nesting("scan", "a step's y", returned[1])
        outputs[:] = outputs[:1] or [y]
        outputs[0].check(y)
        return following, [x.copy() for x in y.tensors(outputs[0])]

    if length and runs_in_python():

        def rehearsal() -> Any:
            return trip(carry.initial(), [x[0].copy() for x in rows])

        carry.settle(rehearsal, if_rounded=True)
        state = first = carry.initial()
        steps, rows = list[list[Tensor]](), [x.copy() for x in rows]
        for place in range(length)[:: -1 if reverse else 1]:
            state, ys = trip(state, [x[place] for x in rows], traced=False)
            if not steps and [x.dtype for x in state] != [x.dtype for x in first]:
                early = outputs.pop()  # these ys came from numbers that were not yet of their dtype
                carry.settle(rehearsal)
                outputs[:] = outputs or [early]
                ys = [y.astype(type.dtype) for y, type in zip(ys, outputs[0].types.values(), strict=True)]
            steps.append(ys)
        stacked = [stack(column[::-1] if reverse else column) for column in zip(*steps, strict=True)]
        return carry.nesting.rebuilt(state), outputs[0].rebuilt(stacked)
    with recording():
        settings = {"length": length, "reverse": bool(reverse)}
        state, stacked = _record(scan_p, carry, carry.initial(), rows, trip, **settings)
        return carry.nesting.rebuilt(state), outputs[0].rebuilt(stacked)


def _length(xs: Nesting, given: int | None) -> int:
    lengths = [type.shape[:1] for type in xs.types.values()]
    if given is not None:
        lengths.append((as_index(given),))
    if not lengths or any(own != lengths[0] for own in lengths) or lengths[0] < (0,):
        shapes = [type.shape for type in xs.types.values()]
        raise ValueError(
            f"scan: expected xs that share their first axis, or a length, got the shapes {shapes} "
            f"and length={given}; make a list one tensor with gl.asarray, "
            "and let the step capture what it does not slice"
        )
    return lengths[0][0]


@beside_operands
def while_loop(
    test: Callable[[Any], Any], body: Callable[[Any], Any], init: Any, max_steps: int | None = None
) -> Any:
    """Run `carry = body(carry)` while `test(carry)` holds. Its gradient needs no bound on the trips.

    If the test still holds after `max_steps` trips, it raises RuntimeError.
    """
    carry, limit = (
        _Carry("while_loop", init),
        None if max_steps is None else max_steps if isinstance(max_steps, Size) else int(max_steps),
    )
    if limit is not None and (limit != max_steps or limit < 0):
        raise ValueError(f"while_loop: expected max_steps as a whole number of zero or more, got {max_steps}")
    message = (
        f"while_loop: reached max_steps={field(limit or 0)} and the test still holds; "
        "raise max_steps, or check that the loop converges"
    )

    def tested(state: Sequence[Tensor]) -> Tensor:
        flag = test(carry.nesting.rebuilt(state))
        return scalar_flag("while_loop", "the test to give one element", flag).astype(bool_)

    def start() -> list[Tensor]:
        state = carry.initial()
        return [tested(state), zeros((), int64), *state]

    def trip(
        previous: Sequence[Tensor], slices: Any = (), traced: bool = True
    ) -> tuple[list[Tensor], list[Tensor]]:
        _, count, *state = previous
        if limit is not None:
            count = bind(check_range_p, count, low=0, high=limit, message=message, error=RuntimeError) + 1
        state = carry.following(state, body(carry.nesting.rebuilt(state)), traced)
        return [tested(state), count, *state], []

    if not runs_in_python():
        return carry.nesting.rebuilt(_record(while_p, carry, start(), [], trip)[0][2:])
    carry.settle(lambda: trip(start()), if_rounded=True)
    state = start()
    if not state[0]:
        rehearse(lambda: trip([x.copy() for x in state], traced=False))
        state[2:] = carry.widened(state[2:])
    while state[0]:
        state = trip(state, traced=False)[0]
    return carry.nesting.rebuilt(state[2:])


def _record(
    primitive: Primitive,
    carry: _Carry,
    initial: list[Tensor],
    rows: Sequence[Tensor],
    trip: Callable[[list[Tensor], list[Tensor]], tuple[list[Tensor], list[Tensor]]],
    **settings: Any,
) -> tuple[list[Tensor], list[Tensor]]:
    """Trace one trip, and apply the loop. Outer tensors that a trip writes are carried too."""
    trace, extra = active_trace(), len(initial) - len(carry.nesting.types)
    while True:
        scope = Scope(trace, UNKNOWN)
        with scope.active(), contextlib.suppress(_Widened):
            state = [*map(scope.input, [*(x.type for x in initial[:extra]), *carry.nesting.types.values()])]
            slices = [scope.input(Type(x.shape[1:], x.dtype)) for x in rows]
            after, ys = ([x._value() for x in part] for part in trip(state, slices))
            break
    initial, closure = [*initial[:extra], *carry.widened(initial[extra:])], scope.close([*after, *ys])
    graph, changed = closure.graph, [change.input for change in closure.changes]
    if not scope.inspected.isdisjoint(changed):
        raise TracingError(
            f"{primitive.name}: Python code reads the contents of a tensor that the loop writes"
        )
    operands = dict(zip(graph.inputs, [*initial, *rows, *closure.operands], strict=True))
    before, sliced, _ = by_role(graph.inputs, len(after), len(rows))
    following, results, written = by_role(graph.outputs, len(after), len(ys))
    updates = dict(zip([*before, *changed], [*following, *written], strict=True))
    # What a trip leaves as it is counts as a constant, so that work on it can leave the loop.
    carried = [v for v in updates if updates[v] is not v or (primitive is while_p and v is before[0])]
    inputs = list(dict.fromkeys([*carried, *sliced, *graph.inputs]))
    body = IRGraph(inputs, graph.nodes, [*(updates[value] for value in carried), *results])
    # Taken out now, such work is differentiated once too, and not on every trip.
    if primitive is while_p or settings["length"]:
        fixed, body = split_invariants(body, len(carried) + len(rows))
        constants = [operands[value] for value in fixed.inputs]
        hoisted = (
            inline_guarded(fixed, constants, initial[0]) if primitive is while_p else inline(fixed, constants)
        )
        operands |= zip(fixed.outputs, hoisted, strict=True)
    settings |= {"body": body, "carried": len(carried), "sliced": len(rows), "lineage": Lineage()}
    found = bind_all(primitive, *(operands[value] for value in body.inputs), **settings)
    final = operands | dict(zip(carried, found, strict=False))
    closure.commit([final[value] for value in changed])
    return [final[value] for value in before], found[len(carried) :]
