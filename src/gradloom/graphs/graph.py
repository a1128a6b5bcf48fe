"""A graph as a module."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from typing import Any, Self

import numpy as np

from gradloom.core.convert import as_tensor
from gradloom.core.dlpack import borrowed, holds_bfloat16
from gradloom.core.errors import TracingError
from gradloom.core.module import Module
from gradloom.core.parameter import Buffer, Parameter, assign
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import active_trace
from gradloom.graphs.evaluation import MOST_FOLDED, Body, needed
from gradloom.graphs.listing import listing, printable
from gradloom.graphs.program import Dataflow, Declared
from gradloom.graphs.tensor_arrays import TensorArray
from gradloom.ir import Array, DType, Type
from gradloom.ir.types import NARROW, kind_of
from gradloom.transforms.control.nesting import runs_in_python

_KINDS = {"b": 0, "i": 1, "u": 1, "f": 2, "c": 3}  # a feed may be converted to its own kind or a higher one


class Variables(Mapping[Any, Buffer]):
    """A graph's live tensors by name. Assigning to one writes it in place."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._tensors = graph, dict(zip(graph._names, graph._tensors, strict=True))

    def __getitem__(self, key: Hashable) -> Buffer:
        name = self._graph._name_of(key)
        if name not in self._tensors:
            raise KeyError(_unknown("variable", key, self._tensors))
        return self._tensors[name]

    def __setitem__(self, key: Hashable, value: TensorLike) -> None:
        assign(f"variable {key!r}", self[key], value)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return f"{{{', '.join(f'{name!r}: {x.type}' for name, x in self.items())}}}"


