"""If, Loop and Scan."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradloom.core.dispatch import constant
from gradloom.core.errors import TracingError
from gradloom.core.tensor import Tensor
from gradloom.graphs.control import branch, check_unrolled, compiled_or_unrolled, holds
from gradloom.graphs.evaluation import Body, known, needed
from gradloom.ir.types import int64
from gradloom.onnx.operators.registry import Untrained, operator
from gradloom.ops.creation import iota, zeros
from gradloom.ops.manipulation import flip, moveaxis, stack
from gradloom.transforms.control import scan, while_loop

operator("If")(branch)

_TRUE = np.array(True)
_ENDLESS = 2**31 - 1  # exporters give this count or a larger one to a loop that has none


@operator("Loop")
def loop(
    count: Untrained | None = None, flag: Untrained | None = None, *initial: Any, body: Body
) -> tuple[Any, ...]:
    carried = len(initial)
    stacks = len(body.program.outputs) > 1 + carried
    if count is None and flag is None:
        flag = constant(_TRUE)  # ONNX's runtimes let the body end it, where the specification never would

    def trip(index: Tensor, state: Sequence[Any]) -> tuple[Tensor, list[Any], list[Tensor]]:
        going, *results = body(index, constant(_TRUE), *state)
        return going.reshape(()), results[:carried], results[carried:]

    def counted(length: int) -> tuple[Any, ...]:
        state, stacked = scan(lambda state, index: trip(index, state)[1:], list(initial), iota(length))
        return *state, *stacked

    def limit() -> int:
        assert count is not None
        return max(0, int(needed(count).item())) if flag is None or holds(flag) else 0

    def conditional() -> tuple[Any, ...]:
        def advance(carry: Any) -> Any:
            going, state, _ = trip(carry[0], carry[2])
            return carry[0] + 1, going, state

        def test(carry: Any) -> Any:
            return carry[1] if count is None else carry[1] & (carry[0] < count.reshape(()))

        start = constant(_TRUE) if flag is None else flag.reshape(())
        return tuple(while_loop(test, advance, (zeros((), int64), start, list(initial)))[2])

    def compiled() -> tuple[Any, ...]:
        if any(not isinstance(x, Tensor) for x in initial):
            raise TypeError("a loop that carries a sequence can be compiled only if its trips are known")
        if count is not None and body.foreseen(0, {1: _TRUE}):
            settled = known(count) is not None and (flag is None or known(flag) is not None)
            if stacks or (settled and limit() < _ENDLESS):
                return counted(limit())
        if stacks:
            raise TracingError(
                "it stacks an output at each trip, and only the data tell how many there are, "
                "so it cannot be compiled; call the graph outside gl.jit"
            )
        return conditional()

    def unrolled() -> tuple[Any, ...]:
        state, rows, going = list(initial), [], flag is None or holds(flag)
        for index in itertools.count() if count is None else range(limit()):
            if not going:
                break
            check_unrolled(index + 1)
            still, state, row = trip(constant(np.array(index, int64)), state)
            going = holds(still)
            rows.append(row)
        return counted(0) if stacks and not rows else (*state, *map(stack, zip(*rows, strict=True)))

    return compiled_or_unrolled(body, compiled, unrolled)


@operator("Scan", since=9)
def scan_slices(
    *operands: Tensor,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Tensor, ...]:
    carried = len(operands) - num_scan_inputs
    if not 0 <= carried < len(operands):
        raise ValueError(f"expected from 1 to {len(operands)} inputs to scan, got {num_scan_inputs}")

    def step(state: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = body(*state, *slices)
        return results[:carried], results[carried:]

    inputs = itertools.zip_longest(operands[carried:], scan_input_axes, scan_input_directions, fillvalue=0)
    rows = [_in_direction(moveaxis(x, axis, 0), backwards) for x, axis, backwards in inputs]
    state, stacked = scan(step, list(operands[:carried]), rows)
    outputs = itertools.zip_longest(stacked, scan_output_axes, scan_output_directions, fillvalue=0)
    return *state, *(moveaxis(_in_direction(y, backwards), 0, axis) for y, axis, backwards in outputs)


def _in_direction(rows: Any, backwards: Any) -> Tensor:
    return flip(rows, axis=0) if backwards else rows
