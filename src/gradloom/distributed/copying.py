"""A deep copy in which functions that named the model name its copy. `copy.deepcopy` shares functions."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from gradloom.core.module import Module
from gradloom.core.parameter import Buffer
from gradloom.distributed.references import held_by, named_globals, reached
from gradloom.optim import Optimizer
from gradloom.optim.groups import Group
from gradloom.transforms.jit.names import mentions
from gradloom.transforms.jit.watcher import is_followed

T = TypeVar("T")


def copied(root: T) -> T:
    """Of what only functions refer to, it copies what leads back to the model, and shares the rest."""
    owned = reached([root], _held_outside_functions)
    graph = reached([root], held_by)
    leading = _leading_to_model(graph, owned)
    memo = {key: thing for key, (thing, _) in graph.items() if key not in owned and key not in leading}

    # They may refer to each other, so all are made before any is filled.
    rebound = [thing for key, (thing, _) in graph.items() if key in leading]
    cells = [thing for thing in rebound if isinstance(thing, CellType)]
    functions = [thing for thing in rebound if isinstance(thing, FunctionType)]
    memo.update({id(cell): CellType() for cell in cells})
    memo.update({id(function): _unfilled(function, leading, memo) for function in functions})
    for method in rebound:
        if isinstance(method, MethodType) and id(method.__func__) in leading:
            memo[id(method)] = MethodType(*copy.deepcopy((method.__func__, method.__self__), memo))

    made = copy.deepcopy(root, memo)
    for cell in cells:
        memo[id(cell)].cell_contents = copy.deepcopy(cell.cell_contents, memo)
    for function in functions:
        _fill(memo[id(function)], function, leading, memo)
    return made


def warn_of_fixed_names(root: Any) -> None:
    """Classes and Python modules are not copied, so what they hold goes on naming the original."""
    graph = reached([root], lambda thing: [*held_by(thing), *dict(_fixed_names(thing)).values()])
    holding = {key: (thing, held_by(thing)) for key, (thing, _) in graph.items()}
    leading = _leading_to_model(holding, reached([root], _held_outside_functions))
    names = {name for thing, _ in graph.values() for name, x in _fixed_names(thing) if id(x) in leading}
    if names:
        warnings.warn(
            f"ParameterServer: workers have copies of the model, but {', '.join(sorted(names))} will go on "
            "naming the original, and give it no gradient; use self, or the model that is passed in",
            stacklevel=2,
        )


def _fixed_names(thing: Any) -> Iterator[tuple[str, Any]]:
    for kind in (thing if isinstance(thing, type) else type(thing)).__mro__:
        if is_followed(kind):
            for name, value in vars(kind).items():
                yield f"{kind.__name__}.{name}", value
    if isinstance(thing, FunctionType):
        named = named_globals(thing)
        for mention in mentions(thing.__code__):
            module = named.get(mention.name)
            if isinstance(module, ModuleType) and mention.lookups and is_followed(module):
                name = mention.lookups[0].key
                yield f"{mention.name}.{name}", vars(module).get(name)


def _held_outside_functions(thing: Any) -> list[Any]:
    return [] if isinstance(thing, FunctionType) else held_by(thing)


def _leading_to_model(
    graph: dict[int, tuple[Any, list[Any]]], owned: dict[int, tuple[Any, list[Any]]]
) -> set[int]:
    holders = defaultdict[int, list[Any]](list)
    for thing, held in graph.values():
        for item in held:
            holders[id(item)].append(thing)
    model = [thing for thing, _ in owned.values() if isinstance(thing, Module | Buffer | Optimizer | Group)]
    return set(reached(model, lambda thing: holders[id(thing)]))


def _unfilled(function: FunctionType, leading: set[int], memo: dict[int, Any]) -> FunctionType:
    scope = function.__globals__
    if any(id(value) in leading for value in named_globals(function).values()):
        scope = dict(scope)
    cells = tuple(memo[id(cell)] for cell in function.__closure__ or ())
    made = FunctionType(function.__code__, scope, function.__name__, closure=cells)
    made.__qualname__ = function.__qualname__
    return made


def _fill(made: FunctionType, function: FunctionType, leading: set[int], memo: dict[int, Any]) -> None:
    made.__defaults__ = copy.deepcopy(function.__defaults__, memo)
    made.__kwdefaults__ = copy.deepcopy(function.__kwdefaults__, memo)
    for name, value in named_globals(function).items():
        if id(value) in leading:
            made.__globals__[name] = copy.deepcopy(value, memo)
    for name, value in vars(function).items():  # through `__wrapped__`, a module's members are found
        setattr(made, name, memo.get(id(value), value))
