"""Running PyTorch code on fake tensors, and noting each op that it dispatches.

Below autograd, layers such as attention and LSTM arrive whole, and autocast has made its casts. An op that
has no rule is decomposed, where PyTorch knows how and all the parts have rules.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from gradloom.aten import elementwise, layers, reductions, shapes  # noqa: F401  (they fill the table)
from gradloom.aten.layers import FAKE_RESULTS
from gradloom.aten.registry import rule_for, rules
from gradloom.aten.sizes import SYMBOLIC, expression, hint
from gradloom.aten.steps import AtenGraph, OpStep, Slot, StepBlock, op_steps, slots_in
from gradloom.aten.tensors import DTYPES, array_of, obstacle

aten = torch.ops.aten
# They update running statistics, though their schemas do not say so.
_BATCH_NORMS = (
    aten.batch_norm,
    aten.instance_norm,
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    aten._batch_norm_with_update,
)
# Their decompositions are for the forward pass alone, and would have other gradients.
_NEVER_DECOMPOSED = (*_BATCH_NORMS, aten.embedding)
_FUNCTIONAL_NAMES = {"normal_": "normal_functional", "__iand__": "__and__", "__ior__": "__or__"}


class Untraceable(NotImplementedError):
    """PyTorch code does something that no recording can hold. The message names that."""


def _order(tensor: Any) -> tuple[int, ...]:
    """Axes of size 1 and those that repeat keep their places."""
    strides = list(map(hint, tensor.stride()))
    real = [axis for axis, size in enumerate(tensor.shape) if hint(size) != 1 and strides[axis]]
    ranked = iter(sorted(real, key=lambda axis: -strides[axis]))
    return tuple(next(ranked) if axis in real else axis for axis in range(tensor.ndim))


def memory_of(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


@functools.cache
def _functional(op: Any) -> Any:
    """The twin of an in-place op, or of one with `out=`, that gives a new tensor. None if it has none."""

    def signature(own: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in own._schema.arguments if not x.is_out]

    name = op.overloadpacket.__name__
    packet = getattr(
        getattr(torch.ops, op.namespace), _FUNCTIONAL_NAMES.get(name, name.removesuffix("_")), None
    )
    twins = [getattr(packet, overload) for overload in packet.overloads()] if packet is not None else []
    return next((x for x in twins if not x._schema.is_mutable and signature(x) == signature(op)), None)


@functools.cache
def _core_decompositions() -> Any:
    return core_aten_decompositions().decomp_table


@functools.cache
def _decompositions(op: Any) -> list[Callable[..., Any]]:
    found = [op.decompose] if op._can_decompose() else []
    tables = _core_decompositions(), decomposition_table
    return [*found, *dict.fromkeys(table[op] for table in tables if op in table)]


class _UndispatchedCalls(TorchFunctionMode):  # type: ignore[misc]
    """These reach no op, so a recording would leave them out."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.Tensor.register_hook, torch.Tensor.backward, torch.autograd.grad):
            raise Untraceable(f"a call of autograd's {function.__name__} in the forward pass")
        if function != torch.Tensor.data.__set__:
            return function(*args, **(kwargs or {}))
        tensor, new = args
        if tensor.shape != new.shape or tensor.dtype != new.dtype:
            raise Untraceable("an assignment to .data of another shape or dtype")
        tensor.detach().copy_(new.detach())
        return None


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, fake_mode: Any) -> None:
        super().__init__()
        self.recording, self._fake_mode = AtenGraph(), fake_mode
        self.has_gradients = torch.is_grad_enabled()
        self._slots: dict[int, tuple[Any, Slot]] = {}  # by the id of the tensor, which is kept alive
        self._fakes: dict[int, tuple[Any, Any]] = {}  # likewise, for real tensors
        self._floats: dict[int, Any] = {}
        self._decomposing: list[Any] = []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Autocast's cache would keep fake tensors, and hide their casts from the next recording.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(torch.set_grad_enabled(self.has_gradients))
            for context in (
                self._fake_mode,
                enable_python_dispatcher(),
                torch._C._AutoDispatchBelowAutograd(),
                self,
                _UndispatchedCalls(),
            ):
                stack.enter_context(context)
            yield

    def declare(self, fake: Any) -> Slot:
        if reason := obstacle(fake):
            raise Untraceable(reason)
        shape, strides = (tuple(map(expression, sizes)) for sizes in (fake.shape, fake.stride()))
        slot = Slot(shape, DTYPES[fake.dtype], strides, expression(fake.storage_offset()), _order(fake))
        self._slots[id(fake)] = fake, slot
        return slot

    def add_input(self, x: Any, real: Any = None) -> None:
        """`x` is fake or symbolic. It also stands for the `real` tensor, should code reach that."""
        self.recording.inputs.append(self.declare(x) if isinstance(x, torch.Tensor) else expression(x))
        if real is not None:
            self._fakes[id(real)] = real, x

    def add_float(self, fake: Any) -> None:
        """Dynamo passes a float that varies as a tensor, of which its graph takes the item."""
        self._floats[id(fake)] = fake.item_memo
        self.add_input(fake.item_memo)
        op, arguments = aten.scalar_tensor.default, {"s": expression(fake.item_memo)}
        self.recording.steps.append(
            OpStep(op, rules["scalar_tensor"][0], arguments, [self.declare(fake)], True)
        )

    def _fake(self, x: Any) -> Any:
        """A real tensor that is no input is a constant."""
        if isinstance(x, list | tuple):
            return list(map(self._fake, x))
        if not isinstance(x, torch.Tensor) or id(x) in self._slots:
            return x
        if id(x) not in self._fakes:
            if reason := obstacle(x):
                raise Untraceable(reason)
            with _disable_current_modes():
                fake = self._fake_mode.from_tensor(x.detach(), static_shapes=True)
                self.declare(fake).constant = array_of(x).copy()
                fake.constant = x.detach().clone() if x.numel() == 1 else None  # so Python may look at it
            self._fakes[id(x)] = x, fake
        return self._fakes[id(x)][1]

    def noted(self, x: Any) -> Any:
        """An argument or a result, with slots for its tensors and expressions for its sizes."""
        if isinstance(x, list | tuple):
            return list(map(self.noted, x))
        return self._slots[id(self._fake(x))][1] if isinstance(x, torch.Tensor) else expression(x)

    def block(self, function: Callable[[], Sequence[Any]]) -> StepBlock:
        outer, self.recording.steps = self.recording.steps, []
        try:
            results = self.noted(function())
            return StepBlock(self.recording.steps, results)
        finally:
            self.recording.steps = outer

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return op(*args)
        if op is aten.item.default and id(args[0]) in self._floats:
            return self._floats[id(args[0])]
        args, kwargs = self._fake(args), {name: self._fake(x) for name, x in (kwargs or {}).items()}
        arguments = {x.name: kwargs.get(x.name, x.default_value) for x in op._schema.arguments}
        arguments.update(zip(arguments, args, strict=False))
        if torch.Tag.data_dependent_output in op.tags or op is aten.is_nonzero.default:
            return self._number(op, args)
        if op is aten.lift_fresh.default:  # what `torch.tensor` gives may be written
            op = aten.lift_fresh_copy.default
        if (rule := rule_for(op, arguments)) is not None:
            results = FAKE_RESULTS[op](**arguments) if op in FAKE_RESULTS else op(*args, **kwargs)
        elif op._schema.is_mutable and _functional(op) is not None:
            return self._write(op, arguments)
        elif (results := self._decomposed(op, args, kwargs)) is not NotImplemented:
            return results
        elif op._schema.is_mutable or op.overloadpacket in _BATCH_NORMS:
            raise Untraceable(f"{op.overloadpacket}, which writes its operands")
        else:
            results = op(*args, **kwargs)
        self._note(OpStep(op, rule, {}, [], self._is_differentiating), arguments, tree_leaves(results))
        return results

    @property
    def _is_differentiating(self) -> bool:
        """Where no gradient will be taken, nothing needs to be detached."""
        return bool(torch.is_grad_enabled()) or not self.has_gradients

    def _note(self, step: OpStep, arguments: dict[str, Any], results: list[Any]) -> None:
        operands = [x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)]
        tensors = [x for x in results if isinstance(x, torch.Tensor)]
        if free_unbacked_symbols([x for x in results if isinstance(x, (torch.Tensor, *SYMBOLIC))]):
            raise Untraceable(f"{step.op.overloadpacket}, whose size or number depends on a tensor's values")
        step.arguments.update((name, self.noted(x)) for name, x in arguments.items())
        if step.op is aten.copy_.default:
            self._note_write(step.arguments["self"])
        elif not tensors or (id(tensors[0]) in self._slots and len(tensors) == 1):
            return  # a question about sizes, or an op that gives its operand back
        elif step.op is aten.detach.default and self._is_just_made(source := step.arguments["self"]):
            self._slots[id(tensors[0])] = tensors[0], source
            return
        else:
            step.results.extend(self._result(step, tensor, operands[:1]) for tensor in tensors)
        if step.op.overloadpacket in _BATCH_NORMS and arguments.get(
            "training", arguments.get("use_input_stats")
        ):
            for slot in slots_in([step.arguments.get(name) for name in ("running_mean", "running_var")]):
                self._note_write(slot)
        self.recording.steps.append(step)

    def _is_just_made(self, slot: Slot) -> bool:
        """Under a mode, PyTorch detaches what `zeros` and its kin give."""
        last = self.recording.steps[-1] if self.recording.steps else None
        if not isinstance(last, OpStep) or last.results != [slot]:
            return False
        return "pin_memory" in last.arguments and not last.op.__name__.startswith(("to.", "_to_copy."))

    def _result(self, step: OpStep, tensor: Any, operands: Sequence[Any]) -> Slot:
        slot = self.declare(tensor)
        for viewed in (self.noted(x) for x in operands if memory_of(x) == memory_of(tensor)):
            if step.rule is None:  # PyTorch would be handed a copy
                raise Untraceable(f"{step.op.overloadpacket}, a view that has no rule")
            detaches = step.op is aten.detach.default or not step.has_gradient
            slot.base, slot.detached = viewed.root, slot if detaches else viewed.detached
        return slot

    def _note_write(self, target: Slot) -> None:
        if target.root.constant is not None:
            raise Untraceable("a write to a tensor that is no parameter, buffer or argument")
        self.recording.written.add(target.root)

    def _write(self, op: Any, arguments: dict[str, Any]) -> Any:
        outs = [arguments.pop(x.name) for x in op._schema.arguments if x.is_out]
        args = list(arguments.values())
        with self:
            found = _functional(op)(**arguments)
        if torch.Tag.inplace_view in op.tags:
            if any(self.noted(args[0]) is x for x in self.recording.inputs) or op is aten.resize_.default:
                raise Untraceable(f"{op.overloadpacket}, which changes the shape of a tensor in place")
            self._slots[id(args[0])] = args[0], self.noted(found)
            return args[0] if op is aten.detach_.default else op(**arguments)
        targets = outs or args[:1]
        with self:
            for target, value in zip(tree_leaves(targets), tree_leaves(found), strict=True):
                if outs and target.shape != value.shape:
                    raise Untraceable(f"{op.overloadpacket} with an out= of another shape")
                aten.copy_(target, value)
        return None if not op._schema.returns else tuple(targets) if targets[1:] else targets[0]

    def _decomposed(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        steps, start = self.recording.steps, len(self.recording.steps)
        # Two ops may each be written with the other.
        if self._decomposing.count(op) > 1 or op.overloadpacket in _NEVER_DECOMPOSED:
            return NotImplemented
        for decomposition in _decompositions(op):
            self._decomposing.append(op)
            try:
                with self:
                    results = decomposition(*args, **kwargs)
            except Untraceable:
                results = NotImplemented
            finally:
                self._decomposing.pop()
            is_native = all(step.rule is not None for step in op_steps(steps[start:]))
            if results is not NotImplemented and (is_native or op._schema.is_mutable):
                return results
            del steps[start:]
        return NotImplemented

    def _number(self, op: Any, args: Sequence[Any]) -> Any:
        """What Python asks of a tensor's values. Those of constants are known."""
        if all(x.constant is not None for x in args if isinstance(x, torch.Tensor)):
            with _disable_current_modes():
                return op(*(getattr(x, "constant", x) for x in args))
        if op is aten.is_nonzero.default and self._is_draw_below_zero(self.noted(args[0])):
            return False
        raise Untraceable("Python code that depends on a tensor's values")

    def _is_draw_below_zero(self, flag: Slot) -> bool:
        """As in `if torch.rand([]) < p`, with which models drop layers, at p = 0."""
        makers = {slot: step for step in op_steps(self.recording.steps) for slot in step.results}
        test = makers.get(flag)
        if test is None or test.op is not aten.lt.Scalar or test.arguments["other"] != 0:
            return False
        draw = test.arguments["self"]
        return draw in makers and makers[draw].op is aten.rand.default and draw not in self.recording.written
