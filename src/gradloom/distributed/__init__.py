"""Training on several workers, with a parameter server."""

from gradloom.core.namespaces import showing
from gradloom.distributed.strategy import ParameterServer

__all__ = ["ParameterServer"]
__dir__ = showing(__all__)
