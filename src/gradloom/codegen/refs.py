"""What a primitive's `kernel` rule is written with: loops of its own, that serve every device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from gradloom.codegen.builder import Builder, Index, Pointer
from gradloom.codegen.expr import Expr
from gradloom.ir import DType, Shape


@dataclass
class Ref:
    """An operand or a result in memory. `ref[i, j]` loads an element, and assigning to it stores one.

    It takes an index for every axis, and does not check their range.
    """

    locate: Callable[[], Pointer]  # each parallel loop has pointers of its own
    shape: Shape
    strides: tuple[int, ...]
    dtype: DType

    def _element(self, indices: Index | Sequence[Index]) -> Pointer:
        indices = indices if isinstance(indices, Sequence) else [indices]
        if len(indices) != len(self.shape):
            raise IndexError(f"a kernel needs {len(self.shape)} indices for {self.shape}, got {len(indices)}")
        return self.locate() + sum((i * stride for i, stride in zip(indices, self.strides, strict=True)), 0)

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        return self._element(indices).load()

    def __setitem__(self, indices: Index | Sequence[Index], value: Expr | float) -> None:
        if not isinstance(value, Expr):
            value = self.locate().builder.constant(value, self.dtype)
        self._element(indices).store(value.astype(self.dtype))


class Grid(Protocol):
    """The device that a `kernel` rule writes for. Sequential loops and variables come from `builder`."""

    builder: Builder

    def parallel(self, shape: Shape, work: int = 1) -> Iterator[tuple[Index, ...]]:
        """A loop over the indices of `shape`, in any order and on any thread. All code must be inside one.

        `work` is a rough count of the operations at each index. One loop ends before the next starts.
        """
