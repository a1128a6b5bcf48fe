"""The cotangents that build up while reverse mode walks back."""

from collections.abc import Iterable

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.narrow import widened
from gradloom.core.tensor import Tensor
from gradloom.ir import Value
from gradloom.ops.gather import scatter_add_p
from gradloom.ops.row_gradients import RowGradient, coalesced
from gradloom.ops.rules import zeros_of


class Adjoints:
    """For each linear value, the sum of its parts so far. Those of the `sparse` ones may stay as rows."""

    def __init__(self, sparse: Iterable[Value]) -> None:
        self._sums: dict[Value, Value] = {}
        self._rows: dict[Value, list[tuple[Tensor, Tensor]]] = {value: [] for value in sparse}

    def __contains__(self, value: Value) -> bool:
        return value in self._sums

    def add(self, value: Value, part: Tensor | RowGradient) -> None:
        if isinstance(part, RowGradient):
            self.add_rows(value, part.indices, part.values)
            return
        if value in self._sums:  # a narrow sum would soon stop growing
            part = widened(Tensor.of_value(self._sums[value])) + part
        self._sums[value] = part._value()

    def add_rows(self, value: Value, indices: Tensor, rows: Tensor) -> None:
        if value in self._rows:
            self._rows[value].append((indices, rows))
        else:
            self.add(value, bind(scatter_add_p, zeros_of(value.type), indices, rows))

    def take(self, value: Value) -> Tensor | None:
        """The sum, which it then forgets. None stands for zero."""
        for indices, rows in self._rows.pop(value, ()):
            self.add_rows(value, indices, rows)
        if value not in self._sums:
            return None
        return as_tensor(Tensor.of_value(self._sums.pop(value)), value.type.dtype)

    def take_sparse(self, value: Value) -> Tensor | RowGradient | None:
        """Like `take`, but it gives rows where all the parts were rows."""
        if self._rows.get(value) and value not in self._sums:
            return coalesced(self._rows.pop(value), value.type.shape)
        return self.take(value)
