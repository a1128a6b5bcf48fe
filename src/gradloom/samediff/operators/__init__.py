"""libnd4j's ops, in Gradloom's. Each takes its node, then its inputs."""

import functools

from gradloom.samediff.numbering import LEGACY, NAMED_TYPE, name_hash
from gradloom.samediff.operators import arithmetic, assertions, images, lists, partitions, shapes
from gradloom.samediff.operators.registry import NAMED, NativeOp
from gradloom.samediff.records import NodeRecord

__all__ = ["NAMED", "NativeOp", "arithmetic", "assertions", "find", "images", "lists", "partitions", "shapes"]


def find(node: NodeRecord) -> NativeOp | None:
    if node.type == NAMED_TYPE[node.layout]:
        return _by_hash().get(node.number)
    family, name = LEGACY.get((node.layout, node.type, node.number), (None, ""))
    if family == "reduce":
        return arithmetic.reducing(name)
    if family == "scalar":
        return arithmetic.with_scalar(name)
    return NAMED.get(name)


@functools.cache
def _by_hash() -> dict[int, NativeOp]:
    return {name_hash(name): operator for name, operator in NAMED.items()}
