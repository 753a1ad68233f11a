"""All calibrators of a model in one variable."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy.special import softmax

from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops.gradients import normal_component, with_projected_gradient
from tf_energy.lattice.ops.linear_projections import order_approach
from tf_energy.lattice.ops.monotone import monotone_pairs
from tf_energy.lattice.premade.banks import plan_banks
from tf_energy.lattice.premade.findings import Finding, bounded
from tf_energy.lattice.premade.regularization import Amounts
from tf_energy.lattice.premade.routing import cut, rearrange
from tf_energy.lattice.spec.features import Feature
from tf_energy.lattice.spec.shapes import close_order

Range = tuple[float, float]


@dataclasses.dataclass(frozen=True)
class Curve:
    """One calibrator: its `outputs` at its `keypoints`, and for a `missing` value."""

    keypoints: np.ndarray
    outputs: np.ndarray
    missing: float


class Calibrators(keras.layers.Layer):
    """Maps each use of each feature through a curve or a table of its own.

    The kernel is flat: feature by feature, then use by use, a missing-value offset followed by
    the output at each keypoint or category. How it is padded for computing is not stored.

    Args:
        features: The columns of the input.
        uses: The number of calibrators of each.
        bounds: The range of each one's outputs.
        initial: Each one's first `(uses, keypoints)` outputs.
        amounts: Their penalties.
        steers_all: Whether the gradients of monotone curves and ordered categories are steered.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        uses: Sequence[int],
        bounds: Sequence[Range],
        initial: Sequence[np.ndarray],
        amounts: Amounts,
        steers_all: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.features, self._amounts = tuple(features), amounts
        self.rules = tuple(f.rules(*ends) for f, ends in zip(features, bounds, strict=True))
        sizes = [n * (1 + len(f.keypoints)) for f, n in zip(features, uses, strict=True)]
        positions = np.split(np.arange(sum(sizes), dtype=np.int32), np.cumsum(sizes)[:-1])
        self.places = tuple(
            each.reshape(-1, 1 + len(f.keypoints))
            for f, each in zip(features, positions, strict=True)
        )
        self._banks = tuple(plan_banks(features, self.places, self.rules, steers_all))
        self._padded = np.concatenate([bank.index.ravel() for bank in self._banks])
        weights, logits, orders = np.zeros(sum(sizes)), np.zeros(sum(sizes)), []
        for feature, place, outputs in zip(features, self.places, initial, strict=True):
            weights[place[:, 1:]] = outputs
            logits[place[:, 2:]] = _logits(feature.keypoints)
            pairs = close_order("monotonicity", f"feature {feature.name!r}", feature.pairs)
            orders.append(place[:, 1:][:, pairs].reshape(-1, 2))
        self._order = np.concatenate(orders)
        self._blocked = None
        if steers_all and len(self._order):
            self._blocked = normal_component(order_approach(self._order))
        self.kernel = self.add_weight(
            name="kernel",
            shape=weights.shape,
            initializer=keras.initializers.Constant(weights),
            constraint=Projection(self._project),
            regularizer=self._penalty if amounts else None,
        )
        self.keypoint_logits = None
        if any(f.learned_keypoints and n for f, n in zip(features, uses, strict=True)):
            self.keypoint_logits = self.add_weight(
                name="keypoint_logits",
                shape=logits.shape,
                initializer=keras.initializers.Constant(logits),
            )
        self.built = True

    def rows(self, columns: np.ndarray, uses: np.ndarray) -> np.ndarray:
        """Returns the output rows that hold these uses of these features."""
        first, row = np.zeros(len(self.features), np.int32), 0
        for bank in self._banks:
            count, stride = bank.index.shape[:2]
            first[bank.columns] = row + stride * np.arange(count)
            row += count * stride
        return first[columns] + uses

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(features, batch)` to `(rows, batch)`."""
        names = [feature.name for feature in self.features]
        if any(feature.missing_flag for feature in self.features):
            flags = tf.gather(
                inputs, [names.index(f.missing_flag or f.name) for f in self.features]
            )
            flagged = np.array([[bool(feature.missing_flag)] for feature in self.features])
            inputs = tf.where(
                flagged & (tf.abs(flags) > 0), tf.constant(np.nan, inputs.dtype), inputs
            )
        views = self._views(self._steered(self.kernel))
        moving = self.keypoint_logits is not None
        logits = self._views(self.keypoint_logits) if moving else [None] * len(views)
        return tf.concat(
            [
                bank(view, tf.gather(inputs, bank.columns), spacing)
                for bank, view, spacing in zip(self._banks, views, logits, strict=True)
            ],
            axis=0,
        )

    def read(self) -> dict[tuple[int, int], Curve]:
        """Returns the calibrator of each `(feature, use)`."""
        kernel = self.kernel.numpy()
        logits = kernel if self.keypoint_logits is None else self.keypoint_logits.numpy()
        curves = {}
        for column, feature in enumerate(self.features):
            points = feature.keypoints
            for use, place in enumerate(self.places[column]):
                if feature.learned_keypoints:
                    shares = np.cumsum(softmax(logits[place[2:]].astype(float)))
                    points = points[0] + np.ptp(feature.keypoints) * np.r_[0, shares]
                outputs = kernel[place[1:]]
                curves[column, use] = Curve(points, outputs, outputs.mean() + kernel[place[0]])
        return curves

    def write(self, curves: Mapping[tuple[int, int], Curve]) -> None:
        """Sets calibrators. A fixed curve is read off at this feature's keypoints."""
        kernel = self.kernel.numpy()
        logits = kernel.copy() if self.keypoint_logits is None else self.keypoint_logits.numpy()
        for (column, use), curve in curves.items():
            feature, place = self.features[column], self.places[column][use]
            outputs = curve.outputs
            if feature.learned_keypoints:
                logits[place[2:]] = _logits(curve.keypoints)
            else:
                outputs = np.interp(feature.keypoints, curve.keypoints, outputs)
            kernel[place] = np.r_[np.nan_to_num(curve.missing - outputs.mean()), outputs]
        self.kernel.assign(kernel)
        if self.keypoint_logits is not None:
            self.keypoint_logits.assign(logits)

    def findings(self) -> Iterator[Finding]:
        """Yields how well each calibrator obeys each of its rules."""
        for (column, use), curve in self.read().items():
            rules, name = self.rules[column], self.features[column].name
            part = f"calibrator {use} of {name}"
            for measurement in rules.measure(curve.outputs):
                yield Finding(measurement, part, (name,))
            with_gap = np.append(curve.outputs, curve.missing)
            yield from bounded(with_gap, (rules.output_min, rules.output_max), part)

    def _steered(self, kernel: Any) -> tf.Tensor:
        flat = tf.convert_to_tensor(kernel)
        return (
            flat
            if self._blocked is None
            else with_projected_gradient(flat[:, None], self._blocked)[:, 0]
        )

    def _views(self, flat: Any) -> list[tf.Tensor]:
        padded = rearrange(tf.convert_to_tensor(flat), self._padded)
        return cut(padded, [bank.index.shape for bank in self._banks])

    def _project(self, kernel: tf.Tensor) -> tf.Tensor:
        if len(self._order):
            kernel = monotone_pairs(kernel, self._order)
        views = zip(self._banks, self._views(kernel), strict=True)
        padded = tf.concat([tf.reshape(bank.project(view), [-1]) for bank, view in views], 0)
        return tf.gather(padded, np.unique(self._padded, return_index=True)[1].astype(np.int32))

    def _penalty(self, kernel: Any) -> tf.Tensor:
        views = zip(self._banks, self._views(self._steered(kernel)), strict=True)
        return tf.add_n([bank.penalty(view, self._amounts) for bank, view in views])


def initial_outputs(
    feature: Feature, uses: int, span: Range, random: np.random.Generator
) -> np.ndarray:
    """Returns feasible `(uses, keypoints)` outputs. Even steps spread quantiles over the span."""
    count = len(feature.keypoints)
    if feature.categorical:
        shares = random.uniform(0.25, 0.75, (uses, count))
        order = close_order("monotonicity", f"feature {feature.name!r}", feature.pairs)
        below = np.bincount(order[:, 1], minlength=count)[np.unique(order)]
        shares[:, np.unique(order)] = below / below.max(initial=1)
    else:
        points = feature.keypoints if feature.convexity else np.arange(count)
        rising = (points - points[0]) / np.ptp(points)
        shares = np.tile(1 - rising if feature.direction < 0 else rising, (uses, 1))
    return span[0] + (span[1] - span[0]) * shares


def _logits(keypoints: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(np.diff(keypoints) / (np.ptp(keypoints) or 1), 1e-30))
