"""Factorising and solving in the kernel language, a matrix at a time. The smallest are unrolled."""

import contextlib
import math
from collections.abc import Iterator

from gradloom.codegen import Builder, Grid, Index, Ref
from gradloom.ir.sizes import estimate, is_at_most
from gradloom.ir.types import bool_

_MOST_UNROLLED = 6


@contextlib.contextmanager
def _loops(builder: Builder, order: int) -> Iterator[Builder]:
    with builder.unrolling() if is_at_most(order, _MOST_UNROLLED) else contextlib.nullcontext():
        yield builder


def _places(builder: Builder, order: int) -> Iterator[tuple[Index, Index]]:
    for row in builder.range(0, order):
        for column in builder.range(0, order):
            yield row, column


def emit_cholesky(grid: Grid, a: Ref, factor: Ref) -> None:
    order = a.shape[-1]
    for at in grid.parallel(a.shape[:-2], work=4 * estimate(order) ** 3):
        with _loops(grid.builder, order) as builder:
            has_failed = builder.variable(builder.constant(False, bool_))
            for column in builder.range(0, order):
                for row in builder.range(column, order):
                    rest = builder.variable(a[*at, row, column])
                    for k in builder.range(0, column):
                        rest.value -= factor[*at, row, k] * factor[*at, column, k]
                    factor[*at, row, column] = rest.value
                pivot = factor[*at, column, column]
                has_failed.value |= ~(pivot > 0.0)
                factor[*at, column, column] = root = pivot.intrinsic("sqrt")
                for row in builder.range(column + 1, order):
                    factor[*at, row, column] = factor[*at, row, column] / root
                    factor[*at, column, row] = 0
            with builder.when(has_failed.value.unlikely()):
                for row, column in _places(builder, order):
                    factor[*at, row, column] = math.nan


def emit_lu(grid: Grid, a: Ref, factors: Ref, rows: Ref, sign: Ref) -> None:
    """Each larger candidate for a pivot is swapped in at once, so that no address depends on the data."""
    order = a.shape[-1]
    for at in grid.parallel(a.shape[:-2], work=16 * estimate(order) ** 3):
        with _loops(grid.builder, order) as builder:
            sign[at] = 1
            for row, column in _places(builder, order):
                factors[*at, row, column], rows[*at, row] = a[*at, row, column], builder.index(row)
            for k in builder.range(0, order):
                for row in builder.range(k + 1, order):
                    with builder.when(abs(factors[*at, row, k]) > abs(factors[*at, k, k])):
                        sign[at], rows[*at, k], rows[*at, row] = -sign[at], rows[*at, row], rows[*at, k]
                        for column in builder.range(0, order):
                            upper, lower = factors[*at, k, column], factors[*at, row, column]
                            factors[*at, k, column], factors[*at, row, column] = lower, upper
                pivot = factors[*at, k, k]
                for row in builder.range(k + 1, order):
                    factors[*at, row, k] = ratio = factors[*at, row, k] / pivot.equals(0.0).select(1.0, pivot)
                    for column in builder.range(k + 1, order):
                        factors[*at, row, column] -= ratio * factors[*at, k, column]


def emit_triangular_solve(grid: Grid, a: Ref, b: Ref, x: Ref, *, lower: bool, unit: bool) -> None:
    order, columns = b.shape[-2:]
    together = is_at_most(columns, _MOST_UNROLLED)
    work = 8 * estimate(order) ** 2 * (columns if together else 1)
    for index in grid.parallel(b.shape[:-2] if together else (*b.shape[:-2], columns), work):
        with _loops(grid.builder, order) as builder:
            at = index[: len(b.shape) - 2]
            for column in builder.range(0, columns) if together else [index[-1]]:
                for step in builder.range(0, order):
                    row = step if lower else order - 1 - step
                    rest = builder.variable(b[*at, row, column])
                    for earlier in builder.range(0, step):
                        k = earlier if lower else order - 1 - earlier
                        rest.value -= a[*at, row, k] * x[*at, k, column]
                    x[*at, row, column] = rest.value if unit else rest.value / a[*at, row, row]
