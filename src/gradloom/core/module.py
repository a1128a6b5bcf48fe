"""Modules: objects that own parameters, buffers and other modules."""

from __future__ import annotations

import copy
import operator
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from gradloom.core.checks import check_flag
from gradloom.core.convert import as_tensor
from gradloom.core.dispatch import write
from gradloom.core.loading import check_tied, converted
from gradloom.core.modes import TrainingFlag, is_overridden
from gradloom.core.parameter import Buffer, Parameter, assign, check_untraced
from gradloom.core.tensor import Tensor, TensorLike
from gradloom.core.tracing import making_on, state
from gradloom.core.watched import Watched, clock
from gradloom.ir import Shape, Type
from gradloom.ir.devices import CUDA, as_device, gpu_is_in_use
from gradloom.ir.types import as_dtype, kind_of


class Reshaping(NamedTuple):
    """What a module must change to take a state dict of another structure."""

    shapes: dict[Buffer, Shape]
    attributes: list[tuple[Module, str, Any]]
    covers_members: bool = False


class KeyMismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module(Watched):
    """Subclass it, assign parameters and modules as attributes, and define `forward`."""

    if TYPE_CHECKING:
        training: bool

        def __getattr__(self, name: str) -> Any: ...  # members are assigned freely
    else:
        training = TrainingFlag(True)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if isinstance(default := vars(cls).get("training"), bool):  # it would hide the descriptor
            cls.training = TrainingFlag(default)  # type: ignore[assignment]

    def __getstate__(self) -> Any:
        """A copy starts in the mode that this thread sees."""
        saved = super().__getstate__()
        if not is_overridden(self):
            return saved
        attributes = {**vars(self), "training": self.training}
        return (attributes, saved[1]) if isinstance(saved, tuple) else attributes

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method; define one to call it")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not gpu_is_in_use() or state.trace is not None or state.device or not self._meets_gpu(args):
            return self.forward(*args, **kwargs)
        with making_on(CUDA):
            return self.forward(*args, **kwargs)

    def _meets_gpu(self, args: Iterable[Any]) -> bool:
        members = (member for _, member in self._members() if isinstance(member, Buffer))
        return any(getattr(x, "device", None) == CUDA for x in (*args, next(members, None)))

    def __setattr__(self, name: str, value: Any) -> None:
        current: Any = self.__dict__.get(name)
        # Assigning a Parameter rebinds, which is how weights are tied; None and modules replace.
        rebinds = value is None or isinstance(value, Parameter | Module)
        if isinstance(current, Buffer) and not rebinds:
            assign(f"{type(self).__name__}.{name}", current, value)
        elif hasattr(type(current), "__assign__") and not rebinds:
            current.__assign__(value)  # a sparse parameter
        else:
            super().__setattr__(name, value)
            if state.trace is None and isinstance(value, Parameter | Module | list | tuple | dict):
                _record_names({name: value})

    def register_buffer(self, name: str, tensor: TensorLike | None, persistent: bool = True) -> None:
        """Keep a copy of `tensor` as state that is not trained, and that is saved if it is `persistent`."""
        super().__setattr__(name, None if tensor is None else Buffer(tensor, persistent=persistent))

    def _members(self, prefix: str = "", path: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
        """All modules, parameters and buffers below this one, under each of their dotted names."""
        for name, member in members_of(vars(self), prefix, path):
            if member is not self and id(member) not in path:
                yield name, member
                if isinstance(member, Module):
                    yield from member._members(name + ".", (*path, id(self)))

    def _distinct(self, kind: type) -> dict[str, Any]:
        first: dict[int, tuple[str, Any]] = {}
        for name, member in self._members():
            if isinstance(member, kind):
                first.setdefault(id(member), (name, member))
        return dict(first.values())

    def modules(self) -> list[Module]:
        """This module and all below it, each once."""
        return [self, *self._distinct(Module).values()]

    def parameters(self) -> dict[str, Parameter]:
        """The live trainable tensors by dotted name. A tied one appears once, a frozen one not at all."""
        return {name: found for name, found in self._distinct(Parameter).items() if found.requires_grad}

    def _state(self) -> dict[str, Buffer]:
        return {name: x for name, x in self._members() if isinstance(x, Buffer) and x.persistent}

    def _extra_state(self) -> dict[str, Tensor]:
        """What describes its structure. It is saved, and only `_reshaping` reads it."""
        return {}

    def _optional_state(self) -> Collection[str]:
        """Names that a state dict may lack, if it lacks them all."""
        return ()

    def _reshaping(self, state: Mapping[str, Any]) -> Reshaping | None:
        """Check its own part of a state dict, and change nothing yet."""
        return None

    def _prefixed(self) -> list[tuple[str, Module]]:
        return [("", self), *((f"{name}.", x) for name, x in self._members() if isinstance(x, Module))]

    def _structure(self) -> dict[str, Tensor]:
        return {
            prefix + name: x for prefix, part in self._prefixed() for name, x in part._extra_state().items()
        }

    def state_dict(self) -> dict[str, Tensor]:
        """A snapshot of all parameters and persistent buffers, and of the structure of sparse ones."""
        return {name: tensor.copy() for name, tensor in {**self._state(), **self._structure()}.items()}

    def _reshapings(self, state: Mapping[str, Any]) -> Iterator[Reshaping]:
        covered: tuple[str, ...] = ()
        for prefix, part in self._prefixed():
            if part._extra_state() and not prefix.startswith(covered):
                own = {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}
                if change := part._reshaping(own):
                    if change.covers_members:
                        covered += (prefix,)
                    yield change

    def _excused(self, state: Mapping[str, Any]) -> set[str]:
        excused = set()
        for prefix, part in self._prefixed():
            optional = {prefix + name for name in part._optional_state()}
            if optional.isdisjoint(state):
                excused |= optional
        return excused

    def _aliases(self) -> Iterable[list[str]]:
        """For each tensor of the state dict, all of its names."""
        names = defaultdict[Any, list[str]](list)
        for name, tensor in self._state().items():
            names[id(tensor)].append(name)
        for prefix, part in self._prefixed():
            for name in part._extra_state():
                names[id(part), name].append(prefix + name)
        return names.values()

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> KeyMismatch:
        """Copy `state` into the parameters and buffers. On an error, nothing has changed."""
        own, structure = self._state(), self._structure()
        loaded = {id(tensor) for name, tensor in own.items() if name in state}
        excused = self._excused(state)
        missing = [name for name, tensor in own.items() if id(tensor) not in loaded and name not in excused]
        missing += [name for name in structure if name not in state]
        unexpected = [name for name in state if name not in own and name not in structure]
        if strict and (missing or unexpected):
            raise ValueError(
                f"load_state_dict: the names differ from {type(self).__name__}'s: missing {missing}, "
                f"unexpected {unexpected}; pass strict=False to load those that match"
            )
        changes = list(self._reshapings(state))
        shapes = {id(tensor): shape for change in changes for tensor, shape in change.shapes.items()}
        values = {}
        for name, x in {**own, **structure}.items():
            if name in state:
                shape = shapes.get(id(x), x.shape) if name in own else tuple(np.shape(state[name]))
                value = converted(f"load_state_dict: {name}", Type(shape, x.dtype), state[name])
                values[name] = value.to_device(x.device).copy()
        for aliases in self._aliases():
            if given := [name for name in aliases if name in state]:
                check_tied(given, values)
        for name, tensor in own.items():
            if name not in state:
                continue
            if values[name].shape == tensor.shape:
                write(tensor, values[name])
            else:
                tensor.rearrange(values[name])
        for assignment in (assignment for change in changes for assignment in change.attributes):
            setattr(*assignment)
        return KeyMismatch(missing, unexpected)

    def train(self, mode: bool = True) -> Self:
        check_flag("train", "the mode", mode)
        for module in self.modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self._distinct(Parameter).values():
            parameter.requires_grad = requires_grad
        return self

    def astype(self, dtype: Any) -> Self:
        """Convert the floating-point parameters and buffers, which stay the same objects."""
        dtype = as_dtype(dtype)
        if kind_of(dtype) != "f":
            raise TypeError(f"Module.astype: expected a floating-point dtype, got {dtype}")
        for tensor in state_of(self).values():
            if kind_of(tensor.dtype) == "f" and tensor.dtype != dtype:
                tensor._become(tensor.astype(dtype))
        clock.tick()
        return self

    def to_device(self, device: str) -> Self:
        """Move the parameters and buffers, which stay the same objects, and its other tensors."""
        device = as_device(device)
        check_untraced()
        for module in self.modules():
            _move_items(vars(module), device, {})
        clock.tick()
        return self

    def _start_on(self, device: str | None) -> None:
        """End a constructor that takes a `device`."""
        if device is not None and state.trace is None:
            self.to_device(device)

    def extra_repr(self) -> str:
        """The settings to show between the parentheses of `repr`."""
        return ""

    def __repr__(self) -> str:
        children = [(name, child) for name, child in members_of(vars(self)) if isinstance(child, Module)]
        lines = [
            f"\n  ({name}): " + ("..." if self in child.modules() else repr(child).replace("\n", "\n  "))
            for name, child in children
        ]
        if lines:
            lines.append("\n")
        return f"{type(self).__name__}({self.extra_repr()}{''.join(lines)})"


def _record_names(attributes: dict[str, Any]) -> None:
    for name, member in members_of(attributes):
        below = member._members(f"{name}.") if isinstance(member, Module) else [(name, member)]
        for dotted, tensor in below:
            if isinstance(tensor, Parameter):
                tensor.record_name(dotted)


def _move_items(container: Any, device: str, done: dict[int, Any]) -> None:
    for key, item in list(container.items() if isinstance(container, dict) else enumerate(container)):
        if (there := _moved(item, device, done)) is not item:
            container[key] = there


def _moved(item: Any, device: str, done: dict[int, Any]) -> Any:
    if isinstance(item, Buffer):
        item._become(item.to_device(device))
    elif isinstance(item, list | dict) and id(item) not in done:
        done[id(item)] = item
        _move_items(item, device, done)
    elif hasattr(type(item), "to_device") and not isinstance(item, Module | np.ndarray | np.generic):
        return item.to_device(device)
    elif isinstance(item, tuple):
        parts = [_moved(part, device, done) for part in item]
        if any(map(operator.is_not, parts, item)):
            return getattr(item, "_make", type(item))(parts)
    return item


def state_of(module: Module) -> dict[str, Buffer]:
    """All parameters, frozen or not, and all buffers, each once."""
    return module._distinct(Buffer)


def with_state(module: Module, old: Iterable[Buffer], new: Iterator[Any]) -> Module:
    """A copy of `module` that has, for each of the `old` tensors, the memory of the next `new` one."""

    def like(tensor: Buffer) -> Buffer:
        contents = as_tensor(next(new))
        made = Parameter(0.0, tensor.requires_grad) if isinstance(tensor, Parameter) else type(tensor)(0.0)
        made._become(contents.copy() if contents._steps else contents)
        return made

    return copy.deepcopy(module, {id(tensor): like(tensor) for tensor in old})


def members_of(container: Any, prefix: str = "", path: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The modules and buffers in nested lists, tuples and dicts."""
    for key, item in container.items() if isinstance(container, dict) else enumerate(container):
        while callable(item) and not isinstance(item, Module) and hasattr(item, "__wrapped__"):
            item = item.__wrapped__  # a module behind gl.checkpoint, gl.jit or gl.vmap is a member too
        if isinstance(item, Module | Buffer):
            yield f"{prefix}{key}", item
        elif isinstance(item, list | tuple | dict) and id(item) not in path:
            yield from members_of(item, f"{prefix}{key}.", (*path, id(item)))
