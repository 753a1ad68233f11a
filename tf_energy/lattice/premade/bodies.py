"""What lies between a premade model's encoder and its outputs: a body, and an output stage.

A body maps `(features, batch)` to `(units, batch)`. Stored files know each layer by the name of
the attribute that holds it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from tf_energy._checks import check_choice, check_integer, check_number, invalid
from tf_energy._losses import Link
from tf_energy.lattice.configs import AggregateFunctionConfig, ModelConfig
from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops import backend
from tf_energy.lattice.ops.backend import Tensor, model_constant
from tf_energy.lattice.ops.gradients import normal_component, with_projected_gradient
from tf_energy.lattice.ops.interpolation import INTERPOLATIONS
from tf_energy.lattice.ops.linear_projections import linear_projection
from tf_energy.lattice.premade.calibrators import (
    Calibrators,
    add_weight,
    cut,
    initial_outputs,
    rearrange,
)
from tf_energy.lattice.premade.design import (
    LATTICE_PENALTIES,
    Amounts,
    Design,
    Range,
    model_amounts,
    warn_unused,
)
from tf_energy.lattice.premade.lattices import Combination, KroneckerGroup, LatticeGroup
from tf_energy.lattice.spec.features import Feature, learns_keypoints
from tf_energy.lattice.spec.fitted import Curve, Factored, FittedModel, Term, rounded_inwards
from tf_energy.lattice.spec.linear_rules import LinearRules
from tf_energy.lattice.spec.relations import Relations
from tf_energy.lattice.spec.shapes import Monotonicity, parse_bounds

_GROUPS = {"all_vertices": LatticeGroup, "kronecker_factored": KroneckerGroup}


@dataclasses.dataclass(frozen=True)
class PlacedLattice:
    """One lattice: its output, its place in `Design.lattices`, and its axes' calibrators."""

    unit: int
    index: int
    columns: tuple[int, ...]
    uses: tuple[int, ...]


