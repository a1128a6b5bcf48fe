"""Splitting a call's arguments into what compiled code is specialised to and what it receives."""

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.tensor import Number, Tensor
from gradloom.core.tracing import SizedStorage, Storage, Trace, state
from gradloom.ir import Array, Type
from gradloom.ir.devices import CPU, CUDA
from gradloom.ir.sizes import is_static
from gradloom.ir.types import as_dtype, default_float, float64
from gradloom.transforms.jit.captures import signature

_FLAT = frozenset({Tensor, np.ndarray, float})
_NO_KEYWORDS = tree.flatten({})


class Static:
    """An argument that is passed whole, and compared by value or, if it has no hash, by identity."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), value if _hashes(value) else id(value))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and self._key == other._key

    def __repr__(self) -> str:
        return (
            repr(self.value)
            if isinstance(self.value, int | float | str)
            else f"a {type(self.value).__name__}"
        )


def _hashes(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return not isinstance(value, Tensor)


class Arguments:
    """`key` selects the code, and `arrays` are its inputs: tensors, NumPy arrays and floats."""

    __slots__ = ("_leaves", "arrays", "key")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        flat = _FLAT.issuperset(map(type, args))  # the usual call, which needs no walk
        leaves, by_place = ([*args], _flat_structure(len(args))) if flat else tree.flatten(args)
        more, by_name = tree.flatten(kwargs) if kwargs else _NO_KEYWORDS
        leaves += more
        self.arrays: list[Array] = []
        kinds: list[Hashable] = []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                self.arrays.append(array := leaf._array())
                kinds.append(signature(array))
            elif isinstance(leaf, np.ndarray):
                self.arrays.append(array := _plain(leaf))
                kinds.append(signature(array))
            elif isinstance(leaf, float | np.floating):
                self.arrays.append(np.array(leaf, float64))
                kinds.append(float)
            else:
                kinds.append(leaf if type(leaf) is Static else Static(leaf))
        modes = state.autocast, default_float(), state.strict_gradients
        self.key, self._leaves = ((tuple, None, (by_place, by_name)), tuple(kinds), modes), leaves

    @property
    def need_cpu(self) -> bool:
        return any(map(_needs_cpu, self._leaves))

    @property
    def extents(self) -> tuple[int, ...]:
        return extents_of(self.arrays)

    @property
    def family(self) -> Hashable:
        """The key without sizes and strides."""
        structure, kinds, modes = self.key
        return structure, modes, *[(len(x[0]), x[1], x[3]) if type(x) is tuple else x for x in kinds]

    def axis_names(self) -> list[str]:
        """For each of the extents."""
        names, kinds = self._names(), enumerate(self.key[1])
        ranks = ((names[leaf], len(kind[0])) for leaf, kind in kinds if type(kind) is tuple)
        return [f"axis {axis} of argument {name}" for name, rank in ranks for axis in range(rank)]

    def _names(self) -> dict[int, str]:
        """Each leaf's dotted path, which starts with its argument's position or keyword."""
        args, kwargs = tree.unflatten(self.key[0], range(len(self.key[1])))
        names = {leaf: name for name, leaf in tree.named_leaves({**dict(enumerate(args)), **kwargs})}
        for leaf in range(len(self.key[1])):  # a placement or a pattern has no name, and follows its data
            names.setdefault(leaf, names.get(leaf - 1, "").removesuffix("'s indices") + "'s indices")
        return names

    def statics(self) -> dict[str, Any]:
        names = self._names()
        return {names[leaf]: kind.value for leaf, kind in enumerate(self.key[1]) if isinstance(kind, Static)}

    def traced(self, trace: Trace, sizes: Iterable[int]) -> tuple[Sequence[Any], dict[str, Any]]:
        """The arguments for the function to be traced with. Their arrays become the trace's first inputs.

        `sizes` stand for the extents.
        """
        arrays, sizes = iter(self.arrays), iter(sizes)

        def stand_in(leaf: Any, kind: Hashable) -> Any:
            if isinstance(kind, Static):
                return kind.value
            array = next(arrays)
            shape, portable = tuple(itertools.islice(sizes, array.ndim)), not _needs_cpu(leaf)
            storage = (
                Storage(array, portable=portable)
                if is_static(*shape)
                else SizedStorage(array, shape, portable)
            )
            value = trace.read(storage)
            if kind is float:
                trace.numbers[value] = array
                return Number.of_value(value)
            return Tensor.of_storage(storage, Type(shape, as_dtype(array.dtype)))

        args, kwargs = tree.unflatten(self.key[0], list(map(stand_in, self._leaves, self.key[1])))
        return args, kwargs

    def difference(self, other_key: Any) -> str:
        """What sets these arguments apart from others, in words."""
        structure, kinds, modes = self.key
        if modes != other_key[2]:
            return "autocast, the default dtype or strict_gradients"
        if structure != other_key[0]:
            return "the number or nesting of the arguments"
        position = next((i for i, kind in enumerate(kinds) if kind != other_key[1][i]), 0)
        before, after = _describe(other_key[1][position]), _describe(kinds[position])
        return f"argument {self._names()[position]} (from {before} to {after})"


def extents_of(arrays: Iterable[Array]) -> tuple[int, ...]:
    """All their axes in a row. A symbol's number is its place here."""
    return tuple([extent for array in arrays for extent in array.shape])


@functools.cache
def _flat_structure(count: int) -> tree.Structure:
    return tree.flatten((0,) * count)[1]


def _needs_cpu(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf._storage.pinned_device == CPU


def _plain(leaf: Array) -> Array:
    if type(leaf) is np.ndarray:
        return leaf
    as_tensor(leaf[..., :0] if leaf.ndim else leaf)  # refuses the subclasses that mean something else
    return np.asarray(leaf)


def _describe(kind: Any) -> str:
    if not isinstance(kind, tuple):
        return "a float" if kind is float else repr(kind)
    shape, dtype, strides, placing = kind
    return (
        f"{dtype} of shape {shape}"
        + (f" and strides {strides}" if strides else "")
        + (" on 'cuda'" if placing == CUDA else "")
    )
