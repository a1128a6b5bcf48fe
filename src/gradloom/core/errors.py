"""Errors of Gradloom's own, and finding the user's line for them."""

import traceback
from pathlib import Path

PACKAGE_DIRECTORY = str(Path(__file__).parent.parent)


class TracingError(TypeError):
    """Python code used a traced tensor in a way that cannot be recorded."""


def user_line() -> str:
    """The innermost line on the stack outside Gradloom, formatted to follow a sentence."""
    for frame in reversed(traceback.extract_stack()):
        if not Path(frame.filename).is_relative_to(PACKAGE_DIRECTORY):
            return f'\n  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
    return ""
