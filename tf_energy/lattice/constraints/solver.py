"""Approaching the nearest point of a polyhedron, for many columns of weights at once.

Accelerated gradient ascent on the dual keeps every iterate in the form `weights + A' multipliers`
with non-negative multipliers. Training therefore comes to rest only where the constrained problem
is solved. The iterates need not be feasible: each caller ends with an exact repair.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from scipy import sparse

Transform = Callable[[tf.Tensor], tf.Tensor]

DEFAULT_EFFORT = 10
_MAX_UNROLLED = 4
# A unit of effort buys about this many multiplications, and at least this many iterations.
_WORK, _FEWEST = 50_000, 2


class Solver:
    """Moves each column towards its nearest point with `A @ x >= b` and `low <= x <= high`.

    Args:
        systems: `(A, b)` for each column, or one for all. Shorter ones are padded with `0 >= 0`.
        low: Broadcasts to `(weights, columns)`.
        high: Likewise.
        effort: Scales the limit on iterations.
        accuracy: The iteration stops when its moves have shrunk by this factor.
        most: The most iterations for a unit of effort.
    """

    def __init__(
        self,
        systems: Sequence[tuple[sparse.csr_array, np.ndarray]],
        low: ArrayLike = -np.inf,
        high: ArrayLike = np.inf,
        effort: int = DEFAULT_EFFORT,
        accuracy: float = 1e-3,
        most: int = 30,
    ) -> None:
        self._accuracy = accuracy
        matrices = [matrix for matrix, _ in systems]
        self.apply = multiplier(matrices)
        self._steps = side_by_side([_step_sizes(matrix) for matrix in matrices])
        self._floors = side_by_side([floors for _, floors in systems])
        self._transposed = multiplier([_taller(m, len(self._floors)).T for m in matrices])
        self._low, self._high = np.asarray(low, float), np.asarray(high, float)
        work = sum(matrix.nnz for matrix in matrices)
        self._iterations = effort * int(np.clip(_WORK // max(work, 1), _FEWEST, most))

    def __call__(self, weights: tf.Tensor) -> tf.Tensor:
        """Maps float64 `(weights, columns)` to the same."""

        def primal(multipliers: tf.Tensor) -> tf.Tensor:
            return self.clip(weights + self._transposed(multipliers))

        def ascend(point: tf.Tensor, multipliers: tf.Tensor) -> tf.Tensor:
            return tf.nn.relu(multipliers + self._steps * (self._floors - self.apply(point)))

        def iterate(count, current, ahead, age, _):  # type: ignore[no-untyped-def]
            following = ascend(primal(ahead), ahead)
            move, travel = following - ahead, following - current
            # Momentum starts anew when it has carried the multipliers uphill.
            age = tf.where(tf.reduce_sum(move * travel, axis=0) < 0, tf.zeros_like(age), age + 1)
            ahead = following + age / (age + 3) * travel
            return count + 1, following, ahead, age, tf.reduce_any(tf.abs(move) > enough)

        first = ascend(self.clip(weights), tf.zeros([], tf.float64))
        enough = self._accuracy * tf.reduce_max(first, axis=0)
        _, multipliers, *_ = tf.while_loop(
            lambda count, *state: state[-1] & (count < self._iterations),
            iterate,
            (0, first, first, tf.zeros_like(enough), tf.reduce_any(enough > 0)),
        )
        return primal(multipliers)

    def correction(self, slack: tf.Tensor) -> tf.Tensor:
        """Returns one step of the weights towards the rows whose `slack` is negative."""
        return self._transposed(self._steps * tf.nn.relu(-slack))

    def clip(self, weights: tf.Tensor) -> tf.Tensor:
        """Returns `weights` inside `[low, high]`."""
        return clip(weights, self._low, self._high)


def clip(values: tf.Tensor, low: ArrayLike, high: ArrayLike) -> tf.Tensor:
    """Returns `values` inside constant bounds, spending nothing on infinite ones."""
    if np.isfinite(low).any():
        values = tf.maximum(values, tf.constant(low, values.dtype))
    if np.isfinite(high).any():
        values = tf.minimum(values, tf.constant(high, values.dtype))
    return values


def side_by_side(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Returns vectors as the columns of a matrix, padded with zeros."""
    rows = max(map(len, columns))
    return np.stack([np.pad(column, (0, rows - len(column))) for column in columns], axis=1)


