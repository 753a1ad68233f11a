"""Making lattice kernels obey their rules."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_energy.lattice.constraints import solver
from tf_energy.lattice.constraints.inequalities import as_matrix
from tf_energy.lattice.constraints.interior import TIGHT, interior_point, nearest_solution
from tf_energy.lattice.constraints.lattice_rules import LatticeRules
from tf_energy.lattice.constraints.solver import DEFAULT_EFFORT, Transform
from tf_energy.lattice.maths.isotonic import pool_grid


def lattice_projection(rules: Sequence[LatticeRules], effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a function that makes a `(vertices, lattices)` kernel obey its rules.

    Lattices with nothing but monotonicity and bounds take one pass. The others take an iteration
    that is slow outside XLA.

    Args:
        rules: One for each lattice, all of one shape, or a single one for all.
        effort: How hard to look for the nearest feasible kernel. Any value gives a feasible one.
    """
    rules = rules[:1] if len(set(rules)) == 1 else rules
    mixed = [not rule.only_monotone for rule in rules]
    increasing = np.array([rule.monotonicities for rule in rules], bool).T
    low, high = np.array([(rule.output_min, rule.output_max) for rule in rules]).T
    solve = None
    if any(mixed):
        chosen = [rule for rule in rules if not rule.only_monotone]
        solve = solver.on_columns(mixed, solver.in_float64(_MixedProjection(chosen, effort)))

    def project(kernel: tf.Tensor) -> tf.Tensor:
        if solve:
            kernel = solve(kernel)
        if not all(mixed):
            kernel = pool_grid(kernel, rules[0].sizes, increasing & np.logical_not(mixed))
        return solver.clip(kernel, low, high)

    return project


class _MixedProjection:
    """Gets close with the solver, then takes the least step towards an interior point.

    That step is feasible by construction. Rules that imply equalities leave no interior, so those
    are solved exactly first, and the point is interior to the rest.
    """

    def __init__(self, rules: Sequence[LatticeRules], effort: int) -> None:
        rules = rules[:1] if len(set(rules)) == 1 else rules
        systems, ties, points, depths = {}, {}, {}, {}
        for rule in set(rules):
            matrix, floors = systems[rule] = as_matrix(rule.inequalities(), math.prod(rule.sizes))
            point = interior_point(rule).ravel()
            strict = matrix @ point > TIGHT
            ties[rule] = nearest_solution(matrix[~strict])
            points[rule] = ties[rule] @ (point - point.mean())
            depths[rule] = np.where(strict, matrix @ points[rule], floors)
        self._low, self._high = np.array([(r.output_min, r.output_max) for r in rules]).T
        self._solver = solver.Solver([systems[r] for r in rules], self._low, self._high, effort)
        self._tie = None
        if any(matrix.nnz != matrix.shape[0] for matrix in ties.values()):
            self._tie = solver.multiplier([ties[rule] for rule in rules])
        self._inwards = solver.side_by_side([points[rule] for rule in rules])
        self._depths = solver.side_by_side([depths[rule] for rule in rules])
        self._per_depth = (self._depths > 0) / np.maximum(self._depths, TIGHT)

    def __call__(self, kernel: tf.Tensor) -> tf.Tensor:
        kernel = self._solver(kernel)
        if self._tie:
            kernel = self._tie(kernel)
        shortfall = tf.reduce_max(-self._solver.apply(kernel) * self._per_depth, axis=0)
        return self._squeeze(kernel + tf.nn.relu(shortfall) * self._inwards)

    def _squeeze(self, kernel: tf.Tensor) -> tf.Tensor:
        """Fits the kernel into its bounds by an increasing affine map, which keeps every rule."""
        if np.isinf([self._low, self._high]).all():
            return kernel
        least, most = tf.reduce_min(kernel, axis=0), tf.reduce_max(kernel, axis=0)
        bottom, top = (solver.clip(end, self._low, self._high) for end in (least, most))
        return bottom + (kernel - least) * tf.math.divide_no_nan(top - bottom, most - least)
