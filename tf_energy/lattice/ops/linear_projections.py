"""Making the weights of sums, and the outputs of categories, obey their rules."""

from __future__ import annotations

from collections.abc import Sequence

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


def category_projection(rules: CategoryRules, effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a function that makes `(categories, units)` outputs obey `rules`."""
    if not rules.pairs:
        return lambda outputs: clip(outputs, rules.output_min, rules.output_max)
    if pool := order_pooling(np.array(rules.pairs)):
        return lambda outputs: clip(pool(outputs), rules.output_min, rules.output_max)
    members, approach = np.unique(rules.pairs), order_approach(np.array(rules.pairs), effort)
    implied = np.searchsorted(members, close_order("", "", rules.pairs))

    def project(outputs: Tensor) -> Tensor:
        ordered = monotone_pairs(gather(approach(outputs), members), implied)
        outputs = ops.scatter_update(outputs, members[:, None], ordered)
        return clip(outputs, rules.output_min, rules.output_max)

    return project


def order_approach(pairs: np.ndarray, effort: int = DEFAULT_EFFORT) -> Transform:
    """Returns a function that moves rows towards the nearest ones with each pair in order."""
    rule = Inequalities("monotonicity", (), "", pairs, [-1, 1])
    return order_pooling(pairs) or approach_on_members([rule], effort)


def linear_projection(
    rules: Sequence[LinearRules], effort: int = DEFAULT_EFFORT, exact: bool = True
) -> Transform:
    """Returns a function that makes `(inputs, sums)` weights obey their rules.

    Args:
        rules: One for each sum, with equal inputs and `normalization_order`, or one for all.
        effort: How hard to look for the nearest feasible weights. Any value gives feasible ones.
        exact: False leaves out a final repair that a projected gradient can do without.
    """
    rules = rules[:1] if len(set(rules)) == 1 else rules
    (order,) = {rule.normalization_order for rule in rules}
    signs = np.array([rule.monotonicities for rule in rules], float).T
    scales = np.stack([rule.scales for rule in rules], axis=1)
    approach, is_ordered = _approach(rules, signs, effort)
    if not exact and (not order or (order == 1 and not any(r.range_dominances for r in rules))):
        return approach
    even = abs(scales).min(axis=0) / scales
    ranks = [r.monotonic_dominances + r.range_dominances for r in rules]
    pairs = np.concatenate(
        [close_order("", "", ranked)[:, ::-1] * len(rules) + i for i, ranked in enumerate(ranks)]
    )

    def project(stored: Tensor) -> Tensor:
        weights = approach(stored if is_ordered else widened(stored))
        scale = constant(scales, weights)
        if len(pairs) and not is_ordered:
            effects = ops.reshape(weights * scale, [signs.size, -1])
            weights = ops.reshape(monotone_pairs(effects, pairs), weights.shape) / scale
        if order:
            # Weights that their signs clip away entirely become even ones.
            peak = column_maxima(ops.abs(weights))
            weights = ops.where(peak == 0, constant(even, weights), weights / peak)
            weights = weights / ops.norm(weights, order, axis=0)
            weights = ops.where(column_maxima(ops.abs(stored)) == 0, 0.0, weights)  # No direction.
        return ops.cast(weights, stored.dtype)

    return project


def _approach(
    rules: Sequence[LinearRules], signs: np.ndarray, effort: int
) -> tuple[Transform, bool]:
    """Moves weights with these `(inputs, sums)` signs towards the nearest feasible ones.

    The flag says whether the dominances then hold exactly.
    """
    low, high = np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf)
    # A 1-norm of weights with known signs is a linear rule too.
    averages = [all(rule.monotonicities) and rule.normalization_order == 1 for rule in rules]
    if len(rules) > 1 or (averages[0] and rules[0].range_dominances):
        systems = [
            as_matrix(_coupled(*pair), len(signs)) for pair in zip(rules, averages, strict=True)
        ]
        if any(len(floors) for _, floors in systems):
            return Solver(systems, low, high, effort), False
    pool = None
    if (ranked := np.array(rules[0].monotonic_dominances)).size and not rules[0].range_dominances:
        pool = order_pooling(np.where(signs[ranked[:, 0]] > 0, ranked[:, ::-1], ranked))
    order = pool or approach_on_members(_coupled(rules[0], False), effort)

    # Neither taking the same from all weights nor a clip at 0 disturbs their order.
    def project(weights: Tensor) -> Tensor:
        weights = order(weights)
        if rules[0].normalization_order == 1 and not rules[0].range_dominances:
            # The nearest weights with a 1-norm of 1 keep the signs that the free ones have.
            sign = constant(signs, weights)
            if not signs.all():
                sign = ops.where(signs != 0, sign, 1 - 2 * ops.cast(weights < 0, weights.dtype))
            return sign * ops.relu(sign * weights - simplex_threshold(sign * weights, 1.0))
        return clip(weights, low, high)

    return project, pool is not None


def _coupled(rules: LinearRules, average: bool) -> list[Inequalities]:
    """The rules that join weights."""
    coupled = [rule for rule in rules.inequalities() if len(rule.axes) > 1]
    if average:
        signs = np.array(rules.monotonicities, float)
        every = np.arange(len(signs))[None]
        coupled += [Inequalities("normalization", (), "", every, s * signs, s) for s in (1, -1)]
    return coupled
