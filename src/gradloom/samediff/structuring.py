"""Rebuilding branches and loops from dataflow in the style of TensorFlow 1.

Each value gets marks: the loops that it changes in, and the sides of the Switches that it lies behind. A
Merge or an Exit takes a mark away again, and the steps with that mark become one branch's or loop's scopes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from gradloom.graphs.control import branch, repeat_while
from gradloom.graphs.program import ABSENT, MOST_STEPS, Dataflow, Step, check_nesting, in_order
from gradloom.samediff.numbering import CONTROL, CONTROL_TYPE
from gradloom.samediff.records import NodeRecord, Port

Marks = frozenset[Hashable]

_INPUT_COUNTS = {"switch": 2, "merge": 2}


def role(node: NodeRecord | None) -> str | None:
    return CONTROL.get(node.number) if node is not None and node.type == CONTROL_TYPE else None


def _name_scope(node: NodeRecord) -> str:
    return node.name.rpartition("/")[0]


def _pivots(nodes: Iterable[NodeRecord]) -> dict[str, NodeRecord]:
    """By name scope, its one Switch of a predicate on itself. TensorFlow starts each branch with one."""
    found = defaultdict[str, list[NodeRecord]](list)
    for node in nodes:
        if role(node) == "switch" and len(set(node.inputs)) == 1:
            found[_name_scope(node)].append(node)
    return {scope: own[0] for scope, own in found.items() if scope and len(own) == 1}


def _fault(node: NodeRecord, text: str) -> ValueError:
    return ValueError(f"node {node.name!r} ({role(node)}) {text}")


@dataclass(eq=False)
class _LoopFrame:
    """Each variable's Merge with where it starts and how it goes on, the LoopCond, and the Exits."""

    variables: dict[NodeRecord, tuple[Port, Port]] = field(default_factory=dict)
    condition: Port | None = None
    exits: dict[NodeRecord, NodeRecord] = field(default_factory=dict)  # to the Merge of each
    effects: dict[Unit, bool] = field(default_factory=dict)  # and whether each is in the body, or the test

    @property
    def name(self) -> str:
        return next(iter(self.variables)).name

    @property
    def ports(self) -> list[Port]:
        assert self.condition is not None
        return [self.condition, *(port for pair in self.variables.values() for port in pair)]


@dataclass(eq=False)
class _Branch:
    """Merges on one predicate that do not depend on each other, with their false and true inputs.

    Or else no Merge, but an effect on one side.
    """

    predicate: Port
    merges: dict[NodeRecord, tuple[Port, Port]] = field(default_factory=dict)
    effects: dict[Unit, bool] = field(default_factory=dict)  # and whether each is on the true side

    @property
    def name(self) -> str:
        return next(iter(self.merges or self.effects)).name

    @property
    def ports(self) -> list[Port]:
        return [self.predicate, *(port for pair in self.merges.values() for port in pair)]


Unit: TypeAlias = NodeRecord | _LoopFrame | _Branch  # what becomes one step


def _effects(unit: _LoopFrame | _Branch, side: bool) -> list[Unit]:
    return [effect for effect, own in unit.effects.items() if own == side]


