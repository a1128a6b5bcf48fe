"""From a graph to a plan of fused kernels over buffers, and from that to a program, for any back end."""

from gradloom.compiler.lowering import lower
from gradloom.compiler.plan import Access, Kernel, Lowered, Plan
from gradloom.compiler.planning import Options, make_plan
from gradloom.compiler.program import Op, Program

__all__ = ["Access", "Kernel", "Lowered", "Op", "Options", "Plan", "Program", "lower", "make_plan"]
