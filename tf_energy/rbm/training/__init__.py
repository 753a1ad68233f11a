"""Persistent contrastive divergence."""

from tf_energy.rbm.training.loop import pcd
from tf_energy.rbm.training.session import DivergenceError
from tf_energy.rbm.training.state import TrainingState

__all__ = ["DivergenceError", "TrainingState", "pcd"]
