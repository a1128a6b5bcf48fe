"""Training, evaluating and predicting in one call each."""

from gradloom.training.loop import History, accuracy, evaluate, fit, predict

__all__ = ["History", "accuracy", "evaluate", "fit", "predict"]
