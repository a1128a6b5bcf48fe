"""Giving values buffers, and updating them in place where that is safe."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from gradloom.compiler.fusion import FusionGroup
from gradloom.compiler.layouts import PlacedGraph, elementwise_results, reads_elementwise, replacements
from gradloom.compiler.plan import Access, Allocation, Kernel
from gradloom.ir import Array, Kind, Layout, Node, Value
from gradloom.ir.settings import Arrangement, Slicing
from gradloom.ops.views import arrange_p, unset_p


def assign_buffers(graph: PlacedGraph, groups: Sequence[FusionGroup]) -> tuple[list[Kernel], list[Array]]:
    """A kernel for each group, with any copies between them, and the constants that they read."""
    planner = _Planner(graph, groups)
    for group in groups:
        planner.add(group)
    fresh = [value for position, value in enumerate(graph.outputs) if position not in graph.overwrites]
    for slot, value in enumerate(fresh, len(graph.inputs)):
        assert planner.buffers[value].slot is None
        planner.buffers[value].slot = slot
    for value, input in graph.replaced_inputs().items():
        planner.replace_input(value, input)
    for slot, buffer in enumerate(planner.constants, len(graph.inputs) + len(fresh)):
        buffer.slot = slot
    kernels = [kernel for kernel in planner.kernels if 0 not in kernel.domain or kernel.node_of(Kind.OPAQUE)]
    return kernels, list(planner.constants.values())


class _Planner:
    def __init__(self, graph: PlacedGraph, groups: Sequence[FusionGroup]) -> None:
        self.graph = graph
        self.kernels: list[Kernel] = []
        self.buffers = {value: Allocation(value.type.nbytes, slot) for slot, value in enumerate(graph.inputs)}
        self.constants: dict[Allocation, Array] = {}
        self._uses: dict[Allocation | None, list[int]] = defaultdict(list)  # positions in `kernels`
        self._last_reader: dict[Value | None, FusionGroup | None] = {}
        for group in groups:
            self._last_reader.update(dict.fromkeys(graph.bases_read(group.nodes), group))
        self._last_reader.update(dict.fromkeys(graph.outputs))
        # An input's memory may be updated only on the way to that input's own final contents.
        # A value on that way which is an output too needs memory of its own, and so do those before it.
        self._becomes, outputs = graph.replaced_inputs(), set(graph.outputs)
        for node in reversed(graph.nodes):
            for old, new in replacements(node):
                base = graph.places[old].base
                if new in self._becomes and base is not None and base not in outputs:
                    self._becomes.setdefault(base, self._becomes[new])

    def _access(self, value: Value) -> Access:
        base, layout = self.graph.places[value]
        if base is None:
            return Access(None, layout, value.type.dtype)
        if base not in self.buffers:
            self.buffers[base] = Allocation(base.type.nbytes)
            if base.array is not None:
                self.constants[self.buffers[base]] = base.array
        number = base.array.item() if base.array is not None and base.array.size == 1 else None
        return Access(self.buffers[base], layout, value.type.dtype, number)

    def _append(self, kernel: Kernel) -> None:
        for access in (*kernel.reads.values(), *kernel.writes.values()):
            self._uses[access.buffer].append(len(self.kernels))
        self.kernels.append(kernel)

    def _append_copy(self, value: Value, source: Access, target: Allocation) -> None:
        node = Node.create(arrange_p, [value], Arrangement(order=source.layout.order))
        written = Access(target, source.layout, source.dtype)
        self._append(Kernel(value.type.shape, [node], {value: source}, {node.output: written}))

    def add(self, group: FusionGroup) -> None:
        made = {value for node in group.nodes for value in node.outputs}
        reads = {
            value: self._access(value) for node in group.nodes for value in node.inputs if value not in made
        }
        writes = {}
        for node in group.nodes:
            if node.primitive is unset_p:
                self._access(node.output)
                return
            replaced = len(replacements(node))
            stores_all = node.primitive.kind in (Kind.CONTROL, Kind.OPAQUE)
            in_registers = () if stores_all else elementwise_results(node)
            for position, value in enumerate(node.outputs):
                if position < replaced:
                    writes[value] = self._update(group, node, position)
                elif value not in in_registers or value in self._last_reader:
                    writes[value] = self._access(value)
        self._append(Kernel(group.domain, group.nodes, reads, writes))

    def _update(self, group: FusionGroup, node: Node, changed: int) -> Access:
        """Where the node writes: over the operand if nothing needs that any more, else over a copy."""
        old, new = node.inputs[changed], node.outputs[changed]
        base, layout = self.graph.places[old]
        assert base is not None
        if node.primitive.kind is Kind.UPDATE:
            layout = layout.slice(Slicing.of(node).ranges)
        source = self._access(old)
        foreign = base.array is not None or self.buffers[base].slot is not None
        allowed = not foreign or (new in self._becomes and self.buffers[self._becomes[new]] is source.buffer)
        others = [
            (place.layout, elementwise)
            for member in group.nodes
            for position, (_, place, elementwise) in enumerate(self.graph.operands(member))
            if place.base is base and (member, position) != (node, changed)
        ]
        if allowed and self._last_reader[base] is group and _reads_before_writing(others, layout):
            self.buffers[new] = self.buffers[base]
        else:
            self.buffers[new] = Allocation(old.type.nbytes)
            self._append_copy(old, source, self.buffers[new])
        return Access(self.buffers[new], layout, source.dtype)

    def replace_input(self, value: Value, input: Value) -> None:
        """Compute `value` straight into the input's memory if it is free by then, else copy it last."""
        new, old = self.buffers[value], self.buffers[input]
        if new is old:
            return
        first = self._uses[new][0]
        kernel = self.kernels[first]
        (written,) = (access.layout for access in kernel.writes.values() if access.buffer is new)
        layouts = {operand: access.layout for operand, access in kernel.reads.items() if access.buffer is old}
        reads = [
            (layouts[operand], reads_elementwise(node, position))
            for node in kernel.nodes
            for position, operand in enumerate(node.inputs)
            if operand in layouts
        ]
        if max(self._uses[old][-1:], default=0) <= first and _reads_before_writing(reads, written):
            new.slot = old.slot
        else:
            self._append_copy(value, self._access(value), old)


def _reads_before_writing(reads: Iterable[tuple[Layout, bool]], written: Layout) -> bool:
    """Whether a kernel reads an element that it writes only at the point where it then writes it."""
    return all(
        (elementwise and layout == written) or not layout.overlaps(written) for layout, elementwise in reads
    )
