"""What a run asks of the processes that take each of its steps together."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from gradloom.data.batching import Batches
from gradloom.training.callbacks import Run
from gradloom.training.scoring import Means

T = TypeVar("T")

# Trains on a batch, counts its scores into the means, and gives them. An empty batch has none.
Step: TypeAlias = Callable[[Any, Means], dict[str, float] | None]


class Team:
    """This one is a process alone. In a larger one, all call these methods in the same order."""

    is_first = True  # the first alone prints and writes
    interrupted = False

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A block in which an error of one is an error of all."""
        return contextlib.nullcontext()

    def interrupt(self) -> None:
        """Hear Ctrl-C. All must become `interrupted` at the same step."""
        self.interrupted = True

    def from_first(self, value: T) -> T:
        return value

    def share(self, batches: Batches) -> Batches:
        """This process's part of each step's examples."""
        return batches

    def total(self, means: Means) -> Means:
        """The scores on all shares."""
        return means

    def agree(self, run: Run) -> None:
        """Settle whether to stop."""

    def align(self, run: Run) -> None:
        """The same, and give all the first's model and optimiser."""

    def arrangement(self) -> dict[str, Any]:
        """The settings that a place in the data depends on."""
        return {}

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint must keep of the others."""
        return {}

    def own_state(self, checkpoint: Mapping[str, Any]) -> Mapping[str, Any]:
        """A checkpoint's contents, as this process's learner is to load them."""
        return checkpoint
