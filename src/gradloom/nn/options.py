"""PyTorch's options that Gradloom lacks. Each is accepted at its default, and otherwise refused by name."""

from typing import Any


def refuse_options(name: str, remedy: str, default: bool | None = None, /, **given: Any) -> None:
    for option, value in given.items():
        is_default = value is None if default is None else bool(value) == default
        if not is_default:
            raise TypeError(f"{name}: {option} is not supported, so leave it at {default}; {remedy}")


def refuse_old_reduction(name: str, size_average: Any, reduce: Any) -> None:
    remedy = "pass reduction='mean', 'sum' or 'none', by keyword"
    refuse_options(name, remedy, size_average=size_average, reduce=reduce)
