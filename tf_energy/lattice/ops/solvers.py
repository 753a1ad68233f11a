"""Approaching the nearest point of a polyhedron, for many columns of weights at once.

The iterates need not be feasible: each caller ends with an exact repair.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike
from scipy import sparse

from tf_energy.lattice.ops.products import Transform, column_peaks, column_sums, multiplier, taller
from tf_energy.lattice.spec.inequalities import Inequalities, as_matrix

DEFAULT_EFFORT = 10
_MAX_DENSE_ROWS = 64
# A unit of effort buys about this many multiplications, within these limits on iterations.
_WORK, _FEWEST, _MOST = 50_000, 2, 30
# In a run this short, watching for its end or for a time to restart costs more than it saves.
_MAX_UNWATCHED = 30


class Solver:
    """Moves each column towards its nearest point with `A @ x >= b` and `low <= x <= high`.

    Accelerated gradient ascent on the dual keeps every iterate in the form `weights + A' m` with
    multipliers `m >= 0`, so training comes to rest only where the constrained problem is solved.

    Args:
        systems: `(A, b)` for each column, or one for all. Shorter ones are padded with `0 >= 0`.
        low: Broadcasts to `(weights, columns)`.
        high: Likewise.
        effort: Scales the limit on iterations.

    Attributes:
        apply: The product with `A`.
        transposed: The product with its transpose.
        steps: `(rows, columns or 1)` step sizes that are stable together.
    """

    def __init__(
        self,
        systems: Sequence[tuple[sparse.csr_array, np.ndarray]],
        low: ArrayLike = -np.inf,
        high: ArrayLike = np.inf,
        effort: int = DEFAULT_EFFORT,
    ) -> None:
        matrices = [matrix for matrix, _ in systems]
        self.apply = multiplier(matrices)
        self.steps = side_by_side([_step_sizes(matrix) for matrix in matrices])
        self._floors = side_by_side([floors for _, floors in systems])
        self.transposed = multiplier([taller(m, len(self._floors)).T for m in matrices])
        self._low, self._high = np.asarray(low, float), np.asarray(high, float)
        work = sum(matrix.nnz for matrix in matrices)
        self._iterations = effort * int(np.clip(_WORK // max(work, 1), _FEWEST, _MOST))

    def __call__(self, weights: tf.Tensor, accuracy: float = 1e-3) -> tf.Tensor:
        """Maps `(weights, columns)` to the same. It stops when its moves shrink by `accuracy`."""
        # The unknown is the change, whose rounding is far finer than that of the weights.
        start = self.clip(weights)
        outside, deficit = weights - start, self._floors - self.apply(start)
        least, most = self._low - start, self._high - start

        def change_for(multipliers: tf.Tensor) -> tf.Tensor:
            change = outside + self.transposed(multipliers)
            change = tf.maximum(change, least) if np.isfinite(self._low).any() else change
            return tf.minimum(change, most) if np.isfinite(self._high).any() else change

        # As a loop variable the change is stored. Otherwise XLA computes it anew for each reader.
        def iterate(count, current, ahead, change, age, going):  # type: ignore[no-untyped-def]
            following = tf.nn.relu(ahead + self.steps * (deficit - self.apply(change)))
            move, travel = following - ahead, following - current
            ahead = following + (age + 0.5) / (age + 3.5) * travel
            age += 1
            if self._iterations > _MAX_UNWATCHED:
                # Momentum starts anew when it has carried the multipliers uphill.
                age *= tf.cast(column_sums(move * travel) >= 0, age.dtype)
                going = tf.reduce_any(column_peaks(tf.abs(move)) > enough)
            return count + 1, following, ahead, change_for(ahead), age, going

        enough, zeros = accuracy * column_peaks(self.steps * deficit), tf.zeros_like(deficit)
        first = zeros, zeros, tf.zeros_like(start), tf.zeros_like(enough), tf.reduce_any(enough > 0)
        _, _, _, change, _, _ = tf.while_loop(
            lambda count, *state: state[-1] & (count < self._iterations), iterate, (0, *first)
        )
        return self.clip(start + change)

    def clip(self, weights: tf.Tensor) -> tf.Tensor:
        """Returns `weights` inside `[low, high]`."""
        return clip(weights, self._low, self._high)


def approach_on_members(rules: Sequence[Inequalities], effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a solver that works on just the rows which `rules` name, and keeps the others."""
    if not rules:
        return tf.identity
    members = np.unique(np.concatenate([rule.index.ravel() for rule in rules]))
    matrix, floors = as_matrix(rules, members[-1] + 1)
    solve: Transform
    if len(floors) <= _MAX_DENSE_ROWS:
        solve = DenseSolver([(matrix[:, members].toarray(), floors, floors + np.inf)], effort)
    else:
        solve = Solver([(matrix[:, members], floors)], effort=effort)
    return lambda weights: tf.tensor_scatter_nd_update(
        weights, members[:, None], solve(tf.gather(weights, members))
    )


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


# `(A, low, high)` of `low <= A @ x <= high`.
System = tuple[np.ndarray, np.ndarray, np.ndarray]

_RELAXATION = 1.7
# An iteration costs less than the loop around it, so several share one round.
_STRIDE = 4


class DenseSolver:
    """Moves each column towards its nearest feasible point. A feasible one stays as it is.

    Douglas-Rachford splitting (ADMM) solves for all rows together, with one dense product an
    iteration. Rows that overlap, as bounds on running sums do, take it far fewer than `Solver`.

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
