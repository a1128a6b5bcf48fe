"""Training on several workers, with a parameter server."""

from gradloom.distributed.strategy import ParameterServer

__all__ = ["ParameterServer"]
