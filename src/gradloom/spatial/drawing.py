"""A picture of a network."""

import os
from typing import Any

import numpy as np

from gradloom.spatial.network import Network


def draw(network: Network, path: str | os.PathLike[str] | None = None, edges: int = 1500) -> Any:
    """A Matplotlib figure of the cells and the strongest `edges`, in 3-D. It is saved at `path`, if given."""
    try:
        from matplotlib.figure import Figure
        from mpl_toolkits.mplot3d.art3d import Line3DCollection
    except ImportError:
        raise ImportError("draw needs Matplotlib; install it with: pip install 'gradloom[plot]'") from None
    positions, weight = np.asarray(network.positions), network.weight
    figure = Figure(figsize=(7, 7), layout="tight")
    axes: Any = figure.add_subplot(projection="3d")
    inputs, hidden, outputs = np.split(positions, [network.inputs, network.inputs + network.hidden])
    for label, cells, colour, size in (
        ("glia", np.asarray(network.glia), "lightgrey", 3),
        ("hidden", hidden, "dimgrey", 5),
        ("inputs", inputs, "tab:green", 8),
        ("outputs", outputs, "black", 60),
    ):
        axes.scatter(*cells.T, s=size, color=colour, label=label)
    values = np.asarray(weight.values)
    if (shown := np.argsort(-abs(values))[:edges]).size:
        ends = np.stack([positions[np.asarray(end)[shown]] for end in (weight.indices, weight.rows)], 1)
        colours = np.where(values[shown] > 0, "tab:red", "tab:blue")
        axes.add_collection(Line3DCollection(ends, colors=colours, linewidths=0.4, alpha=0.4))
    axes.set(box_aspect=(1, 1, 1), title=f"{weight.nnz:,} edges: the strongest, red if positive")
    axes.set_axis_off()
    axes.legend()
    if path is not None:
        figure.savefig(path)
    return figure
