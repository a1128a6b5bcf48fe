"""Saying which extra to install, where an optional package is missing."""

from importlib.util import find_spec


def require(package: str, extra: str, purpose: str) -> None:
    if find_spec(package) is None:
        raise ModuleNotFoundError(
            f"{purpose} needs the {package} package; install it with: pip install 'gradloom[{extra}]'",
            name=package,
        )
