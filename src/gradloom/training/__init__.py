"""Training, evaluating and predicting in one call each."""

from gradloom.core.namespaces import showing
from gradloom.training.callbacks import Callback, EarlyStopping, Run
from gradloom.training.checkpoints import Checkpoint
from gradloom.training.history import History
from gradloom.training.inference import evaluate, predict
from gradloom.training.loop import fit
from gradloom.training.scoring import accuracy

__all__ = [
    "Callback",
    "Checkpoint",
    "EarlyStopping",
    "History",
    "Run",
    "accuracy",
    "evaluate",
    "fit",
    "predict",
]
__dir__ = showing(__all__)
