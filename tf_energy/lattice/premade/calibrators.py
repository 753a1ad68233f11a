"""All calibrators of a model in one variable, evaluated in a few padded blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import DTypeLike
from scipy.special import softmax

from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops import backend
from tf_energy.lattice.ops.backend import Gradient, Tensor, constant, gather, model_constant, split
from tf_energy.lattice.ops.curve_projections import curve_normal_component, curve_projection
from tf_energy.lattice.ops.curves import piecewise_linear, spaced
from tf_energy.lattice.ops.gradients import normal_component, with_projected_gradient
from tf_energy.lattice.ops.linear_projections import order_approach
from tf_energy.lattice.ops.monotone import monotone_pairs
from tf_energy.lattice.ops.penalties import CURVE_ORDERS, curve_penalty
from tf_energy.lattice.ops.solvers import stack_padded
from tf_energy.lattice.premade.design import Amounts, Range
from tf_energy.lattice.spec.calibrator_rules import CategoryRules, CurveRules
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.scorer import Gaps, Namespace
from tf_energy.lattice.spec.shapes import close_order
from tf_energy.lattice.spec.terms import Curve

# Up to this many categories are the keypoints of a curve. More are looked up.
_MAX_RAMP_CATEGORIES = 32
# Keypoints that are closer than this are measured in units of their range.
_NARROWEST = 1e-12


class GraphNamespace(Namespace):
    """The scorer's array functions, on tensors."""

    index = np.int32
    where, floor = staticmethod(ops.where), staticmethod(ops.floor)
    concatenate = staticmethod(ops.concatenate)
    matmul = staticmethod(backend.matmul)

    def constant(self, values: np.ndarray) -> Tensor:
        return model_constant(values)

    def cast(self, values: Tensor, dtype: DTypeLike) -> Tensor:
        return ops.cast(values, np.dtype(dtype).name)

    def clip(self, values: Tensor, low: Tensor, high: Tensor) -> Tensor:
        low, high = (e if ops.is_tensor(e) else constant(e, values) for e in (low, high))
        return ops.minimum(ops.maximum(values, low), high)

    def take(self, values: Tensor, index: Tensor) -> Tensor:
        return gather(values, index)

    def sum(self, values: Tensor) -> Tensor:
        return ops.sum(values, axis=0)

    def count(self, flags: Tensor) -> Tensor:
        return ops.sum(ops.cast(flags, "int32"), axis=0)

    def monomials(self, values: Tensor, index: np.ndarray) -> Tensor:
        factors = gather(values, index[..., None])
        products = ops.concatenate([ops.ones_like(factors[0]), factors[0]], 1)
        for level in range(1, len(index)):
            products = ops.concatenate([products, products * factors[level]], 1)
        return products


GRAPH = GraphNamespace()


