"""Making a pattern with ops, from indices that compiled code gets or computes."""

from typing import Any

from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.ir.formulas import field
from gradloom.ir.substitution import sizes_in
from gradloom.ir.types import int64
from gradloom.ops.creation import iota, ones_like, zeros
from gradloom.ops.cumulative import cumulative_sum
from gradloom.ops.gather import check_range_p, refuse, scatter_add_p, scatter_p, take_p
from gradloom.ops.sorting import argsort
from gradloom.ops.sparse import Pattern, index_dtype
from gradloom.sparse.patterns import check_lengths, check_vector
from gradloom.transforms.control.nesting import runs_in_python


def is_traced(values: Tensor, first: Any, second: Any, shape: Any) -> bool:
    """Whether Python lacks the contents of one of two index vectors, or the sizes."""
    if runs_in_python():
        return False
    unknown = any(isinstance(x, Tensor) and x._value().array is None for x in (first, second))
    return unknown or bool(sizes_in([values.shape, shape]))


def traced_vector(what: str, given: Any, limit: int) -> Tensor:
    check_vector(what, vector := as_tensor(given))
    message = (
        f"CSR: an entry of the {what} is {{}}, out of range for a size of {field(limit)}; "
        "check the shape, and that indices count from 0"
    )
    return bind(check_range_p, as_tensor(vector, int64), low=0, high=limit, message=message, error=ValueError)


def _running_counts(places: Tensor, size: int, include_initial: bool) -> Tensor:
    counts = bind(scatter_add_p, zeros(size, int64), places, ones_like(places))
    return cumulative_sum(counts, include_initial=include_initial)


def traced_pointers(rows: Tensor, count: int) -> Tensor:
    return _running_counts(rows, count, include_initial=True)


def traced_pattern(indices: Any, indptr: Any, shape: tuple[int, int], entries: int) -> Pattern:
    """What `checked_pattern` gives. Its errors are raised as the code runs."""
    columns = traced_vector("column indices", indices, shape[1])
    check_vector("row pointers", starts := as_tensor(indptr))
    check_lengths(columns.size, starts.size, shape[0], entries)
    starts = as_tensor(starts, int64)
    refuse(starts[1:] < starts[:-1], "CSR: the row pointers decrease, at {} rows")
    refuse(
        (starts[0] != 0) | (starts[-1] != entries),
        f"CSR: expected row pointers from 0 to {field(entries)}, the number of values",
    )
    # An entry's row is the number of later rows that have started by then.
    rows, order = _running_counts(starts[1:], entries + 1, include_initial=False)[:-1], argsort(columns)
    back = bind(scatter_p, zeros(entries, int64), order, iota(entries))
    transposed = traced_pointers(columns, shape[1]), bind(take_p, rows, order), bind(take_p, columns, order)
    dtype = index_dtype(entries, *shape)
    return Pattern(*(x.astype(dtype) for x in (starts, columns, rows, order, *transposed, back)))
