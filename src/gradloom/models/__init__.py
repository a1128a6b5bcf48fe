"""Ready-made networks."""

from gradloom.models.lenet import LeNet

__all__ = ["LeNet"]
