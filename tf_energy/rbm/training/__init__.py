"""Persistent contrastive divergence, and parallel trajectory tempering.

From the outside in: `methods` has `pcd` and `ptt`, which check a call. `trainer` hands blocks of
batches to `engine`, the compiled loop around the maths of `update`. `state` holds what passes
between calls, `checkpoint` writes it to a file, and `reservoir` is the frozen model of `ptt` with
its samples. A view is a model whose parameters are tensors, not variables.
"""

from tf_energy.rbm.training.methods import pcd, ptt
from tf_energy.rbm.training.state import PTTState, TrainingState
from tf_energy.rbm.training.trainer import DivergenceError

__all__ = ["DivergenceError", "PTTState", "TrainingState", "pcd", "ptt"]
