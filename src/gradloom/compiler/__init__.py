"""From a graph to a plan of fused kernels over buffers, for any back end."""

from collections.abc import Mapping, Sequence

from gradloom.compiler.fusion import fuse
from gradloom.compiler.layouts import choose_layouts
from gradloom.compiler.memory import plan_memory
from gradloom.compiler.plan import Access, Buffer, Kernel, Plan
from gradloom.compiler.schedule import schedule
from gradloom.compiler.simplify import simplify
from gradloom.ir import Graph, Layout

__all__ = ["Access", "Buffer", "Kernel", "Plan", "lower"]


def lower(graph: Graph, input_layouts: Sequence[Layout], overwrites: Mapping[int, int]) -> Plan:
    """Run all passes. `overwrites` maps an output's position to that of the dense input it replaces."""
    placed = choose_layouts(simplify(graph), input_layouts, overwrites)
    return plan_memory(placed, schedule(placed, fuse(placed)))
