"""Making the weights of sums, and the outputs of categories, obey their rules."""

from __future__ import annotations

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
from tf_energy.lattice.ops.monotone import monotone_pairs, order_pooling, simplex_threshold
from tf_energy.lattice.ops.products import column_maxima
from tf_energy.lattice.ops.solvers import DEFAULT_EFFORT, Solver, approach_on_members
from tf_energy.lattice.spec.calibrator_rules import CategoryRules
from tf_energy.lattice.spec.inequalities import (
    Inequalities,
    as_matrix,
)
from tf_energy.lattice.spec.linear_rules import LinearRules
from tf_energy.lattice.spec.shapes import close_order


def category_projection(rules: CategoryRules) -> Transform:
    """Returns a function that makes `(categories, units)` outputs obey `rules`."""
    if not rules.pairs:
        return lambda outputs: clip(outputs, rules.output_min, rules.output_max)
    if pool := order_pooling(np.array(rules.pairs)):
        return lambda outputs: clip(pool(outputs), rules.output_min, rules.output_max)
    members, approach = np.unique(rules.pairs), order_approach(np.array(rules.pairs))
    implied = np.searchsorted(members, close_order("", "", rules.pairs))

    def project(outputs: Tensor) -> Tensor:
        ordered = monotone_pairs(gather(approach(outputs), members), implied)
        outputs = ops.scatter_update(outputs, members[:, None], ordered)
        return clip(outputs, rules.output_min, rules.output_max)

    return project


def order_approach(pairs: np.ndarray) -> Transform:
    """Returns a function that moves rows towards the nearest ones with each pair in order."""
    rule = Inequalities("monotonicity", (), "", pairs, [-1, 1])
    return order_pooling(pairs) or approach_on_members([rule])


def linear_projection(
    rules: LinearRules, effort: int = DEFAULT_EFFORT, exact: bool = True
) -> Transform:
    """Returns a function that makes `(inputs, sums)` weights obey `rules`.

    Args:
        rules: What each sum obeys.
        effort: How hard to look for the nearest feasible weights. Any value gives feasible ones.
        exact: False leaves out a final repair that a projected gradient can do without.
    """
    order, scales = rules.normalization_order, rules.scales[:, None]
    approach, is_ordered = _approach(rules, effort)
    if not exact and (not order or (order == 1 and not rules.range_dominances)):
        return approach
    even = abs(scales).min() / scales
    ranked = rules.monotonic_dominances + rules.range_dominances
    pairs = close_order("", "", [(weak, dominant) for dominant, weak in ranked])

    def project(stored: Tensor) -> Tensor:
        weights = approach(stored if is_ordered else widened(stored))
        if len(pairs) and not is_ordered:
            scale = constant(scales, weights)
            weights = monotone_pairs(weights * scale, pairs) / scale
        if order:
            # Weights that their signs clip away entirely become even ones.
            peak = column_maxima(ops.abs(weights))
            weights = ops.where(peak == 0, constant(even, weights), weights / peak)
            weights = weights / ops.norm(weights, order, axis=0)
            weights = ops.where(column_maxima(ops.abs(stored)) == 0, 0.0, weights)  # No direction.
        return ops.cast(weights, stored.dtype)

    return project


def _approach(rules: LinearRules, effort: int) -> tuple[Transform, bool]:
    """Moves weights towards the nearest feasible ones, and says if dominances then hold exactly."""
    signs, has_one_norm = np.array(rules.monotonicities)[:, None], rules.normalization_order == 1
    low, high = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
    dominances = [rule for rule in rules.inequalities() if len(rule.axes) > 1]
    if has_one_norm and signs.all() and rules.range_dominances:
        # A 1-norm of weights with known signs is a linear rule too.
        every = np.arange(len(signs))[None]
        norm = [Inequalities("normalization", (), "", every, s * signs.T, s) for s in (1, -1)]
        return Solver([as_matrix(dominances + norm, len(signs))], low, high, effort), False
    pool = None
    if (ranked := np.array(rules.monotonic_dominances)).size and not rules.range_dominances:
        pool = order_pooling(np.where(signs[ranked[:, 0]] > 0, ranked[:, ::-1], ranked))
    order = pool or approach_on_members(dominances, effort)

    # Neither taking the same from all weights nor a clip at 0 disturbs their order.
    def project(weights: Tensor) -> Tensor:
        weights = order(weights)
        if has_one_norm and not rules.range_dominances:
            # The nearest weights with a 1-norm of 1 keep the signs that the free ones have.
            sign = constant(signs, weights)
            if not signs.all():
                sign = ops.where(signs != 0, sign, 1 - 2 * ops.cast(weights < 0, weights.dtype))
            return sign * ops.relu(sign * weights - simplex_threshold(sign * weights, 1.0))
        return clip(weights, low, high)

    return project, pool is not None
