"""RNN, GRU and LSTM, as loops over `scan`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradloom import nn
from gradloom.core.tensor import Tensor
from gradloom.onnx.operators import elementwise
from gradloom.onnx.operators.registry import chosen, operator
from gradloom.ops.creation import iota, zeros
from gradloom.ops.elementary import log1p_exp, sigmoid, tanh
from gradloom.ops.elementwise import where
from gradloom.ops.manipulation import moveaxis, split, stack
from gradloom.transforms.control import scan

Activation: TypeAlias = Callable[[Tensor], Tensor]
# (direction, activations, what the input gives the gates, the hidden weight and bias, *state) -> the next one
Cell: TypeAlias = Callable[..., list[Tensor]]


def _affine(x: Tensor, alpha: float = 1, beta: float = 0) -> Tensor:
    return alpha * x + beta


def _scaled_tanh(x: Tensor, alpha: float = 1, beta: float = 1) -> Tensor:
    return alpha * tanh(beta * x)


# Each with the settings that it takes from the node's lists of alphas and betas.
_ACTIVATIONS: dict[str, tuple[Any, Sequence[str]]] = {
    "relu": (nn.relu, ()),
    "tanh": (tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softplus": (log1p_exp, ()),
    "softsign": (elementwise.softsign, ()),
    "elu": (elementwise.elu, ("alpha",)),
    "leakyrelu": (elementwise.leaky_relu, ("alpha",)),
    "thresholdedrelu": (elementwise.thresholded_relu, ("alpha",)),
    "hardsigmoid": (elementwise.hard_sigmoid, ("alpha", "beta")),
    "affine": (_affine, ("alpha", "beta")),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
}


def _activations(names: Sequence[str], **lists: Sequence[float]) -> list[Activation]:
    remaining = {key: list(numbers) for key, numbers in lists.items()}
    found = [chosen("an activation", name.lower(), _ACTIVATIONS) for name in names]
    return [
        functools.partial(function, **{key: remaining[key].pop(0) for key in keys if remaining[key]})
        for function, keys in found
    ]


def _run(
    cell: Cell,
    usual: Sequence[str],
    x: Tensor,
    weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> tuple[Tensor, ...]:
    ways = chosen(
        "a direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    )
    functions = _activations(
        activations or [*usual] * len(ways), alpha=activation_alpha, beta=activation_beta
    )
    x, size = moveaxis(x, layout, 0), hidden_weight.shape[-1]
    if x.ndim != 3 or len(weight) != len(ways) or hidden_size not in (0, size):
        raise ValueError(
            f"expected a 3-d input, and weights for {len(ways)} direction(s) of {hidden_size or size} units, "
            f"got the shapes {x.shape}, {weight.shape} and {hidden_weight.shape}"
        )
    bias = zeros((len(ways), 2 * weight.shape[1]), x.dtype) if bias is None else bias
    starts = [
        zeros((len(ways), x.shape[1], size), x.dtype) if s is None else moveaxis(s, layout, 0)
        for s in initial
    ]

    def step(side: int, state: list[Tensor], frame: tuple[Tensor, Tensor]) -> tuple[list[Tensor], Tensor]:
        own = functions[side * len(usual) : (side + 1) * len(usual)]
        following = cell(side, own, frame[0], hidden_weight[side], split(bias[side], 2)[1], *state)
        if lengths is None:
            return following, following[0]
        real = (frame[1] < lengths)[:, None]
        return [where(real, *pair) for pair in zip(following, state, strict=True)], where(
            real, following[0], 0
        )

    finals, outputs = [], []
    for side, backwards in enumerate(ways):
        frames = x @ weight[side].T + split(bias[side], 2)[0], iota(x.shape[0])
        final, output = scan(
            functools.partial(step, side), [s[side] for s in starts], frames, reverse=backwards
        )
        finals.append(final)
        outputs.append(output)
    return moveaxis(stack(outputs, 1), 2, 0 if layout else 2), *(
        stack(parts, layout) for parts in zip(*finals, strict=True)
    )


def _bounded(x: Tensor, clip: float | None) -> Tensor:
    return x if clip is None else x.clip(-clip, clip)


@operator("RNN")
def elman(
    x: Tensor,
    weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    clip: float | None = None,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def cell(
        side: int, f: list[Activation], given: Tensor, weight: Tensor, bias: Tensor, h: Tensor
    ) -> list[Tensor]:
        return [f[0](_bounded(given + h @ weight.T + bias, clip))]

    return _run(cell, ["tanh"], x, weight, hidden_weight, bias, lengths, [hidden], **settings)


@operator("GRU")
def gated(
    x: Tensor,
    weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def cell(
        side: int, f: list[Activation], given: Tensor, weight: Tensor, bias: Tensor, h: Tensor
    ) -> list[Tensor]:
        gates = 2 * h.shape[-1]
        early = slice(None if linear_before_reset else gates)
        own = h @ weight[early].T + bias[early]
        keep, reset = split(f[0](_bounded(given[:, :gates] + own[:, :gates], clip)), 2, -1)
        late = (
            reset * own[:, gates:] if linear_before_reset else (reset * h) @ weight[gates:].T + bias[gates:]
        )
        candidate = f[1](_bounded(given[:, gates:] + late, clip))
        return [candidate + keep * (h - candidate)]

    return _run(cell, ["sigmoid", "tanh"], x, weight, hidden_weight, bias, lengths, [hidden], **settings)


@operator("LSTM")
def long_short_term(
    x: Tensor,
    weight: Tensor,
    hidden_weight: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    **settings: Any,
) -> tuple[Tensor, ...]:
    def cell(
        side: int, f: list[Activation], given: Tensor, weight: Tensor, bias: Tensor, h: Tensor, c: Tensor
    ) -> list[Tensor]:
        sums = split(given + (h @ weight.T + bias), 4, -1)

        def gate(place: int, seen: Tensor) -> Tensor:
            total = (
                sums[place] if peepholes is None else sums[place] + split(peepholes[side], 3)[place] * seen
            )
            return f[0](_bounded(total, clip))

        admit = gate(0, c)
        c = (1 - admit if input_forget else gate(2, c)) * c + admit * f[1](_bounded(sums[3], clip))
        return [gate(1, c) * f[2](c), c]

    usual = ["sigmoid", "tanh", "tanh"]
    return _run(cell, usual, x, weight, hidden_weight, bias, lengths, [hidden, memory], **settings)