class Calibrators(keras.layers.Layer):
    """Maps each use of each feature through a curve or a table of its own.

    The kernel is flat: feature by feature, then use by use. A calibrator has an offset for a gap
    and one for each special value, followed by the output at each keypoint or category. Offsets
    count from the mean of those outputs, so what training never meets acts like a typical value.

    Args:
        features: The columns of the input.
        bounds: The range of each one's outputs.
        initial: Each one's first `(uses, keypoints)` outputs, with a calibrator for each use.
        amounts: Their penalties.
        projects_all: Whether the gradients of monotone curves and ordered categories are
            projected, as those of convex curves are.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        bounds: Sequence[Range],
        initial: Sequence[np.ndarray],
        amounts: Amounts,
        projects_all: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.features, self.bounds, self._amounts = tuple(features), tuple(bounds), amounts
        widths = [1 + len(f.special_values) + len(f.keypoints) for f in features]
        ends = np.cumsum(np.multiply(list(map(len, initial)), widths))
        positions = np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1])
        # For each feature, the `(uses, offsets + keypoints)` positions in the kernel.
        self._places = tuple(p.reshape(-1, w) for p, w in zip(positions, widths, strict=True))
        weights, logits, orders = np.zeros(ends[-1]), np.zeros(ends[-1]), []
        rules = [feature.rules(*limits) for feature, limits in zip(features, bounds, strict=True)]
        for feature, place, outputs in zip(features, self._places, initial, strict=True):
            place = place[:, -len(feature.keypoints) :]
            weights[place], logits[place[:, 1:]] = outputs, _logits(feature.keypoints)
            orders.append(place[:, _order(feature)].reshape(-1, 2))
        self._blocks = tuple(
            _Block(columns, features, self._places, rules, projects_all)
            for columns in _group(features, self._places)
        )
        self._padded = np.concatenate([block.index.ravel() for block in self._blocks])
        self._order, self._normal = np.concatenate(orders), None
        if projects_all and len(self._order):
            self._normal = normal_component(order_approach(self._order))
        penalty = self._penalty if amounts else None
        self.kernel = add_weight(
            self, "kernel", weights, constraint=Projection(self._project), regularizer=penalty
        )
        self.keypoint_logits = None
        if any(block.kind == "moving" for block in self._blocks):
            self.keypoint_logits = add_weight(self, "keypoint_logits", logits)
        self.built = True

    def rows(self, columns: np.ndarray, uses: np.ndarray) -> np.ndarray:
        """Returns the output rows that hold these uses of these features."""
        first, row = np.zeros(len(self.features), np.int32), 0
        for block in self._blocks:
            count, stride = block.index.shape[:2]
            first[block.columns] = row + stride * np.arange(count)
            row += count * stride
        return first[columns] + uses

    def call(self, inputs: Tensor) -> Tensor:
        """Maps `(features, batch)` to `(rows, batch)`."""
        gaps = Gaps(self.features, keras.backend.standardize_dtype(inputs.dtype))
        x, views = gaps(inputs, GRAPH), self._views(self._read(self.kernel))
        logits = views if self.keypoint_logits is None else self._views(self.keypoint_logits)
        blocks = zip(self._blocks, views, logits, strict=True)
        return ops.concatenate([block(x, gaps, *own) for block, *own in blocks], axis=0)

    def read(self) -> dict[tuple[int, int], Curve]:
        """Returns the calibrator of each `(feature, use)`."""
        kernel, logits = self._values()
        curves = {}
        for column, (feature, place) in enumerate(zip(self.features, self._places, strict=True)):
            points = feature.keypoints
            offsets, outputs = np.split(kernel[place], [-len(points)], axis=1)
            missing = offsets + outputs @ _mean_weights(feature)[:, None]
            for use, own in enumerate(place[:, 1 - len(points) :]):
                if feature.learned_keypoints:
                    shares = np.r_[0, np.cumsum(softmax(logits[own]))]
                    points = points[0] + np.ptp(feature.keypoints) * shares
                curves[column, use] = Curve(column, points, outputs[use], missing[use])
        return curves

    def write(self, curves: Mapping[tuple[int, int], Curve]) -> None:
        """Sets calibrators. A fixed curve is read off at this feature's keypoints."""
        kernel, logits = self._values()
        for (column, use), curve in curves.items():
            feature, place = self.features[column], self._places[column][use]
            outputs = curve.outputs
            if feature.learned_keypoints:
                logits[place[1 - len(outputs) :]] = _logits(curve.keypoints)
            else:
                outputs = np.interp(feature.keypoints, curve.keypoints, outputs)
            offsets = np.nan_to_num(curve.missing - outputs @ _mean_weights(feature))
            kernel[place] = np.r_[offsets, outputs]
        for weight, values in zip(self.weights, (kernel, logits), strict=False):
            weight.assign(values)

    def _values(self) -> tuple[np.ndarray, np.ndarray]:
        """The kernel, and the keypoints' logits if there are any."""
        return self.kernel.numpy().astype(float), self.weights[-1].numpy().astype(float)

    def _read(self, kernel: keras.Variable) -> Tensor:
        flat = backend.as_tensor(kernel)
        return with_projected_gradient(flat[:, None], self._normal)[:, 0] if self._normal else flat

    def _views(self, flat: Tensor) -> list[Tensor]:
        padded = rearrange(backend.as_tensor(flat), self._padded)
        return cut(padded, [block.index.shape for block in self._blocks])

    def _project(self, kernel: Tensor) -> Tensor:
        if len(self._order):
            kernel = monotone_pairs(kernel, self._order)
        views = zip(self._blocks, self._views(kernel), strict=True)
        padded = ops.concatenate([ops.reshape(block.project(view), [-1]) for block, view in views])
        first_uses = np.unique(self._padded, return_index=True)[1].astype(np.int32)
        return gather(padded, model_constant(first_uses))

    def _penalty(self, kernel: keras.Variable) -> Tensor:
        views = zip(self._blocks, self._views(self._read(kernel)), strict=True)
        return backend.add_all([block.penalty(view, self._amounts) for block, view in views])


