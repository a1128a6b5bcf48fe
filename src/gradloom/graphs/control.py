"""The branches and loops of files, as Python's where contents are at hand, and as compiled ones elsewhere.

Files allow what compiled control flow does not: shapes that differ between branches or trips. Such a branch
is decided, and such a loop unrolled, while compiling, if all that steers it is known by then.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from gradloom.core.errors import TracingError
from gradloom.core.tensor import Tensor
from gradloom.graphs.crossing import Crossing, check_not_grown, crossed, is_meant_to_grow, typed_by
from gradloom.graphs.evaluation import MISUSE, Body, known, needed
from gradloom.transforms.control import cond, while_loop
from gradloom.transforms.control.nesting import runs_in_python

Result = TypeVar("Result")

MOST_UNROLLED = 1000  # trips


def holds(flag: Tensor) -> bool:
    if flag.size != 1:
        raise ValueError(f"expected a condition of one element, got shape {flag.shape}")
    return bool(needed(flag).item())


def compiled_or_unrolled(
    body: Body, compiled: Callable[[], Result], unrolled: Callable[[], Result]
) -> Result:
    if runs_in_python() or body.program in body.irregular:
        return unrolled()
    try:
        return compiled()
    except MISUSE as error:
        body.irregular.add(body.program)
        try:
            return unrolled()
        except TracingError:
            raise error from None


def check_unrolled(trips: int) -> None:
    if trips > MOST_UNROLLED and not runs_in_python():
        raise ValueError(
            f"a loop whose shapes change is unrolled to be compiled, for at most {MOST_UNROLLED:,} trips; "
            "call the graph outside gl.jit"
        )


def branch(flag: Tensor, *, then_branch: Body, else_branch: Body) -> tuple[Any, ...]:
    def compiled(crossing: Crossing) -> Any:
        return cond(flag, lambda: crossing.packed(then_branch()), lambda: crossing.packed(else_branch()))

    def decided() -> Sequence[Any]:
        return then_branch() if holds(flag) else else_branch()

    if known(flag) is not None:
        return tuple(decided())
    depth = max(then_branch.program.depth, else_branch.program.depth)
    return tuple(compiled_or_unrolled(then_branch, lambda: crossed(compiled, depth), decided))


def repeat_while(*initial: Any, test: Body, body: Body) -> tuple[Any, ...]:
    def compiled(crossing: Crossing) -> Any:
        def trip(state: Sequence[Any]) -> list[Any]:
            following = body(*crossing.unpacked(state))
            check_not_grown(initial, following)
            return crossing.packed(following)

        return while_loop(lambda state: test(*crossing.unpacked(state))[0], trip, crossing.packed(initial))

    def unrolled() -> Any:
        state, trips = list(initial), 0
        while holds(test(*state)[0]):
            check_unrolled(trips := trips + 1)
            state = body(*state)
        return state if trips else typed_by(body, state)

    depth = body.program.depth
    if not runs_in_python() and is_meant_to_grow(initial, depth):
        with contextlib.suppress(
            *MISUSE
        ):  # compiled, it is right unless the array does grow, and then raises
            return tuple(unrolled())
    return tuple(compiled_or_unrolled(body, lambda: crossed(compiled, depth), unrolled))
