"""A state-space network that knows where its cells are, and so can grow, shrink and be wired again."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gradloom import random
from gradloom.core.module import Reshaping
from gradloom.core.parameter import check_untraced
from gradloom.core.tensor import Tensor
from gradloom.ir import Array
from gradloom.ir.types import as_dtype
from gradloom.nn.sparse import SparseStateSpace, UniversalActivation
from gradloom.ops.creation import asarray
from gradloom.sparse import CSR
from gradloom.spatial import geometry

_OUTPUT_RAYS = 8  # times the usual number, since all that the network knows must reach so few neurons
_REWIRING_ROUNDS = 8
_SOFTPLUS_WEIGHTS = 0.5  # times Xavier's, since its slope at 0 is twice that of the other starts
_LEAST_CELLS_IN_REACH = 64  # with fewer, some inputs would find no way to the outputs


class _Edges(NamedTuple):
    targets: Array
    sources: Array
    values: Array
    former: Array  # each one's number in the weight, or -1 for a new one

    def where(self, chosen: Array) -> _Edges:
        return _Edges(*(column[chosen] for column in self))

    def joined(self, other: _Edges) -> _Edges:
        return _Edges(*map(np.concat, zip(self, other, strict=True)))


class Network(SparseStateSpace):
    """Inputs on a ball's surface, outputs at its centre, and `cells` between: half neurons, half glia.

    Each neuron casts `rays` to find its edges or, with None, tries all pairs. `reach` is the longest edge; by
    default it follows the ball's size, so that a signal can cross it within `steps`. With `inward`, edges
    between hidden neurons point towards the centre. Neurons are numbered inputs first and outputs last.
    With the `init` "softplus", only hidden neurons start so, and the others as the identity.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        cells: int = 2000,
        steps: int = 4,
        *,
        rays: int | None = 32,
        reach: float | None = None,
        inward: bool = False,
        cell_radius: float = geometry.CELL_RADIUS,
        density: float = geometry.DENSITY,
        init: str = "tanh",
        dtype: Any = None,
    ) -> None:
        _check_sizes(inputs, outputs)
        size, dtype = inputs + outputs, as_dtype(float if dtype is None else dtype)
        if steps < 2:
            raise ValueError(f"Network: expected at least 2 steps, to pass a hidden neuron, got {steps}")
        unwired = CSR.from_coo(np.empty(0, dtype), [], [], (size, size))
        super().__init__(unwired, inputs, outputs, steps, _at_ends(init))
        self.rays, self.reach, self.inward, self.init = rays, reach, inward, init
        self.cell_radius, self.density = cell_radius, density
        self.register_buffer("positions", np.zeros((size, 3)))
        self.register_buffer("glia", np.zeros((0, 3)))
        self._add_cells(cells, silent=False)

    @property
    def hidden(self) -> int:
        return int(len(self.bias) - self.inputs - self.outputs)

    @property
    def radius(self) -> float:
        return geometry.ball_radius(self.hidden + len(self.glia), self.density)

    def grow(self, cells: int) -> None:
        """Add cells, after moving the others apart to keep the density, and wire the new neurons.

        Edges from them to the old ones start at zero, so the network computes what it did.
        """
        self._add_cells(cells, silent=True)

    def _add_cells(self, cells: int, silent: bool) -> None:
        if not isinstance(cells, int | np.integer) or cells < 0:
            raise ValueError(f"Network: expected a whole number of cells, zero or more, got {cells}")
        scale = np.cbrt(1 + cells / max(self.hidden + len(self.glia), 1))
        hidden, glia = self._hidden_positions() * scale, np.asarray(self.glia) * scale
        neurons, more = geometry.place(cells, self.cell_radius, self.density, np.concat([hidden, glia]))
        former = np.insert(np.arange(len(self.bias)), self.inputs + self.hidden, np.full(len(neurons), -1))
        hidden, glia = np.concat([hidden, neurons]), np.concat([glia, more])
        self._renumber(former, self.inputs, self.outputs, hidden, glia, silent=silent)

    def resize(self, inputs: int | None = None, outputs: int | None = None) -> None:
        """Add or drop inputs and outputs at their ends, and keep all that the others have learned.

        Edges from new inputs start at zero, so the old outputs compute what they did.
        """
        inputs = self.inputs if inputs is None else inputs
        outputs = self.outputs if outputs is None else outputs
        _check_sizes(inputs, outputs)
        parts = np.split(np.arange(len(self.bias)), [self.inputs, self.inputs + self.hidden])
        former = [
            np.concat([part, np.full(n, -1)])[:n]
            for part, n in zip(parts, (inputs, self.hidden, outputs), strict=True)
        ]
        self._renumber(np.concat(former), inputs, outputs, self._hidden_positions(), np.asarray(self.glia))

    def prune(self, edges: float = 0.0, neurons: float = 0.0, noisy: bool = False) -> None:
        """Remove the weakest fraction of the edges, and of the hidden neurons by their outgoing weights.

        With `noisy`, each strength is first multiplied by a uniform draw. A removed neuron becomes a glial
        cell, and so does any that is left with no edge to another.
        """
        _check_fractions("prune", edges, neurons)
        own = self._edges()
        own = own.where(~_weakest(abs(own.values), edges, noisy))
        is_hidden = np.isin(np.arange(len(self.bias)), np.arange(self.hidden) + self.inputs)
        onward, dead = own.targets != own.sources, np.zeros_like(is_hidden)
        strengths = np.bincount(own.sources, abs(own.values) * onward, len(dead))
        dead[is_hidden] = _weakest(strengths[is_hidden], neurons, noisy)
        while True:
            has_way_on = np.bincount(own.sources, onward & ~dead[own.targets], len(dead)) > 0
            if not (idle := is_hidden & ~dead & ~has_way_on).any():
                break
            dead |= idle
        positions = np.asarray(self.positions)
        glia = np.concat([np.asarray(self.glia), positions[dead]])
        self._renumber(
            np.flatnonzero(~dead), self.inputs, self.outputs, positions[is_hidden & ~dead], glia, own
        )

    def rewire(self, fraction: float = 0.07) -> None:
        """Replace the weakest edges by as many new ones, if there is room, all weaker than the rest."""
        _check_fractions("rewire", fraction)
        own, rng = self._edges(), random.numpy_generator()
        kept = own.where(~_weakest(abs(own.values), fraction, noisy=False))
        limit = abs(kept.values).min(initial=abs(own.values).max(initial=0))
        for _ in range(_REWIRING_ROUNDS):
            if (wanted := len(own.values) - len(kept.values)) > 0:
                new = self._traced(np.ones(len(self.bias), bool), kept)
                new = new.where(rng.permutation(len(new.values))[:wanted])
                kept = kept.joined(new._replace(values=rng.uniform(-limit, limit, len(new.values))))
        self._set_edges(kept)

    def _hidden_positions(self) -> Array:
        check_untraced()
        return np.asarray(self.positions)[self.inputs : self.inputs + self.hidden]

    def _edges(self) -> _Edges:
        check_untraced()
        weight = self.weight
        return _Edges(
            np.asarray(weight.rows, int),
            np.asarray(weight.indices, int),
            np.array(weight.values),
            np.arange(weight.nnz),
        )

    def _set_edges(self, edges: _Edges) -> None:
        edges, size = edges.where(np.lexsort((edges.sources, edges.targets))), len(self.bias)
        matrix = CSR.from_coo(
            edges.values.astype(self.bias.dtype), edges.targets, edges.sources, (size, size)
        )
        self.weight.restructure(matrix, edges.former)

    def _renumber(
        self,
        former: Array,
        inputs: int,
        outputs: int,
        hidden: Array,
        glia: Array,
        edges: _Edges | None = None,
        silent: bool = True,
    ) -> None:
        """`former` has each neuron's old number, or -1 for a new one, which is then wired.

        With `silent`, new edges into old neurons weigh nothing. They have gradients all the same.
        """
        edges, is_new, numbers = edges or self._edges(), former < 0, np.full(len(self.bias), -1)
        numbers[former[~is_new]] = np.flatnonzero(~is_new)
        edges = edges._replace(targets=numbers[edges.targets], sources=numbers[edges.sources])
        edges = edges.where((edges.targets >= 0) & (edges.sources >= 0))
        inits = _at_ends(self.init), self.init
        fresh = [UniversalActivation(1, init, dtype=self.bias.dtype) for init in inits]
        is_hidden = np.repeat([0, 1, 0], [inputs, len(hidden), outputs])
        for name, parameter in self._by_neuron().items():
            start = (
                np.concat([np.asarray(getattr(x, name)) for x in fresh])[is_hidden] if name != "bias" else 0
            )
            parameter.rearrange(np.where(is_new, start, np.asarray(parameter)[former]), former)
        self.inputs, self.outputs = inputs, outputs
        self.glia.rearrange(glia)
        surface = geometry.on_sphere(inputs, self.radius)
        centre = geometry.on_sphere(outputs, self.cell_radius)
        self.positions.rearrange(np.concat([surface, hidden, centre]))
        if is_new.any():
            new = self._traced(is_new, edges)
            if silent:
                new.values[~is_new[new.targets]] = 0
            edges = edges.joined(new)
        self._set_edges(edges)

    def _by_neuron(self) -> dict[str, Any]:
        return {"bias": self.bias, **{name: getattr(self.activation, name) for name in "abcde"}}

    def _traced(self, involved: Array, existing: _Edges) -> _Edges:
        """New edges with an `involved` neuron at one end, and Xavier-uniform weights."""
        points, hidden = np.asarray(self.positions), self._hidden_positions()
        first, size = self.inputs, len(involved)
        usual = max(self.radius * 2.5 / self.steps, geometry.ball_radius(_LEAST_CELLS_IN_REACH, self.density))
        reach = usual if self.reach is None else self.reach
        targets, sources = geometry.wire(hidden, np.asarray(self.glia), reach, self.cell_radius, self.rays)
        depth = np.linalg.norm(hidden, axis=1)
        allowed, loops = (depth[targets] < depth[sources]) | (not self.inward), np.arange(len(hidden))
        inputs, fed = _within_reach(points[:first], hidden, reach, self.rays)
        output_rays = None if self.rays is None else self.rays * _OUTPUT_RAYS
        outputs, read = _within_reach(points[-self.outputs :], hidden, reach, output_rays)
        targets = np.concat([targets[allowed], loops, fed, outputs + len(hidden)]) + first
        sources = np.concat([sources[allowed], loops, inputs - first, read]) + first
        known = np.isin(targets * size + sources, existing.targets * size + existing.sources)
        targets, sources = (
            ends[(involved[targets] | involved[sources]) & ~known] for ends in (targets, sources)
        )
        fan_in, fan_out = (
            np.bincount(np.concat(ends), minlength=size)
            for ends in ((targets, existing.targets), (sources, existing.sources))
        )
        bounds = np.sqrt(6 / (fan_in[targets] + fan_out[sources]))
        if self.init == "softplus":
            bounds *= _SOFTPLUS_WEIGHTS
        return _Edges(
            targets, sources, random.numpy_generator().uniform(-bounds, bounds), np.full(len(targets), -1)
        )

    def _extra_state(self) -> dict[str, Tensor]:
        return {"ends": asarray([self.inputs, self.outputs])}

    def _reshaping(self, state: Mapping[str, Any]) -> Reshaping | None:
        if not state.keys() >= self.state_dict().keys():
            return None
        ends, size = np.asarray(state["ends"]), len(np.atleast_1d(state["bias"]))
        if ends.shape != (2,) or ends.dtype.kind != "i" or ends.min() < 1 or sum(ends.tolist()) > size:
            raise ValueError(
                f"load_state_dict: expected counts of inputs and outputs among {size} neurons, got {ends}"
            )
        weight = {name: state[f"weight.{name}"] for name in ("values", "indices", "indptr", "shape")}
        own = self.weight._reshaping(weight, (size, size)) or Reshaping({}, [])
        shapes = dict.fromkeys(self._by_neuron().values(), (size,)) if size != len(self.bias) else {}
        places = {self.positions: (size, 3), self.glia: (*np.shape(state["glia"])[:1], 3)}
        counts = [(self, "inputs", int(ends[0])), (self, "outputs", int(ends[1]))]
        return Reshaping({**own.shapes, **shapes, **places}, [*own.attributes, *counts], covers_members=True)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, hidden={self.hidden}, glia={len(self.glia)}"


