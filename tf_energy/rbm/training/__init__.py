"""Persistent contrastive divergence, and parallel trajectory tempering."""

from tf_energy.rbm.training.loop import pcd, ptt
from tf_energy.rbm.training.state import PTTState, TrainingState
from tf_energy.rbm.training.trainer import DivergenceError

__all__ = ["DivergenceError", "PTTState", "TrainingState", "pcd", "ptt"]
