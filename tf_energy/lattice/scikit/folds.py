"""Training every candidate on every fold at once, along a path of ever weaker penalties.

Each part is one premade model with an output for each fold, so the whole search is one compiled
loop. The rows that a fold leaves out say where on the path each candidate is best.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy import estimator
from tf_energy._weights import apply_constraints
from tf_energy.estimator.heads import Targets
from tf_energy.lattice.premade import PremadeModel
from tf_energy.lattice.premade.output_stage import ordered_logits

FOLDS = 5
CHECKS = 16
_STRONGEST, _WEAKEST = 10.0, 0.05
_PATIENCE = 4
_BLOCK_ROWS = 1024


class FoldModel(keras.Model):
    """Maps a table to the logits of each candidate on each fold, flattened.

    Args:
        candidates: For each, the parts whose outputs add up. They have `FOLDS * functions` units.
        offsets: `(functions,)`, the best constant outputs.
        width: Logits in one prediction. If there is one more than `functions`, classes are ordered.
        optimizer: Its step count places training on the path.
        steps: The length of the path.
    """

    def __init__(
        self,
        candidates: Sequence[Sequence[PremadeModel]],
        offsets: np.ndarray,
        width: int,
        optimizer: keras.optimizers.Optimizer,
        steps: int,
    ) -> None:
        super().__init__(autocast=False)
        self.candidates = [list(parts) for parts in candidates]
        # The additive part of the first candidate has the finest keypoints.
        self.encoder = candidates[0][0].encoder
        self._offsets, self._width = offsets.astype("float32"), width
        self._progress = lambda: tf.cast(optimizer.iterations, tf.float32) / steps
        self.built = True

    @property
    def losses(self) -> list[tf.Tensor]:
        """The parts' penalties, at their strength on this point of the path."""
        strength = _STRONGEST * (_WEAKEST / _STRONGEST) ** self._progress()
        return [strength * penalty for penalty in super().losses]

    def call(self, inputs: Any) -> tf.Tensor:
        """Returns `(batch, candidates * FOLDS * width)`."""
        encoded, count = self.encoder.encode(inputs), len(self.candidates) * FOLDS
        sums = [tf.add_n([p.compute_outputs(encoded) for p in parts]) for parts in self.candidates]
        logits = tf.reshape(tf.concat(sums, 1), [-1, count, len(self._offsets)]) + self._offsets
        logits = logits if len(self._offsets) == self._width else ordered_logits(logits)
        return tf.reshape(logits, [-1, count * self._width])


class FoldHead(estimator.Head):
    """Sums another head's loss over all models that train on a row. Labels are `(label, fold)`."""

    def __init__(self, head: estimator.Head, candidates: int) -> None:
        super().__init__(candidates * FOLDS * head.logits_dimension)
        self._head, self._folds = head, np.tile(np.arange(FOLDS, dtype="float32"), candidates)

    def predictions(self, logits: Any) -> dict[Any, tf.Tensor]:
        """Returns the logits."""
        return {"logits": logits}

    def _encode_labels(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def _losses(self, labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        count = len(self._folds)
        repeated = tf.reshape(tf.tile(labels[:, :1], [1, count]), [-1])
        losses = row_losses(
            self._head, tf.reshape(logits, [-1, self._head.logits_dimension]), repeated
        )
        trains = tf.cast(tf.not_equal(labels[:, 1:], self._folds), losses.dtype)
        return tf.reduce_sum(tf.reshape(losses, [-1, count]) * trains, 1) * FOLDS / (FOLDS - 1)


class PathWatcher(estimator.Hook):
    """Keeps each candidate's best weights, and stops once none has improved for a while.

    Args:
        model: What trains.
        optimizer: It holds the moving averages that are judged and kept.
        head: The task.
        held_out: Packed rows, their labels, their weights and the fold that leaves each out.
        steps: The length of the path.

    Attributes:
        logits: `(candidates, rows, width)` predictions for rows left out, at each one's best.
    """

    def __init__(
        self,
        model: FoldModel,
        optimizer: keras.optimizers.Optimizer,
        head: estimator.Head,
        held_out: tuple[dict[str, np.ndarray], np.ndarray, np.ndarray, np.ndarray],
        steps: int,
    ) -> None:
        self.every_n_steps = math.ceil(steps / CHECKS)
        self._model, self._optimizer, self._head = model, optimizer, head
        self._packed, self._labels, self._weights, self._folds = held_out
        spec = {key: tf.TensorSpec([None, m.shape[1]], m.dtype) for key, m in self._packed.items()}
        self._predict = tf.function(model.call, autograph=False).get_concrete_function(spec)
        count = len(model.candidates)
        self.logits = np.zeros((count, len(self._labels), head.logits_dimension))
        self._losses, self._waits = np.full(count, np.inf), np.zeros(count, int)
        self._best = [[part.get_weights() for part in parts] for parts in model.candidates]

    def after_run(self, run_context: estimator.RunContext, run_values: Any) -> None:
        """Judges the averaged weights, then goes on from the current ones."""
        current = self._model.get_weights()
        self._optimizer.finalize_variable_values(self._model.trainable_variables)
        for index, logits in enumerate(self._held_out_logits()):
            self._waits[index] += 1
            if (loss := self.loss(logits)) < self._losses[index]:
                self._losses[index], self._waits[index], self.logits[index] = loss, 0, logits
                self._best[index] = [part.get_weights() for part in self._model.candidates[index]]
        self._model.set_weights(current)
        if self._waits.min() >= _PATIENCE:
            run_context.request_stop()

    def restore(self) -> None:
        """Gives each candidate its best weights."""
        for parts, best in zip(self._model.candidates, self._best, strict=True):
            for part, weights in zip(parts, best, strict=True):
                part.set_weights(weights)
                apply_constraints(part.weights)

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


def row_losses(head: estimator.Head, logits: tf.Tensor, labels: Any) -> tf.Tensor:
    """Returns the unweighted loss of `(rows, width)` logits on `(rows,)` labels."""
    dtype = tf.int32 if head.logits_dimension > 1 else logits.dtype
    return head.row_losses(logits, Targets(tf.cast(labels, dtype)[:, None], 1.0))
