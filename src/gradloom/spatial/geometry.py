"""Placing cells in a ball, and tracing the segments between them. Positions are arrays of (cells, 3)."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gradloom import random
from gradloom.backends.cpu import get_num_threads
from gradloom.ir import Array
from gradloom.ir.types import check_fits

CELL_RADIUS, DENSITY = 0.1, 0.28  # the density counts cells in a unit of volume
_LEAST_DISTANCE = 2.1  # in cell radii
_PIECES_AT_ONCE = 2**17


def tree_of(points: Array) -> Any:
    from scipy.spatial import KDTree

    return KDTree(points, balanced_tree=False)


def ball_radius(cells: int, density: float) -> float:
    return math.cbrt(cells / density / (4 / 3 * math.pi))


def scattered(count: int, radius: float, rng: np.random.Generator) -> Array:
    directions = rng.normal(size=(count, 3))
    lengths = radius * np.cbrt(rng.random((count, 1)))
    return np.asarray(directions / np.linalg.norm(directions, axis=1, keepdims=True) * lengths)


def on_sphere(count: int, radius: float) -> Array:
    """A golden-angle spiral, which gives each point an equal area."""
    heights, angles = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * math.pi * (3 - math.sqrt(5))
    widths = np.sqrt(1 - heights**2)
    return np.asarray(radius * np.stack([widths * np.cos(angles), widths * np.sin(angles), heights], 1))


def place(
    cells: int, cell_radius: float = CELL_RADIUS, density: float = DENSITY, among: Any = ()
) -> tuple[Array, Array]:
    """Neurons and as many glia, scattered in a ball with room for them and the cells already `among` them.

    Both of a pair that nearly touch are dropped, so slightly fewer than `cells` come back.
    """
    others = _positions("among", among)
    if (
        cells < 0
        or not (0 <= cell_radius < math.inf and 0 < density < math.inf)
        or density * cell_radius**3 > 0.1
    ):
        raise ValueError(
            "place: expected a count and a radius of zero or more, and a density that lets cells lie apart, "
            f"got {cells}, {cell_radius} and {density}"
        )
    check_fits(200 * cells, "place")
    points = scattered(cells, ball_radius(cells + len(others), density), random.numpy_generator())
    touching = tree_of(np.concat([points, others])).query_pairs(
        _LEAST_DISTANCE * cell_radius, output_type="ndarray"
    )
    points = points[~np.isin(np.arange(cells), touching)]
    return points[: -(-len(points) // 2)], points[-(-len(points) // 2) :]


def _positions(what: str, given: Any) -> Array:
    points = np.asarray(given, float)
    if points.size and (points.ndim != 2 or points.shape[1] != 3 or not np.isfinite(points).all()):
        raise ValueError(f"expected {what} as finite positions of shape (cells, 3), got shape {points.shape}")
    return points.reshape(-1, 3)


def wire(
    neurons: Any, glia: Any, reach: float, cell_radius: float = CELL_RADIUS, rays: int | None = None
) -> tuple[Array, Array]:
    """The targets and sources of edges between neurons within `reach`, whose segment touches no other cell.

    It tries all pairs or, given `rays`, that many random sources for each neuron.
    """
    neurons, glia = _positions("neurons", neurons), _positions("glia", glia)
    if not (reach >= 0 and 0 <= cell_radius < math.inf):
        raise ValueError(
            f"wire: expected a reach and a cell radius of zero or more, got {reach} and {cell_radius}"
        )
    cells = np.concat([neurons, glia])
    if rays is not None:
        targets, sources = cast_rays(neurons, neurons, reach, rays)
        seen = (targets != sources) & visible(cells, targets, sources, cell_radius)
        return targets[seen], sources[seen]
    tree = tree_of(neurons)
    sample = neurons[:: max(1, len(neurons) // 100)]
    pairs = (
        tree.query_ball_point(sample, reach, return_length=True).sum() * len(neurons) // max(len(sample), 1)
    )
    check_fits(64 * int(pairs), f"trying all pairs within a reach of {reach:g}")
    first, second = tree.query_pairs(reach, output_type="ndarray").T
    seen = visible(cells, first, second, cell_radius)
    return np.concat([first[seen], second[seen]]), np.concat([second[seen], first[seen]])


def cast_rays(origins: Array, neurons: Array, reach: float, rays: int) -> tuple[Array, Array]:
    """Distinct pairs of an origin and a neuron within reach: the nearest to where a random ray ends."""
    if rays < 0:
        raise ValueError(f"expected zero or more rays, got {rays}")
    check_fits(200 * rays * len(origins), f"casting {rays} rays from each neuron")
    if not len(neurons):
        return np.empty(0, int), np.empty(0, int)
    rng, edge = random.numpy_generator(), np.linalg.norm(neurons, axis=1).max()
    starts = np.repeat(np.arange(len(origins)), rays)
    ends, outside = origins[starts], np.arange(len(starts))
    for _ in range(8):  # rays that leave the ball would all hit its outermost neurons, so they are cast again
        ends[outside] = origins[starts[outside]] + scattered(len(outside), min(reach, 2 * edge), rng)
        outside = outside[np.linalg.norm(ends[outside], axis=1) > edge]
    hits = tree_of(neurons).query(ends, workers=get_num_threads())[1]
    near = np.linalg.norm(origins[starts] - neurons[hits], axis=1) <= reach
    return np.divmod(np.unique(starts[near] * len(neurons) + hits[near]), len(neurons))


def visible(cells: Array, first: Array, second: Array, cell_radius: float) -> Array:
    """Whether each segment between two cells touches no third.

    Segments are cut into pieces about as long as cells are apart, so that a ball round a piece holds few.
    """
    clear = np.ones(len(first), bool)
    if not len(first):
        return clear
    tree, spans = tree_of(cells), cells[second] - cells[first]
    longest = max(1.5 * float(np.ptp(cells, axis=0).max()) / math.cbrt(2 * len(cells)), 2 * cell_radius, 1e-9)
    counts = (np.linalg.norm(spans, axis=1) / longest).astype(int) + 1
    step = max(1, _PIECES_AT_ONCE // int(counts.mean() + 1))

    def trace(start: int) -> None:
        own = counts[start : start + step]
        segments = np.repeat(np.arange(start, start + len(own)), own)
        shares = (np.arange(len(segments)) - np.repeat(np.cumsum(own) - own, own) + 0.5) / counts[segments]
        middles = tree_of(cells[first[segments]] + shares[:, None] * spans[segments])
        near = middles.sparse_distance_matrix(
            tree, 1.001 * (longest / 2 + cell_radius), output_type="ndarray"
        )
        segment, cell = segments[near["i"]], near["j"]
        third = (cell != first[segment]) & (cell != second[segment])
        segment, offsets = segment[third], cells[cell[third]] - cells[first[segment[third]]]
        span = spans[segment]
        along = (np.vecdot(offsets, span) / np.maximum(np.vecdot(span, span), 1e-300)).clip(0, 1)
        gaps = offsets - along[:, None] * span
        clear[segment[np.vecdot(gaps, gaps) <= cell_radius**2]] = False

    with ThreadPoolExecutor(get_num_threads()) as pool:  # SciPy and NumPy release the GIL
        list(pool.map(trace, range(0, len(first), step)))
    return clear
