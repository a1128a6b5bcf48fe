"""Objects whose attributes are settings of compiled code."""

from typing import Any, ClassVar

from gradloom.core.tracing import state


class Clock:
    """Moves on whenever a watched object is assigned to. While it stands still, `jit` skips their guards."""

    now = object()

    def tick(self) -> None:
        self.now = object()


clock = Clock()


class Watched:
    """A module, an optimiser or a parameter group. A trace hears of each attribute that it reads or sets."""

    # Attributes that tracing itself fills in, and that nothing else rebinds.
    _unguarded: ClassVar[frozenset[str]] = frozenset()

    def __getattribute__(self, name: str) -> Any:
        if state.trace is not None:
            state.trace.notice(self, name, assigned=False)
        return object.__getattribute__(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if state.trace is not None:
            state.trace.notice(self, name, assigned=True)
        object.__setattr__(self, name, value)
        clock.tick()

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        clock.tick()