class LinearBody(keras.layers.Layer):
    """Calibrators and a weighted sum. With a bound, the sum is a weighted average."""

    def __init__(self, design: Design, random: np.random.Generator, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        _refuse_lattice_rules(design)
        self.design, features = design, design.features
        count, units = len(design.lattices[0]), design.units
        uses = [units * (column < count) for column in range(len(features))]
        # Weights rank features only if their calibrators share a finite range. Clamps need one too.
        ranked = {column for pair in design.relations.dominances for column in pair}
        finite = np.where(np.isfinite(design.bounds), design.bounds, (-0.5, 0.5))
        bounds = [
            tuple(np.where(np.logical_or(c in ranked, feature.clamps), finite, design.bounds))
            for c, feature in enumerate(features)
        ]
        initial = [
            initial_outputs(f, n, tuple(np.where(f.clamps, finite, (-0.5, 0.5))), random)
            for f, n in zip(features, uses, strict=True)
        ]
        penalties = design.amounts.under("calib_").scaled(design.scale)
        self.calibrators = Calibrators(features, bounds, initial, penalties, dtype=self.dtype)
        self._route = self.calibrators.rows(*np.indices((count, units))).ravel().astype(np.int32)
        average = design.is_bounded
        rules = LinearRules.parse(
            "the model",
            count,
            [int(average or f.monotone or bool(f.convexity)) for f in features[:count]],
            design.relations.dominances,
            normalization_order=1 if average else None,
        )
        project = linear_projection(rules)
        self._normal = normal_component(project) if rules.coupled else None
        even = np.full((count, units), 1 / count)
        self.kernel = add_weight(self, "kernel", even, constraint=Projection(project))
        has_bias = design.use_bias and not average
        self.bias = add_weight(self, "bias", np.zeros((units, 1))) if has_bias else None
        self.row_cost = count * units
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        """Maps `(features, batch)` to `(units, batch)`."""
        calibrated = rearrange(self.calibrators(inputs), self._route)
        kernel = with_projected_gradient(self.kernel, self._normal)
        outputs = ops.sum(ops.reshape(calibrated, [*kernel.shape, -1]) * kernel[..., None], axis=0)
        return outputs if self.bias is None else outputs + self.bias

    def fitted(self) -> FittedModel:
        """Returns the body as plain arrays, in output units."""
        weights, terms = self.design.scale * self.kernel.numpy().astype(float), []
        for (column, unit), curve in self.calibrators.read().items():
            weight, limits = weights[column, unit], self.calibrators.bounds[column]
            ends = np.where(np.isinf(limits), (curve.outputs.min(), curve.outputs.max()), limits)
            curve = Curve(column, curve.keypoints, weight * curve.outputs, weight * curve.missing)
            terms.append(Term(unit, (curve,), ends=weight * ends))
        return self.design.fitted(terms, self.bias)


class LatticeBody(keras.layers.Layer):
    """Calibrators, lattices and their combination: the one implementation of every structure.

    Attributes:
        members: The lattices as they are stored: shape by shape, then output by output.
    """

    def __init__(self, design: Design, random: np.random.Generator, **kwargs: Any) -> None:
        super().__init__(autocast=False, **kwargs)
        self.design, features, shapes = design, design.features, _place(design)
        self.members = tuple(itertools.chain(*shapes.values()))
        uses = np.zeros(len(features), int)
        for member in self.members:
            np.maximum.at(uses, list(member.columns), np.add(member.uses, 1))
        spans = [(0.0, feature.lattice_size - 1.0) for feature in features]
        initial = [
            initial_outputs(*each, random) for each in zip(features, uses, spans, strict=True)
        ]
        penalties = design.amounts.under("calib_")
        self.calibrators = Calibrators(
            features, spans, initial, penalties, design.projects_all, dtype=self.dtype
        )
        check_choice("interpolation", "the model", design.interpolation, INTERPOLATIONS)
        group = _GROUPS[
            check_choice("parameterization", "the model", design.parameterization, _GROUPS)
        ]
        routes = []
        for index, members in enumerate(shapes.values()):
            columns = np.array([member.columns for member in members]).T
            routes.append(self.calibrators.rows(columns, np.array([m.uses for m in members]).T))
            # One attribute each: `tf.train.Checkpoint` silently skips a Keras layer's lists.
            setattr(self, f"lattices_{index}", group(design, columns, random, dtype=self.dtype))
        self._route = np.concatenate([route.ravel() for route in routes]).astype(np.int32)
        self._route_shapes = tuple(route.shape for route in routes)
        self.combination = Combination(design, dtype=self.dtype)
        factored = group is KroneckerGroup
        self.row_cost = len(self._route) + sum(
            len(members)
            * (design.num_terms if factored else min(math.isqrt(math.prod(sizes)), 4096))
            for sizes, members in shapes.items()
        )
        self.built = True

    @property
    def groups(self) -> list[LatticeGroup | KroneckerGroup]:
        """The lattices, one layer for each shape."""
        return [getattr(self, f"lattices_{index}") for index in range(len(self._route_shapes))]

    def call(self, inputs: Tensor) -> Tensor:
        """Maps `(features, batch)` to `(units, batch)`."""
        calibrated, units = self.calibrators(inputs), self.design.units
        if self.design.separate_calibrators:
            routed = rearrange(calibrated, self._route)
        else:
            routed = backend.gather(calibrated, model_constant(self._route))
        points = cut(routed, self._route_shapes)
        outputs = [
            ops.reshape(group(point), [units, point.shape[1] // units, -1])
            for group, point in zip(self.groups, points, strict=True)
        ]
        return self.combination(ops.concatenate(outputs, axis=1))

    def grids(
        self, weights: np.ndarray | float = 1.0
    ) -> list[tuple[PlacedLattice, np.ndarray | Factored]]:
        """Returns each lattice with its vertex values, times its weight in the combination."""
        weights = np.broadcast_to(weights, (self.design.units, len(self.design.lattices)))
        ends = np.cumsum([count // self.design.units for _, count in self._route_shapes])
        parts = zip(self.groups, np.split(weights, ends[:-1], axis=1), strict=True)
        grids = itertools.chain(*(group.grids(own.ravel()) for group, own in parts))
        pairs = zip(self.members, grids, strict=True)
        return sorted(pairs, key=lambda pair: (pair[0].unit, pair[0].index))

    def fitted(self) -> FittedModel:
        """Returns the body as plain arrays, in output units."""
        design, curves, kernel = self.design, self.calibrators.read(), self.combination.kernel
        weights = 1.0 if kernel is None else kernel.numpy().astype(float)
        terms = []
        for member, grid in self.grids(weights * design.scale / len(design.lattices)):
            axes = tuple(curves[use] for use in zip(member.columns, member.uses, strict=True))
            terms.append(Term(member.unit, axes, grid, simplex=design.interpolation == "simplex"))
        return design.fitted(terms, self.combination.bias)


class SetBody(keras.layers.Layer):
    """Lattices on each item of a set, a mean, and a lattice on the means. An empty set scores 0."""

    def __init__(
        self,
        design: Design,
        random: np.random.Generator,
        config: AggregateFunctionConfig,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.design, replace = design, dataclasses.replace
        width = check_integer("middle_dimension", type(config).__name__, config.middle_dimension)
        items = replace(design, units=width, bounds=(-0.5, 0.5), scale=2.0)
        items = replace(items, interpolation=config.aggregation_lattice_interpolation)
        self.items = LatticeBody(items, random, dtype=self.dtype)
        self.calibrators = self.items.calibrators
        score = _score(config, monotone=any(feature.monotone for feature in design.features))
        curves = {n: a for n, a in model_amounts(config, width).by_name.items() if "calib_" in n}
        middle = replace(
            design,
            features=[replace(score, name=f"score {index}") for index in range(width)],
            relations=Relations(),
            amounts=Amounts(curves if config.middle_calibration else {}, width),
            lattices=[range(width)],
            interpolation=config.middle_lattice_interpolation,
        )
        self.middle = LatticeBody(middle, random, dtype=self.dtype)
        self.row_cost = self.items.row_cost
        self.built = True

    def call(self, items: tf.Tensor, owners: tf.Tensor, sets: tf.Tensor) -> tf.Tensor:
        """Takes `(features, items)`, the set that owns each item, and the number of sets."""
        scores = tf.math.unsorted_segment_mean(tf.transpose(self.items(items)), owners, sets)
        return self.middle(tf.transpose(scores))


class OutputStage(keras.layers.Layer):
    """Maps the body's `(units, batch)` to the labels' scale: calibration, scale, link, bounds.

    Weights are stored in units of the initial output range and around its centre, so that one
    learning rate suits labels of any size.

    Attributes:
        bounds: The range of the scores, which are the outputs before the link.
        center: The score for a stored 0.
        scale: The score's units in a stored 1.
        body_bounds: The range that the body must keep.
        body_scale: What a stored 1 of the body stands for.
    """

    def __init__(self, config: ModelConfig, units: int, link: Link, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        owner = type(config).__name__
        self._link, self._limits = link, parse_bounds(owner, config.output_min, config.output_max)
        self.bounds, outputs = _initial_scores(config, self._limits, link)
        self.center, self.scale = float(outputs[0] + outputs[-1]) / 2, float(np.ptp(outputs))
        low, high = ((bound - self.center) / self.scale for bound in self.bounds)
        self.body_bounds, self.body_scale = (low, high), self.scale
        amounts = model_amounts(config, units).under("output_calib_").scaled(self.scale)
        self.calibrators = None
        if config.output_calibration:
            self.body_bounds, self.body_scale = (-0.5, 0.5), 1.0
            if isinstance(config.output_initialization, str):
                outputs = np.linspace(outputs[0], outputs[-1], _num_keypoints(config, "output"))
            curves = [_score_curve(config, "output", len(outputs), direction=1)] * units
            initial = [(outputs[None] - self.center) / self.scale] * units
            bounds = [(low, high)] * units
            self.calibrators = Calibrators(curves, bounds, initial, amounts, dtype=self.dtype)
        else:
            for name in amounts.by_name:
                warn_unused(f"output_calib_{name}", "a model without `output_calibration`")
        self.built = True

    def call(self, inputs: Tensor) -> Tensor:
        """Maps `(units, batch)` to `(units, batch)`."""
        calibrated = inputs if self.calibrators is None else self.calibrators(inputs)
        center, scale = (model_constant(each, inputs) for each in (self.center, self.scale))
        outputs = self._link.inverse(center + scale * calibrated, ops)
        if np.isinf(self._limits).all():
            return outputs
        # The clip removes rounding only, so it must not hide the gradient at a bound.
        exact = backend.clip(outputs, *rounded_inwards(self._limits, self.dtype))
        return ops.stop_gradient(exact) + (outputs - ops.stop_gradient(outputs))

    def after(self, body: FittedModel) -> FittedModel:
        """Returns a fitted body followed by this stage."""
        body = dataclasses.replace(body, bounds=self.bounds, link=self._link)
        if self.calibrators is None:
            return dataclasses.replace(body, intercept=self.center + body.intercept)
        curves = []
        for curve in self.calibrators.read().values():
            outputs, missing = (
                self.center + self.scale * y for y in (curve.outputs, curve.missing)
            )
            curves.append(dataclasses.replace(curve, outputs=outputs, missing=missing))
        return dataclasses.replace(body, output_curves=tuple(curves))


def _place(design: Design) -> dict[tuple[int, ...], list[PlacedLattice]]:
    """The lattices of each shape. A feature's calibrators are numbered in order of use."""
    shapes: dict[tuple[int, ...], list[PlacedLattice]] = {}
    counters = [itertools.count() for _ in design.features]
    for unit, index in np.ndindex(design.units, len(design.lattices)):
        columns = tuple(design.lattices[index][axis] for axis in design.axis_order(index))
        uses = tuple(next(counters[c]) if design.separate_calibrators else unit for c in columns)
        sizes = tuple(design.features[column].lattice_size for column in columns)
        shapes.setdefault(sizes, []).append(PlacedLattice(unit, index, columns, uses))
    return shapes


def _refuse_lattice_rules(design: Design) -> None:
    features, relations = design.features, design.relations
    for argument, columns in (
        ("unimodality", [c for c, feature in enumerate(features) if feature.unimodality]),
        ("reflects_trust_in", [trust[1] for trust in relations.edgeworth + relations.trapezoid]),
    ):
        if columns:
            allowed = "unset, since it needs a lattice"
            raise invalid(argument, "a linear model", allowed, features[columns[0]].name)
    for name in LATTICE_PENALTIES & set(design.amounts.by_name):
        warn_unused(name.removeprefix("pair_"), "a linear model")


def _score(config: AggregateFunctionConfig, monotone: bool) -> Feature:
    """A mean score, as a feature of the middle lattice."""
    owner = type(config).__name__
    size = check_integer("middle_lattice_size", owner, config.middle_lattice_size, 2)
    given = config.middle_monotonicity
    wanted = int(monotone) if given is None else given
    direction = Monotonicity.parse("middle_monotonicity", owner, wanted)
    if not config.middle_calibration:
        if direction < 0:
            raise invalid("middle_monotonicity", owner, "set with `middle_calibration`", given)
        # Two clamped keypoints make a fixed map from the scores' range onto the axis.
        ends = np.array([-0.5, 0.5])
        return Feature("", ends, size, monotone=True, direction=1, clamps=(True, True))
    if monotone and direction != 1:
        allowed = "'increasing' or None, or else the monotone features would not be"
        raise invalid("middle_monotonicity", owner, allowed, given)
    curve = _score_curve(config, "middle", _num_keypoints(config, "middle"), direction)
    return dataclasses.replace(curve, lattice_size=size, monotone=True)


def _num_keypoints(config: ModelConfig, stage: str) -> int:
    argument = f"{stage}_calibration_num_keypoints"
    return check_integer(argument, type(config).__name__, getattr(config, argument), 2)


def _score_curve(config: ModelConfig, stage: str, count: int, direction: int) -> Feature:
    """A score in `[-1/2, 1/2]`, as the feature of the output's or the middle calibrator."""
    argument = f"{stage}_calibration_input_keypoints_type"
    learned = learns_keypoints(argument, type(config).__name__, getattr(config, argument))
    keypoints = np.linspace(-0.5, 0.5, count)
    return Feature(f"the {stage}", keypoints, direction=direction, learned_keypoints=learned)


def _initial_scores(config: ModelConfig, bounds: Range, link: Link) -> tuple[Range, np.ndarray]:
    """The bounds and the sorted `output_initialization` as scores. A single value is widened."""
    owner, argument = type(config).__name__, "output_initialization"
    given, values = config.output_initialization, []
    if isinstance(given, str):
        check_choice(argument, owner, given, ("quantiles", "uniform"))
    elif isinstance(given, list):
        values = [check_number(argument, owner, value) for value in given]
    else:
        raise invalid(argument, owner, "a list of numbers or a rule", given)
    if link is Link.LOG:
        for name, numbers in ((argument, values), ("output_max", bounds[1:])):
            if min(numbers, default=1) <= 0:
                raise invalid(name, owner, "positive with a log link", getattr(config, name))
        bounds = math.log(bounds[0]) if bounds[0] > 0 else -math.inf, math.log(bounds[1])
        values = list(map(math.log, values))
    if isinstance(given, str):
        values = [bound for bound in bounds if math.isfinite(bound)]
    scores = np.sort(np.clip(values or [0.0], *bounds))
    if scores[0] == scores[-1]:
        high = min(scores[0] + max(1, abs(scores[0])), bounds[1])
        scores = np.array([max(min(scores[0], high - 1), bounds[0]), high])
    return bounds, scores
