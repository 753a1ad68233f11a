"""Rules as Keras constraints. Layers with equal rules share one, and so one compilation."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice import constraints
from tf_energy.lattice.constraints import CategoryRules, CurveRules, LatticeRules, LinearRules
from tf_energy.lattice.constraints.gradients import Blocked, blocked_by, steered
from tf_energy.lattice.constraints.solver import Transform, clip, compiled
from tf_energy.lattice.maths.projection import Projection

_shared = functools.lru_cache(maxsize=128)


class Enforcer(Projection):
    """A projection, and what training needs beside it.

    Args:
        project: Maps `(weights, units)` to feasible ones.
        blocked: What training leaves out of their gradient, if a rule joins several weights. A
            mere clip needs neither that nor XLA.
    """

    def __init__(self, project: Transform, blocked: Blocked | None = None) -> None:
        super().__init__(compiled(project) if blocked else project)
        self._blocked = blocked and compiled(blocked)

    def read(self, weight: Any, training: bool | None) -> tf.Tensor:
        """Returns the value of `weight`; in training, with its gradient steered."""
        return steered(weight, self._blocked if training else None)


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
    return Enforcer(lambda weights: clip(weights, low, high))


@_shared
def for_lattices(rules: tuple[LatticeRules, ...], effort: int) -> Enforcer:
    """Returns the enforcer of a kernel with one of `rules` a unit, or one for all."""
    coupled = any(any(rule.monotonicities) or not rule.only_monotone for rule in rules)
    project, approach = (constraints.lattice_projection(rules, effort, e) for e in (True, False))
    return Enforcer(project, blocked_by(approach) if coupled else None)


def for_curve(rules: CurveRules, effort: int) -> Enforcer:
    """Returns the enforcer of a kernel of heights."""
    if not rules.convexity:
        rules = dataclasses.replace(rules, keypoints=tuple(range(len(rules.keypoints))))
    return _for_curve(rules, effort)


@_shared
def _for_curve(rules: CurveRules, effort: int) -> Enforcer:
    return Enforcer(
        constraints.heights_projection(rules, effort), constraints.heights_steering(rules, effort)
    )


@_shared
def for_categories(rules: CategoryRules) -> Enforcer:
    """Returns the enforcer of a table of outputs."""
    project = constraints.category_projection(rules)
    return Enforcer(project, blocked_by(project) if rules.pairs else None)


@_shared
def for_linear(rules: LinearRules) -> Enforcer:
    """Returns the enforcer of the weights of a sum."""
    project = constraints.linear_projection([rules])
    return Enforcer(project, blocked_by(project) if rules.coupled else None)
