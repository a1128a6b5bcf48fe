"""Graphs of named values: what tracing and the importers give, and what the exporter takes."""

from gradloom.core.namespaces import showing
from gradloom.graphs.graph import Graph
from gradloom.graphs.tracing import trace

__all__ = ["Graph", "trace"]
__dir__ = showing(__all__)
