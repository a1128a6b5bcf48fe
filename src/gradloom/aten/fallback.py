"""Having PyTorch run an op that has no rule, and its gradient, from inside a compiled program."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from gradloom.aten.tensors import array_of, torch_tensor
from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind_all
from gradloom.core.tensor import Number, Tensor
from gradloom.ir import Array, Type
from gradloom.ir.polynomials import Size
from gradloom.ir.types import is_inexact
from gradloom.ops.callback import callback_p
from gradloom.ops.complex_parts import conj
from gradloom.ops.generator import draw_bits
from gradloom.transforms.custom import custom_vjp


@contextlib.contextmanager
def _as_recorded(seed: Sequence[Array]) -> Iterator[None]:
    """The recording has autocast's casts. With a seed, both passes draw the same numbers."""
    with torch.autocast("cpu", enabled=False), torch.random.fork_rng(devices=[], enabled=bool(seed)):
        if seed:
            torch.default_generator.manual_seed(seed[0].item())
        yield


def in_pytorch(op: Any, arguments: dict[str, Any], types: Sequence[Type]) -> list[Tensor]:
    leaves, structure = tree.flatten(arguments)
    places = [place for place, x in enumerate(leaves) if isinstance(x, Tensor) or type(x) is Size]
    numbers = {place for place in places if type(leaves[place]) in (Number, Size)}
    operands = [as_tensor(leaves[place]) for place in places]
    leaves = [None if place in places else x for place, x in enumerate(leaves)]
    count = len(operands)
    if torch.Tag.nondeterministic_seeded in op.tags:
        operands.append(draw_bits(()))

    def call(arrays: Sequence[Array], differentiated: Sequence[int] = ()) -> tuple[list[Any], list[Any]]:
        given, own = list(map(torch_tensor, arrays[:count])), list(leaves)
        for position, (place, x) in enumerate(zip(places, given, strict=True)):
            own[place] = x.item() if place in numbers else x.requires_grad_(position in differentiated)
        with _as_recorded(arrays[count:]), torch.enable_grad():
            found = tree.leaves([op(**tree.unflatten(structure, own))])
        return given, [x for x in found if isinstance(x, torch.Tensor)]

    def forward(operands: Sequence[Tensor]) -> list[Tensor]:
        def compute(*arrays: Array) -> list[Array]:
            return list(map(array_of, call(arrays)[1]))

        return bind_all(callback_p, *operands, function=compute, types=tuple(types), method=None)

    def backward(operands: Sequence[Tensor], cotangents: Sequence[Tensor]) -> tuple[list[Tensor | None]]:
        """It runs the op again, since the program keeps no graph of PyTorch's."""
        wanted, first = [n for n, x in enumerate(operands) if is_inexact(x.dtype)], len(operands)

        def compute(*arrays: Array) -> list[Array]:
            given, results = call(arrays[:first], wanted)
            pairs = [
                (x, torch_tensor(y)) for x, y in zip(results, arrays[first:], strict=True) if x.requires_grad
            ]
            inputs = [given[n].requires_grad_() for n in wanted]
            outputs, seeds = [x for x, _ in pairs], [y for _, y in pairs]
            found = torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True) if pairs else None
            return list(map(array_of, found or map(torch.zeros_like, inputs)))

        own_types, given = tuple(operands[n].type for n in wanted), (*operands, *map(conj, cotangents))
        found = bind_all(callback_p, *given, function=compute, types=own_types, method=None)
        gradients = dict(zip(wanted, map(conj, found), strict=True))
        return ([gradients.get(n) for n in range(first)],)

    function = custom_vjp(forward)
    function.defvjp(lambda operands: (forward(operands), operands), backward)
    results: list[Tensor] = function(operands)
    return results
