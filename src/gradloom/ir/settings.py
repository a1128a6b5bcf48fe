"""The settings of a node: what its primitive needs to know besides its operands.

Those here are shared by several primitives, or belong to a `Kind`. Others stand beside their primitive.
"""

from __future__ import annotations

import inspect
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

from gradloom.ir.ranges import Range
from gradloom.ir.types import Shape

if TYPE_CHECKING:
    from gradloom.ir.graph import IRGraph, Node


@dataclass_transform(kw_only_default=True)
class Settings(dict[str, Any]):
    """A record whose fields are the annotations of a subclass. Passes read them as typed attributes.

    It is also the dict of keywords that the primitive's rules get, without the defaults that were left out.
    """

    __slots__ = ()
    _fields: ClassVar[frozenset[str]] = frozenset()
    _required: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls) -> None:
        for name in inspect.get_annotations(cls):
            cls._fields |= {name}
            if name in vars(cls):
                setattr(cls, name, property(operator.methodcaller("get", name, vars(cls)[name])))
            else:
                cls._required |= {name}
                setattr(cls, name, property(operator.itemgetter(name)))

    @classmethod
    def checked(cls, operation: str, keywords: dict[str, Any]) -> Self:
        if not cls._required <= keywords.keys() <= cls._fields:
            raise TypeError(
                f"{operation}: expected the settings {sorted(cls._fields)}, got {sorted(keywords)}"
            )
        return cls(**keywords)

    @classmethod
    def of(cls, node: Node) -> Self:
        """The settings of a node that is known to have these."""
        assert isinstance(node.settings, cls)
        return node.settings


class Shaping(Settings):
    shape: Shape


class Permutation(Settings):
    axes: tuple[int, ...]


class Slicing(Settings):
    ranges: tuple[Range, ...]


class Arrangement(Settings):
    order: tuple[int, ...]  # the axes in memory, slowest first


class AlongAxis(Settings):
    axis: int


class Reduction(Settings):
    axes: tuple[int, ...]
    # The compiler may give the result more or fewer axes of size 1, to save a reshape.
    shape: Shape | None = None


class Nested(Settings):
    """Settings among which are graphs."""


class Control(Nested):
    """A branch or a loop. Its first `carried` results take the place of its first operands."""

    carried: int


class Cond(Control):
    branches: tuple[IRGraph, ...]


class Token:
    """A setting that the compiler may compare with others, but never looks into."""


@dataclass(eq=False)
class Lineage(Token):
    """Marks a loop. Given the same operands, it starts its results with all those of its `parent`."""

    parent: Lineage | None = None


class Loop(Control):
    """After the carries come `sliced` operands, of which each trip gets one item, and then constants."""

    body: IRGraph
    sliced: int
    lineage: Lineage


class Scan(Loop):
    length: int
    reverse: bool


class While(Loop):
    """It runs while its first carry is true."""
