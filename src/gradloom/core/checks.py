"""Checks of options and of loaded values, which raise the same error eagerly and when compiled."""

from typing import Any

from gradloom.core.dispatch import bind
from gradloom.core.tensor import Tensor
from gradloom.core.tracing import state
from gradloom.ir.primitive import registry


def _is_traced(holds: Any) -> bool:
    return isinstance(holds, Tensor) and state.trace is not None


def _is_true(holds: Any) -> bool:
    return holds if isinstance(holds, bool) else bool(holds.all())


def require(holds: Any, message: str) -> None:
    """Raise ValueError unless `holds`. Compiled code checks a tensor as it runs, so it serves every value."""
    if _is_traced(holds):
        template = message.replace("{", "{{").replace("}", "}}")
        bind(registry["check_range"], (~holds).sum(), low=0, high=1, message=template, error=ValueError)
    elif not _is_true(holds):
        raise ValueError(message)


def check_option(name: str, expected: str, holds: Any, *values: Any) -> None:
    """`holds` compares `values`, which are numbers or, under `jit`, may be known only at run time."""
    if _is_traced(holds):
        require(holds, f"{name}: expected {expected}, got another value")
    elif not _is_true(holds):
        raise ValueError(f"{name}: expected {expected}, got {' and '.join(map(str, values))}")


def check_probability(name: str, what: str, p: Any) -> None:
    check_option(name, f"{what} from 0 to 1", (p >= 0) & (p <= 1), p)


def check_not_negative(name: str, what: str, value: Any) -> None:
    check_option(name, f"{what} of zero or more", value >= 0, value)


def check_positive(name: str, what: str, value: Any) -> None:
    check_option(name, f"{what} above zero", value > 0, value)


def check_flag(name: str, what: str, flag: Any) -> None:
    """Any text would count as true, "False" too."""
    if isinstance(flag, str):
        raise TypeError(f"{name}: expected {what} as True or False, got the text {flag!r}")
