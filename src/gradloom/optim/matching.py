"""Matching the groups and tensors of a saved optimiser with those of the one that loads it."""

import re
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from gradloom.core.parameter import Parameter
from gradloom.optim.groups import GROUP_PREFIX, Group

_POSITION = re.compile(rf"^{GROUP_PREFIX}(\d+)\.")


class Match(NamedTuple):
    groups: list[Group]  # in the order in which they were saved
    names: dict[str, str]  # for each saved tensor's name, the loading optimiser's


def members(group: Group) -> dict[str, str | None]:
    """What a snapshot says of a group's tensors: their names here, and in their model if they have one."""
    return {name: x.name_in_model if isinstance(x, Parameter) else None for name, x in group.params.items()}


def match(owner: str, groups: Sequence[Group], snapshot: Mapping[str, Any]) -> Match:
    saved = [snapshot["param_groups"][str(index)] for index in range(len(groups))]
    if all("params" in settings for settings in saved):
        listed = [settings["params"] for settings in saved]
        names = _by_names_in_model(groups, listed)
    else:
        listed = _inferred_members(groups, snapshot["state"], saved)
        names = None
    if names is None:
        names = _by_own_names(groups, listed, [settings.get("name") for settings in saved])
    homes = {name: index for index, group in enumerate(groups) for name in group.params}
    if unknown := [name for name in {**names, **snapshot["state"]} if names.get(name) not in homes]:
        raise ValueError(f"{owner}: got state for {sorted(unknown)}, which this optimiser does not train")
    found = [{homes[names[name]] for name in tensors} for tensors in listed]
    taken = [index for indices in found for index in indices]
    if any(len(indices) > 1 for indices in found) or len(set(taken)) < len(taken):
        raise ValueError(
            f"{owner}: expected tensors grouped as {[list(group.params) for group in groups]}, in any order, "
            f"got {[list(tensors) for tensors in listed]}; make the optimiser with the saved groups"
        )
    unmatched = (index for index in range(len(groups)) if index not in taken)
    return Match([groups[indices.pop() if indices else next(unmatched)] for indices in found], names)


def _by_names_in_model(
    groups: Sequence[Group], listed: Sequence[Mapping[str, str | None]]
) -> dict[str, str] | None:
    """These tell apart what the optimiser's own names cannot, such as two layers that each have a weight."""
    own = [pair for group in groups for pair in members(group).items()]
    saved = [pair for tensors in listed for pair in tensors.items()]
    names = {in_model: name for name, in_model in own}
    is_unique = None not in names and len(names) == len(own) == len(saved)
    if not is_unique or names.keys() != {in_model for _, in_model in saved}:
        return None
    return {name: names[in_model] for name, in_model in saved}


def _by_own_names(
    groups: Sequence[Group], listed: Sequence[Mapping[str, Any]], labels: Sequence[Hashable]
) -> dict[str, str]:
    """A name that starts with its group's position gets the position that the group has now."""
    own_labels = [group.get("name") for group in groups]
    own_contents = [_without_positions(group.params) for group in groups]
    contents = [_without_positions(tensors) for tensors in listed]
    places = _places(labels, own_labels) or _places(contents, own_contents) or range(len(groups))
    return {
        name: _POSITION.sub(f"{GROUP_PREFIX}{place}.", name)
        for tensors, place in zip(listed, places, strict=True)
        for name in tensors
    }


def _without_positions(tensors: Mapping[str, Any]) -> frozenset[str]:
    return frozenset(_POSITION.sub("", name) for name in tensors)


def _places(saved: Sequence[Hashable], own: Sequence[Hashable]) -> list[int] | None:
    """Where each saved key is among the own ones, if those are the same and all differ."""
    if len(set(own)) < len(own) or set(saved) != set(own):
        return None
    return [own.index(key) for key in saved]


def _inferred_members(
    groups: Sequence[Group], state: Mapping[str, Any], saved: Sequence[Mapping[str, Any]]
) -> list[dict[str, None]]:
    """Earlier snapshots list no members. But they have the state in the order of the groups."""
    homes = {name: index for index, group in enumerate(groups) for name in group.params}
    order = _places([settings.get("name") for settings in saved], [group.get("name") for group in groups])
    if order is None:
        seen = list(dict.fromkeys(homes[name] for name in state if name in homes))
        order = seen if len(seen) == len(groups) else list(range(len(groups)))
    listed: list[dict[str, None]] = [{} for _ in groups]
    for name in state:
        if (position := _POSITION.match(name)) and int(position[1]) < len(groups):
            listed[int(position[1])][name] = None
        elif name in homes:
            listed[order.index(homes[name])][name] = None
    for tensors, place in zip(listed, order, strict=True):
        if not tensors:  # it took no step
            tensors.update(dict.fromkeys(groups[place].params))
    return listed
