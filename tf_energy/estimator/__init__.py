"""The one training loop: heads, hooks, checkpoints and distribution."""

from tf_energy.estimator.base import DivergedError, NotTrainedError, RunConfig
from tf_energy.estimator.checkpoints import DifferentModelError
from tf_energy.estimator.heads import (
    BinaryClassHead,
    Head,
    MultiClassHead,
    MultiHead,
    RegressionHead,
)
from tf_energy.estimator.hooks import EarlyStopping, Hook, RunContext
from tf_energy.estimator.inputs import Arrays
from tf_energy.estimator.keras_estimator import Estimator
from tf_energy.estimator.summaries import Summary
from tf_energy.estimator.train_ops import Loss, TrainOpSpec, minimize

__all__ = [
    "Arrays",
    "BinaryClassHead",
    "DifferentModelError",
    "DivergedError",
    "EarlyStopping",
    "Estimator",
    "Head",
    "Hook",
    "Loss",
    "MultiClassHead",
    "MultiHead",
    "NotTrainedError",
    "RegressionHead",
    "RunConfig",
    "RunContext",
    "Summary",
    "TrainOpSpec",
    "minimize",
]
