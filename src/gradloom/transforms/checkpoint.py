"""`checkpoint`: keeping a function's inputs for the backward pass, and computing the rest again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

from gradloom.core import tree
from gradloom.core.dispatch import bind, bind_all
from gradloom.core.scope import Scope, closure_of, inline
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import active_trace, state
from gradloom.ir import Array, IRGraph, Kind, Node, Primitive
from gradloom.ir.settings import Nested, Token
from gradloom.ops.batching import run_batched
from gradloom.ops.rules import Tangents
from gradloom.ops.views import alias_p
from gradloom.transforms.autodiff import graph_jvp, graph_vjp
from gradloom.transforms.wrapper import Transformed


class _Recomputed(Nested):
    graph: IRGraph


def _recompute(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> Any:
    def backward() -> Any:
        operands = [bind(alias_p, Tensor.of_value(value), token=Token()) for value in node.inputs]
        graph = _Recomputed.of(node).graph.without_prints
        return graph_vjp(graph, operands, wanted, cotangents, sparse=True)[1]

    return _as_one_node(backward)


def _batch(batched: Sequence[bool], *operands: Tensor, graph: IRGraph) -> list[Tensor]:
    closure = closure_of(lambda *inputs: run_batched(graph, inputs), [x.type for x in operands])
    return bind_all(checkpoint_p, *operands, *closure.operands, graph=closure.graph)


checkpoint_p = Primitive(
    "checkpoint",
    Kind.OPAQUE,
    settings=_Recomputed,
    shape=lambda *_, graph: [value.type for value in graph.outputs],
    reference=lambda *arrays, graph: graph.evaluate(*arrays),
    expand=lambda *operands, graph: inline(graph, operands),
    derivative=lambda tangents, _, *operands, graph: graph_jvp(graph.without_prints, operands, tangents)[1],
    pullback=_recompute,
    batch=_batch,
    takes_narrow=True,
)


def _as_one_node(function: Callable[[], Any]) -> Any:
    trace = active_trace()
    scope = Scope(trace)
    with scope.active():
        leaves, structure = tree.flatten(function())
        own = [isinstance(leaf, Tensor) and leaf._storage.trace is scope for leaf in leaves]
        outputs = [leaf._value() for leaf, made_here in zip(leaves, own, strict=True) if made_here]
    closure = scope.close(outputs)
    known = [cast(Array, value.array) for value in closure.graph.outputs] if scope.immediate else None
    scope.forget_contents()
    node = Node.create(checkpoint_p, closure.captured, {"graph": closure.graph})
    trace.record(node, known)
    results = iter(closure.commit([Tensor.of_value(value) for value in node.outputs]))
    return tree.unflatten(
        structure, [next(results) if mine else x for x, mine in zip(leaves, own, strict=True)]
    )


def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function like `function` whose intermediate values the backward pass computes again, to save memory.

    It draws the same random numbers both times, and makes its writes once.
    """
    return Transformed(function, _checkpointed)


def _checkpointed(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    call = functools.partial(function, *args, **kwargs)
    return _as_one_node(call) if state.order else call()
