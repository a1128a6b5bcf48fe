"""Training on several workers: with an all-reduce on MPI, or with a parameter server."""

from gradloom.core.namespaces import showing
from gradloom.distributed.all_reduce import AllReduce
from gradloom.distributed.strategy import ParameterServer

__all__ = ["AllReduce", "ParameterServer"]
__dir__ = showing(__all__)