def multiplier(matrices: Sequence[sparse.sparray]) -> Transform:
    """Returns the function that multiplies each column by its matrix, or all by the only one.

    It uses gathers alone, which XLA fuses into one loop; it has no sparse product.
    """
    rows = max(matrix.shape[0] for matrix in matrices)
    if len(matrices) > 1:
        whole = multiplier([sparse.block_diag([_taller(matrix, rows) for matrix in matrices])])
        return lambda x: tf.transpose(
            tf.reshape(whole(tf.reshape(tf.transpose(x), [-1, 1])), [len(matrices), rows])
        )
    matrix = sparse.csr_array(matrices[0])
    lengths = np.diff(matrix.indptr)
    width = max(1, lengths.max(initial=0))
    if 4 * width > matrix.shape[1]:
        dense = matrix.toarray()
        return lambda x: tf.matmul(dense, x)
    filled = np.arange(width) < lengths[:, None]
    index, values = np.zeros((rows, width), np.int32), np.zeros((rows, width))
    index[filled], values[filled] = matrix.indices, matrix.data
    if width > _MAX_UNROLLED:
        # Ending in a reduction stops XLA from computing this again for each of its readers.
        return lambda x: tf.reduce_sum(tf.gather(x, index) * values[..., None], axis=1)
    return lambda x: tf.add_n(
        [tf.gather(x, index[:, k]) * values[:, k, None] for k in range(width)]
    )


def on_columns(chosen: Sequence[bool], transform: Transform) -> Transform:
    """Returns the function that applies `transform` to the `chosen` columns alone."""
    if all(chosen):
        return transform
    columns = np.flatnonzero(chosen)
    merged = np.arange(len(chosen))
    merged[columns] = len(chosen) + np.arange(len(columns))
    return lambda x: tf.gather(
        tf.concat([x, transform(tf.gather(x, columns, axis=1))], axis=1), merged, axis=1
    )


def compiled(function: Callable[..., tf.Tensor]) -> Any:
    """Returns `function` under XLA. It is for training alone: an export must be free of it."""
    # As a partial it has no code object, by which TensorFlow would count closures as retracings.
    return tf.function(functools.partial(function), jit_compile=True, autograph=False)


def in_float64(transform: Transform) -> Transform:
    """Returns `transform` with the only rounding to the weights' own dtype at its end."""
    return lambda x: tf.cast(transform(tf.cast(x, tf.float64)), x.dtype)


def _taller(matrix: sparse.sparray, rows: int) -> sparse.csr_array:
    padding = sparse.csr_array((rows - matrix.shape[0], matrix.shape[1]))
    return sparse.vstack([matrix, padding], format="csr")


def _step_sizes(matrix: sparse.csr_array) -> np.ndarray:
    """One step size a row: less where rows overlap, and together as long as is stable."""
    if not matrix.nnz:
        return np.zeros(matrix.shape[0])
    lengths = np.sqrt(matrix.power(2).sum(axis=1))
    inverse = np.divide(1, lengths, out=np.zeros_like(lengths), where=lengths > 0)
    overlap = abs(matrix) @ (abs(matrix).T @ inverse)
    steps = np.divide(inverse, overlap, out=np.zeros_like(lengths), where=lengths > 0)
    vector = np.random.default_rng(0).normal(size=matrix.shape[1])
    for _ in range(40):
        vector = matrix.T @ (steps * (matrix @ (vector / np.linalg.norm(vector))))
    return steps / min(1.0, 1.05 * float(np.linalg.norm(vector)))