def _at_ends(init: str) -> str:
    """The start of inputs and outputs. An output that started as softplus could hardly fall below zero."""
    return "identity" if init == "softplus" else init


def _within_reach(points: Array, hidden: Array, reach: float, rays: int | None) -> tuple[Array, Array]:
    """Pairs of a point and a hidden neuron. Nothing hides one from the other."""
    if rays is not None:
        return geometry.cast_rays(points, hidden, reach, rays)
    pairs = geometry.tree_of(points).sparse_distance_matrix(
        geometry.tree_of(hidden), reach, output_type="ndarray"
    )
    return pairs["i"], pairs["j"]


def _weakest(strengths: Array, fraction: float, noisy: bool) -> Array:
    strengths = strengths * random.numpy_generator().random(len(strengths)) if noisy else strengths
    chosen = np.zeros(len(strengths), bool)
    chosen[np.argsort(strengths, stable=True)[: round(fraction * len(strengths))]] = True
    return chosen


def _check_sizes(inputs: int, outputs: int) -> None:
    if min(operator.index(inputs), operator.index(outputs)) < 1:
        raise ValueError(f"Network: expected at least one input and one output, got {inputs} and {outputs}")


def _check_fractions(name: str, *fractions: float) -> None:
    if not all(0 <= fraction <= 1 for fraction in fractions):
        raise ValueError(f"{name}: expected fractions from 0 to 1, got {' and '.join(map(str, fractions))}")
