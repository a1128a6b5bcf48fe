"""`custom_jvp`: a function with a forward rule that its author writes. Reverse mode follows from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gradloom.core import tree
from gradloom.core.convert import as_tensor, is_scalar
from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import active_trace
from gradloom.ir import Kind, Primitive
from gradloom.ir.settings import Settings, Token
from gradloom.ir.types import is_inexact
from gradloom.ops.rules import Tangents, all_batched, batch_size, or_zeros, zeros_of
from gradloom.transforms.autodiff import active_nodes
from gradloom.transforms.decorator import RuleDecorator
from gradloom.transforms.grad import jvp
from gradloom.transforms.vmap import vmap


@dataclass(frozen=True, eq=False)
class ForwardRule(Token):
    """The operands are the function's results and arguments, then what else it read."""

    name: str
    results: int
    arguments: int
    # (arguments, a tangent or None for each) -> one for each result
    forward: Callable[[Sequence[Tensor], Tangents], list[Tensor]]

    def __str__(self) -> str:
        return self.name

    def arguments_among(self, operands: Sequence[Any]) -> list[Any]:
        return list(operands[self.results : self.results + self.arguments])


class _CustomTangents(Settings):
    rule: ForwardRule


def _tangents(tangents: Tangents, _: Any, *operands: Tensor, rule: ForwardRule) -> Tangents:
    """A rule is linear, and so its own derivative. That is made of ops which reverse mode can transpose."""
    if any(x is not None for x in tangents[rule.results + rule.arguments :]):
        raise NotImplementedError(
            f"custom_jvp: {rule} reads a differentiated tensor that its rule gives no tangent; "
            "pass that tensor as an argument outside nondiff_argnums, or detach() it"
        )
    arguments, given = rule.arguments_among(operands), rule.arguments_among(tangents)
    active = {str(place): x for place, x in enumerate(given) if x is not None}

    def linear(own: dict[str, Tensor]) -> list[Tensor]:
        return rule.forward(arguments, [own.get(str(place)) for place in range(len(arguments))])

    found = jvp(linear, ({key: zeros_of(x) for key, x in active.items()},), (active,))[1]
    return [x if is_inexact(x.dtype) else None for x in found]


def _batch(batched: Sequence[bool], *operands: Tensor, rule: ForwardRule) -> list[Tensor]:
    size, axes = batch_size(batched, operands), [0 if x else None for x in rule.arguments_among(batched)]

    def forward(arguments: Sequence[Tensor], tangents: Tangents) -> list[Tensor]:
        own = [None if tangent is None else axis for tangent, axis in zip(tangents, axes, strict=True)]
        return list(vmap(rule.forward, (axes, own), axis_size=size)(list(arguments), list(tangents)))

    results = all_batched(batched, operands)[: rule.results]
    return bind_all(custom_jvp_p, *results, *operands[rule.results :], rule=replace(rule, forward=forward))


def _results(*operands: Any, rule: ForwardRule) -> list[Any]:
    return list(operands[: rule.results])


# Its first operands unchanged, with the tangents that `rule` gives.
custom_jvp_p: Primitive = Primitive(
    "custom_jvp",
    Kind.OPAQUE,
    settings=_CustomTangents,
    shape=_results,
    reference=_results,
    expand=_results,
    derivative=_tangents,
    batch=_batch,
    takes_narrow=True,
)


class custom_jvp(RuleDecorator):
    """A decorator for a function whose derivative is given by `defjvp`, as in JAX."""

    jvp: Callable[..., Any] | None = None

    def defjvp(self, jvp: Callable[..., Any]) -> Callable[..., Any]:
        """`jvp(*nondiff_args, primals, tangents)` gives the result and its tangent, which must be linear."""
        self.jvp = jvp
        return jvp

    def _with_rule(self, args: Sequence[Any]) -> Any:
        if (rule := self.jvp) is None:
            raise NotImplementedError(f"custom_jvp: {self._name} has no rule yet; call its defjvp(jvp)")
        trace, fixed = active_trace(), [args[place] for place in self._fixed]
        leaves, structure = tree.flatten(tuple(x for place, x in enumerate(args) if place not in self._fixed))
        floats = [x.dtype for x in leaves if hasattr(x, "dtype") and not is_scalar(x) and is_inexact(x.dtype)]
        numbers = floats[0] if floats else None  # a Python float has the precision of the tensors beside it
        tensors = (as_tensor(x, numbers if isinstance(x, float) else None) for x in leaves)
        arguments = [Tensor.of_value(x._value()) for x in tensors]
        renamed = [x.detach() for x in arguments]  # which tells them from what it captures
        given, free = {x._value() for x in renamed}, iter(tree.unflatten(structure, renamed))
        start = len(trace.nodes)
        returned = self.__wrapped__(*(x if n in self._fixed else next(free) for n, x in enumerate(args)))
        outputs, result_structure = tree.flatten(returned)
        values = [as_tensor(leaf)._value() for leaf in outputs]
        captured = [
            Tensor.of_value(x) for x in active_nodes(trace.nodes[start:], values)[1] if x not in given
        ]

        def forward(primals: Sequence[Tensor], tangents: Tangents) -> list[Tensor]:
            pair = rule(
                *fixed, *(tree.unflatten(structure, own) for own in (primals, or_zeros(tangents, primals)))
            )
            found = tree.leaves(pair[1]) if isinstance(pair, tuple | list) and len(pair) == 2 else []
            if [as_tensor(x).shape for x in found] != (shapes := [value.type.shape for value in values]):
                raise TypeError(
                    f"custom_jvp: expected the rule of {self._name} to return (result, tangent), with a "
                    f"tangent of the result's shapes {shapes}"
                )
            return [as_tensor(x, value.type.dtype) for x, value in zip(found, values, strict=True)]

        results = [Tensor.of_value(value).detach() for value in values]
        own = ForwardRule(self._name, len(results), len(arguments), forward)
        return tree.unflatten(
            result_structure, bind_all(custom_jvp_p, *results, *arguments, *captured, rule=own)
        )
