"""Ordering the groups, so that buffers die early and can be overwritten in place."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from gradloom.compiler.fusion import FusionGroup
from gradloom.compiler.layouts import PlacedGraph, replacements
from gradloom.ir import Kind, Value


def schedule(graph: PlacedGraph, groups: Sequence[FusionGroup]) -> list[FusionGroup]:
    """Fusion moves a sum down to its last consumer, such as the optimiser. This moves both back up."""
    needs, prefers = _dependencies(graph, groups)
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def urgency(group: FusionGroup) -> int:
        # Scalars cost nothing to keep, and must not hold others back.
        if math.prod(group.domain) == 1 and not group.nodes[0].graphs:
            return -1
        sums = [
            node for node in group.anchors if node.primitive.kind in (Kind.CONTRACT, Kind.SPARSE, Kind.REDUCE)
        ]
        return positions[(sums or group.nodes)[-1]]

    followers = defaultdict(list)
    for index in range(len(groups)):
        for earlier in needs[index] | prefers[index]:
            followers[earlier].append(index)
    ready: list[tuple[bool, int, int]] = []

    def offer(index: int) -> None:
        if not needs[index]:  # one that would rather wait runs only when nothing else can
            heapq.heappush(ready, (bool(prefers[index]), urgency(groups[index]), index))

    for index in range(len(groups)):
        offer(index)
    done: dict[int, FusionGroup] = {}
    while ready:
        index = heapq.heappop(ready)[-1]
        if index not in done:
            done[index] = groups[index]
            for follower in followers[index]:
                needs[follower].discard(index)
                prefers[follower].discard(index)
                offer(follower)
    return list(done.values())


def _dependencies(graph: PlacedGraph, groups: Sequence[FusionGroup]) -> tuple[list[set[int]], list[set[int]]]:
    """For each group: those that must run before it, and those that read memory it would overwrite."""
    owners = {value: i for i, group in enumerate(groups) for node in group.nodes for value in node.outputs}
    readers: dict[Value | None, set[int]] = defaultdict(set)
    needs: list[set[int]] = [set() for _ in groups]
    for index, group in enumerate(groups):
        for base in graph.bases_read(group.nodes):
            readers[base].add(index)
            if base in owners:
                needs[index].add(owners[base])
    effects = [i for i, group in enumerate(groups) if group.has_effect]
    for earlier, later in itertools.pairwise(effects):
        needs[later].add(earlier)

    overwritten: dict[Value, Value | None] = {**graph.replaced_inputs()}
    overwritten.update(
        (new, graph.places[old].base)
        for group in groups
        for n in group.anchors
        for old, new in replacements(n)
    )
    prefers: list[set[int]] = [set() for _ in groups]
    for new, old in overwritten.items():
        prefers[owners[new]] |= readers[old] - {owners[new]}
    return needs, prefers
