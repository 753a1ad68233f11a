"""Making lattice kernels obey their rules."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from tf_energy.lattice.ops.backend import (
    Tensor,
    Transform,
    clip,
    constant,
    gather,
    widened,
)
from tf_energy.lattice.ops.monotone import pool_grid
from tf_energy.lattice.ops.products import (
    column_maxima,
    column_peaks,
    column_sums,
    multiplier,
    on_diagonals,
)
from tf_energy.lattice.ops.solvers import DEFAULT_EFFORT, Solver, on_columns, stack_padded
from tf_energy.lattice.spec.inequalities import TIGHT, as_matrix, nearest_solution
from tf_energy.lattice.spec.lattice_rules import LatticeRules

# The last step inwards may be this share of the worst violation, which is about an optimizer step.
_HARMLESS = 0.05
# Gradients need less accuracy than the projection, whose errors would hide which rules are active.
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
        exact: False leaves out the final repair, which a projected gradient is better off without.
    """
    rules = rules[:1] if len(set(rules)) == 1 else rules
    mixed = [not rule.only_monotone for rule in rules]
    increasing = np.array([rule.monotonicities for rule in rules], bool).T
    low, high = np.array([(rule.output_min, rule.output_max) for rule in rules]).T
    solve = None
    if any(mixed):
        chosen = tuple(rule for rule in rules if not rule.only_monotone)
        solve = on_columns(mixed, _by_slices(chosen, effort, exact))

    def project(kernel: Tensor) -> Tensor:
        if solve:
            kernel = solve(kernel)
        if not all(mixed):
            kernel = pool_grid(kernel, rules[0].sizes, increasing & np.logical_not(mixed))
        return clip(kernel, low, high)

    return project


