"""`custom_vjp`: a function with a gradient rule that its author writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import active_trace, differentiating, state
from gradloom.ir import Kind, Node, Primitive
from gradloom.ir.settings import Settings, Token
from gradloom.ir.types import is_inexact
from gradloom.ops.creation import iota
from gradloom.ops.elementary import sin
from gradloom.ops.gather import refuse
from gradloom.ops.rules import Tangents, all_batched, batch_size, or_zeros, zeros_of
from gradloom.transforms.autodiff import active_nodes, forward_from_pullback
from gradloom.transforms.decorator import RuleDecorator
from gradloom.transforms.vmap import vmap


@dataclass(frozen=True, eq=False)
class BackwardRule(Token):
    """The operands are the function's results, arguments and residuals, then what else it read."""

    name: str
    counts: tuple[int, int, int]
    # (residuals, a cotangent for each result, which arguments need one) -> one for each argument
    backward: Callable[[Sequence[Tensor], Sequence[Tensor], Sequence[bool]], list[Tensor]]

    def __str__(self) -> str:
        return self.name

    def parts(self, operands: Sequence[Any]) -> list[Sequence[Any]]:
        cuts = np.cumsum([0, *self.counts]).tolist()
        return [operands[start:stop] for start, stop in zip(cuts, [*cuts[1:], None], strict=True)]

    def refuse_captures(self, active: Sequence[bool]) -> None:
        if any(self.parts(active)[-1]):
            raise NotImplementedError(
                f"custom_vjp: {self.name} reads a differentiated tensor that its rule gives no gradient; "
                "pass that tensor or module as an argument outside nondiff_argnums, or detach() it"
            )


class _Custom(Settings):
    rule: BackwardRule


def _pull_back(node: Node, cotangents: Tangents, wanted: Sequence[bool]) -> list[Tensor | None]:
    rule = _Custom.of(node).rule
    rule.refuse_captures(wanted)
    results, _, residuals, captured = rule.parts([Tensor.of_value(value) for value in node.inputs])
    found = rule.backward(residuals, or_zeros(cotangents, results), rule.parts(wanted)[1])
    return [*[None] * len(results), *found, *[None] * (len(residuals) + len(captured))]


def _push_forward(tangents: Tangents, _: Any, *operands: Tensor, rule: BackwardRule) -> Tangents:
    """The rule is transposed at a cotangent with no pattern: at zero, a solver in it would take no step."""
    node = Node.create(custom_vjp_p, [x._value() for x in operands], {"rule": rule})
    at = [(1 + sin(iota(x.size) + 1) / 2).astype(x.dtype).reshape(x.shape) for x in rule.parts(operands)[0]]
    found, parts = forward_from_pullback(node, tangents, at)
    # For a linear rule, pulling back and pushing forward give the same product.
    sides = [(at, found), (parts, tangents)]
    terms = [
        [(a * b).detach() for a, b in zip(*side, strict=True) if a is not None and b is not None]
        for side in sides
    ]
    pushed, pulled = (as_tensor(sum(x.sum() for x in side)) for side in terms)
    size = sum(abs(x).sum() for side in terms for x in side)
    message = (
        f"custom_vjp: forward mode needs a rule that is linear in the cotangent, and that of {rule} is not"
    )
    refuse(abs(pushed - pulled) > 1e-3 * size, message)
    return found


def _batch(batched: Sequence[bool], *operands: Tensor, rule: BackwardRule) -> list[Tensor]:
    size, count = batch_size(batched, operands), rule.counts[0]
    _, by_argument, by_residual, _ = rule.parts(batched)

    def backward(
        residuals: Sequence[Tensor], cotangents: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        axes = [0 if has_axis else None for has_axis in by_residual]
        found = vmap(rule.backward, (axes, 0, None), axis_size=size)(
            list(residuals), list(cotangents), wanted
        )
        return [
            x if has_axis else x.sum(0, dtype=x.dtype) for x, has_axis in zip(found, by_argument, strict=True)
        ]

    results = all_batched(batched, operands)[:count]
    return bind_all(custom_vjp_p, *results, *operands[count:], rule=replace(rule, backward=backward))


def _results(*operands: Any, rule: BackwardRule) -> list[Any]:
    return list(rule.parts(operands)[0])


# Its first operands unchanged, with the gradient that `rule` gives.
custom_vjp_p: Primitive = Primitive(
    "custom_vjp",
    Kind.OPAQUE,
    settings=_Custom,
    shape=_results,
    reference=_results,
    expand=_results,
    derivative=_push_forward,
    pullback=_pull_back,
    batch=_batch,
    takes_narrow=True,
)


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | np.ndarray)


