"""Ready-made networks."""

from gradloom.core.namespaces import showing
from gradloom.models.lenet import LeNet

__all__ = ["LeNet"]
__dir__ = showing(__all__)
