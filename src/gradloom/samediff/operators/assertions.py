"""Assertions. Their strings are no tensors: they leave the graph as it is loaded, for the error's text."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from gradloom.core.tensor import Tensor
from gradloom.graphs.listing import printable
from gradloom.graphs.program import UnsupportedError
from gradloom.ops.gather import refuse
from gradloom.ops.logic import logical_not
from gradloom.samediff.operators.registry import named
from gradloom.samediff.records import NodeRecord, Port


@named("Assert", fixed={0}, outputs=0, effect=True)
def check(node: NodeRecord, condition: Tensor, *shown: Tensor) -> tuple[()]:
    text = printable(f"assertion failed: {node.message or node.name}")
    refuse(logical_not(condition), text.replace("{", "{{").replace("}", "}}"))
    return ()


def with_message(node: NodeRecord, texts: Mapping[Port, str], names: Mapping[Port, str]) -> NodeRecord:
    """The assertion of its condition alone. Its message has its strings, and the names of its tensors."""
    condition, *shown = node.inputs
    refuse_strings(node, [condition], texts)
    words = (texts[port].strip() if port in texts else f"<{names[port]}>" for port in shown)
    return replace(node, inputs=(condition,), message=" ".join(filter(None, words)))


def refuse_strings(node: NodeRecord, ports: Sequence[Port], texts: Mapping[Port, str]) -> None:
    if not texts.keys().isdisjoint(ports):
        raise UnsupportedError(
            f"node {node.name!r} computes with strings, which Gradloom supports only as an assertion's text"
        )
