"""The rules for equations that hold code: calls, branches, loops, derivative rules and callbacks."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from gradloom import debug
from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import state
from gradloom.ir import Type
from gradloom.ir.types import is_inexact
from gradloom.jaxpr import numerics
from gradloom.jaxpr.interpreter import (
    Operand,
    Rule,
    checked,
    dtype_of,
    equation_rules,
    rule,
    run,
    run_on_tensors,
    tensor_of,
)
from gradloom.ops.callback import pure_callback
from gradloom.ops.elementwise import where
from gradloom.ops.rules import Tangents, or_zeros, placed, zeros_of
from gradloom.transforms.checkpoint import checkpoint
from gradloom.transforms.control import scan, switch, while_loop
from gradloom.transforms.control.loop_rules import by_role
from gradloom.transforms.custom import BackwardRule, custom_vjp_p
from gradloom.transforms.custom_tangents import ForwardRule, custom_jvp_p

_rule = functools.partial(rule, table=equation_rules)

_rule("jit")(lambda equation, *operands: run(equation.params["jaxpr"], *operands))
_rule("closed_call")(lambda equation, *operands: run(equation.params["call_jaxpr"], *operands))
_rule("polygamma")(lambda _, order, x: numerics.polygamma(order, tensor_of(x)))


@_rule("platform_index")
def _platform(equation: Any) -> Operand:
    """JAX may have a branch for each platform, and one for any other."""
    serves = [own is None or "cpu" in own for own in equation.params["platforms"]]
    return np.array(serves.index(True), np.int32)


@_rule("remat2")
def _rematerialised(equation: Any, *operands: Operand) -> Any:
    closed = ClosedJaxpr(equation.params["jaxpr"], ())
    return checkpoint(functools.partial(run_on_tensors, closed))(*map(tensor_of, operands))


@_rule("cond")
def _cond(equation: Any, index: Operand, *operands: Operand) -> Any:
    branches = equation.params["branches"]
    if isinstance(index, np.ndarray):
        return run(branches[int(index)], *operands)
    return switch(index, [functools.partial(run_on_tensors, branch, *operands) for branch in branches])


@_rule("while")
def _while(equation: Any, *operands: Operand) -> Any:
    own = equation.params
    for_test, for_body, start = by_role(operands, own["cond_nconsts"], own["body_nconsts"])
    return while_loop(
        lambda carry: run_on_tensors(own["cond_jaxpr"], *for_test, *carry)[0].any(),
        lambda carry: _trip(own, for_test, for_body, carry),
        list(map(tensor_of, start)),
    )


def _trip(own: Any, for_test: Sequence[Operand], for_body: Sequence[Operand], carry: Sequence[Tensor]) -> Any:
    results = run_on_tensors(own["body_jaxpr"], *for_body, *carry)
    if not own["cond_jaxpr"].out_avals[0].shape:
        return results
    (goes_on,) = run_on_tensors(
        own["cond_jaxpr"], *for_test, *carry
    )  # after `jax.vmap`, one for each example
    flags = (goes_on.reshape((*goes_on.shape, *[1] * (x.ndim - goes_on.ndim))) for x in carry)
    return list(map(where, flags, results, carry))


@_rule("scan")
def _scan(equation: Any, *operands: Operand) -> Any:
    own = equation.params
    constants, start, rows = by_role(operands, own["num_consts"], own["num_carry"])

    def step(carry: Sequence[Tensor], row: Sequence[Tensor]) -> Any:
        results = run_on_tensors(own["jaxpr"], *constants, *carry, *row)
        return results[: len(carry)], results[len(carry) :]

    last, stacked = scan(
        step, [*map(tensor_of, start)], [*map(tensor_of, rows)], own["length"], own["reverse"]
    )
    return [*last, *stacked]


def _traced(function: Callable[..., Any], avals: Sequence[Any]) -> ClosedJaxpr:
    shapes = (jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=getattr(x, "weak_type", False)) for x in avals)
    return checked(jax.make_jaxpr(function)(*shapes))


def _listed(equation: Any, results: Any) -> Any:
    return results if equation.primitive.multiple_results else [results]


class _Derivatives:
    """An equation's own derivative rules, which JAX is asked for once it is known what has a tangent."""

    def __init__(self, equation: Any) -> None:
        self._equation, self._inputs = equation, [x.aval for x in equation.invars]
        self._types = [Type(x.aval.shape, dtype_of(x.aval)) for x in equation.outvars]
        self._floats = [is_inexact(type.dtype) for type in self._types]

    def _in_active(self, operands: Sequence[Any], active: Sequence[bool]) -> Callable[..., list[Any]]:
        def apply(*chosen: Any) -> list[Any]:
            given, primitive = iter(chosen), self._equation.primitive
            every = [next(given) if is_active else x for x, is_active in zip(operands, active, strict=True)]
            results = primitive.bind(*every, **primitive.get_bind_params(self._equation.params))
            return list(itertools.compress(_listed(self._equation, results), self._floats))

        return apply

    def forward(self, operands: Sequence[Tensor], tangents: Tangents) -> list[Tensor]:
        active = [x is not None for x in tangents]

        def push(*inputs: Any) -> Any:
            own, given = inputs[: len(active)], inputs[len(active) :]
            return jax.jvp(self._in_active(own, active), (*itertools.compress(own, active),), given)[1]

        closed = _traced(push, [*self._inputs, *itertools.compress(self._inputs, active)])
        found = run_on_tensors(closed, *operands, *(x for x in tangents if x is not None))
        return or_zeros(placed(found, self._floats), self._types)

    def backward(
        self, operands: Sequence[Tensor], cotangents: Sequence[Tensor], wanted: Sequence[bool]
    ) -> list[Tensor]:
        def pull(*inputs: Any) -> Any:
            own, given = inputs[: len(wanted)], inputs[len(wanted) :]
            return jax.vjp(self._in_active(own, wanted), *itertools.compress(own, wanted))[1](list(given))

        outputs = (x.aval for x in itertools.compress(self._equation.outvars, self._floats))
        closed = _traced(pull, [*self._inputs, *outputs])
        found = run_on_tensors(closed, *operands, *itertools.compress(cotangents, self._floats))
        return or_zeros(placed(found, wanted), operands)


