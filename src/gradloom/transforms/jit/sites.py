"""Places in the user's code. They tell an array that goes straight to an op from one that NumPy may see."""

import dis
import functools
import sys
from types import CodeType, FrameType
from typing import NamedTuple

# These leave an array, or a view of it, on its way to the instruction that uses it.
_PASSING = {"LOAD_ATTR", "BINARY_SUBSCR", "BINARY_SLICE", "PRECALL", "KW_NAMES"}


class Site(NamedTuple):
    """One instruction."""

    code: CodeType
    offset: int


def user_site() -> Site | None:
    """The instruction outside Gradloom that is running."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and str(frame.f_globals.get("__name__")).startswith("gradloom."):
        frame = frame.f_back
    return None if frame is None else Site(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=64)
def _spans(code: CodeType) -> list[tuple[tuple[int, int], tuple[int, int]] | None]:
    """For each two bytes of the code: the line and column at which their expression starts, and ends."""
    return [
        None if a is None or b is None or c is None or d is None else ((a, c), (b, d))
        for a, b, c, d in code.co_positions()
    ]


def expression_at(site: Site) -> object:
    return site.code, _spans(site.code)[site.offset // 2]


def expression_using(load: Site) -> object:
    """The innermost expression that does more with what `load` loads than to take a part of it."""
    spans = _spans(load.code)
    if (own := spans[load.offset // 2]) is None:
        return None
    for instruction in dis.get_instructions(load.code):
        span = spans[instruction.offset // 2]
        passes = instruction.opname in _PASSING or instruction.argrepr == "[]"
        if (
            instruction.offset > load.offset
            and span
            and span[0] <= own[0]
            and own[1] <= span[1]
            and not passes
        ):
            return load.code, span
    return None
