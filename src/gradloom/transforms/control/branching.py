"""`cond` and `switch`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gradloom.core.dispatch import bind_all
from gradloom.core.placement import beside_operands
from gradloom.core.scope import Scope
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import active_trace
from gradloom.ir.types import bool_, int64
from gradloom.ops.gather import as_indices
from gradloom.transforms.control.cond_rules import cond_p, with_common_inputs
from gradloom.transforms.control.nesting import UNKNOWN, Nesting, rehearse, runs_in_python, scalar_flag


@beside_operands
def cond(pred: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if `pred` holds, else `if_false(*operands)`. Both must give the same types."""
    index = scalar_flag("cond", "a predicate of one element", pred).astype(bool_).astype(int64)
    return _choose("cond", index, {"if_false": if_false, "if_true": if_true}, operands)


@beside_operands
def switch(index: Any, branches: Sequence[Callable[..., Any]], *operands: Any) -> Any:
    """`branches[index](*operands)`. As in JAX, an index out of range takes the nearest branch."""
    if not branches:
        raise ValueError("switch: expected at least one branch, got none")
    chosen = as_indices("switch", scalar_flag("switch", "an integer index of one element", index, "iu"))
    named = {f"branch {place}": branch for place, branch in enumerate(branches)}
    return _choose("switch", chosen.clip(0, len(branches) - 1), named, operands)


def _choose(
    name: str, index: Tensor, branches: Mapping[str, Callable[..., Any]], operands: Sequence[Any]
) -> Any:
    if not all(map(callable, branches.values())):
        raise TypeError(f"{name}: expected functions as the branches; to choose between values, use gl.where")

    def call(label: str) -> Nesting:
        return Nesting(name, f"the result of {label}", branches[label](*operands))

    calls = [functools.partial(call, label) for label in branches]
    if not runs_in_python():
        return _record(index, calls)
    chosen = int(index)
    results = [None if place == chosen else rehearse(other) for place, other in enumerate(calls)]
    results[chosen] = taken = calls[chosen]()
    common = _agreed([result for result in results if result is not None])
    ordered = dict(zip(common.types, taken.tensors(common), strict=True))
    return taken.rebuilt([ordered[path].copy() for path in taken.types])


def _agreed(results: Sequence[Nesting]) -> Nesting:
    for other in results[1:]:
        results[0].widen(other)
    for other in results[1:]:
        results[0].check(other)
    return results[0]


def _record(index: Tensor, calls: Sequence[Callable[[], Nesting]]) -> Any:
    trace = active_trace()
    scopes, results = [Scope(trace, UNKNOWN) for _ in calls], []
    for scope, call in zip(scopes, calls, strict=True):
        with scope.active():
            results.append(call())
    common = _agreed(results)
    written = list(
        {s: None for scope in scopes for s, borrowed in scope.borrowed.items() if borrowed.written}
    )
    closures = []
    for scope, result in zip(scopes, results, strict=True):
        with scope.active():
            outputs = [*map(scope.read, written), *map(Tensor._value, result.tensors(common))]
        closures.append(scope.close(outputs))
        del closures[-1].graph.outputs[len(outputs) :]  # its own changes are among the first
    operands, branches = with_common_inputs([trace.read(storage) for storage in written], closures)
    found = bind_all(cond_p, *operands, index, branches=branches, carried=len(written))
    for storage, contents in zip(written, found, strict=False):
        trace.write(storage, contents._value())
    return common.rebuilt(found[len(written) :])
