"""Finding where on the path of ever weaker penalties each candidate is best."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy import estimator
from tf_energy._weights import apply_constraints
from tf_energy.lattice.scikit.folds import FOLDS, FoldModel, row_losses
from tf_energy.lattice.scikit.problem import Problem
from tf_energy.lattice.scikit.recipes import CANDIDATES

CHECKS = 20
_PATIENCE = 3
_BLOCK_ROWS = 1024


class PathWatcher(estimator.Hook):
    """Keeps each candidate's best weights, and stops once none has improved for a while.

    Args:
        model: What trains.
        optimizer: It holds the moving averages that are judged and kept.
        held_out: Packed rows, their labels, their weights and the fold that leaves each out.
        problem: It has the task and the length of the path.

    Attributes:
        logits: `(candidates, rows, width)` predictions for rows left out, at each one's best.
    """

    def __init__(
        self,
        model: FoldModel,
        optimizer: keras.optimizers.Optimizer,
        held_out: tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray],
        problem: Problem,
    ) -> None:
        head = problem.head()
        self.every_n_steps = math.ceil(problem.steps / CHECKS)
        self._model, self._optimizer, self._head = model, optimizer, head
        self._packed, self._labels, self._weights, self._folds = held_out
        spec = {key: tf.TensorSpec([None, m.shape[1]], m.dtype) for key, m in self._packed.items()}
        self._predict = tf.function(model.call, autograph=False).get_concrete_function(spec)
        # The held-out loss is a single fold's. The mean of the folds has less variance, so it is
        # best a check later, with weaker penalties.
        self._delay = 0 if problem.is_small else 1
        count = len(CANDIDATES)
        self.logits = np.zeros((count, len(self._labels), head.logits_dimension))
        self._losses, self._waits = np.full(count, np.inf), np.zeros(count, int)
        self._best = [model.get_weights()] * count

    def after_run(self, run_context: estimator.RunContext, run_values: Any) -> None:
        """Judges the averaged weights, then goes on from the current ones."""
        current = self._model.get_weights()
        self._optimizer.finalize_variable_values(self._model.trainable_variables)
        apply_constraints(self._model.weights)
        averaged = self._model.get_weights()
        for index, logits in enumerate(self._held_out_logits()):
            self._waits[index] += 1
            if (loss := self.loss(logits)) < self._losses[index]:
                self._losses[index], self._waits[index], self.logits[index] = loss, 0, logits
            if self._waits[index] <= self._delay:
                self._best[index] = averaged
        self._model.set_weights(current)
        if self._waits.min() >= _PATIENCE:
            run_context.request_stop()

    def restore(self, candidate: int) -> None:
        """Gives the model the weights that are kept for one candidate."""
        self._model.set_weights(self._best[candidate])

    def loss(self, logits: np.ndarray) -> float:
        """Returns the mean loss of `(rows, width)` logits on the held-out rows."""
        losses = row_losses(self._head, tf.constant(logits, tf.float64), self._labels)
        return float(np.average(losses, weights=self._weights))

    def _held_out_logits(self) -> np.ndarray:
        rows = len(self._labels)
        blocks = [
            self._predict(
                tf.nest.map_structure(
                    lambda m, at=start: tf.constant(m[at : at + _BLOCK_ROWS]), self._packed
                )
            )
            for start in range(0, rows, _BLOCK_ROWS)
        ]
        logits = np.concatenate(blocks).reshape(rows, len(self._losses), FOLDS, -1)
        return logits[np.arange(rows), :, self._folds].swapaxes(0, 1)
