"""Rules as Keras constraints. Layers with equal rules share one, and so one compilation."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice import constraints
from tf_energy.lattice.constraints import CategoryRules, CurveRules, LatticeRules, LinearRules
from tf_energy.lattice.constraints.gradients import steering
from tf_energy.lattice.constraints.solver import Transform, clip, compiled
from tf_energy.lattice.maths.projection import Projection

_shared = functools.lru_cache(maxsize=128)


class Enforcer(Projection):
    """A projection, and what training needs beside it.

    Args:
        project: Maps `(weights, units)` to feasible ones.
        coupled: Whether a rule joins several weights. A mere clip needs neither XLA nor steering.
        approach: What `steering` uses in place of `project`.
        offset_rows: As in `steering`.
    """

    def __init__(
        self,
        project: Transform,
        coupled: bool,
        approach: Transform | None = None,
        offset_rows: int = 0,
    ) -> None:
        super().__init__(compiled(project) if coupled else project)
        self._steer = steering(approach or project, offset_rows) if coupled else None

    def read(self, weight: Any, training: bool | None) -> tf.Tensor:
        """Returns the value of `weight`; in training, with its gradient steered."""
        value = tf.convert_to_tensor(weight)
        return self._steer(value) if training and self._steer else value


def feasible_start(
    initializer: Callable[..., Any], holds: Callable[[np.ndarray], bool], project: Transform
) -> Callable[..., tf.Tensor]:
    """Returns an initializer whose values are projected unless the rules hold already."""

    def initialize(shape: Sequence[int], dtype: str) -> tf.Tensor:
        with tf.init_scope():
            values = tf.cast(keras.ops.convert_to_tensor(initializer(shape, dtype=dtype)), dtype)
            return values if holds(values.numpy()) else project(values)

    return initialize


def for_bounds(low: float, high: float) -> Enforcer:
    """Returns the enforcer of elementwise bounds."""
    return Enforcer(lambda weights: clip(weights, low, high), coupled=False)


@_shared
def for_lattices(rules: tuple[LatticeRules, ...], effort: int) -> Enforcer:
    """Returns the enforcer of a kernel with one of `rules` a unit, or one for all."""
    coupled = any(any(rule.monotonicities) or not rule.only_monotone for rule in rules)
    project, approach = (constraints.lattice_projection(rules, effort, e) for e in (True, False))
    return Enforcer(project, coupled, approach)


def for_curve(rules: CurveRules, effort: int) -> Enforcer:
    """Returns the enforcer of a kernel of heights."""
    if not rules.convexity:
        rules = dataclasses.replace(rules, keypoints=tuple(range(len(rules.keypoints))))
    return _for_curve(rules, effort)


@_shared
def _for_curve(rules: CurveRules, effort: int) -> Enforcer:
    # A bound at the start of a monotone curve is a bound on the first row alone.
    far = [rules.output_min] * (rules.monotonicity <= 0) + [rules.output_max] * (
        rules.monotonicity >= 0
    )
    coupled = bool(rules.convexity) or any(map(math.isfinite, far))
    project, approach = (constraints.heights_projection(rules, effort, e) for e in (True, False))
    return Enforcer(project, coupled, approach, offset_rows=1)


@_shared
def for_categories(rules: CategoryRules) -> Enforcer:
    """Returns the enforcer of a table of outputs."""
    return Enforcer(constraints.category_projection(rules), bool(rules.pairs))


@_shared
def for_linear(rules: LinearRules) -> Enforcer:
    """Returns the enforcer of the weights of a sum."""
    coupled = rules.monotonic_dominances or rules.range_dominances or rules.normalization_order
    return Enforcer(constraints.linear_projection([rules]), bool(coupled))
