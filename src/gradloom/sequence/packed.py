"""Frames in a grid of steps and streams, and where each sequence lies in it."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from gradloom.core import tree
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import bind
from gradloom.core.frames import Framed
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.ir import DType
from gradloom.ir.formulas import field
from gradloom.ir.types import kind_of
from gradloom.ops.creation import iota, zeros
from gradloom.ops.cumulative import cumsum
from gradloom.ops.elementwise import where
from gradloom.ops.gather import refuse, take_p
from gradloom.ops.patterns import pad
from gradloom.ops.selection import nonzero
from gradloom.sequence.gaps import filled
from gradloom.transforms.vmap import vmap


def by_frame(flags: Tensor, frames: Tensor) -> Tensor:
    """`flags`, ready to broadcast over the axes within a frame."""
    return flags.reshape((*flags.shape, *[1] * (frames.ndim - flags.ndim)))


def masked(flags: Tensor, frames: Tensor) -> Tensor:
    return where(by_frame(flags, frames), frames, zeros((), frames.dtype))


class Placement(NamedTuple):
    """All of it is run-time data. In a window, a sequence may begin before step 0 and end after the last."""

    ids: Tensor  # (steps, streams): the sequence of each frame, or -1 in a gap
    stream: Tensor  # (sequences,)
    begin: Tensor
    end: Tensor
    real: Tensor  # (frames,): the numbers of the rows that are no gaps, in order

    @staticmethod
    def of(ids: Tensor, stream: Tensor, begin: Tensor, end: Tensor) -> Placement:
        return Placement(ids, stream, begin, end, nonzero(ids.reshape(-1) >= 0)[0])

    def per_frame(self, values: Tensor) -> Tensor:
        """Each frame's row of `values`, which has one for each sequence. A gap gets any."""
        return bind(take_p, values, self.ids)

    def frames_before(self) -> Tensor:
        return iota(self.ids.shape[0])[:, None] - self.per_frame(self.begin)

    def frames_after(self) -> Tensor:
        return self.per_frame(self.end) - 1 - iota(self.ids.shape[0])[:, None]

    def visible(self) -> tuple[Tensor, Tensor]:
        """Where each sequence begins and ends within these steps."""
        return self.begin.clip(0, self.ids.shape[0]), self.end.clip(0, self.ids.shape[0])


def _operator(apply: Callable[[Any, Any], Any]) -> tuple[Callable[..., Packed], Callable[..., Packed]]:
    def plain(self: Packed, other: Any) -> Packed:
        if not isinstance(other, Packed):
            return self.map_frames(lambda x: apply(x, other))
        # Rows line up unaided only in an elementwise operator on frames of one rank.
        aligned = apply is not operator.matmul and self.data.ndim == other.data.ndim
        return self.map_frames(apply if aligned else vmap(apply), other)

    return plain, lambda self, other: self.map_frames(lambda x: apply(other, x))


