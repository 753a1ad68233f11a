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

# The last step inwards may be this share of the worst violation, which is about an optimizer step.
_HARMLESS = 0.05
_PUSHES = 30


def lattice_projection(
    rules: Sequence[LatticeRules], effort: int = DEFAULT_EFFORT, exact: bool = True
) -> Transform:
    """Returns a function that makes a `(vertices, lattices)` kernel obey its rules.

    Lattices with nothing but monotonicity and bounds take one pass. The others take an iteration
    that is slow outside XLA.

    Args:
        rules: One for each lattice, all of one shape, or a single one for all.
        effort: How hard to look for the nearest feasible kernel. Any value gives a feasible one.
        exact: False leaves out the final repair, which `steering` is better off without.
    """
    rules = rules[:1] if len(set(rules)) == 1 else rules
    mixed = [not rule.only_monotone for rule in rules]
    increasing = np.array([rule.monotonicities for rule in rules], bool).T
    low, high = np.array([(rule.output_min, rule.output_max) for rule in rules]).T
    solve = None
    if any(mixed):
        chosen = [rule for rule in rules if not rule.only_monotone]
        whole = _MixedProjection(chosen, effort)
        solve = solver.on_columns(mixed, solver.in_float64(whole if exact else whole.approach))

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
        low, high = np.array([(r.output_min, r.output_max) for r in rules]).T
        self.approach = solver.Solver([systems[r] for r in rules], low, high, effort)
        self._pushes = _PUSHES * effort
        self._tie: Transform = tf.identity
        if any(matrix.nnz != matrix.shape[0] for matrix in ties.values()):
            self._tie = solver.multiplier([ties[rule] for rule in rules])
        self._inwards = solver.side_by_side([points[rule] for rule in rules])
        depth = solver.side_by_side([depths[rule] for rule in rules])
        self._per_depth = (depth > 0) / np.maximum(depth, TIGHT)

    def __call__(self, kernel: tf.Tensor) -> tf.Tensor:
        harmless = _HARMLESS * tf.reduce_max(tf.nn.relu(-self.approach.apply(kernel)), axis=0)
        # What rounding leaves is not worth an iteration.
        harmless += 1e-7 * tf.reduce_max(tf.abs(kernel), axis=0)
        kernel, shortfall = self._enter(self._tie(self.approach(kernel)), harmless)
        moved = kernel + shortfall * self._inwards
        # An increasing affine map keeps every rule. This one restores the range, within bounds.
        least, most = tf.reduce_min(moved, axis=0), tf.reduce_max(moved, axis=0)
        bottom, top = (
            self.approach.clip(end(kernel, axis=0)) for end in (tf.reduce_min, tf.reduce_max)
        )
        return bottom + (moved - least) * tf.math.divide_no_nan(top - bottom, most - least)

    def _enter(self, kernel: tf.Tensor, harmless: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Pushes on the broken rules, with momentum, until the step inwards would be harmless.

        The ascent closes in from outside, and slowly; this overshoots a little, and soon arrives.
        """

        def shortfall(slack: tf.Tensor) -> tf.Tensor:
            return tf.reduce_max(tf.nn.relu(-slack) * self._per_depth, axis=0)

        def push(count, last, ahead, slack, _):  # type: ignore[no-untyped-def]
            point = self._tie(self.approach.clip(ahead + self.approach.correction(slack)))
            ahead = point + count / (count + 3) * (point - last)
            slack = self.approach.apply(ahead)
            return count + 1, point, ahead, slack, shortfall(slack)

        slack = self.approach.apply(kernel)
        _, _, kernel, _, remaining = tf.while_loop(
            lambda count, *state: (count < self._pushes) & tf.reduce_any(state[-1] > harmless),
            push,
            (tf.zeros([], tf.float64), kernel, kernel, slack, shortfall(slack)),
        )
        return kernel, remaining
