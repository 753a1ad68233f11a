"""Rules as Keras constraints. Layers with equal rules share one, and so one compilation."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence

import keras
import numpy as np
from keras import ops
from numpy.typing import ArrayLike

from tf_energy._runtime.internals import moving_averages
from tf_energy.lattice.ops.backend import (
    Tensor,
    as_tensor,
    clip,
    compiled,
    shared,
    transposed,
)
from tf_energy.lattice.ops.curve_projections import heights_normal_component, heights_projection
from tf_energy.lattice.ops.gradients import (
    LONG_REACH,
    SHORT_REACH,
    NormalComponent,
    normal_component,
    with_projected_gradient,
)
from tf_energy.lattice.ops.kronecker import project_factors, project_scale
from tf_energy.lattice.ops.lattice_projections import lattice_projection
from tf_energy.lattice.ops.linear_projections import category_projection, linear_projection
from tf_energy.lattice.serialization import Configurable, register
from tf_energy.lattice.spec.calibrator_rules import CategoryRules, CurveRules
from tf_energy.lattice.spec.kronecker_rules import KroneckerRules
from tf_energy.lattice.spec.lattice_rules import LatticeRules
from tf_energy.lattice.spec.linear_rules import LinearRules
from tf_energy.lattice.spec.shapes import (
    Direction,
    Directions,
    JointUnimodalities,
    Limits,
    Pairs,
    Trusts,
    parse_bounds,
    parse_increasing,
    per_input,
)


class Projection(keras.constraints.Constraint):
    """Projects a weight after each optimizer step, and with it the optimizer's moving average.

    The owning layer builds it anew from its own config, so it is never serialized.

    Args:
        project: Maps the weight, then its `partners`, to a feasible weight.
        partners: Other weights on which its rules depend.
        normal: What training leaves out of its gradient, if a rule joins several weights. A mere
            clip needs neither that nor XLA.
    """

    _project: Callable[..., Tensor]
    _partners: Sequence[keras.Variable] = ()

    def __init__(
        self,
        project: Callable[..., Tensor],
        partners: Sequence[keras.Variable] = (),
        normal: NormalComponent | None = None,
    ) -> None:
        self._project, self._partners = compiled(project) if normal else project, partners
        self._normal = normal and compiled(normal)

    def __call__(self, w: Tensor) -> Tensor:
        """Returns the feasible weights near `w`."""
        averages = moving_averages([w, *self._partners])
        if averages and averages[0] is not w and isinstance(averages[0], keras.Variable):
            averages[0].assign(self._project(*map(as_tensor, averages)))
        return self._project(*map(as_tensor, [w, *self._partners]))

    def read(self, weight: Tensor, training: bool | None) -> Tensor:
        """Returns the value of `weight`; in training, with its gradient projected."""
        return with_projected_gradient(weight, self._normal if training else None)


@shared
def for_lattices(rules: tuple[LatticeRules, ...], effort: int) -> Projection:
    """Returns the projection of a kernel with one of `rules` a unit, or one for all."""
    coupled = any(any(rule.monotonicities) or not rule.only_monotone for rule in rules)
    project, approach = (lattice_projection(rules, effort, e) for e in (True, False))
    crowded = any(rule.joint_unimodalities for rule in rules)
    reach = LONG_REACH if crowded else SHORT_REACH
    normal = normal_component(approach, reach=reach, crowded=crowded)
    return Projection(project, normal=normal if coupled else None)


def for_curve(rules: CurveRules, effort: int) -> Projection:
    """Returns the projection of a kernel of heights."""
    if not rules.convexity:
        rules = dataclasses.replace(rules, keypoints=tuple(range(len(rules.keypoints))))
    return _for_curve(rules, effort)


@shared
def _for_curve(rules: CurveRules, effort: int) -> Projection:
    normal = heights_normal_component(rules, effort)
    return Projection(heights_projection(rules, effort), normal=normal)


@shared
def for_categories(rules: CategoryRules) -> Projection:
    """Returns the projection of a table of outputs."""
    project = category_projection(rules)
    return Projection(project, normal=normal_component(project) if rules.pairs else None)


@shared
def for_linear(rules: LinearRules) -> Projection:
    """Returns the projection of the weights of a sum."""
    project, approach = (linear_projection(rules, exact=exact) for exact in (True, False))
    return Projection(project, normal=normal_component(approach) if rules.coupled else None)


def as_factors(kernel: Tensor, scale: Tensor) -> Tensor:
    """Returns the stored kernel of Kronecker-factored lattices as `ops.kronecker` takes it."""
    units, terms = scale.shape
    return transposed(ops.reshape(kernel, [kernel.shape[1], units, -1, terms]), [0, 2, 3, 1])


def project_kernel(rules: KroneckerRules, kernel: Tensor, scale: Tensor) -> Tensor:
    """Returns a feasible stored kernel of Kronecker-factored lattices, given their scale."""
    increasing = np.array(rules.monotonicities, bool)[:, None]
    factors = as_factors(kernel, scale)
    factors = project_factors(factors, transposed(scale), increasing, rules.bounds)
    return ops.reshape(transposed(factors, [0, 3, 1, 2]), kernel.shape)


@shared
def for_factors(rules: KroneckerRules) -> Callable[..., Tensor]:
    """Returns `project_kernel` for these rules, compiled."""
    return compiled(functools.partial(project_kernel, rules))


@shared
def factors_normal(rules: KroneckerRules) -> Callable[..., Tensor] | None:
    """Returns the normal component of a gradient, given the stored kernel, it and the scale."""
    # Rescaling into two bounds is no Euclidean projection, and trains better on plain gradients.
    if not any(rules.monotonicities) or np.isfinite(rules.bounds).all():
        return None

    def normal(kernel: Tensor, gradient: Tensor, scale: Tensor) -> Tensor:
        def project(factors: Tensor) -> Tensor:
            projected = project_kernel(rules, ops.reshape(factors, kernel.shape), scale)
            return ops.reshape(projected, factors.shape)

        columns = (ops.reshape(each, [kernel.shape[1], -1]) for each in (kernel, gradient))
        return ops.reshape(normal_component(project)(*columns), kernel.shape)

    return compiled(normal)


class BoundConstraintsType(enum.Enum):
    """Whether a curve ignores a bound, stays inside it, or reaches it.

    >>> [kind.name for kind in BoundConstraintsType]
    ['NONE', 'BOUND', 'CLAMPED']
    """

    NONE = 0
    BOUND = 1
    CLAMPED = 2


@register
@dataclasses.dataclass(eq=False)
class LatticeConstraints(Configurable, Projection):
    """The rules of a `Lattice`, as a Keras constraint on a `(vertices, units)` kernel.

    A call returns a kernel near the given one that obeys every rule. `Lattice` says more of each.

    Args:
        lattice_sizes: The number of vertices along each input.
        monotonicities: For each input `"increasing"` or `"none"`.
        unimodalities: For each input `"valley"`, `"peak"` or `"none"`.
        edgeworth_trusts: `(main, conditional, direction)` tuples, on slopes.
        trapezoid_trusts: `(main, conditional, direction)` tuples, on ranges.
        monotonic_dominances: `(dominant, weak)` tuples, on slopes.
        range_dominances: `(dominant, weak)` tuples, on ranges.
        joint_monotonicities: Pairs of inputs that raise the output when both grow.
        joint_unimodalities: `(inputs, "valley" or "peak")` tuples.
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.
        num_projection_iterations: Scales the search for the nearest feasible kernel.
        enforce_strict_monotonicity: Has no effect: the rules hold exactly either way.

    >>> rising = LatticeConstraints([3], monotonicities=["increasing"])
    >>> np.array(rising(np.float32([[0], [3], [1]]))).ravel().tolist()
    [0.0, 2.0, 2.0]
    """

    lattice_sizes: Sequence[int]
    monotonicities: Directions = None
    unimodalities: Directions = None
    edgeworth_trusts: Trusts = None
    trapezoid_trusts: Trusts = None
    monotonic_dominances: Pairs = None
    range_dominances: Pairs = None
    joint_monotonicities: Pairs = None
    joint_unimodalities: JointUnimodalities = None
    output_min: float | None = None
    output_max: float | None = None
    num_projection_iterations: int = 1
    enforce_strict_monotonicity: bool = True

    def __post_init__(self) -> None:
        self.rules = self._parsed(LatticeRules.parse)

    def _project(self, w: Tensor) -> Tensor:
        return for_lattices((self.rules,), self.num_projection_iterations)(w)


@register
@dataclasses.dataclass(eq=False)
class PWLCalibrationConstraints(Configurable, Projection):
    """The rules of a `PWLCalibration`, as a Keras constraint on its `(keypoints, units)` kernel.

    The kernel's first row is the first output, and each further row is the rise of one segment.

    Args:
        monotonicity: `"increasing"`, `"decreasing"` or `"none"`.
        convexity: `"convex"`, `"concave"` or `"none"`, or a list with one for each segment.
        lengths: The gaps between keypoints, which convexity depends on. By default they are equal.
        output_min: A lower bound on the output. It counts only with `output_min_constraints`.
        output_max: An upper bound. It counts only with `output_max_constraints`.
        output_min_constraints: The `BoundConstraintsType` of the lower bound.
        output_max_constraints: That of the upper bound.
        num_projection_iterations: Scales the search for the nearest feasible kernel.

    >>> rising = PWLCalibrationConstraints(monotonicity="increasing")
    >>> np.array(rising(np.float32([[-1], [2], [-3]]))).ravel().tolist()
    [-1.0, 2.0, 0.0]
    """

    monotonicity: Direction = "none"
    convexity: Directions = "none"
    lengths: ArrayLike | None = None
    output_min: float | None = None
    output_max: float | None = None
    output_min_constraints: BoundConstraintsType | int = BoundConstraintsType.NONE
    output_max_constraints: BoundConstraintsType | int = BoundConstraintsType.NONE
    num_projection_iterations: int = 8

    def __post_init__(self) -> None:
        self.output_min_constraints, self.output_max_constraints = (
            BoundConstraintsType(getattr(kind, "value", kind))
            for kind in (self.output_min_constraints, self.output_max_constraints)
        )
        # Refuses bad arguments now, on the shortest curve that they allow.
        self._rules(1 + max(1, np.array(self.convexity, object).size))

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
            None if low is BoundConstraintsType.NONE else self.output_min,
            None if high is BoundConstraintsType.NONE else self.output_max,
        )

    def _project(self, w: Tensor) -> Tensor:
        return for_curve(self._rules(w.shape[0]), self.num_projection_iterations)(w)


@register
@dataclasses.dataclass(eq=False)
class NaiveBoundsConstraints(Configurable, Projection):
    """A Keras constraint that clips every entry of a weight of any shape.

    Args:
        lower_bound: The least value, or `None`.
        upper_bound: The greatest value, or `None`.

    >>> np.array(NaiveBoundsConstraints(0, 1)(np.float32([-2, 0.5, 3]))).tolist()
    [0.0, 0.5, 1.0]
    """

    lower_bound: float | None = None
    upper_bound: float | None = None

    def __post_init__(self) -> None:
        names = "lower_bound", "upper_bound"
        self._bounds = parse_bounds(type(self).__name__, self.lower_bound, self.upper_bound, names)

    def _project(self, w: Tensor) -> Tensor:
        return clip(w, *self._bounds)


@register
@dataclasses.dataclass(eq=False)
class CategoricalCalibrationConstraints(Configurable, Projection):
    """The rules of a `CategoricalCalibration`, as a constraint on a `(num_buckets, units)` kernel.

    Args:
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.
        monotonicities: `(low, high)` pairs of categories whose outputs are in that order.

    >>> ordered = CategoricalCalibrationConstraints(monotonicities=[(0, 1)])
    >>> np.array(ordered(np.float32([[3], [1], [0]]))).ravel().tolist()
    [2.0, 2.0, 0.0]
    """

    output_min: float | None = None
    output_max: float | None = None
    monotonicities: Pairs = None

    def _project(self, w: Tensor) -> Tensor:
        return for_categories(self._parsed(CategoryRules.parse, num_buckets=w.shape[0]))(w)


@register
@dataclasses.dataclass(eq=False)
class LinearConstraints(Configurable, Projection):
    """The rules of a `Linear` layer, as a Keras constraint on an `(inputs, units)` kernel.

    It suits the kernel of a `keras.layers.Dense` too.

    Args:
        monotonicities: `"increasing"`, `"decreasing"` or `"none"`, for each input or for all.
        monotonic_dominances: `(dominant, weak)` tuples: the first has the larger weight.
        range_dominances: `(dominant, weak)` tuples: the first moves the output further.
        input_min: For each input its least value, or `None`. Range dominances need it.
        input_max: For each input its greatest value, or `None`.
        normalization_order: If set, the weights of each unit keep a norm of 1 in this order.

    >>> signs = LinearConstraints(["increasing", "none"])
    >>> np.array(signs(np.float32([[-1], [-1]]))).ravel().tolist()
    [0.0, -1.0]
    """

    monotonicities: Directions
    monotonic_dominances: Pairs = None
    range_dominances: Pairs = None
    input_min: Limits = None
    input_max: Limits = None
    normalization_order: float | None = None

    def _project(self, w: Tensor) -> Tensor:
        return for_linear(self._parsed(LinearRules.parse, num_input_dims=w.shape[0]))(w)


@register
@dataclasses.dataclass(eq=False)
class ScaleConstraints(Configurable, Projection):
    """Keeps the `(units, terms)` scales of a `KroneckerFactoredLattice` inside its bounds.

    Two bounds limit a scale to half of their range. A single bound fixes its sign.

    Args:
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.

    >>> np.array(ScaleConstraints(0, 1)(np.float32([[-2, 0.25]]))).tolist()
    [[-0.5, 0.25]]
    """

    output_min: float | None = None
    output_max: float | None = None

    def __post_init__(self) -> None:
        self._bounds = parse_bounds(type(self).__name__, self.output_min, self.output_max)

    def _project(self, w: Tensor) -> Tensor:
        return project_scale(w, self._bounds)


@register
@dataclasses.dataclass(eq=False)
class KroneckerFactoredLatticeConstraints(Configurable, Projection):
    """The rules of a `KroneckerFactoredLattice`, as a Keras constraint on its factors.

    The kernel is `(1, lattice_sizes, units * inputs, terms)`.

    Args:
        units: The number of lattices.
        scale: The `(units, terms)` scales. A term with a negative one needs falling factors.
        monotonicities: For each input `"increasing"` or `"none"`.
        output_min: A lower bound on the output, or `None`.
        output_max: An upper bound, or `None`.

    >>> rising = KroneckerFactoredLatticeConstraints(1, np.float32([[1]]), ["increasing"])
    >>> np.array(rising(np.float32([3, 1]).reshape(1, 2, 1, 1))).ravel().tolist()
    [2.0, 2.0]
    """

    units: int
    scale: keras.Variable | ArrayLike
    monotonicities: Directions = None
    output_min: float | None = None
    output_max: float | None = None

    def __post_init__(self) -> None:
        self._bounds = parse_bounds(type(self).__name__, self.output_min, self.output_max)
        self._partners = [self.scale]

    def _project(self, w: Tensor, scale: Tensor) -> Tensor:
        owner, rank = type(self).__name__, w.shape[2] // self.units
        increasing = per_input("monotonicities", owner, self.monotonicities, rank, parse_increasing)
        return for_factors(KroneckerRules(increasing, self._bounds))(w, ops.cast(scale, w.dtype))
