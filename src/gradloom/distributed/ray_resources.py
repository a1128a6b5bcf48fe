"""What a worker reserves from Ray under the user's `ray_options`, and how many fit on a node."""

import math
from collections.abc import Mapping
from typing import Any

_PARTS = 10_000  # Ray counts a resource in these


def reserved(options: Mapping[str, Any]) -> dict[str, float]:
    """What an actor with these options reserves, by the names that nodes use."""
    cores = options.get("num_cpus")
    if cores is None and (options.get("num_gpus") is not None or options.get("resources")):
        cores = 1  # Ray's default for an actor that names another resource
    usual = {"CPU": cores, "GPU": options.get("num_gpus"), "memory": options.get("memory")}
    asked = usual | (options.get("resources") or {})
    return {name: amount for name, amount in asked.items() if amount}


def with_share_of_cards(options: Mapping[str, Any], workers: int, cards: int) -> dict[str, Any]:
    """Ray puts an actor by a card, and shows it that card alone, only if the actor reserves some of it."""
    if options.get("num_gpus") is not None or not cards:
        return dict(options)
    workers_per_card = math.ceil(workers / cards)
    share = (_PARTS // workers_per_card) / _PARTS
    return {**options, "num_cpus": reserved(options).get("CPU", 0), "num_gpus": share}


def room_on(node: Mapping[str, float], needs: Mapping[str, float]) -> int:
    """How many actors with these needs an idle node holds."""
    counts = []
    for name, amount in needs.items():
        available = node.get(name, 0)
        if name == "GPU" and amount < 1:  # a fraction is never made up from two cards
            counts.append(int(available) * _times(1, amount))
        else:
            counts.append(_times(available, amount))
    return min(counts)


def _times(available: float, amount: float) -> int:
    return math.floor(round(available / amount, 4))  # else 0.3 / 0.1 would be 2
