"""Arrays of tensors, as TensorFlow has them. Writing to one gives another, so they are values like any other.

An element that nothing wrote is zeros. A write past the end makes the array longer, if its index is known.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np

from gradloom.core.dispatch import bind, constant
from gradloom.core.errors import TracingError
from gradloom.core.tensor import Tensor
from gradloom.graphs.evaluation import known, whole_numbers
from gradloom.graphs.program import check_size
from gradloom.ir import Type
from gradloom.ir.formulas import field
from gradloom.ir.sizes import is_static
from gradloom.ir.types import int64
from gradloom.ops.creation import device_for, zeros
from gradloom.ops.gather import check_range_p, scatter_p, take_p
from gradloom.ops.manipulation import concat, stack, unstack
from gradloom.transforms.control.nesting import runs_in_python

_MOST_FORESEEN = 1_000_000  # indices that are worked out while compiling
_CANNOT_GROW = (
    "; compiled code cannot grow one at an index that it computes, so call the graph outside gl.jit"
)


class TensorArray(ABC):
    size: int
    element_type: Type | None  # that of the first element, if any was written
    is_ragged: bool  # its elements differ in type

    @abstractmethod
    def listed(self) -> ListedArray: ...

    @abstractmethod
    def stacked(self, element_type: Type | None = None) -> StackedArray:
        """An array that is still blank needs to be told its elements' type."""

    def read(self, index: Tensor) -> Tensor:
        return self.gather(index)

    def gather(self, indices: Tensor) -> Tensor:
        return bind(take_p, self.stacked().rows, _checked(indices, self.size))

    def write(self, index: Tensor, x: Tensor) -> TensorArray:
        # A list takes an element without copying the others. Compiled code writes rows in place.
        wants_list = runs_in_python() or isinstance(self, ListedArray) or x.type != self.element_type
        if wants_list and (places := self._places(index)) is not None:
            return self.listed().updated({places[0]: x})
        return self.scatter(index[None], x[None])

    def scatter(self, indices: Tensor, rows: Tensor) -> TensorArray:
        own, places = Type(rows.shape[1:], rows.dtype), self._places(indices)
        if self.is_ragged or self.element_type not in (None, own):
            return self.listed().updated(dict(zip(whole_numbers(indices), unstack(rows), strict=True)))
        table = self.stacked(own).rows
        if places and max(places) >= self.size:
            table = concat([table, _blank(max(places) + 1 - self.size, own, device_for(rows))])
        return StackedArray(bind(scatter_p, table, _checked(indices, table.shape[0], _CANNOT_GROW), rows))

    def _places(self, indices: Tensor) -> list[int] | None:
        """Where a write goes, if that is known by now. To ask would pin a run-time size."""
        if not is_static(self.size) or (indices.size > _MOST_FORESEEN and not runs_in_python()):
            return None
        try:
            places = whole_numbers(indices)
        except TracingError:
            return None
        if min(places, default=0) < 0:
            raise IndexError(_out_of_range(self.size).format(min(places)))
        return places


class StackedArray(TensorArray):
    """Elements of one type, as the rows of one tensor. Compiled code can index it and carry it."""

    is_ragged = False

    def __init__(self, rows: Tensor) -> None:
        self.rows, self.size, self.element_type = rows, rows.shape[0], Type(rows.shape[1:], rows.dtype)

    def listed(self) -> ListedArray:
        if not runs_in_python():
            check_size(self.size)  # each row becomes a node
        return ListedArray(self.size, dict(enumerate(unstack(self.rows))))

    def stacked(self, element_type: Type | None = None) -> StackedArray:
        return self


class ListedArray(TensorArray):
    """The elements that were written, by index. They may differ in shape."""

    def __init__(self, size: int, elements: Mapping[int, Tensor]) -> None:
        self.size, self.elements = size, elements
        self.element_type = next((x.type for x in elements.values()), None)

    @cached_property
    def is_ragged(self) -> bool:  # type: ignore[override]
        return any(x.type != self.element_type for x in self.elements.values())

    def listed(self) -> ListedArray:
        return self

    def updated(self, elements: Mapping[int, Tensor]) -> ListedArray:
        if min(elements, default=0) < 0:
            raise IndexError(_out_of_range(self.size).format(min(elements)))
        return ListedArray(max(self.size, max(elements, default=-1) + 1), {**self.elements, **elements})

    def at(self, places: Iterable[int]) -> list[Tensor]:
        """Elements of a ragged array, which has no shape to give to one that is missing."""
        found = []
        for place in places:
            if place not in self.elements:
                raise IndexError(f"nothing was written at index {place} of a tensor array of mixed shapes")
            found.append(self.elements[place])
        return found

    def stacked(self, element_type: Type | None = None) -> StackedArray:
        if self.is_ragged:
            raise TracingError(
                "a compiled branch or loop cannot hold a tensor array whose elements differ in shape; "
                "call the graph outside gl.jit"
            )
        if self.element_type is None:
            if element_type is None:
                # Compiling, this may be a loop's first trip, in a branch that only later trips take.
                kind = ValueError if runs_in_python() else TracingError
                raise kind("a tensor array is read before anything is written to it")
            return StackedArray(_blank(self.size, element_type))
        places = sorted(self.elements)
        rows = stack([self.elements[place] for place in places])
        if len(places) == self.size:
            return StackedArray(rows)
        table = _blank(self.size, self.element_type, device_for(rows))
        return StackedArray(bind(scatter_p, table, constant(np.array(places, int64)), rows))

    def read(self, index: Tensor) -> Tensor:
        place = known(index)
        if (place is not None and place.item() in self.elements) or self.is_ragged:
            return self.at(whole_numbers(index))[0]
        return super().read(index)

    def gather(self, indices: Tensor) -> Tensor:
        return stack(self.at(whole_numbers(indices))) if self.is_ragged else super().gather(indices)


def _blank(count: int, element_type: Type, device: str | None = None) -> Tensor:
    return zeros((count, *element_type.shape), element_type.dtype, device=device)


def _out_of_range(size: int) -> str:
    return f"index {{}} is out of range for a tensor array of size {field(size)}"


def _checked(indices: Tensor, size: int, remedy: str = "") -> Tensor:
    """Unlike a tensor's, an array's indices do not count from the end."""
    return bind(check_range_p, indices.astype(int64), low=0, high=size, message=_out_of_range(size) + remedy)
