"""Reading from bytecode which outside names a function uses, and what it looks up on them."""

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from gradloom.transforms.jit.sites import Site

_SCOPES = {"LOAD_GLOBAL": "global", "LOAD_NAME": "global", "LOAD_DEREF": "cell"}


class Lookup(NamedTuple):
    key: Any
    is_attribute: bool


LENGTH = Lookup("__len__", is_attribute=True)  # what `len(name)` looks up


class Mention(NamedTuple):
    """One use, such as `config.optimiser["beta"]`: a name and the constant lookups that follow it."""

    scope: str  # "global", "cell" or "local"
    name: str
    lookups: tuple[Lookup, ...]
    site: Site


@functools.lru_cache(maxsize=1024)
def mentions(code: CodeType) -> list[Mention]:
    """All mentions in `code` and in the functions and comprehensions inside it."""
    instructions = [i for i in dis.get_instructions(code) if i.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    found = []
    for position, instruction in enumerate(instructions):
        scope = "local" if "LOAD_FAST" in instruction.opname else _SCOPES.get(instruction.opname)
        if scope is None:
            continue
        # Python 3.13 joins two loads into one instruction; lookups apply to the second.
        *others, name = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
        lookups = tuple(_lookups(instructions, position + 1))
        if _is_measured(instructions, position):
            lookups = (LENGTH,)
        site = Site(code, instruction.offset)
        found += [*(Mention(scope, other, (), site) for other in others), Mention(scope, name, lookups, site)]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += [mention for mention in mentions(constant) if mention.scope != "local"]
    return found


def _is_measured(instructions: Sequence[dis.Instruction], position: int) -> bool:
    """Whether the load is that of `len(name)`. In `map(len, name)`, the call has two arguments."""
    before, after = instructions[position - 1], instructions[position + 1]
    loads_len = before.opname == "LOAD_GLOBAL" and before.argval == "len"
    return loads_len and after.opname in ("PRECALL", "CALL") and after.arg == 1


def _lookups(instructions: Sequence[dis.Instruction], position: int) -> Iterator[Lookup]:
    while position + 1 < len(instructions):
        this, following = instructions[position : position + 2]
        subscript = following.opname == "BINARY_SUBSCR" or following.argrepr == "[]"
        if this.argval == "get" and following.opname == "LOAD_CONST":
            yield Lookup(following.argval, is_attribute=False)
            return
        if this.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield Lookup(this.argval, is_attribute=True)
            position += 1
        elif this.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and subscript:
            yield Lookup(this.argval, is_attribute=False)
            position += 2
        else:
            return
