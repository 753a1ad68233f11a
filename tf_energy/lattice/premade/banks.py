"""Calibrators of similar size, padded to one block and evaluated by one product."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy.lattice.ops.curve_projections import curve_normal_component, curve_projection
from tf_energy.lattice.ops.gradients import with_projected_gradient
from tf_energy.lattice.ops.penalties import CURVE_ORDERS, curve_penalty
from tf_energy.lattice.premade.regularization import Amounts
from tf_energy.lattice.spec.calibrator_rules import CurveRules
from tf_energy.lattice.spec.features import Feature

# Up to this many categories are the keypoints of a curve. More are looked up.
_MAX_RAMP_CATEGORIES = 32
# Keeps the gradient finite when two learned keypoints meet.
_NARROWEST_SHARE = 1e-9


class Bank:
    """Some features' calibrators as a `(features, uses, 1 + keypoints)` view of the flat kernel.

    Entry 0 of a calibrator is its output for a missing value, stored as an offset from the mean
    of its other outputs: if training never meets a gap, a gap acts like a typical value.
    Padding repeats a feature's last calibrator and a calibrator's last output.

    Attributes:
        columns: The features' positions in the encoded matrix.
        index: The kernel position of each entry of the view.
    """

    def __init__(
        self,
        columns: Sequence[int],
        features: Sequence[Feature],
        places: Sequence[np.ndarray],
        rules: Sequence[Any],
        steers_all: bool,
    ) -> None:
        self.columns = np.array(columns)
        self._features = [features[column] for column in columns]
        shapes = np.array([places[column].shape for column in columns])
        uses, width = shapes.max(axis=0)
        self.index = np.stack([_pad(places[column], uses, width) for column in columns])
        counts = shapes[:, 1, None, None] - 1
        self._real_uses = np.arange(uses) < shapes[:, :1]
        self._real_outputs = np.arange(width - 1) < counts
        self._mean_weights = self._real_outputs / counts
        own = [rules[column] for column in columns]
        bounds = np.array([(rule.output_min, rule.output_max) for rule in own])
        self._low, self._high = bounds.T[..., None, None]
        self._categorical = np.array([[feature.categorical] for feature in self._features])
        # The order of categories is not a rule of curves, so it is enforced before these.
        curves = [
            rule if isinstance(rule, CurveRules) else CurveRules((0, 1), 0, 0, False, False, *ends)
            for rule, ends in zip(own, bounds.tolist(), strict=True)
        ]
        each = [rule for rule in curves for _ in range(uses)]
        self._project_curves = curve_projection(each)
        self._blocked = curve_normal_component(each, steers_all)

    def __call__(self, view: tf.Tensor, inputs: tf.Tensor, logits: tf.Tensor | None) -> tf.Tensor:
        """Returns `(features * uses, batch)` outputs for `(features, batch)` inputs.

        Args:
            view: The weights.
            inputs: Raw numbers or bucket codes.
            logits: The same view of the weights that place learned keypoints, if there are any.
        """
        offset, outputs = self._parts(view)
        table = tf.concat([self._mean(outputs) + offset, outputs], axis=2)
        x, missing = self._read(inputs)
        if _kind(self._features[0]) == "table":
            entries = tf.where(missing, 0, tf.cast(x, tf.int32) + 1)
            calibrated = tf.gather(table, entries, axis=2, batch_dims=1)
        elif _kind(self._features[0]) == "moving":
            calibrated = self._moving_ramps(table, x, missing, logits)
        else:
            calibrated = self._ramps(table, x, missing)
        return tf.reshape(calibrated, [self._real_uses.size, tf.shape(inputs)[1]])

    def project(self, view: tf.Tensor) -> tf.Tensor:
        """Returns the view with the rules of its curves and all bounds enforced."""
        offset, outputs = tf.split(view, [1, -1], axis=2)
        low, high = (tf.constant(bound, view.dtype) for bound in (self._low, self._high))
        outputs = tf.reshape(
            tf.transpose(self._project_curves(self._as_curves(outputs))), outputs.shape
        )
        mean = self._mean(outputs)
        return tf.concat([tf.clip_by_value(offset, low - mean, high - mean), outputs], axis=2)

    def penalty(self, view: tf.Tensor, amounts: Amounts) -> tf.Tensor:
        """Returns the summed penalties, given the amounts of all the model's features."""

        def each(name: str) -> np.ndarray:
            return amounts.of(name)[:, self.columns, None] * self._real_uses

        offset, outputs = self._parts(view)
        spread = offset
        if self._categorical.any():
            counted = self._real_outputs & self._categorical[..., None]
            spread = tf.concat([offset, (outputs - self._mean(outputs)) * counted], axis=2)
        total = curve_penalty(self._as_curves(spread), 0, *each("shrinkage").reshape(2, -1))
        lengths = np.repeat([len(f.keypoints) for f in self._features], self.index.shape[1])
        for name, order in CURVE_ORDERS.items():
            l1, l2 = (each(name) * ~self._categorical).reshape(2, -1)
            total += curve_penalty(self._as_curves(outputs), order, l1, l2, lengths)
        return total

    def _parts(self, view: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The offsets, and the outputs with their gradient steered."""
        offset, outputs = tf.split(view, [1, -1], axis=2)
        if self._blocked:
            curves = with_projected_gradient(self._as_curves(outputs), self._blocked)
            outputs = tf.reshape(tf.transpose(curves), outputs.shape)
        return offset, outputs

    def _as_curves(self, values: tf.Tensor) -> tf.Tensor:
        return tf.transpose(tf.reshape(values, [self._real_uses.size, -1]))

    def _mean(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(outputs * self._mean_weights, axis=2, keepdims=True)

    def _each(self, values: ArrayLike, like: tf.Tensor) -> tf.Tensor:
        """One constant a feature, `(features, 1)`."""
        return tf.constant(np.array(values, float)[:, None], like.dtype)

    def _read(self, inputs: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """The numbers or bucket codes, and where they are missing."""
        defaults = [
            np.nan if f.default_value is None or f.vocabulary else f.default_value
            for f in self._features
        ]
        missing = tf.math.is_nan(inputs)
        if not np.isnan(defaults).all():
            # The column may have been rounded to float32 on its way here.
            for spelling in (defaults, np.array(defaults, np.float32)):
                missing |= tf.equal(inputs, self._each(spelling, inputs))
        if not self._categorical.any():
            return inputs, missing
        buckets = self._each([len(feature.keypoints) for feature in self._features], inputs)
        unknown = self._categorical & (missing | (inputs < 0) | (inputs >= buckets))
        fallback = np.array([feature.fallback_bucket for feature in self._features])
        codes = tf.where(unknown, self._each(np.nan_to_num(fallback), inputs), tf.floor(inputs))
        missing = (missing | unknown) & np.isnan(fallback)[:, None]
        return tf.where(self._categorical, codes, inputs), missing

    def _ramps(self, table: tf.Tensor, inputs: tf.Tensor, missing: tf.Tensor) -> tf.Tensor:
        """Adds up one clipped ramp an entry, which is monotone even after rounding.

        A gap becomes a value left of all keypoints. The first ramp is complete there, and the
        second leads from the missing output to the first keypoint's.
        """
        width, dtype = table.shape[2], inputs.dtype.as_numpy_dtype
        starts, slopes = np.zeros((2, len(self._features), width, 1), dtype)
        first, last, gap = np.zeros((3, len(self._features), 1), dtype)
        for row, feature in enumerate(self._features):
            points = feature.keypoints.astype(dtype)
            span = max(points[-1] - points[0], abs(points[0])) or 1
            first[row], last[row], gap[row] = points[0], points[-1], points[0] - 2 * span
            starts[row, : len(points) + 1, 0] = [gap[row, 0] - span, points[0] - span, *points[:-1]]
            slopes[row, : len(points) + 1, 0] = [12 / span, 12 / span, *(6 / np.diff(points))]
        x = tf.where(missing, gap, tf.clip_by_value(inputs, first, last))
        # relu6 clips at both ends in one pass, hence the factor 6.
        ramps = tf.nn.relu6((x[:, None] - starts) * slopes)
        heights = table - tf.pad(table[:, :, :-1], [[0, 0], [0, 0], [1, 0]])
        return tf.matmul(heights / 6, tf.cast(ramps, table.dtype))

    def _moving_ramps(
        self, table: tf.Tensor, inputs: tf.Tensor, missing: tf.Tensor, logits: Any
    ) -> tf.Tensor:
        """The same where each calibrator has its own keypoints, so no product is shared."""
        first, last = (
            self._each([f.keypoints[i] for f in self._features], inputs) for i in (0, -1)
        )
        x = tf.cast((tf.where(missing, first, inputs) - first) / (last - first), table.dtype)
        shares = tf.nn.softmax(tf.where(self._real_outputs[..., 1:], logits[..., 2:], -np.inf))
        starts = tf.cumsum(shares, axis=2, exclusive=True)[..., None]
        slopes = 6 / tf.maximum(shares, _NARROWEST_SHARE)[..., None]
        ramps = tf.nn.relu6((tf.clip_by_value(x, -1, 2)[:, None, None] - starts) * slopes)
        heights = (table[:, :, 2:] - table[:, :, 1:-1]) * (self._real_outputs[..., 1:] / 6)
        present = table[:, :, 1:2] + tf.reduce_sum(heights[..., None] * ramps, axis=2)
        return tf.where(missing[:, None], table[:, :, :1], present)


def plan_banks(
    features: Sequence[Feature],
    places: Sequence[np.ndarray],
    rules: Sequence[Any],
    steers_all: bool,
) -> list[Bank]:
    """Groups the features in use into few banks, so that padding at most doubles the work.

    Args:
        features: The model's features.
        places: For each, the `(uses, 1 + keypoints)` kernel positions of its calibrators.
        rules: For each, what they obey.
        steers_all: Whether monotone curves have their gradients projected, as convex ones do.
    """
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
    return [Bank(sorted(group), features, places, rules, steers_all) for group in groups]


def _kind(feature: Feature) -> str:
    if feature.categorical and len(feature.keypoints) > _MAX_RAMP_CATEGORIES:
        return "table"
    return "moving" if feature.learned_keypoints else "fixed"


def _pad(place: np.ndarray, uses: int, width: int) -> np.ndarray:
    return np.pad(place, [(0, uses - place.shape[0]), (0, width - place.shape[1])], mode="edge")
