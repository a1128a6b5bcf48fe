"""Each epoch's scores, and their curves."""

import os
from typing import Any

from gradloom.training import plotting


class History(dict[str, list[float]]):
    """Each epoch's mean "loss" and metrics by name, and with validation the same behind "val_"."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A Matplotlib figure of the learning curves, which is also saved if there is a `path`."""
        names = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        with plotting.figure(path, 4.8 * len(names), 3.6) as figure:
            for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
                for key, label in ((name, "training"), (f"val_{name}", "validation")):
                    if scores := self.get(key):
                        axes.plot(
                            range(1, len(scores) + 1),
                            scores,
                            "o-" if len(scores) < 30 else "-",
                            label=label,
                            ms=4,
                        )
                axes.set(xlabel="epoch", title=name)
                axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
                axes.grid(alpha=0.3)
                if axes.lines:
                    axes.legend()
        return figure