def _with_own_derivative(compute: Rule, is_forward: bool = False) -> Rule:
    def apply(equation: Any, *operands: Operand) -> Any:
        found = compute(equation, *operands)
        if not state.order or not any(isinstance(x, Tensor) and is_inexact(x.dtype) for x in operands):
            return found
        results = [tensor_of(x).detach() for x in _listed(equation, found)]
        arguments = list(map(tensor_of, operands))
        name, counts, own = equation.primitive.name, (len(results), len(arguments)), _Derivatives(equation)
        if is_forward:
            found = bind_all(custom_jvp_p, *results, *arguments, rule=ForwardRule(name, *counts, own.forward))
        else:
            backward = BackwardRule(name, (*counts, len(arguments)), own.backward)
            found = bind_all(custom_vjp_p, *results, *arguments, *arguments, rule=backward)
        return found if equation.primitive.multiple_results else found[0]

    return apply


def _linear_solve(equation: Any, *operands: Operand) -> Any:
    counts = equation.params["const_lengths"]
    _, constants, _ = by_role(operands, counts.matvec + counts.vecmat, counts.solve)
    sides = operands[sum(counts) :]
    return run(equation.params["jaxprs"].solve, *constants, *sides)


def _by_its_definition(equation: Any, *operands: Operand) -> Any:
    """For a primitive whose implementation is itself a function in JAX."""
    definition = functools.partial(equation.primitive.impl, **equation.params)
    results = run(_traced(definition, [x.aval for x in equation.invars]), *operands)
    return results if equation.primitive.multiple_results else results[0]


@_rule("custom_vjp_call")
def _custom_vjp(equation: Any, *operands: Operand) -> Any:
    call = equation_rules["closed_call"]
    # Equinox's rule only gives a loop the gradient that JAX cannot, and Gradloom's own loops have one.
    if equation.params["call_jaxpr"].jaxpr.debug_info.func_name == "_checkpointed_while_loop":
        return call(equation, *operands)
    return _with_own_derivative(call)(equation, *operands)


equation_rules |= {
    "custom_jvp_call": _with_own_derivative(equation_rules["closed_call"], is_forward=True),
    "custom_linear_solve": _with_own_derivative(_linear_solve),
    "lu": _with_own_derivative(lambda _, a: numerics.lu(tensor_of(a)), is_forward=True),
    "random_gamma": _with_own_derivative(_by_its_definition, is_forward=True),
    # Equinox's and Lineax's.
    "linear_solve": _with_own_derivative(_by_its_definition),
    "maybe_set": _by_its_definition,
    "nonbatchable": lambda _, x: x,
    "nondifferentiable_backward": lambda _, x: x,
    "nontraceable": lambda _, x: x,
    "select_if_vmap": lambda _, flag, x, other: x,
    "unvmap_all": lambda _, x: tensor_of(x).all(),
    "unvmap_any": lambda _, x: tensor_of(x).any(),
    "unvmap_max": lambda _, x: tensor_of(x).max(),
}


@_rule("pure_callback")
def _callback(equation: Any, *operands: Operand) -> Any:
    own, models = equation.params, [zeros_of(Type(x.aval.shape, dtype_of(x.aval))) for x in equation.outvars]
    method = own["vmap_method"] if own["vmap_method"] in ("expand_dims", "broadcast_all") else None
    return pure_callback(own["callback"], models, *map(tensor_of, operands), vmap_method=method)


@_rule("debug_print")
def _print(equation: Any, *operands: Operand) -> Any:
    leaves: list[Any] = list(map(tensor_of, operands))
    for place, static in equation.params["static_args"]:
        leaves.insert(place, static)
    args, kwargs = jax.tree.unflatten(equation.params["in_tree"], leaves)
    debug.print(equation.params["fmt"], *args, **kwargs)
    return []
