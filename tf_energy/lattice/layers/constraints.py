"""Rules as Keras constraints. Layers with equal rules share one, and so one compilation."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.ops import kronecker
from tf_energy.lattice.ops.backend import transposed
from tf_energy.lattice.ops.curve_projections import heights_normal_component, heights_projection
from tf_energy.lattice.ops.gradients import (
    NormalComponent,
    normal_component,
    with_projected_gradient,
)
from tf_energy.lattice.ops.kronecker import project_scale
from tf_energy.lattice.ops.lattice_projections import lattice_projection
from tf_energy.lattice.ops.linear_projections import category_projection, linear_projection
from tf_energy.lattice.ops.products import Transform
from tf_energy.lattice.ops.solvers import clip, compiled
from tf_energy.lattice.serialization import Configurable, register
from tf_energy.lattice.spec.calibrator_rules import CategoryRules, CurveRules
from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.linear_rules import LinearRules
from tf_energy.lattice.spec.shapes import parse_bounds, parse_increasing, per_input


class Projection(keras.constraints.Constraint):
    """Applies `project` to a weight after each optimizer step.

    The owning layer builds it anew from its own config, so it is never serialized.
    """

    def __init__(
        self, project: Callable[..., tf.Tensor], partners: Sequence[keras.Variable] = ()
    ) -> None:
        self._project, self._partners = project, partners

    def __call__(self, weight: tf.Tensor) -> tf.Tensor:
        return self._project(*map(tf.convert_to_tensor, [weight, *self._partners]))


_shared = functools.lru_cache(maxsize=128)


class Enforcer(Projection):
    """A projection, and what training needs beside it.

    Args:
        project: Maps `(weights, units)` to feasible ones.
        blocked: What training leaves out of their gradient, if a rule joins several weights. A
            mere clip needs neither that nor XLA.
    """

    def __init__(self, project: Transform, blocked: NormalComponent | None = None) -> None:
        super().__init__(compiled(project) if blocked else project)
        self._blocked = blocked and compiled(blocked)

    def read(self, weight: Any, training: bool | None) -> tf.Tensor:
        """Returns the value of `weight`; in training, with its gradient steered."""
        return with_projected_gradient(weight, self._blocked if training else None)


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
    project, approach = (lattice_projection(rules, effort, e) for e in (True, False))
    return Enforcer(project, normal_component(approach) if coupled else None)


def for_curve(rules: CurveRules, effort: int) -> Enforcer:
    """Returns the enforcer of a kernel of heights."""
    if not rules.convexity:
        rules = dataclasses.replace(rules, keypoints=tuple(range(len(rules.keypoints))))
    return _for_curve(rules, effort)


@_shared
def _for_curve(rules: CurveRules, effort: int) -> Enforcer:
    return Enforcer(heights_projection(rules, effort), heights_normal_component(rules, effort))


@_shared
def for_categories(rules: CategoryRules) -> Enforcer:
    """Returns the enforcer of a table of outputs."""
    project = category_projection(rules)
    return Enforcer(project, normal_component(project) if rules.pairs else None)


@_shared
def for_linear(rules: LinearRules) -> Enforcer:
    """Returns the enforcer of the weights of a sum."""
    project = linear_projection([rules])
    return Enforcer(project, normal_component(project) if rules.coupled else None)


@functools.lru_cache(maxsize=128)
def kernel_projection(rules: KroneckerRules) -> Any:
    """Returns the compiled function from a stored kernel and scale to a feasible kernel."""
    increasing = np.array(rules.monotonicities, bool)[:, None]

    def project(kernel: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
        factors = kronecker.project_factors(
            _as_factors(kernel, scale), tf.transpose(scale), increasing, rules.bounds
        )
        return tf.reshape(tf.transpose(factors, [0, 3, 1, 2]), kernel.shape)

    return compiled(project)


def _as_factors(kernel: tf.Tensor, scale: tf.Tensor) -> tf.Tensor:
    units, terms = scale.shape
    return transposed(tf.reshape(kernel, [kernel.shape[1], units, -1, terms]), [0, 2, 3, 1])


class BoundConstraintsType(enum.Enum):
    """Whether a curve ignores a bound, stays inside it, or reaches it."""

    NONE = 0
    BOUND = 1
    CLAMPED = 2


class _Constraint(Configurable, keras.constraints.Constraint):
    def __call__(self, w: Any) -> tf.Tensor:
        """Returns the feasible weights near `w`."""
        return self._project(tf.convert_to_tensor(w))

    def _project(self, w: tf.Tensor) -> tf.Tensor:
        raise NotImplementedError


@register
class LatticeConstraints(_Constraint):
    """The rules of a `Lattice`, on a `(vertices, units)` kernel. They always hold exactly."""

    def __init__(
        self,
        lattice_sizes: Sequence[int],
        monotonicities: Any = None,
        unimodalities: Any = None,
        edgeworth_trusts: Any = None,
        trapezoid_trusts: Any = None,
        monotonic_dominances: Any = None,
        range_dominances: Any = None,
        joint_monotonicities: Any = None,
        joint_unimodalities: Any = None,
        output_min: float | None = None,
        output_max: float | None = None,
        num_projection_iterations: int = 1,
        enforce_strict_monotonicity: bool = True,
    ) -> None:
        self.rules = LatticeRules.parse(
            type(self).__name__,
            lattice_sizes,
            monotonicities,
            unimodalities,
            edgeworth_trusts,
            trapezoid_trusts,
            monotonic_dominances,
            range_dominances,
            joint_monotonicities,
            joint_unimodalities,
            output_min,
            output_max,
        )
        self.lattice_sizes, self.output_min, self.output_max = lattice_sizes, output_min, output_max
        self.num_projection_iterations = num_projection_iterations
        self.enforce_strict_monotonicity = enforce_strict_monotonicity

    def _project(self, w: tf.Tensor) -> tf.Tensor:
        return for_lattices((self.rules,), self.num_projection_iterations)(w)

    def _argument(self, name: str) -> Any:
        return getattr(self if name in vars(self) else self.rules, name)


@register
class PWLCalibrationConstraints(_Constraint):
    """The rules of a `PWLCalibration`, on a `(keypoints, units)` kernel of heights.

    `lengths` are the gaps between keypoints, even by default. A bound counts only if its
    `BoundConstraintsType` says so.
    """

    def __init__(
        self,
        monotonicity: Any = "none",
        convexity: Any = "none",
        lengths: Any = None,
        output_min: float | None = None,
        output_max: float | None = None,
        output_min_constraints: Any = BoundConstraintsType.NONE,
        output_max_constraints: Any = BoundConstraintsType.NONE,
        num_projection_iterations: int = 8,
    ) -> None:
        self.monotonicity, self.convexity, self.lengths = monotonicity, convexity, lengths
        self.output_min, self.output_max = output_min, output_max
        self.output_min_constraints, self.output_max_constraints = (
            BoundConstraintsType(getattr(kind, "value", kind))
            for kind in (output_min_constraints, output_max_constraints)
        )
        self.num_projection_iterations = num_projection_iterations
        self._rules(2)

    def _rules(self, keypoints: int) -> CurveRules:
        gaps = np.ones(keypoints - 1) if self.lengths is None else np.asarray(self.lengths, float)
        low, high = self.output_min_constraints, self.output_max_constraints
        return CurveRules.parse(
            type(self).__name__,
            np.r_[0, np.cumsum(gaps)],
            self.monotonicity,
            self.convexity,
            low is BoundConstraintsType.CLAMPED,
            high is BoundConstraintsType.CLAMPED,
            self.output_min if low.value else None,
            self.output_max if high.value else None,
        )

    def _project(self, w: tf.Tensor) -> tf.Tensor:
        return for_curve(self._rules(w.shape[0]), self.num_projection_iterations)(w)


@register
class NaiveBoundsConstraints(_Constraint):
    """Clips every weight."""

    def __init__(self, lower_bound: float | None = None, upper_bound: float | None = None) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound
        self._bounds = parse_bounds(type(self).__name__, lower_bound, upper_bound)

    def _project(self, w: tf.Tensor) -> tf.Tensor:
        return clip(w, *self._bounds)


@register
class CategoricalCalibrationConstraints(_Constraint):
    """The rules of a `CategoricalCalibration`, on a `(num_buckets, units)` kernel."""

    def __init__(
        self,
        output_min: float | None = None,
        output_max: float | None = None,
        monotonicities: Any = None,
    ) -> None:
        self.output_min, self.output_max, self.monotonicities = (
            output_min,
            output_max,
            monotonicities,
        )

    def _project(self, w: tf.Tensor) -> tf.Tensor:
        rules = CategoryRules.parse(
            type(self).__name__, w.shape[0], self.monotonicities, self.output_min, self.output_max
        )
        return for_categories(rules)(w)


@register
class LinearConstraints(_Constraint):
    """The rules of a `Linear` layer, on a `(num_input_dims, units)` kernel."""

    def __init__(
        self,
        monotonicities: Any,
        monotonic_dominances: Any = None,
        range_dominances: Any = None,
        input_min: Any = None,
        input_max: Any = None,
        normalization_order: float | None = None,
    ) -> None:
        self.monotonicities, self.normalization_order = monotonicities, normalization_order
        self.monotonic_dominances, self.range_dominances = monotonic_dominances, range_dominances
        self.input_min, self.input_max = input_min, input_max

    def _project(self, w: tf.Tensor) -> tf.Tensor:
        rules = LinearRules.parse(
            type(self).__name__,
            w.shape[0],
            self.monotonicities,
            self.monotonic_dominances,
            self.range_dominances,
            self.input_min,
            self.input_max,
            self.normalization_order,
        )
        return for_linear(rules)(w)


@register
class ScaleConstraints(_Constraint):
    """The limits that bounds put on the scales of a `KroneckerFactoredLattice`."""

    def __init__(self, output_min: float | None = None, output_max: float | None = None) -> None:
        self.output_min, self.output_max = output_min, output_max
        self._bounds = parse_bounds(type(self).__name__, output_min, output_max)

    def _project(self, w: tf.Tensor) -> tf.Tensor:
        return project_scale(w, self._bounds)


@register
class KroneckerFactoredLatticeConstraints(_Constraint):
    """The rules of a `KroneckerFactoredLattice`, on its kernel, given its scale."""

    def __init__(
        self,
        units: int,
        scale: Any,
        monotonicities: Any = None,
        output_min: float | None = None,
        output_max: float | None = None,
    ) -> None:
        self.units, self.scale, self.monotonicities = units, scale, monotonicities
        self.output_min, self.output_max = output_min, output_max
        self._bounds = parse_bounds(type(self).__name__, output_min, output_max)

    def _project(self, w: tf.Tensor) -> tf.Tensor:
        rank = w.shape[2] // self.units
        increasing = per_input(
            "monotonicities", type(self).__name__, self.monotonicities, rank, parse_increasing
        )
        return kernel_projection(KroneckerRules(increasing, self._bounds))(
            w, tf.cast(self.scale, w.dtype)
        )
