"""The one intermediate representation that tracing, autodiff and the compiler all speak."""

from gradloom.ir.graph import IRGraph, Node, Value, live_nodes
from gradloom.ir.layout import Layout
from gradloom.ir.primitive import Kind, Primitive
from gradloom.ir.types import Array, DType, Shape, Type

Graph = IRGraph  # its released name, which is also that of `gl.Graph`

__all__ = [
    "Array",
    "DType",
    "Graph",
    "IRGraph",
    "Kind",
    "Layout",
    "Node",
    "Primitive",
    "Shape",
    "Type",
    "Value",
    "live_nodes",
]
