"""`vmap`: a function of one example made a function of a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom import random
from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import write
from gradloom.core.scope import Closure, Scope
from gradloom.core.tape import recording
from gradloom.core.tensor import Tensor
from gradloom.ir import Type, Value
from gradloom.ops.arguments import as_axis
from gradloom.ops.batching import as_batched, is_batched, run_batched
from gradloom.ops.manipulation import moveaxis

_UNKNOWN = "which differs between the examples of gl.vmap"


def vmap(
    function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, axis_size: int | None = None
) -> Callable[..., Any]:
    """A function that applies `function` to each slice of its arguments at once, and stacks the results.

    `in_axes` is the axis to slice, None for an argument that all examples share, or a nesting of these like
    the arguments. `out_axes` places the batch in the results. Each example draws its own random numbers.
    """

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with recording() as trace:
            scope, leaves = Scope(trace, _UNKNOWN), tree.leaves((args, kwargs))
            axes = tree.spread("vmap: in_axes", (in_axes, 0), (args, kwargs))
            batches = [
                _batch_first(x, axis) for x, axis in zip(leaves, axes, strict=True) if axis is not None
            ]
            size = _common_size([len(batch) for batch in batches], axis_size)
            with scope.active():
                examples = [scope.input(Type(batch.shape[1:], batch.dtype)) for batch in batches]
                before, remaining = [example._value() for example in examples], iter(examples)
                passed, named = tree.with_leaves(
                    (args, kwargs),
                    [x if a is None else next(remaining) for x, a in zip(leaves, axes, strict=True)],
                )
                result = function(*passed, **named)
                outputs = [as_tensor(leaf)._value() for leaf in tree.leaves(result) if _is_numeric(leaf)]
                after = [example._value() for example in examples]
            written = [place for place, value in enumerate(after) if value is not before[place]]
            closure = scope.close([*outputs, *(after[place] for place in written)])
            results = _run(closure, batches, size)
            for place, contents in zip(written, results[len(outputs) :], strict=True):
                write(batches[place], as_batched(contents, after[place], size))
            return _stacked(result, out_axes, list(zip(results, outputs, strict=False)), size)

    return mapped


def _batch_first(leaf: Any, axis: int) -> Tensor:
    if not _is_numeric(leaf) or not np.ndim(leaf):
        arrived = "a scalar" if _is_numeric(leaf) else type(leaf).__name__
        raise ValueError(
            f"vmap: expected a tensor with an axis to map, got {arrived}; pass in_axes=None for it"
        )
    return moveaxis(leaf, as_axis("vmap", axis, np.ndim(leaf)), 0)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.generic | int | float | complex)


def _common_size(sizes: Sequence[int], given: int | None) -> int:
    distinct = list(dict.fromkeys([*sizes] if given is None else [*sizes, given]))
    if len(distinct) != 1:
        raise ValueError(
            f"vmap: expected mapped axes of one size, got {distinct or 'none'}; "
            "pass in_axes=None for an argument that all examples share, or axis_size= if all are shared"
        )
    return distinct[0]


def _run(closure: Closure, batches: Sequence[Tensor], size: int) -> list[Tensor]:
    graph, operands = closure.graph, [*batches, *closure.operands]
    for place, change in enumerate(closure.changes):
        if random.is_state(change.storage):
            operands[graph.inputs.index(change.input)] = random.independent_states(size)
            closure.changes[place] = change._replace(written=False)
    results = run_batched(graph, operands)
    for change, contents in zip(reversed(closure.changes), reversed(results), strict=False):
        if change.written and is_batched(contents, change.input):
            raise ValueError(
                f"vmap: each example writes its own values to a shared {change.input.type}; return them "
                "instead, or map that tensor too. Batch normalisation does this unless it is in eval() mode"
            )
    return closure.commit(results)


def _stacked(example: Any, out_axes: Any, results: Sequence[tuple[Tensor, Value]], size: int) -> Any:
    remaining = iter(results)

    def placed(axis: int | None, leaf: Any) -> Any:
        if not _is_numeric(leaf):
            return leaf
        result, value = next(remaining)
        if axis is not None:
            whole = as_batched(result, value, size)
            return moveaxis(whole, 0, as_axis("vmap", axis, whole.ndim)).copy()
        if is_batched(result, value):
            raise ValueError("vmap: with out_axes=None, expected a result that is the same for all examples")
        return result

    axes = tree.spread("vmap: out_axes", out_axes, example)
    return tree.with_leaves(example, list(map(placed, axes, tree.leaves(example))))
