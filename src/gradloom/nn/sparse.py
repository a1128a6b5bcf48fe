"""Layers with sparse weights, and state-space networks after RayBNN (Yuen and colleagues, 2024)."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom import random
from gradloom.core.convert import promote
from gradloom.core.dispatch import bind, constant
from gradloom.core.frames import per_frame
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Array
from gradloom.ir.types import check_fits
from gradloom.nn.reachability import Subnetwork, step_sets
from gradloom.ops.arguments import as_axis, as_shape, integers
from gradloom.ops.creation import device_for, full, zeros
from gradloom.ops.elementary import log1p_exp
from gradloom.ops.elementwise import where
from gradloom.ops.gather import take_p
from gradloom.ops.manipulation import concat
from gradloom.ops.sparse import product
from gradloom.sparse import CSR, SparseParameter
from gradloom.transforms.control import scan

_TANH_SLOPE = 2.12616013
_STARTS = {
    "identity": (1, 0, 0, -1, 0),
    "tanh": (_TANH_SLOPE, 1 / _TANH_SLOPE, 0, _TANH_SLOPE, -1),
    "softplus": (4, 0, 0, 0, 0),  # steep, so that it bends within the range of small sums
}


class SparseLinear(Module):
    """`Linear` with a sparse weight: a given one, or one in which each output has random inputs."""

    def __init__(
        self,
        in_features: int | CSR,
        out_features: int | None = None,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
        *,
        density: float = 0.1,
    ) -> None:
        if isinstance(in_features, CSR) != (out_features is None) or not 0 < density <= 1:
            raise ValueError(
                "SparseLinear: expected a gl.sparse.csr of shape (outputs, inputs), or else both sizes and a "
                f"density above 0 and up to 1, got {type(in_features).__name__}, {out_features} and {density}"
            )
        given = (
            in_features
            if isinstance(in_features, CSR)
            else _random_weight((out_features, in_features), density, dtype)
        )
        self.weight = SparseParameter(given)
        self.out_features, self.in_features = given.shape
        bound = (given.nnz / self.out_features) ** -0.5 if given.nnz else 0.0
        self.bias = Parameter(random.uniform(self.out_features, -bound, bound, given.dtype)) if bias else None
        self._start_on(device)

    def forward(self, input: TensorLike) -> Tensor:
        return per_frame(self._apply)(input)

    def _apply(self, input: TensorLike) -> Tensor:
        (x,) = promote(input)
        if x.shape[-1:] != (self.in_features,):
            raise ValueError(
                f"SparseLinear: expected an input whose last size is {self.in_features}, got shape {x.shape}"
            )
        y = (self.weight @ x.reshape(-1, self.in_features).T).T.reshape((*x.shape[:-1], self.out_features))
        return y.copy() if self.bias is None else y + self.bias


def _random_weight(sizes: Any, density: float, dtype: Any) -> CSR:
    outputs, inputs = as_shape("SparseLinear", sizes)
    count = min(inputs, max(1, round(density * inputs)))
    check_fits(64 * count * outputs, "SparseLinear")
    rng = random.numpy_generator()
    columns = np.array([np.sort(rng.choice(inputs, count, replace=False)) for _ in range(outputs)], int)
    bound = max(count, 1) ** -0.5
    values = random.uniform(count * outputs, -bound, bound, dtype)
    return CSR(values, columns.ravel(), np.arange(outputs + 1) * count, (outputs, inputs))


class UniversalActivation(Module):
    """softplus(a(z + b) - |c|z²) - softplus(d(z - b)) + e, with five parameters for each neuron.

    It starts as the "identity", close to "tanh", or as "softplus", which is softplus(4z) - ln 2. The slope of
    |c| at 0 is +1, so that c can leave zero.
    """

    def __init__(
        self, num_features: int, init: str = "identity", device: str | None = None, dtype: Any = None
    ) -> None:
        if init not in _STARTS:
            raise ValueError(f"UniversalActivation: expected init among {list(_STARTS)}, got {init!r}")
        self.a, self.b, self.c, self.d, self.e = (
            Parameter(full(num_features, float(start), dtype, device=device)) for start in _STARTS[init]
        )

    def forward(self, input: TensorLike, axis: int = -1) -> Tensor:
        """The neurons lie along `axis`."""
        return per_frame(self._apply)(input, axis)

    def _apply(self, input: TensorLike, axis: int) -> Tensor:
        z = promote(input, self.a)[0]
        axis = as_axis("UniversalActivation", axis, z.ndim)
        if z.shape[axis] != len(self.a):
            raise ValueError(
                f"UniversalActivation: expected {len(self.a)} neurons along axis {axis}, got shape {z.shape}"
            )
        return _activated(
            z, *(x.reshape(x.shape[0], *[1] * (z.ndim - 1 - axis)) for x in self._coefficients())
        )

    def _coefficients(self) -> tuple[Tensor, ...]:
        return self.a, self.b, where(self.c < 0, -self.c, self.c), self.d, self.e


def _activated(z: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, e: Tensor) -> Tensor:
    return log1p_exp(a * (z + b) - c * z * z) - log1p_exp(d * (z - b)) + e


class SparseStateSpace(Module):
    """Neurons that all update together. `weight[i, j]` weighs the edge from j to i, and cycles are allowed.

    At each step the first `inputs` neurons take a frame, and every neuron becomes activation(weight @ state +
    bias). A prediction is read after `steps` steps, from the last `outputs` neurons or a list of them.
    """

    def __init__(
        self, weight: CSR, inputs: int, outputs: int | Sequence[int], steps: int, init: str = "identity"
    ) -> None:
        if not isinstance(weight, CSR):
            raise TypeError(
                f"SparseStateSpace: expected a CSR, got {type(weight).__name__}; use gl.sparse.csr"
            )
        neurons, listed = weight.shape[0], np.ndim(outputs) > 0
        self.inputs, self.steps = operator.index(inputs), operator.index(steps)
        chosen = integers(outputs)
        self.outputs: Any = chosen if listed else chosen[0]
        fits = all(0 <= n < neurons for n in chosen) if listed else 1 <= chosen[0] <= neurons
        if weight.shape[1] != neurons or not 1 <= self.inputs <= neurons or not fits or self.steps < 1:
            raise ValueError(
                "SparseStateSpace: expected a square weight, inputs and outputs among its neurons, and a "
                f"step or more, got shape {weight.shape}, {inputs} inputs, {outputs} outputs, {steps} steps"
            )
        self.weight = SparseParameter(weight)
        self.bias = Parameter(zeros(neurons, weight.dtype, device=device_for(weight.values)))
        self.activation = UniversalActivation(neurons, init, dtype=weight.dtype)

    def forward(self, input: TensorLike, states: bool = False) -> Any:
        """(batch, inputs), which is repeated, to (batch, outputs); or (time, batch, inputs) to the like.

        With `states`, it also gives every neuron before and after its activation, as (step, batch, neurons).
        """
        x = promote(input, self.bias)[0]
        if x.ndim not in (2, 3) or x.shape[-1] != self.inputs:
            raise ValueError(
                f"SparseStateSpace: expected (batch, {self.inputs}) or (time, batch, {self.inputs}), "
                f"got shape {x.shape}; flatten each example"
            )
        frames, repeated = x.mT, x.ndim == 2  # with the batch last, a neuron's values lie together
        # Another activation would not know which neurons it was given.
        prunes = not states and type(self.activation) is UniversalActivation
        outputs = self._output_neurons()
        sets = step_sets(self.weight.pattern, self.inputs, outputs, self.steps, repeated) if prunes else None
        looped, last = sets or (None, ())
        state, readings, kept = zeros((0, x.shape[-2]), x.dtype), [], ()
        if looped is not None or sets is None:
            state, (read, kept) = self._loop(looped, frames, self.steps - len(last), states)
            readings.append(read)
        for part in last:
            state = self._updater(part)(concat([frames, state]) if repeated else state)[1]
            if not repeated:
                readings.append(self._read(state, part)[None])
        if repeated:
            output = self._read(state, last[-1] if last else None)
        else:
            output = concat(readings)[self.steps - 1 :]
        results = [part.mT.copy() for part in (output, *kept)]
        return tuple(results) if states else results[0]

    def _loop(self, part: Subnetwork | None, frames: Tensor, steps: int, states: bool) -> tuple[Tensor, Any]:
        """Run a part, or the whole. A sequence's `steps` count from its last frame."""
        repeated, update = frames.ndim == 2, self._updater(part)

        def step(state: Tensor, frame: Tensor | None) -> tuple[Tensor, Any]:
            state[: self.inputs] = frames if frame is None else frame
            before, after = update(state)
            return after, (None if repeated else self._read(after, part), (before, after) if states else ())

        start = zeros((len(self.bias if part is None else part.neurons), frames.shape[-1]), frames.dtype)
        if repeated:
            return scan(step, start, length=steps)
        return scan(step, start, concat([frames, zeros((steps - 1, *frames.shape[1:]), frames.dtype)]))

    def _updater(self, part: Subnetwork | None) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """From what a step reads to its neurons before and after their activation."""

        def update_all(state: Tensor) -> tuple[Tensor, Tensor]:
            before = self.weight @ state + self.bias[:, None]
            return before, self.activation(before, axis=0)

        if part is None:
            return update_all
        values = _rows(self.weight.values, part.entries)
        bias, *own = (_rows(x, part.neurons)[:, None] for x in (self.bias, *self.activation._coefficients()))

        def update(state: Tensor) -> tuple[Tensor, Tensor]:
            weights, state = promote(values, state)
            before = product(weights, part.pattern, state) + bias
            return before, _activated(before, *own)

        return update

    def _output_neurons(self) -> Sequence[int]:
        if isinstance(self.outputs, int):
            return range(len(self.bias) - self.outputs, len(self.bias))
        return tuple(self.outputs)

    def _read(self, state: Tensor, part: Subnetwork | None) -> Tensor:
        if isinstance(self.outputs, int):
            return state[-self.outputs :]  # they are last in any part too
        return _rows(state, np.array(self.outputs, int) if part is None else part.outputs)

    def extra_repr(self) -> str:
        return f"inputs={self.inputs}, outputs={self.outputs}, steps={self.steps}"


def _rows(x: Tensor, places: Array) -> Tensor:
    return bind(take_p, x, constant(places))