class custom_vjp(RuleDecorator):
    """A decorator for a function whose gradient is given by `defvjp`, as in JAX."""

    fwd: Callable[..., Any] | None = None
    bwd: Callable[..., Any] | None = None

    def defvjp(self, fwd: Callable[..., Any], bwd: Callable[..., Any]) -> None:
        """`fwd(*args)` gives `(result, residuals)`. `bwd(*nondiff_args, residuals, cotangent)` gives a tuple
        with a cotangent, or None, for each other argument.
        """
        self.fwd, self.bwd = fwd, bwd

    def _with_rule(self, args: Sequence[Any]) -> Any:
        fwd, bwd = self.fwd, self.bwd
        if fwd is None or bwd is None:
            raise NotImplementedError(f"custom_vjp: {self._name} has no rule yet; call its defvjp(fwd, bwd)")
        trace, free = active_trace(), [place for place in range(len(args)) if place not in self._fixed]
        fixed, active = [args[place] for place in self._fixed], [args[place] for place in free]
        leaves = [leaf for leaf in tree.leaves(active) if _is_array(leaf)]
        arguments = [Tensor.of_value(as_tensor(leaf)._value()) for leaf in leaves]
        passed = [arg if place in self._fixed else _renamed(arg) for place, arg in enumerate(args)]
        given = {leaf._value() for leaf in tree.leaves([passed[place] for place in free]) if _is_array(leaf)}

        start = len(trace.nodes)
        # The rule takes one derivative itself, so `fwd` may call the function without recurring for ever.
        with differentiating(-1):
            returned = fwd(*passed)
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"custom_vjp: expected fwd of {self._name} to return (result, residuals)")
        outputs, result_structure = tree.flatten(returned[0], with_fixed=False)
        values = [as_tensor(leaf)._value() for leaf in outputs]
        captured = [
            Tensor.of_value(value)
            for value in active_nodes(trace.nodes[start:], values)[1]
            if value not in given
        ]
        results = [Tensor.of_value(value).detach() for value in values]
        kept, kept_structure = tree.flatten(returned[1])
        residuals = [Tensor.of_value(as_tensor(leaf)._value()) for leaf in kept if _is_array(leaf)]
        types = [
            [as_tensor(leaf).type if _is_array(leaf) else None for leaf in tree.leaves(x)] for x in active
        ]

        def backward(residuals: Sequence[Tensor], cotangents: Sequence[Tensor], _: Any) -> list[Tensor]:
            tensors = iter(residuals)
            saved = tree.unflatten(kept_structure, [next(tensors) if _is_array(x) else x for x in kept])
            found = bwd(*fixed, saved, tree.unflatten(result_structure, cotangents))
            return self._checked(found, active, types)

        rule = BackwardRule(self._name, (len(results), len(arguments), len(residuals)), backward)
        operands = (*results, *arguments, *residuals, *captured)
        return tree.unflatten(result_structure, bind_all(custom_vjp_p, *operands, rule=rule))

    def _checked(self, found: Any, arguments: Sequence[Any], types: Sequence[Sequence[Any]]) -> list[Tensor]:
        if not isinstance(found, tuple | list) or len(found) != len(arguments):
            raise TypeError(
                f"custom_vjp: expected bwd of {self._name} to return a tuple of {len(arguments)}, with a "
                f"cotangent or None for each argument, got {type(found).__name__}; write (x,) for one"
            )
        cotangents = []
        for argument, given, own in zip(arguments, found, types, strict=True):
            parts = tree.spread(f"custom_vjp: the result of bwd of {self._name}", given, argument)
            for part, wanted in zip(parts, own, strict=True):
                if wanted is None:
                    continue
                usable = part is not None and is_inexact(wanted.dtype)
                cotangents.append(as_tensor(part, wanted.dtype) if usable else zeros_of(wanted))
                if cotangents[-1].shape != wanted.shape:
                    raise ValueError(
                        f"custom_vjp: expected bwd of {self._name} to give a cotangent of shape "
                        f"{wanted.shape}, got {cotangents[-1].shape}; sum over the axes that were broadcast"
                    )
        return cotangents


def _renamed(argument: Any) -> Any:
    """Fresh names tell arguments from captures. With no higher derivative to take, NumPy may see them."""
    leaves, structure = tree.flatten(argument, with_fixed=False)
    rename = Tensor.copy if state.order > 1 else Tensor.detach
    return tree.unflatten(structure, [rename(as_tensor(x)) if _is_array(x) else x for x in leaves])