class Packed(Framed):
    """A batch of sequences. `data` is (steps, streams, ...), and zero in the gaps."""

    __slots__ = ("data", "placement")
    __array_ufunc__ = None  # so that `array + packed` comes here

    def __init__(self, data: Tensor, placement: Placement) -> None:
        self.data, self.placement = data, placement

    @property
    def mask(self) -> Tensor:
        """(steps, streams): true at real frames."""
        return self.placement.ids >= 0

    @property
    def lengths(self) -> Tensor:
        """How many frames each sequence has here."""
        begin, end = self.placement.visible()
        return end - begin

    @property
    def steps(self) -> int:
        return self.data.shape[0]

    @property
    def streams(self) -> int:
        return self.data.shape[1]

    @property
    def sequences(self) -> int:
        """Their number. Unlike `len`, it stays a run-time size under `jit`."""
        return self.placement.begin.shape[0]

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def device(self) -> str:
        return self.data.device

    def to_device(self, device: str) -> Packed:
        return Packed(self.data.to_device(device), Placement(*(x.to_device(device) for x in self.placement)))

    @property
    def rows(self) -> Tensor:
        """A row for each frame and each gap. That of stream s at step t is number t * streams + s."""
        return self.data.reshape((self.steps * self.streams, *self.data.shape[2:]))

    def __len__(self) -> int:
        return len(self.placement.begin)

    def __repr__(self) -> str:
        return f"Packed({len(self)} sequences in {self.data.type})"

    def with_data(self, data: TensorLike) -> Packed:
        """The same sequences with other frames, of any shape and dtype. The gaps are made zero."""
        data = as_tensor(data)
        if data.shape[:2] != self.data.shape[:2]:
            raise ValueError(
                f"with_data: expected {self.steps} steps and {self.streams} streams as the first axes, "
                f"got shape {data.shape}"
            )
        return Packed(masked(self.mask, data), self.placement)

    def map(self, function: Callable[..., Any], *others: Packed) -> Packed:
        """The frames that `function` makes of these, and of those of `others` placed alike.

        It gets the real frames alone, as rows: all of the first step, then all of the second, and so on.
        """
        for other in others:
            self.check_alike("Packed.map", other)
        frames = [part._real_rows() for part in (self, *others)]
        rows, count = as_tensor(function(*frames)), frames[0].shape[0]
        if rows.shape[:1] != (count,):
            raise ValueError(f"Packed.map: expected a row for each of {count} frames, got shape {rows.shape}")
        places = cumsum(self.mask.reshape(-1)) - 1  # a gap gets any
        return self._with_rows(bind(take_p, rows, places))

    def _real_rows(self) -> Tensor:
        """Where there are none, a made-up one stands in: a mean or a maximum of none would not be finite."""
        if self.placement.real.size:
            return bind(take_p, self.rows, self.placement.real)
        return filled(self.mask[0, :1], self.rows[:1], self.placement.ids[0, 0])

    def map_frames(self, function: Callable[..., Any], *others: Packed) -> Packed:
        """A cheaper `map`, for one op or layer that keeps rows apart. It may find zeros in the gaps."""
        if self.data.ndim == 2 and kind_of(self.dtype) == "f":  # scalar frames end with the rows' axis
            return self.map(function, *others)
        for other in others:
            self.check_alike("Packed.map", other)
        return self._with_rows(as_tensor(function(self.rows, *(other.rows for other in others))))

    def _with_rows(self, rows: Tensor) -> Packed:
        if rows.shape[:1] != (self.steps * self.streams,):
            raise ValueError(
                f"Packed.map: expected a row for each of {self.rows.shape}, got shape {rows.shape}"
            )
        rows = masked(self.mask.reshape(-1), rows)
        return Packed(rows.reshape((self.steps, self.streams, *rows.shape[1:])), self.placement)

    def check_alike(self, name: str, other: Any) -> None:
        remedy = "pack sequences of the same lengths, with the same sizes"
        sizes = self.placement.ids.shape, self.sequences
        if not isinstance(other, Packed) or (other.placement.ids.shape, other.sequences) != sizes:
            arrived = other if isinstance(other, Packed) else type(other).__name__
            raise ValueError(f"{name}: expected sequences placed like {self}, got {arrived}; {remedy}")
        if other.placement.ids is not self.placement.ids:
            differ = self.placement.ids != other.placement.ids
            refuse(differ, f"{name}: expected sequences placed alike, got {{}} frames that differ; {remedy}")

    def unpack(self) -> list[Tensor]:
        """Each sequence's frames, in the given order."""
        places = (
            x._contents("unpack()").tolist() for x in (self.placement.stream, *self.placement.visible())
        )
        return [self.data[begin:end, stream].copy() for stream, begin, end in zip(*places, strict=True)]

    def padded(self, length: int | None = None, fill: float = 0) -> Tensor:
        """(sequences, length, ...), with `fill` after each. The length defaults to `steps`, which all fit."""
        length, lengths = self.steps if length is None else length, self.lengths
        refuse(
            lengths > length, f"padded: {{}} sequences are longer than {field(length)}; pass a larger length"
        )
        steps = self.placement.visible()[0][:, None] + iota(length)
        frames = bind(take_p, self.rows, steps * self.streams + self.placement.stream[:, None])
        return where(by_frame(iota(length) < lengths[:, None], frames), frames, as_tensor(fill, self.dtype))

    def with_padded(self, padded: TensorLike) -> Packed:
        """The same sequences, with their frames from the start of the rows of (sequences, length, ...)."""
        padded = as_tensor(padded)
        if padded.ndim < 2 or padded.shape[0] != self.sequences:
            raise ValueError(f"with_padded: expected shape ({len(self)}, length, ...), got {padded.shape}")
        length, placement = padded.shape[1], self.placement
        refuse(
            self.lengths > length, f"with_padded: {{}} sequences are longer than its {field(length)} frames"
        )
        places = iota(self.steps)[:, None] - placement.per_frame(placement.visible()[0])
        rows = padded.reshape((self.sequences * length, *padded.shape[2:]))
        return self.with_data(bind(take_p, rows, placement.ids * length + places))

    def windows(self, steps: int) -> list[Packed]:
        """Consecutive slices of `steps`, for truncated backpropagation. A sequence keeps its stream."""
        if operator.index(steps) < 1:
            raise ValueError(f"windows: expected at least one step, got {steps}")
        ids, stream, begin, end, _ = self.placement
        used = min(self.steps, end._contents("windows()").max(initial=0))
        gaps = (0, max(0, used + -used % steps - self.steps))
        data, ids = (
            pad(x, [gaps, *[(0, 0)] * (x.ndim - 1)], constant_values=fill)
            for x, fill in ((self.data, 0), (ids, -1))
        )
        return [
            Packed(
                data[start : start + steps],
                Placement.of(ids[start : start + steps], stream, begin - start, end - start),
            )
            for start in range(0, used, steps)
        ]

    __add__, __radd__ = _operator(operator.add)
    __sub__, __rsub__ = _operator(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul)
    __truediv__, __rtruediv__ = _operator(operator.truediv)
    __pow__, __rpow__ = _operator(operator.pow)
    __matmul__ = _operator(operator.matmul)[0]
    __eq__, __ne__ = _operator(operator.eq)[0], _operator(operator.ne)[0]  # type: ignore[assignment]
    __lt__, __gt__ = _operator(operator.lt)[0], _operator(operator.gt)[0]
    __le__, __ge__ = _operator(operator.le)[0], _operator(operator.ge)[0]
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError("a Packed has no truth value; use its data's any() or all(), or len()")

    def __getitem__(self, index: Any) -> Packed:
        """Index each frame, as in `packed[..., :2]`."""
        if not (isinstance(index, tuple) and index and index[0] is Ellipsis):
            raise TypeError(
                "expected an index within frames, as in packed[..., :2]; for sequences, use unpack()"
            )
        return self.map_frames(lambda rows: rows[:, *index])

    if not TYPE_CHECKING:  # type checkers should still catch a wrong name

        def __getattr__(self, name):
            message = f"a Packed has no attribute {name!r}"
            if hasattr(Tensor, name):
                message += f"; use its data, or packed.map(lambda rows: rows.{name}(...))"
            raise AttributeError(message)

    def __neg__(self) -> Packed:
        return self.map_frames(operator.neg)


def as_packed(name: str, packed: Any) -> Packed:
    if not isinstance(packed, Packed):
        raise TypeError(
            f"{name}: expected a Packed, got {type(packed).__name__}; make one with gl.sequence.pack. "
            "To gl.fit and gl.predict, number lists of equal length are one array, so pass a list of arrays"
        )
    return packed


tree.register(
    Packed,
    lambda p: ((p.data, p.placement), None),
    lambda _, parts: Packed(*parts),
    fixed=1,
    check=lambda a, b: a.check_alike("tree.map", b) if a.placement is not b.placement else None,
)
