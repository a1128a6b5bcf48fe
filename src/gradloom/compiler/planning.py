"""The order of the passes, for a graph and for the graphs that its branches and loops hold."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gradloom.compiler.arena import pack_arena
from gradloom.compiler.fusion import fuse
from gradloom.compiler.inlining import is_small
from gradloom.compiler.layouts import choose_layouts
from gradloom.compiler.lowering import MOST_LOCAL_BYTES, lower_alone
from gradloom.compiler.memory import assign_buffers
from gradloom.compiler.plan import Allocation, Kernel, Plan
from gradloom.compiler.rematerialise import rematerialise
from gradloom.compiler.schedule import schedule
from gradloom.compiler.simplify import simplify
from gradloom.compiler.splitting import split_scan
from gradloom.compiler.staging import join_stages
from gradloom.ir import IRGraph, Kind, Layout, Node
from gradloom.ir.settings import Control, Loop, Scan
from gradloom.ir.sizes import is_at_most


class Options(NamedTuple):
    """All that the passes know of the device."""

    threads: int = 1  # among which a scan may be split
    # Whether the back end can write a node's code into that of a whole branch or loop, or of several stages.
    can_inline: Callable[[Node], bool] | None = None


def make_plan(
    graph: IRGraph, input_layouts: Sequence[Layout], overwrites: Mapping[int, int], options: Options
) -> Plan:
    """Run all passes. `overwrites` maps an output's position to that of the dense input it replaces."""
    return _plan(simplify(graph), input_layouts, overwrites, options)


def _plan(graph: IRGraph, layouts: Sequence[Layout], overwrites: Mapping[int, int], options: Options) -> Plan:
    placed = choose_layouts(graph, layouts, overwrites)
    kernels, constants = assign_buffers(placed, schedule(placed, rematerialise(placed, fuse(placed))))
    for kernel in kernels:
        if kernel.node_of(Kind.CONTROL):
            _plan_control(options, kernel)
    if options.can_inline is not None:
        kernels = join_stages(kernels, options.threads, options.can_inline)
    return Plan(kernels, constants, pack_arena(kernels))


def _plan_control(options: Options, kernel: Kernel) -> None:
    """Each graph of a branch or a loop works in place on the carries, and reads all else where it lies."""
    (node,) = kernel.nodes
    settings, graphs = Control.of(node), node.graphs
    carried, operands = settings.carried, node.inputs[: len(graphs[0].inputs)]
    layouts = [kernel.reads[value].layout._replace(offset=0) for value in operands]
    if isinstance(settings, Loop):
        for place in range(carried, carried + settings.sliced):
            shape, strides = settings.body.inputs[place].type.shape, layouts[place].strides[1:]
            layouts[place] = Layout(shape, strides) if isinstance(settings, Scan) else Layout.dense(shape)
    inlines = options.can_inline is not None and is_small([node], options.can_inline)
    # Carries that fit in registers are better off there than shared among threads.
    is_local = inlines and all(
        is_at_most(value.type.nbytes, MOST_LOCAL_BYTES) for value in operands[:carried]
    )
    threads = 1 if is_local else options.threads
    if isinstance(settings, Scan) and (split := split_scan(settings, layouts, threads)):
        graphs, layouts, kernel.parts = [split.body], split.layouts, split.parts
        kernel.rows = split.rows
    if inlines:
        options = Options()  # what it holds becomes part of the same function
    for graph in graphs:
        changed = [place for place in range(carried) if graph.outputs[place] is not graph.inputs[place]]
        outputs = [*(graph.outputs[place] for place in changed), *graph.outputs[carried:]]
        plan = _plan(IRGraph(graph.inputs, graph.nodes, outputs), layouts, dict(enumerate(changed)), options)
        kernel.plans.append(plan)
        for inner in plan.kernels:
            inner.serial = inlines or kernel.parts > 1
    if inlines:
        kernel.inlined = lower_alone(kernel)
    kernel.workspace = Allocation(kernel.parts * kernel.part_bytes)
