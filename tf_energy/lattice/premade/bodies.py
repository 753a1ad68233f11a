"""What lies between a premade model's encoder and its outputs: a body, and an output stage.

A body maps `(features, batch)` to `(units, batch)`. Stored files know each layer by the name of
the attribute that holds it.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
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
    Range,
    add_weight,
    cut,
    initial_outputs,
    rearrange,
)
from tf_energy.lattice.premade.lattices import Combination, KroneckerGroup, LatticeGroup
from tf_energy.lattice.premade.regularization import Amounts, model_amounts, warn_unused
from tf_energy.lattice.spec.features import Feature, learns_keypoints
from tf_energy.lattice.spec.fitted import Curve, Factored, FittedModel, Term, rounded_inwards
from tf_energy.lattice.spec.linear_rules import LinearRules
from tf_energy.lattice.spec.relations import Relations
from tf_energy.lattice.spec.shapes import Monotonicity, parse_bounds

_LATTICE_PENALTIES = {"laplacian", "torsion", "pair_torsion"}


@dataclasses.dataclass(frozen=True)
class Design:
    """What a body is built from. The options are those of `CalibratedLatticeEnsembleConfig`.

    Attributes:
        features: The rows of its input.
        relations: The trusts and dominances among them.
        amounts: Their penalties.
        lattices: The feature positions of each lattice of one output.
        units: The number of outputs. They share no weights.
        bounds: The range of the outputs.
        scale: Output units in one unit of the weights.
    """

    features: Sequence[Feature]
    relations: Relations
    amounts: Amounts
    lattices: Sequence[Sequence[int]]
    units: int
    bounds: Range
    scale: float
    interpolation: str = "hypercube"
    parameterization: str = "all_vertices"
    num_terms: int = 2
    separate_calibrators: bool = True
    use_linear_combination: bool = False
    use_bias: bool = False

    def axis_order(self, index: int) -> list[int]:
        """Returns the order in which a lattice's axes are stored: by size, for fewer shapes."""
        sizes = [self.features[column].lattice_size for column in self.lattices[index]]
        return sorted(range(len(sizes)), key=sizes.__getitem__)

    def fitted(self, terms: Sequence[Term], bias: keras.Variable | None) -> FittedModel:
        """Returns the sum of a body's terms and its bias."""
        intercept = np.zeros(self.units) if bias is None else bias.numpy()[:, 0].astype(float)
        features, intercept = tuple(self.features), self.scale * intercept
        return FittedModel(features, tuple(terms), intercept, relations=self.relations)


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
        self.calibrators = Calibrators(features, uses, bounds, initial, penalties, dtype=self.dtype)
        self._route = self.calibrators.rows(*np.indices((count, units))).ravel().astype(np.int32)
        average = bool(np.isfinite(design.bounds).any())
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
        # An ensemble that is merely monotone is spared the cost of projecting its gradients.
        self._projects_all = len(design.lattices) == 1
        penalties = design.amounts.under("calib_")
        self.calibrators = Calibrators(
            features, uses.tolist(), spans, initial, penalties, self._projects_all, dtype=self.dtype
        )
        routes = []
        for index, members in enumerate(shapes.values()):
            columns = np.array([member.columns for member in members]).T
            routes.append(self.calibrators.rows(columns, np.array([m.uses for m in members]).T))
            # One attribute each: `tf.train.Checkpoint` silently skips a Keras layer's lists.
            setattr(self, f"lattices_{index}", self._make_group(columns, random))
        self._route = np.concatenate([route.ravel() for route in routes]).astype(np.int32)
        self._route_shapes = tuple(route.shape for route in routes)
        self.combination = Combination(
            (design.units, len(design.lattices)),
            learned=design.use_linear_combination,
            normalized=bool(np.isfinite(design.bounds).any()),
            use_bias=design.use_bias,
            dtype=self.dtype,
        )
        factored = design.parameterization != "all_vertices"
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

    def _make_group(
        self, columns: np.ndarray, random: np.random.Generator
    ) -> LatticeGroup | KroneckerGroup:
        design, features, owner = self.design, self.design.features, "the model"
        check_choice("interpolation", owner, design.interpolation, INTERPOLATIONS)
        kinds = ("all_vertices", "kronecker_factored")
        if check_choice("parameterization", owner, design.parameterization, kinds) == kinds[0]:
            low, high = design.bounds
            rules = {
                axes: dataclasses.replace(
                    design.relations.rules(features, axes), output_min=low, output_max=high
                )
                for axes in dict.fromkeys(map(tuple, columns.T.tolist()))
            }
            each = [rules[tuple(axes)] for axes in columns.T.tolist()]
            options = design.interpolation, design.amounts, design.scale, random
            return LatticeGroup(each, columns, *options, self._projects_all, dtype=self.dtype)
        sizes = {features[column].lattice_size for column in columns.flat}
        obstacles = {
            "unequal lattice sizes": len(sizes) > 1,
            "simplex interpolation": design.interpolation == "simplex",
            "unimodality": any(feature.unimodality for feature in features),
            "trust or dominance": design.relations.all,
            "a lattice regularizer": _LATTICE_PENALTIES & set(design.amounts.by_name),
        }
        if found := [obstacle for obstacle, present in obstacles.items() if present]:
            raise invalid("parameterization", owner, f"{kinds[0]!r} with {found[0]}", kinds[1])
        increasing = np.array([feature.monotone for feature in features])[columns]
        terms = check_integer("num_terms", owner, design.num_terms)
        return KroneckerGroup(
            sizes.pop(), increasing, terms, design.bounds, random, dtype=self.dtype
        )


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
        interpolation = config.aggregation_lattice_interpolation
        items = replace(design, units=width, bounds=(-0.5, 0.5), scale=2.0)
        self.items = LatticeBody(
            replace(items, interpolation=interpolation), random, dtype=self.dtype
        )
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
                argument = "output_calibration_num_keypoints"
                count = check_integer(argument, owner, getattr(config, argument), 2)
                outputs = np.linspace(outputs[0], outputs[-1], count)
            argument = "output_calibration_input_keypoints_type"
            learned = learns_keypoints(argument, owner, getattr(config, argument))
            keypoints = np.linspace(-0.5, 0.5, len(outputs))
            curve = Feature("the output", keypoints, direction=1, learned_keypoints=learned)
            initial = [(outputs[None] - self.center) / self.scale] * units
            each = [curve] * units, [1] * units, [(low, high)] * units, initial
            self.calibrators = Calibrators(*each, amounts, dtype=self.dtype)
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
        curves = (
            Curve(
                unit, c.keypoints, *(self.center + self.scale * y for y in (c.outputs, c.missing))
            )
            for (unit, _), c in self.calibrators.read().items()
        )
        return dataclasses.replace(body, output_curves=tuple(curves))


