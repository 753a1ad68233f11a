"""Approaching the nearest point of a small polyhedron, with one matrix product an iteration.

Douglas-Rachford splitting (ADMM) solves for all rows together, so rows that overlap, as the bounds
on running sums do, cost it far fewer iterations than they cost the sparse `Solver`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# `(A, low, high)` of `low <= A @ x <= high`.
System = tuple[np.ndarray, np.ndarray, np.ndarray]

_RELAXATION = 1.7
# An iteration costs less than the loop around it, so several share one round.
_STRIDE = 4


class DenseSolver:
    """Moves each column towards its nearest feasible point. A feasible one stays as it is.

    Args:
        systems: One for each column, or one for all. Shorter ones are padded with empty rows.
        effort: Scales the number of iterations.
    """

    def __init__(self, systems: Sequence[System], effort: int) -> None:
        rows, size = max(len(low) for _, low, _ in systems), systems[0][0].shape[1]
        self._matrix = np.zeros((len(systems), rows, size))
        self._low, self._high = np.zeros((2, len(systems), rows, 1))
        for at, (matrix, *limits) in enumerate(systems):
            # Rows that compare weights form chains, which settle sooner if they weigh more.
            compares = (matrix > 0).any(axis=1) & (matrix < 0).any(axis=1)
            penalty = np.where(compares, max(1, compares.sum() / 4), 1)
            lengths = np.linalg.norm(matrix, axis=1) / np.sqrt(penalty)
            self._matrix[at, : len(matrix)] = matrix / lengths[:, None]
            self._low[at, : len(matrix), 0], self._high[at, : len(matrix), 0] = limits / lengths
        transposed = self._matrix.swapaxes(1, 2)
        self._back = np.linalg.solve(np.eye(size) + transposed @ self._matrix, transposed)
        self._round_trip = self._matrix @ self._back
        # The iterations that a given accuracy takes grow with the root of the size.
        self._rounds = math.ceil(effort * math.sqrt(size) / 12)

    def __call__(self, weights: tf.Tensor) -> tf.Tensor:
        """Maps `(weights, columns)` to the same."""
        is_shared = len(self._matrix) == 1

        def times(matrices: np.ndarray, x: tf.Tensor) -> tf.Tensor:
            return tf.matmul(tf.constant(matrices, x.dtype), x)

        # The unknown is the change, whose rounding is far finer than that of the weights.
        values = times(
            self._matrix, weights[None] if is_shared else tf.transpose(weights)[..., None]
        )
        least, most = self._low - values, self._high - values

        def inside(target: tf.Tensor) -> tf.Tensor:
            return tf.minimum(tf.maximum(target, least), most)

        def iterate(count: tf.Tensor, target: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            for _ in range(_STRIDE):
                clipped = inside(target)
                target += _RELAXATION * (times(self._round_trip, 2 * clipped - target) - clipped)
            return count + 1, target

        rounds = self._rounds * tf.cast(tf.reduce_any((least > 0) | (most < 0)), tf.int32)
        _, target = tf.while_loop(lambda n, _: n < rounds, iterate, (0, tf.zeros_like(values)))
        change = times(self._back, 2 * inside(target) - target)
        return weights + (change[0] if is_shared else tf.transpose(change[..., 0]))