class _Block:
    """Some features' calibrators as a `(features, uses, offsets + keypoints)` view of the kernel.

    Padding repeats a feature's last calibrator, and a calibrator's last offset and last output.

    Attributes:
        columns: The features' positions in the encoded matrix.
        index: The kernel position of each entry of the view.
    """

    def __init__(
        self,
        columns: Sequence[int],
        features: Sequence[Feature],
        places: Sequence[np.ndarray],
        rules: Sequence[CurveRules | CategoryRules],
        projects_all: bool,
    ) -> None:
        own = [features[column] for column in columns]
        self.columns, self.kind = np.array(columns, np.int32), _kind(own[0])
        parts = [np.split(places[c], [-len(features[c].keypoints)], axis=1) for c in columns]
        offsets, outputs = (stack_padded(part, padding="edge") for part in zip(*parts, strict=True))
        self.index = np.concatenate([offsets, outputs], axis=2)
        self._offsets, uses = offsets.shape[2], offsets.shape[1]
        self._keypoints = stack_padded([feature.keypoints for feature in own], padding="edge")
        self._is_real = np.zeros(self.index.shape, bool)
        self._is_real.flat[np.unique(self.index, return_index=True)[1]] = True
        self._mean_weights = stack_padded([_mean_weights(f) for f in own])[:, None]
        self._categorical = np.array([[feature.categorical] for feature in own])
        curves = [_as_curve_rules(rules[column]) for column in columns]
        bounds = np.array([(curve.output_min, curve.output_max) for curve in curves])
        self._low, self._high = bounds.T[..., None, None]
        each = [curve for curve in curves for _ in range(uses)]
        self._project_curves = curve_projection(each)
        self._normal = curve_normal_component(each, projects_all)

    def __call__(self, inputs: Tensor, gaps: Gaps, view: Tensor, logits: Tensor) -> Tensor:
        """Returns `(features * uses, batch)` outputs, given all inputs with their gaps placed."""
        offsets, outputs = self._parts(view)
        missing, (features, uses, _) = self._mean(outputs) + offsets, self.index.shape
        # Even of all rows: without a gather, XLA would place the gaps anew for every ramp.
        x = gather(inputs, model_constant(self.columns))
        if self.kind == "table":
            is_gap = x > model_constant(self._keypoints[:, -1:], x)
            entries = ops.cast(ops.where(is_gap, outputs.shape[2], x), "int32")
            table = ops.reshape(ops.concatenate([outputs, missing], axis=2), [-1])
            starts = np.arange(0, self.index.size, self.index.shape[2], dtype=np.int32)
            starts = constant(starts.reshape(features, uses, 1), entries)
            calibrated = gather(table, entries[:, None] + starts)
        else:
            calibrated = self._interpolate(x, gaps, missing, outputs, logits)
        return ops.reshape(calibrated, [features * uses, -1])

    def project(self, view: Tensor) -> Tensor:
        """Returns the view with the rules of its curves and all bounds enforced."""
        offsets, outputs = split(view, [self._offsets, -1], axis=2)
        curves = self._project_curves(self._as_curves(outputs))
        outputs = ops.reshape(ops.transpose(curves), outputs.shape)
        mean = self._mean(outputs)
        low, high = (model_constant(end, view) - mean for end in (self._low, self._high))
        return ops.concatenate([ops.minimum(ops.maximum(offsets, low), high), outputs], axis=2)

    def penalty(self, view: Tensor, amounts: Amounts) -> Tensor:
        """Returns the summed penalties, given the amounts of all the model's features."""

        def each(name: str) -> np.ndarray:
            return amounts.of(name)[:, self.columns, None] * self._is_real[..., 0]

        offsets, outputs = self._parts(view)
        real_offsets, real_outputs = np.split(self._is_real, [self._offsets], axis=2)
        spread = offsets * model_constant(real_offsets, view)
        if self._categorical.any():
            counted = model_constant(real_outputs & self._categorical[..., None], view)
            spread = ops.concatenate([spread, (outputs - self._mean(outputs)) * counted], axis=2)
        total = curve_penalty(self._as_curves(spread), 0, *each("shrinkage").reshape(2, -1))
        for name, order in CURVE_ORDERS.items():
            l1, l2 = (each(name) * ~self._categorical).reshape(2, -1)
            lengths = real_outputs.sum(axis=2).ravel()
            total += curve_penalty(self._as_curves(outputs), order, l1, l2, lengths)
        return total

    def _interpolate(
        self, x: Tensor, gaps: Gaps, missing: Tensor, outputs: Tensor, logits: Tensor
    ) -> Tensor:
        """Each curve is continued to the right, with a flat step around each place of `gaps`.

        On a step no rounding can pass a gradient to the output of a value that did not occur.
        """
        count, keypoints = self._offsets, self._keypoints
        centers = np.repeat(gaps.places[count - 1 :: -1, self.columns, 0].T, 2, axis=1)
        edges = centers + gaps.span[self.columns] * np.tile([-0.25, 0.25], count)
        edges = np.c_[centers[:, :1] - gaps.span[self.columns], edges[:, :-1]]
        lower, last = split(outputs, [-1, 1], axis=2)
        levels = [last, *split(missing, [1] * count, axis=2)[::-1]]
        jumps = [each for a, b in itertools.pairwise(levels) for each in (ops.zeros_like(a), b - a)]
        first, upper = split(outputs, [1, -1], axis=2)
        heights = ops.concatenate([first, upper - lower, *jumps], axis=2)
        runs = np.diff(keypoints)
        if self.kind == "moving" or (runs[runs > 0] < _NARROWEST).any():
            first, extent = keypoints[:, :1], np.ptp(keypoints, axis=1, keepdims=True)
            scale = 1 / np.where(extent, extent, 1)
            x = (x - model_constant(first, x)) * model_constant(scale, x)
            edges, keypoints = (edges - first) * scale, (keypoints - first) * scale
        if self.kind == "fixed":
            points = model_constant(np.c_[keypoints, edges], x)
            return piecewise_linear(x, points, heights, finite=True)
        uses, is_real = outputs.shape[1], self._is_real[:, :1, count + 1 :]
        logits = logits[:, :, count + 1 :] + model_constant(np.where(is_real, 0, -np.inf), logits)
        logits = ops.reshape(logits, [-1, is_real.shape[2]])
        moved = spaced(constant([[0, 1]], logits), logits)
        steps = model_constant(np.repeat(edges, uses, axis=0), moved)
        moved = ops.concatenate([moved, steps], axis=1)
        x = gather(ops.cast(x, moved.dtype), np.repeat(np.arange(len(edges)), uses))
        return piecewise_linear(x, moved, ops.reshape(heights, [-1, 1, heights.shape[2]]))

    def _parts(self, view: Tensor) -> tuple[Tensor, Tensor]:
        """The offsets, and the outputs with their gradient projected."""
        offsets, outputs = split(view, [self._offsets, -1], axis=2)
        if self._normal:
            curves = with_projected_gradient(self._as_curves(outputs), self._normal)
            outputs = ops.reshape(ops.transpose(curves), outputs.shape)
        return offsets, outputs

    def _as_curves(self, values: Tensor) -> Tensor:
        return ops.transpose(ops.reshape(values, [-1, values.shape[2]]))

    def _mean(self, outputs: Tensor) -> Tensor:
        return ops.sum(outputs * model_constant(self._mean_weights, outputs), axis=2, keepdims=True)