def _by_slices(rules: tuple[LatticeRules, ...], effort: int, exact: bool) -> Transform:
    """Each setting of the axes that no rule names is a smaller problem, and so becomes a column."""
    sizes, named = rules[0].sizes, sorted(itertools.chain(*rules[0].linked_axes))
    free = [axis for axis in range(len(sizes)) if axis not in named] if len(rules) == 1 else []
    slices = math.prod(sizes[axis] for axis in free)
    if free:
        smaller = tuple(1 if axis in free else size for axis, size in enumerate(sizes))
        rules = (dataclasses.replace(rules[0], sizes=smaller),)
    whole = _mixed_projection(rules, effort, slices)
    solve = whole if exact else functools.partial(whole.approach, accuracy=_ROUGH)
    if not free:
        return solve
    grid = np.arange(math.prod(sizes), dtype=np.int32).reshape(sizes)
    order = grid.transpose(named + free).ravel()
    back = np.argsort(order).astype(np.int32)

    def project(kernel: Tensor) -> Tensor:
        columns = ops.reshape(gather(kernel, order), [len(order) // slices, -1])
        return gather(ops.reshape(solve(columns), kernel.shape), back)

    return project


class _MixedProjection:
    """Gets close with the solver, then takes the least step towards an interior point.

    That step is feasible by construction. Rules that imply equalities leave no interior, so those
    are solved exactly first, and the point is interior to the rest.
    """

    def __init__(self, rules: Sequence[LatticeRules], effort: int, slices: int) -> None:
        rules = rules[:1] if len(set(rules)) == 1 else rules
        systems, ties, points, depths = {}, {}, {}, {}
        for rule in set(rules):
            matrix, _ = as_matrix(rule.inequalities(), math.prod(rule.sizes))
            if len(rules) == 1:
                matrix = on_diagonals(matrix) @ matrix
            systems[rule] = matrix, np.zeros(matrix.shape[0])
            point = rule.interior_point().ravel()
            strict = matrix @ point > TIGHT
            ties[rule] = nearest_solution(matrix[~strict])
            points[rule] = ties[rule] @ (point - point.mean())
            depths[rule] = np.where(strict, matrix @ points[rule], 0)
        low, high = np.array([(r.output_min, r.output_max) for r in rules]).T
        self.approach = Solver([systems[r] for r in rules], low, high, effort, slices)
        self._pushes = _PUSHES * effort
        self._tie: Transform = lambda kernel: kernel
        if any(matrix.nnz != matrix.shape[0] for matrix in ties.values()):
            self._tie = multiplier([ties[rule] for rule in rules])
        self._inwards = stack_padded([points[rule] for rule in rules], axis=1)
        self._depth = stack_padded([depths[rule] for rule in rules], axis=1)
        self._per_depth = (self._depth > 0) / np.maximum(self._depth, TIGHT)

    def __call__(self, kernel: Tensor) -> Tensor:
        dtype, broken = kernel.dtype, -self.approach.apply(self.approach.clip(kernel))
        harmless = _HARMLESS * column_peaks(broken)
        # What rounding leaves is not worth an iteration.
        harmless = harmless + 1e-7 * column_maxima(ops.abs(kernel)) + 1e-30
        # No rule sees the level, and without it rounding is a share of the range.
        kernel, unit = widened(self.approach(kernel)), widened(harmless)
        level = column_sums(kernel) / kernel.shape[0]
        kernel = self._tie(kernel - level)
        change = self._enter(ops.cast(self.approach.apply(kernel) / unit, dtype))
        kernel = self._tie(kernel + unit * widened(change))
        step = self._shortfall(self.approach.apply(kernel))
        moved = kernel + step * constant(self._inwards, kernel)
        # An increasing affine map keeps every rule. This one restores the range, within bounds.
        least, most = -column_maxima(-moved), column_maxima(moved)
        bottom, top = (self.approach.clip(level + s * column_maxima(s * kernel)) for s in (-1, 1))
        stretch = ops.divide_no_nan(top - bottom, most - least)
        return ops.cast(bottom + (moved - least) * stretch, dtype)

    def _shortfall(self, slack: Tensor) -> Tensor:
        """The least step inwards that mends every rule."""
        return column_peaks(slack * constant(-self._per_depth, slack))

    def _enter(self, slack: Tensor) -> Tensor:
        """Returns a change after which the shortfall is at most 1.

        The ascent closes in from outside, and slowly. This aims at a margin inside the rules,
        with Polyak's step length and momentum, and soon arrives.
        """
        steps = self.approach.steps * (self._depth > 0)
        per_step = np.divide(1, steps, out=np.zeros_like(steps), where=steps > 0)
        steps, per_step, depth, per_push = (
            constant(values, slack)
            for values in (steps, per_step, self._depth, per_step * self._per_depth)
        )

        def aim(slack: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            pushes = steps * ops.relu(depth - slack)
            # The pushes include the margin, which is 1.
            shortfall = column_peaks(pushes * per_push) - 1
            return pushes, self.approach.transposed(pushes), shortfall

        def push(count: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
            change, velocity, pushes, direction, shortfall = state
            direction = self._tie(direction)
            length = ops.divide_no_nan(
                column_sums(pushes * pushes * per_step), column_sums(direction * direction)
            )
            velocity = _MOMENTUM * velocity + length * direction
            change = change + velocity * ops.cast(shortfall > 1, slack.dtype)
            return count + 1, change, velocity, *aim(slack + self.approach.apply(change))

        # The first round only aims.
        zeros = ops.zeros(
            [len(self._inwards), slack.shape[1]], keras.backend.standardize_dtype(slack.dtype)
        )
        before = self._shortfall(slack)
        _, change, *_, after = ops.while_loop(
            lambda count, *state: (count <= self._pushes) & ops.any(state[-1] > 1),
            push,
            (0, zeros, zeros, ops.zeros_like(slack), zeros, before),
        )
        # Nothing proves that momentum converges here, so a change that did harm is dropped.
        return ops.where(after <= before, change, zeros)


# The projection and that of the gradient share the analysis of the rules.
_mixed_projection = functools.lru_cache(maxsize=1)(_MixedProjection)
