"""Approaching the nearest point of a polyhedron, for many columns of weights at once.

The iterates need not be feasible: each caller ends with an exact repair.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from keras import ops
from numpy.typing import ArrayLike
from scipy import sparse

from tf_energy.lattice.ops.backend import (
    Tensor,
    Transform,
    clip,
    constant,
    gather,
    matmul,
)
from tf_energy.lattice.ops.products import column_peaks, column_sums, multiplier, taller
from tf_energy.lattice.spec.inequalities import Inequalities, as_matrix

DEFAULT_EFFORT = 10
_MAX_DENSE_ROWS = 64
# A unit of effort buys about this many multiplications, within these limits on iterations.
_WORK, _FEWEST, _MOST = 50_000, 2, 30
# In a run this short, watching for its end or for a time to restart costs more than it saves.
_MAX_UNWATCHED = 30
# `(A, low, high)` of `low <= A @ x <= high`.
System = tuple[np.ndarray, np.ndarray, np.ndarray]

_RELAXATION = 1.7
# An iteration costs less than the loop around it, so several share one round.
_STRIDE = 4


class Solver:
    """Moves each column towards its nearest point with `A @ x >= b` and `low <= x <= high`.

    Accelerated gradient ascent on the dual keeps every iterate in the form `weights + A' m` with
    multipliers `m >= 0`, so training comes to rest only where the constrained problem is solved.

    Args:
        systems: `(A, b)` for each column, or one for all. Shorter ones are padded with `0 >= 0`.
        low: Broadcasts to `(weights, columns)`.
        high: Likewise.
        effort: Scales the limit on iterations.
        copies: How many columns make one model's weights. The limit falls as the work grows.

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
        copies: int = 1,
    ) -> None:
        matrices = [matrix for matrix, _ in systems]
        self.apply = multiplier(matrices)
        self.steps = stack_padded([_step_sizes(matrix) for matrix in matrices], axis=1)
        self._floors = stack_padded([floors for _, floors in systems], axis=1)
        self.transposed = multiplier([taller(m, len(self._floors)).T for m in matrices])
        self._low, self._high = np.asarray(low, float), np.asarray(high, float)
        work = copies * sum(matrix.nnz for matrix in matrices)
        self._iterations = effort * int(np.clip(_WORK // max(work, 1), _FEWEST, _MOST))

    def __call__(self, weights: Tensor, accuracy: float = 1e-3) -> Tensor:
        """Maps `(weights, columns)` to the same. It stops when its moves shrink by `accuracy`."""
        # The unknown is the change, whose rounding is far finer than that of the weights.
        start = self.clip(weights)
        outside, deficit = weights - start, constant(self._floors, start) - self.apply(start)
        least, most = (constant(bound, start) - start for bound in (self._low, self._high))
        steps = constant(self.steps, start)

        def change_for(multipliers: Tensor) -> Tensor:
            change = outside + self.transposed(multipliers)
            change = ops.maximum(change, least) if np.isfinite(self._low).any() else change
            return ops.minimum(change, most) if np.isfinite(self._high).any() else change

        # As a loop variable the change is stored. Otherwise XLA computes it anew for each reader.
        def iterate(count: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
            momentum, ahead, change, age, going = state
            move = ops.maximum(steps * (deficit - self.apply(change)), -ahead)
            momentum = (age + 0.5) / (age + 3.5) * (momentum + move)
            ahead = ahead + move + momentum
            age = age + 1
            if self._iterations > _MAX_UNWATCHED:
                # Momentum starts anew when it has carried the multipliers uphill.
                age = age * ops.cast(column_sums(move * momentum) >= 0, age.dtype)
                going = ops.any(column_sums(ops.relu(ops.abs(move) - enough)) > 0)
            return count + 1, momentum, ahead, change_for(ahead), age, going

        enough, zeros = accuracy * column_peaks(steps * deficit), ops.zeros_like(deficit)
        first = zeros, zeros, ops.zeros_like(start), ops.zeros_like(enough), ops.any(enough > 0)
        _, _, _, change, _, _ = ops.while_loop(
            lambda count, *state: state[-1] & (count < self._iterations), iterate, (0, *first)
        )
        return self.clip(start + change)

    def clip(self, weights: Tensor) -> Tensor:
        """Returns `weights` inside `[low, high]`."""
        return clip(weights, self._low, self._high)


def approach_on_members(rules: Sequence[Inequalities], effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a solver that works on just the rows which `rules` name, and keeps the others."""
    if not rules:
        return lambda weights: weights
    members = np.unique(np.concatenate([rule.index.ravel() for rule in rules]))
    matrix, floors = as_matrix(rules, members[-1] + 1)
    solve: Transform
    if len(floors) <= _MAX_DENSE_ROWS:
        solve = DenseSolver([(matrix[:, members].toarray(), floors, floors + np.inf)], effort)
    else:
        solve = Solver([(matrix[:, members], floors)], effort=effort)
    return lambda weights: ops.scatter_update(
        weights, members[:, None], solve(gather(weights, members))
    )


def stack_padded(
    arrays: Sequence[np.ndarray], axis: int = 0, padding: Literal["edge", "constant"] = "constant"
) -> np.ndarray:
    """Stacks arrays of one rank, each padded at its ends with zeros or with its last values."""
    shape = np.max([array.shape for array in arrays], axis=0)
    return np.stack([np.pad(a, np.c_[0 * shape, shape - a.shape], padding) for a in arrays], axis)


def on_columns(chosen: Sequence[bool], transform: Transform) -> Transform:
    """Returns the function that applies `transform` to the `chosen` columns alone."""
    if all(chosen):
        return transform
    columns = np.flatnonzero(chosen)
    merged = np.arange(len(chosen))
    merged[columns] = len(chosen) + np.arange(len(columns))
    return lambda x: gather(
        ops.concatenate([x, transform(gather(x, columns, axis=1))], axis=1), merged, axis=1
    )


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


class DenseSolver:
    """Moves each column towards its nearest feasible point. A feasible one stays as it is.

    Douglas-Rachford splitting (ADMM) solves for all rows together, with one dense product an
    iteration. Rows that overlap, as bounds on running sums do, take it far fewer than `Solver`.

    Args:
        systems: One for each column, or one for all. Shorter ones are padded with empty rows.
        effort: Scales the number of iterations.
        penalty: ADMM's weight on the rows, beside that on the distance.
    """

    def __init__(self, systems: Sequence[System], effort: int, penalty: float = 1) -> None:
        rows, size = max(len(low) for _, low, _ in systems), systems[0][0].shape[1]
        self._matrix = np.zeros((len(systems), rows, size))
        self._low, self._high = np.zeros((2, len(systems), rows, 1))
        for at, (matrix, *limits) in enumerate(systems):
            # Rows that compare weights form chains, which settle sooner if they weigh more.
            compares = (matrix > 0).any(axis=1) & (matrix < 0).any(axis=1)
            weights = penalty * np.where(compares, max(1, compares.sum() / 4), 1)
            lengths = np.linalg.norm(matrix, axis=1) / np.sqrt(weights)
            self._matrix[at, : len(matrix)] = matrix / lengths[:, None]
            self._low[at, : len(matrix), 0], self._high[at, : len(matrix), 0] = limits / lengths
        transposed = self._matrix.swapaxes(1, 2)
        self._back = np.linalg.solve(np.eye(size) + transposed @ self._matrix, transposed)
        self._round_trip = self._matrix @ self._back
        # The iterations that a given accuracy takes grow with the root of the size.
        self._rounds = math.ceil(effort * math.sqrt(size) / 12)

    def __call__(self, weights: Tensor) -> Tensor:
        """Maps `(weights, columns)` to the same."""
        is_shared = len(self._matrix) == 1

        # The unknown is the change, whose rounding is far finer than that of the weights.
        columns = weights[None] if is_shared else ops.transpose(weights)[..., None]
        values = matmul(constant(self._matrix, weights), columns)
        least, most = (constant(bound, values) - values for bound in (self._low, self._high))
        round_trip = constant(self._round_trip, values)

        def inside(target: Tensor) -> Tensor:
            return ops.minimum(ops.maximum(target, least), most)

        def iterate(count: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
            for _ in range(_STRIDE):
                clipped = inside(target)
                target = target + _RELAXATION * (matmul(round_trip, 2 * clipped - target) - clipped)
            return count + 1, target

        rounds = self._rounds * ops.cast(ops.any((least > 0) | (most < 0)), "int32")
        _, target = ops.while_loop(lambda n, _: n < rounds, iterate, (0, ops.zeros_like(values)))
        change = matmul(constant(self._back, values), 2 * inside(target) - target)
        return weights + (change[0] if is_shared else ops.transpose(change[..., 0]))
