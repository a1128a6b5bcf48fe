"""`vmap`: a function of one example made a function of a batch."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import write
from gradloom.core.scope import Closure, Scope
from gradloom.core.tape import recording
from gradloom.core.tensor import Tensor
from gradloom.ir import Type, Value
from gradloom.ops import generator
from gradloom.ops.arguments import as_axis
from gradloom.ops.batching import as_batched, is_batched, run_batched
from gradloom.ops.manipulation import moveaxis
from gradloom.ops.row_gradients import densified
from gradloom.transforms.wrapper import Transformed

_UNKNOWN = "which differs between the examples of gl.vmap"


def vmap(
    function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0, axis_size: int | None = None
) -> Callable[..., Any]:
    """A function that applies `function` to each slice of its arguments at once, and stacks the results.

    `in_axes` is the axis to slice, None for an argument that all examples share, or a nesting of these like
    the arguments. `out_axes` places the batch in the results. Each example draws its own random numbers.
    """
    return Transformed(function, functools.partial(_mapped, in_axes, out_axes, axis_size))


def _mapped(
    in_axes: Any,
    out_axes: Any,
    size: int | None,
    function: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    leaves = tree.leaves((args, kwargs), with_buffers=True)
    axes = tree.spread("vmap: in_axes", (in_axes, 0), (args, kwargs), with_buffers=True)
    mapped = [place for place, axis in enumerate(axes) if axis is not None]
    with recording() as trace:
        batches, scope = (
            [_batch_first(leaves[place], axes[place]) for place in mapped],
            Scope(trace, _UNKNOWN),
        )
        size = _common_size([batch.shape[0] for batch in batches], size)
        with scope.active():
            examples = [scope.input(Type(batch.shape[1:], batch.dtype)) for batch in batches]
            before, replaced = (
                [example._value() for example in examples],
                dict(zip(mapped, examples, strict=True)),
            )
            args, kwargs = tree.with_leaves(
                (args, kwargs), [replaced.get(*pair) for pair in enumerate(leaves)]
            )
            result = densified(function(*args, **kwargs))  # each example has its own rows
            outputs = [
                as_tensor(x)._value() for x in tree.leaves(result, with_buffers=True) if _is_numeric(x)
            ]
            after = [example._value() for example in examples]
        written = [place for place, value in enumerate(after) if value is not before[place]]
        results = _run(scope.close([*outputs, *(after[place] for place in written)]), batches, size)
        for place, contents in zip(written, results[len(outputs) :], strict=True):
            write(batches[place], as_batched(contents, after[place], size))
        return _stacked(result, out_axes, list(zip(results, outputs, strict=False)), size)


def _batch_first(leaf: Any, axis: int) -> Tensor:
    if not _is_numeric(leaf) and hasattr(leaf, "shape") and hasattr(leaf, "__dlpack__"):
        raise TypeError(f"vmap: expected a tensor, got {type(leaf).__name__}; convert it with gl.asarray")
    if not _is_numeric(leaf) or not np.ndim(leaf):
        arrived = "a scalar" if _is_numeric(leaf) else type(leaf).__name__
        raise ValueError(
            f"vmap: expected a tensor with an axis to map, got {arrived}; pass in_axes=None for it, "
            "and make an ensemble with nn.stack_modules"
        )
    return moveaxis(leaf, as_axis("vmap", axis, np.ndim(leaf)), 0)


def _is_numeric(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray | np.generic | int | float | complex)


def _common_size(sizes: Sequence[int], given: int | None) -> int:
    sizes = [*sizes] if given is None else [*sizes, given]
    if not sizes or any(size != sizes[0] for size in sizes):
        distinct = list(dict.fromkeys(sizes))
        raise ValueError(
            f"vmap: expected mapped axes of one size, got {distinct or 'none'}; "
            "pass in_axes=None for an argument that all examples share, or axis_size= if all are shared"
        )
    return sizes[0]


def _run(closure: Closure, batches: Sequence[Tensor], size: int) -> list[Tensor]:
    graph, operands = closure.graph, [*batches, *closure.operands]
    for place, change in enumerate(closure.changes):
        if generator.is_state(change.storage):
            operands[graph.inputs.index(change.input)] = generator.independent_states(size)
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

    axes = tree.spread("vmap: out_axes", out_axes, example, with_buffers=True)
    return tree.with_leaves(example, list(map(placed, axes, tree.leaves(example, with_buffers=True))))
