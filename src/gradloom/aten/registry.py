"""The table of rules. A rule is a function of tensors whose parameters are named as its op's arguments."""

import enum
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# These say where a result lies, or what its type shows anyway.
_IMPLIED = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "copy", "implicit"}
    | {"keepdim", "cudnn_enable", "cudnn_enabled", "half_to_float", "sparse_grad"}
)


class Casting(enum.Enum):
    """What a rule's operands are converted to. Its result is always converted to the dtype of PyTorch's."""

    NONE = enum.auto()
    RESULT = enum.auto()  # the dtype in which the result is computed
    COMMON = enum.auto()  # the dtype that PyTorch promotes them to


class OpRule(NamedTuple):
    function: Callable[..., Any]
    parameters: tuple[str, ...]  # after the first, which takes the op's first whatever its name is
    ignored: frozenset[str]
    casting: Casting
    when: Callable[..., Any] | None

    def takes(self, schema: Any, arguments: Mapping[str, Any]) -> bool:
        """Whether all arguments that it has no parameter for are at their defaults, and `when` agrees."""
        for argument in schema.arguments[1:]:
            is_known = argument.name in self.parameters or argument.name in self.ignored
            if not is_known and not _is_default(argument, arguments[argument.name]):
                return False
        return self.when is None or bool(self.when(**arguments))


def _is_default(argument: Any, value: Any) -> bool:
    return value is None or (type(value) in (bool, int, float, str, list) and value == argument.default_value)


# By an op's name, such as "add", or that of one overload, such as "add.Tensor".
rules: dict[str, list[OpRule]] = defaultdict(list)


def rule(
    *names: str,
    casting: Casting = Casting.NONE,
    when: Callable[..., Any] | None = None,
    ignoring: tuple[str, ...] = (),
    also: tuple[str, ...] = (),
) -> Callable[[Function], Function]:
    """`when` gets all of a call's arguments as keywords. A parameter `result` gets the result's type.

    The function is not given the arguments that it is `ignoring`, and takes those in `also` by `**`.
    """

    def register(function: Function) -> Function:
        parameters = tuple(inspect.signature(function).parameters)[1:] + also
        for name in names:
            rules[name].append(OpRule(function, parameters, _IMPLIED.union(ignoring), casting, when))
        return function

    return register


def rule_for(op: Any, arguments: Mapping[str, Any]) -> OpRule | None:
    name = op.__name__ if op.namespace == "aten" else f"{op.namespace}.{op.__name__}"
    known = rules.get(name) or rules.get(name.rpartition(".")[0], [])
    return next((own for own in known if own.takes(op._schema, arguments)), None)
