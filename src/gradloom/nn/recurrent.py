"""Recurrent layers and their cells, with PyTorch's parameters. They are ordinary code on `scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from gradloom import random
from gradloom.core.checks import check_flag, check_probability
from gradloom.core.convert import as_tensor, promote
from gradloom.core.module import Module
from gradloom.core.parameter import Parameter
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import Shape
from gradloom.nn.activations import relu
from gradloom.nn.dense import linear
from gradloom.nn.dropouts import dropout
from gradloom.ops.creation import zeros
from gradloom.ops.elementary import sigmoid, tanh
from gradloom.ops.manipulation import concat, split, stack
from gradloom.sequence import Packed, recur
from gradloom.transforms.control import scan

# The hidden state and, in an LSTM, the cell state.
State: TypeAlias = tuple[Tensor, ...]
# (what the input gives the gates, what the hidden state gives them, the state) -> the next state
Update: TypeAlias = Callable[[Tensor, Tensor, State], State]


def gru_update(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    (input_reset, input_keep, input_new), (reset, keep, new) = (
        split(from_input, 3, -1),
        split(from_hidden, 3, -1),
    )
    candidate = tanh(input_new + sigmoid(input_reset + reset) * new)
    return (candidate + sigmoid(input_keep + keep) * (state[0] - candidate),)


def lstm_update(from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    admit, keep, candidate, show = split(from_input + from_hidden, 4, -1)
    cell = sigmoid(keep) * state[1] + sigmoid(admit) * tanh(candidate)
    return sigmoid(show) * tanh(cell), cell


def elman_update(nonlinearity: str, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
    return ((relu if nonlinearity == "relu" else tanh)(from_input + from_hidden),)


class CellWeights(NamedTuple):
    weight_ih: Any
    weight_hh: Any
    bias_ih: Any = None
    bias_hh: Any = None
    weight_hr: Any = None


def _step(update: Update, weights: CellWeights, state: State, x: Tensor) -> tuple[State, Tensor]:
    from_input = linear(x, weights.weight_ih, weights.bias_ih)
    hidden, *rest = update(from_input, linear(state[0], weights.weight_hh, weights.bias_hh), state)
    if weights.weight_hr is not None:
        hidden = linear(hidden, weights.weight_hr)
    # Under autocast, products are narrower than the state.
    new = tuple(as_tensor(x, old.dtype) for x, old in zip((hidden, *rest), state, strict=True))
    return new, new[0]


class _Recurrent(Module):
    """What cells and layers share. A layer's parameters have a suffix for their depth and direction."""

    _gates: ClassVar[int]
    _update: Update

    def __init__(self, input_size: int, hidden_size: int, bias: bool, proj_size: int = 0) -> None:
        name = type(self).__name__
        check_flag(name, "bias", bias)
        if not all(hasattr(size, "__index__") for size in (input_size, hidden_size)):
            raise TypeError(f"{name}: expected sizes as integers, got {input_size!r} and {hidden_size!r}")
        if hidden_size < 1 or input_size < 0 or not 0 <= proj_size < hidden_size:
            raise ValueError(
                f"{name}: expected a hidden_size of at least 1 and a smaller proj_size, "
                f"got {input_size} inputs, {hidden_size} and {proj_size}"
            )
        self.input_size, self.hidden_size, self.bias, self.proj_size = (
            input_size,
            hidden_size,
            bias,
            proj_size,
        )

    @property
    def _widths(self) -> tuple[int, ...]:
        if self._gates == 4:  # an LSTM also has a cell state
            return self.proj_size or self.hidden_size, self.hidden_size
        return (self.hidden_size,)

    def _add_weights(self, suffix: str, inputs: int, device: str | None, dtype: Any) -> None:
        rows, bound = self._gates * self.hidden_size, self.hidden_size**-0.5
        shapes: dict[str, Shape] = {"weight_ih": (rows, inputs), "weight_hh": (rows, self._widths[0])}
        if self.bias:
            shapes["bias_ih"] = shapes["bias_hh"] = (rows,)
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        for name, shape in shapes.items():
            setattr(self, name + suffix, Parameter(random.uniform(shape, -bound, bound, dtype)))
        self._start_on(device)

    def _weights(self, suffix: str) -> CellWeights:
        return CellWeights(*(getattr(self, name + suffix, None) for name in CellWeights._fields))

    def _checked_input(self, x: TensorLike, ranks: tuple[int, ...]) -> Tensor:
        x = promote(x, next(iter(self._state().values())))[0]
        if x.ndim not in ranks or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__}: expected an input of {' or '.join(map(str, ranks))} axes whose "
                f"last size is {self.input_size}, got shape {x.shape}; embed tokens, or change input_size"
            )
        return x

    def _checked_state(self, given: Any, leading: Shape, like: Tensor) -> State:
        shapes = [(*leading, width) for width in self._widths]
        if given is None:
            return tuple(zeros(shape, like.dtype) for shape in shapes)
        parts = tuple(
            as_tensor(x, like.dtype) for x in (given if isinstance(given, tuple | list) else [given])
        )
        if [part.shape for part in parts] != shapes:
            kind = "a pair (h, c) of shapes" if shapes[1:] else "a state of shape"
            raise ValueError(
                f"{type(self).__name__}: expected {kind} {' and '.join(map(str, shapes))}, got "
                f"{' and '.join(str(part.shape) for part in parts)}; pass None to start from zeros"
            )
        return parts

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"