class Graph(Module):
    """A module whose inputs, outputs, variables and intermediate values have names.

    `gl.trace`, `gl.onnx.load` and `gl.samediff.load` make them. `print(graph)` lists one.
    """

    # Variables that an export lists as inputs too, so that a caller may replace them.
    _replaceable: frozenset[str] = frozenset()

    def __init__(self, program: Dataflow, variables: Mapping[str, Buffer]) -> None:
        if undefined := [name for name in program.free if name not in variables]:
            raise ValueError(f"the graph reads {undefined[0]!r}, which nothing in its scope defines")
        self._adopt(program, {name: variables[name] for name in dict.fromkeys([*program.free, *variables])})

    def _adopt(self, program: Dataflow, variables: Mapping[str, Buffer]) -> None:
        # Tuples, which `jit` need not look through at each call.
        self._program, self._names, self._tensors = program, tuple(variables), tuple(variables.values())

    @property
    def inputs(self) -> tuple[str, ...]:
        return self._program.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        return self._program.outputs

    @property
    def variables(self) -> Variables:
        return Variables(self)

    def _members(self, prefix: str = "", path: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
        yield from ((prefix + name, x) for name, x in self.variables.items())
        own = id(self._tensors)
        yield from super()._members(prefix, (*path, own))  # such as a head that was assigned to it

    def _running_program(self) -> Dataflow:
        """The steps for its present mode. They make the same names in every mode."""
        return self._program

    def _name_of(self, key: Hashable) -> Hashable:
        return key

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        """The output, or a tuple of several, for inputs given in order or by name."""
        if len(inputs) > len(self.inputs) or not named.keys().isdisjoint(self.inputs[: len(inputs)]):
            raise TypeError(
                f"Graph: expected the inputs {list(self.inputs)}, each once, "
                f"got {len(inputs)} in order and {list(named)} by name; feed any other value by its name"
            )
        results = self.run({**dict(zip(self.inputs, inputs, strict=False)), **named})
        return results[0] if len(results) == 1 else tuple(results)

    def run(self, feeds: Mapping[Any, Any] | None = None, outputs: Iterable[Any] | None = None) -> list[Any]:
        """The named values, or else the graph's outputs. A feed may also stand in for any other value."""
        if not isinstance(feeds, Mapping | None):
            raise TypeError(f"Graph.run: expected a dict of names and values, got {type(feeds).__name__}")
        given = dict(zip(self._resolved(feeds or {}), (feeds or {}).values(), strict=True))
        wanted = self.outputs if outputs is None else self._resolved(outputs)
        part = self._running_program().part(wanted, given)
        if missing := [name for name in part.inputs if name not in given]:
            described = ", ".join(f"{name}: {part.types.get(name, Declared())}" for name in missing)
            raise ValueError(
                f"Graph: got no value for {described}; pass each input, or extract fewer outputs"
            )
        variables = self.variables
        values = {name: self._reading(variables[name]) for name in part.free if name not in given}
        results = Body(replace(part, inputs=tuple(given)), values)(*self._fitted(given))
        return [_detached(result) for result in results]

    def extract(self, outputs: Iterable[Any]) -> Self:
        """The graph of the named values alone. It shares the variables that it needs with this one."""
        part, found, variables = self._program.part(self._resolved(outputs)), copy.copy(self), self.variables
        found._adopt(part, {name: variables[name] for name in part.free})
        return found

    def _resized(self, inputs: Mapping[str, Type]) -> Graph:
        """The same graph, for inputs of other shapes."""
        found, types = copy.copy(self), {name: Declared(x.dtype, x.shape) for name, x in inputs.items()}
        found._program = replace(self._program, types={**self._program.types, **types})
        return found

    def _resolved(self, keys: Iterable[Any]) -> tuple[str, ...]:
        keys = [keys] if isinstance(keys, str | int) else list(keys)
        valid = {*self._program.names, *self._names}
        names: list[Any] = [self._name_of(key) for key in keys]
        for key, name in zip(keys, names, strict=True):
            if name not in valid:
                if _is_inside(self._program, name):
                    raise KeyError(f"{key!r} lies inside a branch or a loop; ask for one of its results")
                raise KeyError(_unknown("value", key, valid))
        return tuple(names)

    def _reading(self, variable: Buffer) -> Tensor | Array:
        """A small variable may set a shape, and one of integers usually does. `jit` guards what is read."""
        if runs_in_python() or variable.size > MOST_FOLDED:
            return variable
        active_trace().specialise(variable._storage)
        if kind_of(variable.dtype) != "f":
            with contextlib.suppress(TracingError):  # it was given traced contents
                return needed(variable).copy()
        return variable

    def _fitted(self, feeds: Mapping[str, Any]) -> Iterator[Any]:
        types, variables, symbols = self._program.types, self.variables, dict[str, tuple[int, str]]()
        # After `astype`, inputs follow the weights.
        floats = {types[n].dtype: x.dtype for n, x in variables.items() if n in types}
        for name, feed in feeds.items():
            declared = types.get(name, Declared())
            dtype = floats.get(declared.dtype, declared.dtype)
            if declared.dtype is None and (feed is None or isinstance(feed, list)):
                # An optional that is absent, or a sequence.
                yield None if feed is None else [_converted(name, item, None) for item in feed]
                continue
            tensor = _converted(name, feed, dtype)
            _check_shape(name, declared, tensor.shape, symbols)
            yield tensor

    def extra_repr(self) -> str:
        size = sum(x.size for x in self.variables.values() if isinstance(x, Parameter))
        inputs, outputs = ", ".join(self.inputs), ", ".join(self.outputs)
        return printable(f"{inputs} -> {outputs}; {self._program.size:,} nodes, {size:,} weights".strip())

    def __str__(self) -> str:
        kinds = {
            name: "parameter" if isinstance(x, Parameter) else "variable"
            for name, x in self.variables.items()
        }
        preamble = [f"{kinds[name]} {name}: {x.type}" for name, x in self.variables.items()]
        return "\n".join(map(printable, listing(self._program, "graph", preamble)))


def as_variables(
    program: Dataflow, arrays: Mapping[str, Array], buffers: Iterable[str] = ()
) -> dict[str, Buffer]:
    """A file's stored values, of which the floating-point weights are parameters."""
    weights = program.differentiable.difference(buffers)
    return {
        name: (Parameter if kind_of(array.dtype) == "f" and array.ndim and name in weights else Buffer)(array)
        for name, array in arrays.items()
    }


def _unknown(what: str, key: Hashable, names: Iterable[str]) -> str:
    alike = get_close_matches(str(key), list(names), n=3)
    return f"the graph has no {what} {key!r}; " + (
        f"it has {alike}" if alike else "its listing has the names"
    )


def _is_inside(program: Dataflow, name: str) -> bool:
    return any(name in scope.names or _is_inside(scope, name) for scope in program.scopes)


def _detached(result: Any) -> Any:
    """A result that is an input or a variable must not share its memory."""
    if isinstance(result, TensorArray):
        raise TypeError("Graph: a tensor array cannot be a result; ask for what is read or gathered from it")
    if isinstance(result, list):
        return [x.copy() for x in result]
    return None if result is None else result.copy()


def _converted(name: str, feed: Any, dtype: DType | None) -> Tensor:
    if not isinstance(feed, Tensor) and hasattr(feed, "__array__"):
        feed = borrowed(feed) if holds_bfloat16(feed) else np.asanyarray(feed)
        feed = feed.astype(np.float32) if dtype is None and feed.dtype in NARROW else feed
    tensor = feed if isinstance(feed, Tensor) else as_tensor(feed)
    if not runs_in_python() and tensor.ndim <= 1:
        active_trace().specialise(tensor._storage)  # it may be a shape, an axis or a count
    if dtype is not None and _KINDS[kind_of(tensor.dtype)] > _KINDS[kind_of(dtype)]:
        raise TypeError(f"Graph: expected {name!r} as {dtype}, got {tensor.dtype}; convert it with astype()")
    return as_tensor(tensor if isinstance(feed, np.ndarray) else feed, dtype)


def _check_shape(
    name: str, declared: Declared, shape: Sequence[int], symbols: dict[str, tuple[int, str]]
) -> None:
    if declared.shape is None:
        return
    pairs = list(zip(declared.shape, shape, strict=False))
    if len(shape) != len(declared.shape) or any(isinstance(want, int) and want != got for want, got in pairs):
        raise ValueError(
            f"Graph: expected {name!r} as {declared}, got shape {tuple(shape)}; "
            "reshape it, or make the graph again for that shape. For a short last batch, pass drop_last "
            "to fit"
        )
    for symbol, size in pairs:
        if isinstance(symbol, str) and (bound := symbols.setdefault(symbol, (size, name)))[0] != size:
            raise ValueError(
                f"Graph: expected one size for {symbol!r}, got {bound[0]} in {bound[1]!r} and {size} in "
                f"{name!r}"
            )
