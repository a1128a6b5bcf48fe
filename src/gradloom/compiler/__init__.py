"""From a graph to a plan of fused kernels over buffers, for any back end."""

from collections.abc import Mapping, Sequence
from functools import partial

from gradloom.compiler.fusion import fuse
from gradloom.compiler.layouts import choose_layouts
from gradloom.compiler.memory import plan_memory
from gradloom.compiler.plan import Access, Buffer, Kernel, Plan
from gradloom.compiler.schedule import schedule
from gradloom.compiler.simplify import simplify
from gradloom.compiler.splitting import split_scan
from gradloom.ir import Graph, Layout

__all__ = ["Access", "Buffer", "Kernel", "Plan", "lower"]


def lower(
    graph: Graph, input_layouts: Sequence[Layout], overwrites: Mapping[int, int], threads: int = 1
) -> Plan:
    """Run all passes. `overwrites` maps an output's position to that of the dense input it replaces."""
    return _plan(simplify(graph), input_layouts, overwrites, threads)


def _plan(graph: Graph, input_layouts: Sequence[Layout], overwrites: Mapping[int, int], threads: int) -> Plan:
    placed = choose_layouts(graph, input_layouts, overwrites)
    return plan_memory(placed, schedule(placed, fuse(placed)), partial(_plan_graphs, threads))


def _plan_graphs(threads: int, kernel: Kernel) -> list[Plan]:
    """Each graph of a branch or a loop works in place on the carries, and reads all else where it lies."""
    (node,), plans = kernel.nodes, []
    carried, sliced = node.settings["carried"], node.settings.get("sliced", 0)
    layouts = [kernel.reads[value].layout._replace(offset=0) for value in node.inputs]
    for graph in node.graphs:
        for place in range(carried, carried + sliced):
            shape, strides = graph.inputs[place].type.shape, layouts[place].strides[1:]
            layouts[place] = Layout(shape, strides) if "length" in node.settings else Layout.dense(shape)
        own = layouts[: len(graph.inputs)]
        if "length" in node.settings and (split := split_scan(node, own, threads)):
            graph, own, kernel.parts, kernel.part_strides = split
        changed = [place for place in range(carried) if graph.outputs[place] is not graph.inputs[place]]
        outputs = [*(graph.outputs[place] for place in changed), *graph.outputs[carried:]]
        plans.append(_plan(Graph(graph.inputs, graph.nodes, outputs), own, dict(enumerate(changed)), threads))
    return plans