def initial_outputs(
    feature: Feature, uses: int, span: Range, random: np.random.Generator
) -> np.ndarray:
    """Returns feasible `(uses, keypoints)` outputs. Even steps spread quantiles over the span."""
    count = len(feature.keypoints)
    if feature.categorical:
        shares, order = random.uniform(0.25, 0.75, (uses, count)), _order(feature)
        below = np.bincount(order[:, 1], minlength=count)[np.unique(order)]
        shares[:, np.unique(order)] = below / below.max(initial=1)
    else:
        points = feature.keypoints if feature.convexity else np.arange(count)
        rising = (points - points[0]) / np.ptp(points)
        shares = np.tile(1 - rising if feature.direction < 0 else rising, (uses, 1))
    return span[0] + (span[1] - span[0]) * shares


def add_weight(layer: keras.Layer, name: str, values: np.ndarray, **kwargs: Any) -> keras.Variable:
    """Gives a layer a weight that starts at these values."""
    start = keras.initializers.Constant(values)
    return layer.add_weight(name=name, shape=values.shape, initializer=start, **kwargs)


def rearrange(values: Tensor, index: np.ndarray) -> Tensor:
    """Gathers rows when only the first use of each has a gradient, such as a padded permutation.

    The gradient is then a gather too, which XLA fuses, instead of a scatter.
    """
    rows, first_use = np.unique(index, return_index=True)
    back = np.zeros(values.shape[0], np.int32)
    back[rows] = first_use
    used = np.isin(np.arange(len(back)), rows).reshape(-1, *[1] * (len(values.shape) - 1))

    @backend.custom_gradient
    def pick(values: Tensor) -> tuple[Tensor, Gradient]:
        def gradient(upstream: Tensor) -> tuple[Tensor]:
            returned = gather(upstream, model_constant(back))
            return (returned if used.all() else ops.where(model_constant(used), returned, 0),)

        return gather(values, model_constant(index)), gradient

    return pick(values)