class _Cell(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias)
        self._add_weights("", input_size, device, dtype)

    def forward(self, input: TensorLike, hx: Any = None) -> Any:
        """The next state."""
        x = self._checked_input(input, (1, 2))
        state = _step(self._update, self._weights(""), self._checked_state(hx, x.shape[:-1], x), x)[0]
        return state if len(state) > 1 else state[0]


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        name = type(self).__name__
        super().__init__(input_size, hidden_size, bias, proj_size)
        check_flag(name, "batch_first", batch_first)
        check_flag(name, "bidirectional", bidirectional)
        check_probability(name, "dropout", dropout)
        if dropout is True:
            raise ValueError(f"{name}: expected dropout as a probability, got True, which would drop all")
        if num_layers < 1 or (proj_size and len(self._widths) == 1):
            raise ValueError(
                f"{name}: expected a layer or more, and proj_size only in an LSTM, "
                f"got {num_layers} and {proj_size}"
            )
        self.num_layers, self.batch_first = num_layers, batch_first
        self.dropout, self.bidirectional = dropout, bidirectional
        for layer in range(num_layers):
            for suffix in self._suffixes(layer):
                self._add_weights(
                    suffix, self._widths[0] * self._directions if layer else input_size, device, dtype
                )

    @property
    def _directions(self) -> int:
        return 2 if self.bidirectional else 1

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: self._directions]

    def forward(self, input: TensorLike | Packed, state: Any = None, *, hx: Any = None) -> tuple[Any, Any]:
        """The last layer's outputs, and each sequence's last state in every layer and direction."""
        given, count = hx if state is None else state, self.num_layers * self._directions
        if isinstance(input, Packed):
            x = self._checked_input(input.data, (3,))
            initial = self._checked_state(given, (count, input.sequences), x)
            if given is None:
                # A vector for all, so that `recur` can tell that no earlier window's state came.
                initial = tuple(part[:, 0] for part in initial)
            output, final = self._run(Packed(x, input.placement), initial)
        else:
            x = self._checked_input(input, (2, 3))
            transposed = self.batch_first and x.ndim == 3
            x = x.swapaxes(0, 1) if transposed else x
            output, final = self._run(x, self._checked_state(given, (count, *x.shape[1:-1]), x))
            output = output.swapaxes(0, 1) if transposed else output
        return output, final if len(final) > 1 else final[0]

    def _run(self, x: Any, initial: State) -> tuple[Any, State]:
        layers = [list(map(self._weights, self._suffixes(layer))) for layer in range(self.num_layers)]
        return run_layers(self._update, layers, x, initial, self.dropout if self.training else 0.0)


def run_layers(
    update: Update, layers: Sequence[Sequence[CellWeights]], x: Any, initial: State, rate: float
) -> tuple[Any, State]:
    """Each layer has weights for one direction or two. Between layers, elements are dropped at `rate`."""
    loop: Any = recur if isinstance(x, Packed) else scan
    finals: list[State] = []
    for depth, directions in enumerate(layers):
        if depth and rate:
            x = dropout(x, rate)
        outputs = []
        for backwards, weights in enumerate(directions):
            start = tuple(part[len(finals)] for part in initial)
            final, output = loop(functools.partial(_step, update, weights), start, x, reverse=bool(backwards))
            finals.append(final)
            outputs.append(output)
        x = _side_by_side(*outputs) if outputs[1:] else outputs[0]
    return x, tuple(stack(parts) for parts in zip(*finals, strict=True))


def _side_by_side(first: Any, second: Any) -> Any:
    if isinstance(first, Packed):
        return Packed(_side_by_side(first.data, second.data), first.placement)
    return concat([first, second], axis=-1)


def _checked_elman(name: str, nonlinearity: str) -> Update:
    if nonlinearity not in ("tanh", "relu"):
        raise ValueError(f"{name}: expected the nonlinearity 'tanh' or 'relu', got {nonlinearity!r}")
    return functools.partial(elman_update, nonlinearity)


class RNNCell(_Cell):
    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: str | None = None,
        dtype: Any = None,
    ) -> None:
        self.nonlinearity, self._update = nonlinearity, _checked_elman("RNNCell", nonlinearity)
        super().__init__(input_size, hidden_size, bias, device, dtype)


class GRUCell(_Cell):
    _gates, _update = 3, staticmethod(gru_update)


class LSTMCell(_Cell):
    """Its state is a pair (hidden, cell)."""

    _gates, _update = 4, staticmethod(lstm_update)


class RNN(_Layers):
    """Elman layers, over (steps, batch, features) or a `Packed`. The other arguments are those of `GRU`."""

    _gates = 1

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        self.nonlinearity, self._update = nonlinearity, _checked_elman("RNN", nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **kwargs)


class GRU(_Layers):
    """Gated recurrent layers, over (steps, batch, features) or a `Packed`."""

    _gates, _update = 3, staticmethod(gru_update)


class LSTM(_Layers):
    """Long short-term memory, over (steps, batch, features) or a `Packed`. Its state is (hidden, cell)."""

    _gates, _update = 4, staticmethod(lstm_update)