def _place(design: Design) -> dict[tuple[int, ...], list[PlacedLattice]]:
    """The lattices of each shape. A feature's calibrators are numbered in order of use."""
    shapes: dict[tuple[int, ...], list[PlacedLattice]] = {}
    counters = [itertools.count() for _ in design.features]
    for unit, (index, lattice) in itertools.product(
        range(design.units), enumerate(design.lattices)
    ):
        columns = tuple(lattice[axis] for axis in design.axis_order(index))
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
    for name in _LATTICE_PENALTIES & set(design.amounts.by_name):
        warn_unused(name.removeprefix("pair_"), "a linear model")


def _score(config: AggregateFunctionConfig, monotone: bool) -> Feature:
    """A mean score, as a feature of the middle lattice."""
    owner = type(config).__name__
    size = check_integer("middle_lattice_size", owner, config.middle_lattice_size, 2)
    given = config.middle_monotonicity
    direction = Monotonicity.parse(
        "middle_monotonicity", owner, int(monotone) if given is None else given
    )
    if not config.middle_calibration:
        if direction < 0:
            raise invalid("middle_monotonicity", owner, "set with `middle_calibration`", given)
        # Two clamped keypoints make a fixed map from the scores' range onto the axis.
        ends = np.array([-0.5, 0.5])
        return Feature("", ends, size, monotone=True, direction=1, clamps=(True, True))
    if monotone and direction != 1:
        allowed = "'increasing' or None, or else the monotone features would not be"
        raise invalid("middle_monotonicity", owner, allowed, given)
    argument = "middle_calibration_num_keypoints"
    keypoints = np.linspace(-0.5, 0.5, check_integer(argument, owner, getattr(config, argument), 2))
    argument = "middle_calibration_input_keypoints_type"
    learned = learns_keypoints(argument, owner, getattr(config, argument))
    return Feature(
        "", keypoints, size, monotone=True, direction=direction, learned_keypoints=learned
    )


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
