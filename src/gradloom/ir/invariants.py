"""Finding the work in a loop's body that is the same on every trip."""

from gradloom.ir.graph import IRGraph, dependents, live_nodes
from gradloom.ir.primitive import Kind


def split_invariants(body: IRGraph, changing: int) -> tuple[IRGraph, IRGraph]:
    """A graph on the inputs after the `changing` ones, and a body that takes its results as more inputs.

    Views stay, since they cost nothing and kernels are better for seeing through them. So does what may
    raise or never end, since a loop may take no trip.
    """
    held = [value for node in body.nodes if node.has_effect or node.graphs for value in node.outputs]
    varying, constants = dependents(body.nodes, [*body.inputs[:changing], *held]), body.inputs[changing:]
    fixed = [node for node in body.nodes if node.outputs and varying.isdisjoint(node.outputs)]
    from_constants = dependents(fixed, constants)
    leaving = {
        n for n in fixed if n.primitive.kind is not Kind.VIEW and not from_constants.isdisjoint(n.outputs)
    }
    nodes = live_nodes([node for node in body.nodes if node not in leaving], body.outputs)
    read = {*body.outputs, *(value for node in nodes for value in node.inputs)}
    wanted = [value for node in fixed if node in leaving for value in node.outputs if value in read]
    return IRGraph(constants, live_nodes(fixed, wanted), wanted), IRGraph(
        [*body.inputs, *wanted], nodes, body.outputs
    )
