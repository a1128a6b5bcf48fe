"""Branches and loops as ONNX's If, Loop and Scan."""

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.ir import IRGraph, Node, Type, Value
from gradloom.ir.types import bool_, int64
from gradloom.onnx.translation import Translator, rule
from gradloom.transforms.control.loop_rules import by_role

_INDEX, _FLAG = Type((), int64), Type((), bool_)


def _types(values: Sequence[Value]) -> list[Type]:
    return [value.type for value in values]


@rule("cond")
def _branch(t: Translator, node: Node, *inputs: str, branches: Sequence[IRGraph], carried: int) -> list[str]:
    def among(first: int, stop: int) -> list[str]:
        if stop - first == 1:
            return t.graph(branches[first], inputs[:-1])
        middle = (first + stop) // 2
        if middle == 1 and inputs[-1] in t.flags:
            flag = t.flags[inputs[-1]]
        else:
            flag = t.op("GreaterOrEqual", inputs[-1], t.number(middle))
        return t.several(
            len(node.outputs),
            "If",
            flag,
            then_branch=t.nested([], _types(node.outputs), lambda: among(middle, stop)),
            else_branch=t.nested([], _types(node.outputs), lambda: among(first, middle)),
        )

    return among(0, len(branches))


def _loop(
    t: Translator,
    count: str,
    flag: str,
    state: Sequence[str],
    results: Sequence[Value],
    trip: Callable[..., list[str]],
) -> list[str]:
    """`trip(index, *state)` gives the results. With a `flag`, the first of them says whether to go on."""

    def body(index: str, going: str, *carried: str) -> list[str]:
        found = trip(index, *carried)
        return [found[0] if flag else going, *found]

    block = t.nested([_INDEX, _FLAG, *_types(results[: len(state)])], [_FLAG, *_types(results)], body)
    return t.several(len(results), "Loop", count, flag or t.number(True, bool_), *state, body=block)


@rule("scan")
def _scan(
    t: Translator,
    node: Node,
    *inputs: str,
    body: IRGraph,
    carried: int,
    sliced: int,
    length: int,
    reverse: bool,
    **_: Any,
) -> list[str]:
    state, rows, constants = by_role(inputs, carried, sliced)
    if not length:
        return [*state, *(t.zeros(value.type) for value in node.outputs[carried:])]
    if not rows and not reverse:
        return _loop(
            t, t.number(length), "", state, body.outputs, lambda _, *x: t.graph(body, [*x, *constants])
        )
    types = _types(body.inputs[: carried + sliced])
    if not rows:
        types.append(_INDEX)
    block = t.nested(
        types, _types(body.outputs), lambda *x: t.graph(body, [*x[: carried + sliced], *constants])
    )
    rows = rows or [t.iota(length)]
    counts = {"scan_input_directions": len(rows), "scan_output_directions": len(node.outputs) - carried}
    directions: dict[str, Any] = {key: [1] * count for key, count in counts.items() if reverse and count}
    return t.several(
        len(node.outputs), "Scan", *state, *rows, body=block, num_scan_inputs=len(rows), **directions
    )


@rule("while")
def _while(t: Translator, node: Node, *inputs: str, body: IRGraph, carried: int, **_: Any) -> list[str]:
    state, constants = inputs[:carried], inputs[carried:]
    return _loop(t, "", state[0], state, body.outputs, lambda _, *x: t.graph(body, [*x, *constants]))


@rule("while_vjp")
def _while_gradient(
    t: Translator,
    node: Node,
    *inputs: str,
    loop: IRGraph,
    forward: IRGraph,
    backward: IRGraph,
    active: Sequence[bool],
) -> list[str]:
    """What the first loop stacks is the tape that the second reads from its end."""
    carried = len(loop.outputs)
    operands, seeds, captured = by_role(inputs, len(active), sum(active[:carried]))
    saving = IRGraph(forward.inputs, forward.nodes, [*forward.outputs, forward.inputs[0]])
    *tapes, flags = _while(t, node, *operands, body=saving, carried=carried)[carried:]
    count, constants = t.op("Size", flags), operands[carried:]
    totals = [t.expand(t.number(0, v.type.dtype), v.type.shape) for v in node.outputs[len(seeds) :]]

    def trip(index: str, *state: str) -> list[str]:
        place = t.op("Sub", t.op("Sub", count, t.number(1)), index)
        return t.graph(
            backward, [*state, *(t.op("Gather", tape, place) for tape in tapes), *constants, *captured]
        )

    return _loop(t, count, "", [*seeds, *totals], backward.outputs, trip)