class Structure:
    """`steps` are the outermost ones, and `name` gives the value that a port stands for."""

    def __init__(
        self,
        nodes: Mapping[int, NodeRecord],
        names: Mapping[Port, str],
        step_of: Callable[[NodeRecord], Step],
    ) -> None:
        self._nodes, self._names, self._step_of = nodes, names, step_of
        self._loops: dict[NodeRecord, _LoopFrame] = {}  # of each loop's Merges and Exits
        self._branches: dict[Hashable, _Branch] = {}
        self._marks: defaultdict[Port, Marks] = defaultdict(frozenset)
        self._levels = defaultdict[int, int](int)  # the longest chain of Merges that ends at a node
        self._makers: dict[str, Unit] = {}
        self._unit_marks: dict[Unit, Marks] = {}
        self._steps: dict[Unit, Step] = {}
        self._plain: dict[NodeRecord, Step] = {}
        self._aliases: dict[Port, Port] = {}
        self._origins: dict[Port, Port] = {}  # the same, but seeing through identities too
        self._placed = 0
        self._pivots = _pivots(nodes.values())
        self._find_loops()
        unit: Unit
        for unit in in_order(
            list[NodeRecord | _LoopFrame](nodes.values()), self._before, lambda unit: unit.name
        ):
            if isinstance(unit, _LoopFrame):
                self._close_loop(unit)
            else:
                self._mark(unit)
        for node, step in self._plain.items():
            if step.effect:
                self._house(node)
        for unit in in_order(self._unit_marks, self._feeding, lambda unit: unit.name):
            self._steps[unit] = self._built(unit)
        self.steps = tuple(step for unit, step in self._steps.items() if not self._unit_marks[unit])

    def name(self, port: Port) -> str:
        return self._names[self._aliases.get(port, port)]

    def is_outermost(self, port: Port) -> bool:
        return not self._marks[port]

    def _find_loops(self) -> None:
        frames, by_role = (
            defaultdict[int, _LoopFrame](_LoopFrame),
            defaultdict[str | None, list[NodeRecord]](list),
        )
        for node in self._nodes.values():
            by_role[kind := role(node)].append(node)
            if kind and len(node.inputs) != _INPUT_COUNTS.get(kind, 1):
                raise _fault(node, f"has {len(node.inputs)} inputs")
        for merge in by_role["merge"]:
            ports = {role(self._nodes.get(port.id)): port for port in merge.inputs}
            if "next_iteration" in ports:
                if "enter" not in ports or not (frame := self._nodes[ports["enter"].id].integers):
                    raise _fault(merge, "has a NextIteration, but no Enter that names a loop")
                self._loops[merge] = frames[frame[0]]
                frames[frame[0]].variables[merge] = ports["enter"], ports["next_iteration"]
        for switch in by_role["switch"]:
            loop, flag = self._loop_through(switch), switch.inputs[1]
            if loop is not None and loop.condition not in (None, flag):
                raise _fault(switch, "is steered by a second LoopCond of its loop")
            if loop is not None:
                loop.condition = flag
        for merge in self._loops:
            if self._loops[merge].condition is None:
                raise _fault(merge, "is in a loop that no LoopCond ends")
        for exit in by_role["exit"]:
            source = self._nodes.get(exit.inputs[0].id)
            if not source or not (loop := self._loop_through(source)) or exit.inputs[0].output:
                raise _fault(exit, "does not take a loop variable from the false side of its Switch")
            self._loops[exit], loop.exits[exit] = loop, self._nodes[source.inputs[0].id]

    def _loop_through(self, switch: NodeRecord) -> _LoopFrame | None:
        """The loop, if this is the Switch of one of its variables."""
        if role(switch) != "switch":
            return None
        merge, test = (self._nodes.get(port.id) for port in switch.inputs)
        return (
            self._loops.get(merge) if merge and (role(merge), role(test)) == ("merge", "loop_cond") else None
        )

    def _before(self, unit: NodeRecord | _LoopFrame) -> Iterable[NodeRecord | _LoopFrame]:
        if isinstance(unit, _LoopFrame):
            return [*unit.variables, *self._sources(unit.ports)]
        if unit in self._loops:
            loop = self._loops[unit]
            return [loop] if unit in loop.exits else self._sources(loop.variables[unit][:1])
        if role(unit) == "merge" and (pivot := self._pivots.get(_name_scope(unit))):
            return [*self._sources(unit.inputs), pivot]
        return self._sources(unit.inputs)

    def _sources(self, ports: Iterable[Port]) -> list[NodeRecord]:
        return [self._nodes[port.id] for port in ports if port.id in self._nodes]

    def _joined(self, ports: Iterable[Port]) -> Marks:
        marks = frozenset[Hashable]().union(*(self._marks[port] for port in ports))
        check_nesting(len(marks) // 2)  # a loop's body has two
        return marks

    def _origin(self, port: Port) -> Port:
        return self._origins.get(port, port)

    def _alias(self, port: Port, source: Port, marks: Marks) -> None:
        self._aliases[port], self._origins[port] = self._aliases.get(source, source), self._origin(source)
        self._marks[port] = marks

    def _add(self, unit: Unit, ports: Iterable[Port], marks: Marks) -> None:
        self._unit_marks[unit] = marks
        for port in ports:
            self._marks[port], self._makers[self._names[port]] = marks, unit

    def _mark(self, node: NodeRecord) -> None:
        kind, own, loop = role(node), Port(node.id), self._loops.get(node)
        if loop is not None and kind == "exit":
            return
        inputs = node.inputs if loop is None else loop.variables[node][:1]
        marks = self._joined(inputs)
        self._levels[node.id] = max((self._levels[port.id] for port in inputs), default=0)
        if loop is not None:
            self._marks[own] = marks | {loop}
        elif kind == "merge":
            self._merge(node, marks)
        elif kind == "switch":
            # A loop's flag is its own, even where two loops test one value.
            test = (
                inputs[1] if role(self._nodes.get(inputs[1].id)) == "loop_cond" else self._origin(inputs[1])
            )
            for side in (0, 1):
                self._alias(Port(node.id, side), inputs[0], marks | {(test, side)})
        elif kind:
            self._alias(own, inputs[0], marks)
        else:
            step = self._plain[node] = self._step_of(node)
            self._add(node, [Port(node.id, place) for place in range(len(step.outputs))], marks)
            if step.op == "identity":
                self._origins[own] = self._origin(inputs[0])

    def _merge(self, node: NodeRecord, marks: Marks) -> None:
        """One input may lack the mark: a constant in a branch has no Switch before it."""
        first, second = (self._marks[port] for port in node.inputs)
        sides = [mark for mark in first ^ second if isinstance(mark, tuple)]
        if not sides and (pivot := self._pivots.get(_name_scope(node))):
            # Both may. Then TensorFlow's habits tell: its pivot has the predicate, and false comes first.
            sides = [(self._origin(pivot.inputs[1]), 1)]
            second, marks = second | set(sides), marks | self._joined(pivot.inputs)
        opposed = [(test, side) for test, side in sides if side and (test, 0) in sides] or sides
        if len(opposed) != 1 or any(
            {(opposed[0][0], 0), (opposed[0][0], 1)} <= own for own in (first, second)
        ):
            raise _fault(node, "does not join the two sides of one Switch")
        ((test, side),) = opposed
        true_first = ((test, side) in first) == bool(side)
        marks, self._levels[node.id] = marks - {(test, 0), (test, 1)}, self._levels[node.id] + 1
        unit = self._branches.setdefault((test, marks, self._levels[node.id]), _Branch(test))
        left, right = node.inputs
        unit.merges[node] = (right, left) if true_first else (left, right)
        self._add(unit, [Port(node.id)], marks)

    def _close_loop(self, loop: _LoopFrame) -> None:
        marks = self._joined(loop.ports) - {loop, (loop.condition, 1)}
        for exit in loop.exits:
            self._levels[exit.id] = 1 + max(self._levels[port.id] for port in loop.ports)
        firsts = {merge: exit for exit, merge in reversed(loop.exits.items())}
        self._add(loop, [Port(exit.id) for exit in firsts.values()], marks)
        for exit, merge in loop.exits.items():
            self._alias(Port(exit.id), Port(firsts[merge].id), marks)

    def _house(self, effect: Unit) -> None:
        """No Merge or Exit leads to an assertion. So put it in its loops, and in branches of its own."""
        while marks := self._unit_marks[effect]:
            loops = [mark for mark in marks if isinstance(mark, _LoopFrame)]
            bodies = {(loop.condition, 1) for loop in loops}
            sides = [mark for mark in marks if isinstance(mark, tuple) and mark not in bodies]
            outer = frozenset[Hashable]().union(
                *(self._unit_marks[loop] for loop in loops), *(self._marks[test] for test, _ in sides)
            )
            host: _Branch | _LoopFrame
            if inner_sides := sorted(side for side in sides if side not in outer):
                test, side = inner_sides[0]
                host = _Branch(test, effects={effect: bool(side)})
                self._unit_marks[host] = marks - {(test, side)}
            elif len(inner_loops := [loop for loop in loops if loop not in outer]) == 1:
                host, housed = inner_loops[0], bool(inner_loops[0].effects)
                host.effects[effect] = (host.condition, 1) in marks
                if housed:
                    return
            else:
                raise ValueError(f"node {effect.name!r} lies in loops that are not nested")
            effect = host

    def _feeding(self, unit: Unit) -> Iterable[Unit]:
        ports, effects = (unit.inputs, {}) if isinstance(unit, NodeRecord) else (unit.ports, unit.effects)
        return [*filter(None, (self._makers.get(self.name(port)) for port in ports)), *effects]

    def _built(self, unit: Unit) -> Step:
        if isinstance(unit, NodeRecord):
            return replace(self._plain[unit], inputs=tuple(map(self.name, unit.inputs)))
        if isinstance(unit, _Branch):
            scopes = {}
            for title, side in (("then_branch", 1), ("else_branch", 0)):
                ports = [pair[side] for pair in unit.merges.values()]
                scopes[title] = self._scope((), ports, (unit.predicate, side), _effects(unit, bool(side)))
            outputs = tuple(self._names[Port(merge.id)] for merge in unit.merges)
            name, flag = outputs[0] if outputs else unit.name, self.name(unit.predicate)
            return Step(name, "cond", (flag,), outputs, branch, scopes=scopes, effect=bool(unit.effects))
        starts, following = zip(*unit.variables.values(), strict=True)
        state = tuple(self._names[Port(merge.id)] for merge in unit.variables)
        scopes = {
            "test": self._scope(state, unit.ports[:1], unit, _effects(unit, False)),
            "body": self._scope(state, following, unit, _effects(unit, True)),
        }
        exits = {merge: self.name(Port(exit.id)) for exit, merge in unit.exits.items()}
        outputs = tuple(exits.get(merge, ABSENT) for merge in unit.variables)
        inputs, effect = tuple(map(self.name, starts)), bool(unit.effects)
        return Step(state[0], "while_loop", inputs, outputs, repeat_while, scopes=scopes, effect=effect)

    def _scope(
        self, inputs: tuple[str, ...], ports: Sequence[Port], mark: Hashable, effects: Iterable[Unit]
    ) -> Dataflow:
        def inside(names: Iterable[str]) -> Iterable[Step]:
            units = filter(None, map(self._makers.get, names))
            return (self._steps[unit] for unit in units if mark in self._unit_marks[unit])

        outputs = tuple(map(self.name, ports))
        ends = [*(self._steps[unit] for unit in effects), *inside(outputs)]
        steps = in_order(ends, lambda step: inside(step.reads), lambda step: step.name)
        self._placed += len(steps)
        if self._placed > MOST_STEPS:
            raise ValueError(
                f"expected at most {MOST_STEPS:,} nodes, counting each in every branch that uses it"
            )
        return Dataflow(inputs, tuple(steps), outputs)