def cut(values: Tensor, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Splits the leading axis into consecutive blocks of these shapes."""
    blocks = split(values, [math.prod(shape) for shape in shapes])
    rest = [-1] * (len(values.shape) - 1)
    return [ops.reshape(b, [*shape, *rest]) for b, shape in zip(blocks, shapes, strict=True)]


def _group(features: Sequence[Feature], places: Sequence[np.ndarray]) -> list[list[int]]:
    """The features in use, in few groups, such that padding at most doubles the work."""
    kinds = [_kind(feature) for feature in features]
    groups: list[list[int]] = []
    used = [column for column, place in enumerate(places) if len(place)]
    for column in sorted(used, key=lambda c: (kinds[c], places[c].shape[::-1])):
        if groups and kinds[groups[-1][0]] == kinds[column]:
            shapes = np.array([places[member].shape for member in [*groups[-1], column]])
            if len(shapes) * shapes.max(axis=0).prod() <= 2 * shapes.prod(axis=1).sum() + 4096:
                groups[-1].append(column)
                continue
        groups.append([column])
    return [sorted(group) for group in groups]


def _kind(feature: Feature) -> str:
    if feature.categorical and len(feature.keypoints) > _MAX_RAMP_CATEGORIES:
        return "table"
    return "moving" if feature.learned_keypoints else "fixed"


def _mean_weights(feature: Feature) -> np.ndarray:
    """The mean is over the training rows where a gap's offset had no rows to be learned from.

    Elsewhere it is over the keypoints, as in weights that were stored without those shares.
    """
    column, count = feature.training_column, len(feature.keypoints)
    is_learned = column and column.has_gaps and not feature.special_values
    return np.full(count, 1 / count) if is_learned or feature.shares is None else feature.shares


def _as_curve_rules(rules: CurveRules | CategoryRules) -> CurveRules:
    """The order of categories is not a rule of curves, so it is enforced before these."""
    if isinstance(rules, CurveRules):
        return rules
    return CurveRules((0, 1), output_min=rules.output_min, output_max=rules.output_max)


def _order(feature: Feature) -> np.ndarray:
    return close_order("monotonicity", f"feature {feature.name!r}", feature.pairs)


def _logits(keypoints: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(np.diff(keypoints) / (np.ptp(keypoints) or 1), 1e-30))
