"""Making lattice kernels obey their rules."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_energy.lattice.ops.monotone import pool_grid
from tf_energy.lattice.ops.products import (
    Transform,
    column_peaks,
    column_sums,
    multiplier,
    on_diagonals,
)
from tf_energy.lattice.ops.solvers import DEFAULT_EFFORT, Solver, clip, on_columns, side_by_side
from tf_energy.lattice.spec.inequalities import as_matrix
from tf_energy.lattice.spec.interior import TIGHT, interior_point, nearest_solution
from tf_energy.lattice.spec.lattice_rules import LatticeRules

# The last step inwards may be this share of the worst violation, which is about an optimizer step.
_HARMLESS = 0.05
# Steering needs less accuracy than the projection, whose errors would hide which rules are active.
_ROUGH = 1e-2
_PUSHES, _MOMENTUM = 30, 0.7


def lattice_projection(
    rules: Sequence[LatticeRules], effort: int = DEFAULT_EFFORT, exact: bool = True
) -> Transform:
    """Returns a function that makes a `(vertices, lattices)` kernel obey its rules.

    Lattices with nothing but monotonicity and bounds take one pass. The others take an iteration
    that is slow outside XLA.

    Args:
        rules: One for each lattice, all of one shape, or a single one for all.
        effort: How hard to look for the nearest feasible kernel. Any value gives a feasible one.
        exact: False leaves out the final repair, which steering is better off without.
    """
    rules = rules[:1] if len(set(rules)) == 1 else rules
    mixed = [not rule.only_monotone for rule in rules]
    increasing = np.array([rule.monotonicities for rule in rules], bool).T
    low, high = np.array([(rule.output_min, rule.output_max) for rule in rules]).T
    solve = None
    if any(mixed):
        chosen = [rule for rule in rules if not rule.only_monotone]
        whole = _mixed_projection(tuple(chosen), effort)
        rough = functools.partial(whole.approach, accuracy=_ROUGH)
        solve = on_columns(mixed, whole if exact else rough)

    def project(kernel: tf.Tensor) -> tf.Tensor:
        if solve:
            kernel = solve(kernel)
        if not all(mixed):
            kernel = pool_grid(kernel, rules[0].sizes, increasing & np.logical_not(mixed))
        return clip(kernel, low, high)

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
            matrix, _ = as_matrix(rule.inequalities(), math.prod(rule.sizes))
            if len(rules) == 1:
                matrix = on_diagonals(matrix) @ matrix
            systems[rule] = matrix, np.zeros(matrix.shape[0])
            point = interior_point(rule).ravel()
            strict = matrix @ point > TIGHT
            ties[rule] = nearest_solution(matrix[~strict])
            points[rule] = ties[rule] @ (point - point.mean())
            depths[rule] = np.where(strict, matrix @ points[rule], 0)
        low, high = np.array([(r.output_min, r.output_max) for r in rules]).T
        self.approach = Solver([systems[r] for r in rules], low, high, effort)
        self._pushes = _PUSHES * effort
        self._tie: Transform = tf.identity
        if any(matrix.nnz != matrix.shape[0] for matrix in ties.values()):
            self._tie = multiplier([ties[rule] for rule in rules])
        self._inwards = side_by_side([points[rule] for rule in rules])
        self._depth = side_by_side([depths[rule] for rule in rules])
        self._per_depth = (self._depth > 0) / np.maximum(self._depth, TIGHT)

    def __call__(self, kernel: tf.Tensor) -> tf.Tensor:
        dtype, broken = kernel.dtype, -self.approach.apply(self.approach.clip(kernel))
        harmless = _HARMLESS * column_peaks(broken)
        # What rounding leaves is not worth an iteration.
        harmless += 1e-7 * tf.reduce_max(tf.abs(kernel), axis=0) + 1e-30
        kernel = self._tie(tf.cast(self.approach(kernel), tf.float64))
        unit = tf.cast(harmless, tf.float64)
        change = self._enter(tf.cast(self.approach.apply(kernel) / unit, dtype))
        kernel = self._tie(kernel + unit * tf.cast(change, tf.float64))
        moved = kernel + self._shortfall(self.approach.apply(kernel)) * self._inwards
        # An increasing affine map keeps every rule. This one restores the range, within bounds.
        least, most = tf.reduce_min(moved, axis=0), tf.reduce_max(moved, axis=0)
        bottom, top = (
            self.approach.clip(end(kernel, axis=0)) for end in (tf.reduce_min, tf.reduce_max)
        )
        stretch = tf.math.divide_no_nan(top - bottom, most - least)
        return tf.cast(bottom + (moved - least) * stretch, dtype)

    def _shortfall(self, slack: tf.Tensor) -> tf.Tensor:
        """The least step inwards that mends every rule."""
        return column_peaks(slack * -self._per_depth)

    def _enter(self, slack: tf.Tensor) -> tf.Tensor:
        """Returns a change after which the shortfall is at most 1.

        The ascent closes in from outside, and slowly. This aims at a margin inside the rules,
        with Polyak's step length and momentum, and soon arrives.
        """
        steps = self.approach.steps * (self._depth > 0)
        per_step = np.divide(1, steps, out=np.zeros_like(steps), where=steps > 0)

        def aim(slack: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
            pushes = steps * tf.nn.relu(self._depth - slack)
            # The pushes include the margin, which is 1.
            shortfall = column_peaks(pushes * (per_step * self._per_depth)) - 1
            return pushes, self.approach.transposed(pushes), shortfall

        def push(count, change, velocity, pushes, direction, shortfall):  # type: ignore[no-untyped-def]
            direction = self._tie(direction)
            length = tf.math.divide_no_nan(
                column_sums(pushes * pushes * per_step), column_sums(direction * direction)
            )
            velocity = _MOMENTUM * velocity + length * direction
            change += velocity * tf.cast(shortfall > 1, slack.dtype)
            return count + 1, change, velocity, *aim(slack + self.approach.apply(change))

        # The first round only aims.
        zeros = tf.zeros([len(self._inwards), slack.shape[1]], slack.dtype)
        before = self._shortfall(slack)
        _, change, *_, after = tf.while_loop(
            lambda count, *state: (count <= self._pushes) & tf.reduce_any(state[-1] > 1),
            push,
            (0, zeros, zeros, tf.zeros_like(slack), zeros, before),
        )
        # Nothing proves that momentum converges here, so a change that did harm is dropped.
        return tf.where(after <= before, change, zeros)


# The projection and its steering share the analysis of the rules.
_mixed_projection = functools.lru_cache(maxsize=1)(_MixedProjection)
