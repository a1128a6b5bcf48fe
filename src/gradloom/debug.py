"""Looking inside compiled functions."""

import builtins
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind_all
from gradloom.core.errors import user_line
from gradloom.core.namespaces import showing
from gradloom.core.tape import Tape
from gradloom.core.tensor import Number, Tensor
from gradloom.core.tracing import state
from gradloom.ir import Array, Kind, Node, Primitive, Value
from gradloom.ir.devices import CPU, moved
from gradloom.ir.settings import Settings
from gradloom.ops.rules import no_slope

__all__ = ["find_nan", "print", "strict_gradients"]
__dir__ = showing(__all__)

_TENSOR = object()


class _Printing(Settings):
    template: str
    structure: tree.Structure
    others: tuple[Any, ...]  # the leaves, with a mark in the place of each tensor


def _print(*arrays: Array, template: str, structure: tree.Structure, others: tuple[Any, ...]) -> list[Array]:
    values = (moved(array, CPU)[()] for array in arrays)
    args, kwargs = tree.unflatten(structure, [next(values) if x is _TENSOR else x for x in others])
    builtins.print(template.format(*args, **kwargs))
    return []


print_p = Primitive(
    "print",
    Kind.OPAQUE,
    settings=_Printing,
    shape=lambda *_, **__: [],
    reference=_print,
    derivative=no_slope,
    effect=True,
    takes_narrow=True,
)


def print(template: str, /, *args: Any, **kwargs: Any) -> None:
    """Print `template.format(*args, **kwargs)` at every call, and not only while tracing."""
    leaves, structure = tree.flatten((args, kwargs))
    others = tuple(_TENSOR if isinstance(leaf, Tensor | np.ndarray) else leaf for leaf in leaves)
    tensors = [
        leaf if isinstance(leaf, Number) else as_tensor(leaf)
        for leaf, other in zip(leaves, others, strict=True)
        if other is _TENSOR
    ]
    bind_all(print_p, *tensors, template=template, structure=structure, others=others)


@contextmanager
def strict_gradients() -> Iterator[None]:
    """In this thread, a zero cotangent times an infinite slope is NaN, as in PyTorch and JAX, and not zero.

    That shows singular points, where zero may be a wrong answer. So does a branch that `where` leaves out.
    """
    outer, state.strict_gradients = state.strict_gradients, True
    try:
        yield
    finally:
        state.strict_gradients = outer


def _contents(value: Value) -> Array:
    return moved(cast(Array, value.array), CPU)


class _OriginTape(Tape):
    """It remembers which op made each value, and where. It is never closed, so it writes nothing."""

    def __init__(self) -> None:
        super().__init__(outlived=False)
        self._makers: dict[Value, tuple[Node, Node]] = {}  # the op, and the user's op that it serves
        self._lines: dict[Node, str] = {}

    def record(self, node: Node, results: Sequence[Array] | None = None) -> None:
        super().record(node, results)
        self._makers.update(dict.fromkeys(node.outputs, (node, self.deriving or node)))
        self._lines[node] = "" if self.deriving else user_line()

    def origin(self, value: Value, is_bad: Callable[[Array], Array]) -> Value:
        """The earliest value on a path of bad ones. What `where` and a zero cotangent drop is on no path."""
        while value in self._makers:
            node = self._makers[value][0]
            flags = [is_bad(_contents(operand)) for operand in node.inputs]
            if node.primitive.kind is Kind.POINTWISE:
                flags = [own & is_bad(_contents(value)) for own in flags]
            if node.primitive.name == "where":
                flags[1:] = flags[1] & _contents(node.inputs[0]), flags[2] & ~_contents(node.inputs[0])
            if not (
                sources := [operand for operand, own in zip(node.inputs, flags, strict=True) if own.any()]
            ):
                break
            value = sources[0]
        return value

    def operands(self, value: Value) -> Sequence[Value]:
        return self._makers[value][0].inputs if value in self._makers else ()

    def account(self, value: Value, what: str, names: Mapping[str, Any]) -> str:
        if value not in self._makers:
            holders = (
                name for name, x in names.items() if np.array_equal(x, _contents(value), equal_nan=True)
            )
            return f"{what} was already in {next(holders, f'an input of {value.type}')}"
        node, served = self._makers[value]
        op = node.primitive.name if node is served else f"the gradient of {served.primitive.name}"
        arrays = [array for array in map(_contents, served.inputs) if array.size]
        spans = " and ".join(
            f"from {np.nanmin(x):.3g} to {np.nanmax(x):.3g}" for x in arrays if not np.isnan(x).all()
        )
        return f"{what} was first made by {op}, whose operands run {spans}{self._lines.get(served, '')}"


def find_nan(function: Callable[..., Any], /, *args: Any, names: Mapping[str, Any] | None = None) -> None:
    """Run `function(*args)` on NumPy, without its writes. Raise FloatingPointError if a result is not finite.

    The error names the first op that made the NaN or infinity, with your line, or else which of the arguments
    or of `names` held it already.
    """
    tape = _OriginTape()
    with tape.active():
        results = [as_tensor(x)._value() for x in tree.leaves(function(*args)) if isinstance(x, Tensor)]
    named = [*(names or {}).items(), *((f"argument {path}", x) for path, x in tree.named_leaves(args))]
    names = {name: np.asarray(x) for name, x in named if isinstance(x, Tensor | np.ndarray)}
    for what, is_bad in (("NaN", np.isnan), ("infinity", np.isinf)):
        for result in (result for result in results if is_bad(_contents(result)).any()):
            origin = tape.origin(result, is_bad)
            accounts = [tape.account(origin, what, names)]
            if infinite := [x for x in tape.operands(origin) if np.isinf(_contents(x)).any()]:
                accounts.append(tape.account(tape.origin(infinite[0], np.isinf), "Its infinity", names))
            raise FloatingPointError("\n".join(accounts))
