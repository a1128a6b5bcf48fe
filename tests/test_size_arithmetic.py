"""Expressions in run-time sizes, against Python's integers."""

import operator
import random

import pytest

from gradloom.ir import Layout
from gradloom.ir.formulas import condition, evaluate
from gradloom.ir.polynomials import exact_quotient
from gradloom.ir.ranges import are_apart, sliced
from gradloom.ir.sizes import bounds, ceil_div, is_at_most, maximum, minimum
from gradloom.ir.substitution import at_sizes
from gradloom.ir.symbols import Stage, at_stage
from gradloom.transforms.symbolic import new_symbols

OPERATIONS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, minimum, maximum]


def symbols_at(examples, exports=False):
    symbols = new_symbols(examples, exports)
    for number in range(len(examples)):
        symbols.declare(number)
    return symbols


def expression(seed, leaves):
    choice, values = random.Random(seed), list(leaves)
    for _ in range(choice.randint(1, 5)):
        operation, first = choice.choice(OPERATIONS), choice.choice(values)
        divides = operation in (operator.floordiv, operator.mod)
        second = choice.choice([*leaves, 2, 3, 4, -2] if divides else [*values, 0, 1, -3, 6])
        values.append(operation(first, second))
    return values[-1]


def test_formulas_bounds_and_proofs_hold_at_every_size():
    symbols, draw = symbols_at([7, 12, 5]), random.Random(0)
    with at_stage(symbols, Stage.PLANNING):
        for seed in range(1500):
            size, other = (expression(own, symbols.sizes.values()) for own in (seed, seed + 1))
            (low, high), ordered = bounds(size), is_at_most(size, other)
            for _ in range(8):
                values = [draw.choice([2, 3, draw.randint(2, 60)]) for _ in range(3)]
                expected = expression(seed, values)
                assert evaluate(size, values) == expected and low <= expected <= high, seed
                assert not ordered or expected <= expression(seed + 1, values), seed


def test_equal_expressions_are_one_object():
    symbols = symbols_at([8, 12])
    with at_stage(symbols, Stage.PLANNING):
        n, m = symbols.sizes.values()
        assert (n + 1) * (m - 1) is n * m + m - n - 1
        assert exact_quotient(4 * n * (m - 1), m - 1) is 4 * n and exact_quotient(n * m + 1, n) is None
        assert n // 2 // 3 is n // 6 and (2 * n + 3) // 2 is n + 1
        assert ceil_div(ceil_div(n, 2), 2) is ceil_div(n, 4)
        assert Layout.dense((n, m - 1, 4)).reshape((n * (m - 1), 4)).strides == (4, 1)


@pytest.mark.parametrize("exports", [False, True])
def test_slices_are_pythons_wherever_the_guards_hold(exports):
    choice, checked = random.Random(0), 0
    for _ in range(400):
        item = slice(
            *(choice.choice([None, *range(-9, 10)]) for _ in range(2)), choice.choice([1, 2, -1, -3])
        )
        symbols = symbols_at([choice.randint(2, 14)], exports)
        with at_stage(symbols, Stage.PLANNING):
            places, head = sliced(symbols.sizes[0], item), sliced(symbols.sizes[0], slice(2))
            apart = are_apart([places], [head])
        for size in filter(lambda size: condition(symbols.guards)([size]), range(2, 20)):
            assert at_sizes(places, [size]) == range(size)[item]
            assert not apart or set(range(size)[item]).isdisjoint([0, 1])
            checked += 1
    assert checked > 3000
