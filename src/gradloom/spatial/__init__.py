"""State-space networks whose neurons lie in a ball, and are wired where they can see each other."""

from gradloom.core.namespaces import showing
from gradloom.spatial.drawing import draw
from gradloom.spatial.geometry import place, wire
from gradloom.spatial.network import Network

__all__ = ["Network", "draw", "place", "wire"]
__dir__ = showing(__all__)
