"""Calibrators of similar size, padded to one block and evaluated by one product."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from tf_energy.lattice.features.schema import Feature
from tf_energy.lattice.maths.envelopes import monotone_grid

# Above this many categories, a gather beats a product with one-hot columns.
_MAX_ONE_HOT = 128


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
        self, features: Sequence[Feature], columns: Sequence[int], places: Sequence[np.ndarray]
    ) -> None:
        self.columns = np.array(columns)
        self._features = [features[column] for column in columns]
        uses, width = np.max([places[column].shape for column in columns], axis=0)
        self.index = np.stack([_pad(places[column], uses, width) for column in columns])
        counts = np.array([len(feature.keypoints) for feature in self._features])[:, None, None]
        self._mean_weights = (np.arange(width - 1) < counts) / counts

    def __call__(self, kernel: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
        """Returns `(features * uses, batch)` outputs for `(features, batch)` inputs."""
        offset, outputs = self._view(kernel)
        table = tf.concat([self._mean(outputs) + offset, outputs], axis=2)
        evaluate = self._categories if self._features[0].categorical else self._ramps
        rows = self.index.shape[0] * self.index.shape[1]
        return tf.reshape(evaluate(table, inputs), [rows, tf.shape(inputs)[1]])

    def project(self, kernel: tf.Tensor) -> tf.Tensor:
        """Returns the view with monotone outputs and everything inside the lattices' domains."""
        offset, outputs = self._view(kernel)
        top = self._each([feature.lattice_size - 1 for feature in self._features], kernel)[
            ..., None
        ]
        outputs = tf.clip_by_value(outputs, 0, top)
        directions = np.repeat([f.direction for f in self._features], self.index.shape[1])
        if directions.any():
            signs = tf.constant(np.where(directions < 0, -1, 1), kernel.dtype)
            rising = tf.transpose(tf.reshape(outputs, [len(directions), -1])) * signs
            rising = monotone_grid(rising, [outputs.shape[2]], (directions != 0)[None])
            outputs = tf.reshape(tf.transpose(rising * signs), outputs.shape)
        mean = self._mean(outputs)
        return tf.concat([tf.clip_by_value(offset, -mean, top - mean), outputs], axis=2)

    def _view(self, kernel: tf.Tensor) -> list[tf.Tensor]:
        return tf.split(tf.gather(kernel, self.index), [1, -1], axis=2)

    def _mean(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(outputs * self._mean_weights, axis=2, keepdims=True)

    def _each(self, values: ArrayLike, like: tf.Tensor) -> tf.Tensor:
        """One constant a feature, `(features, 1)`."""
        return tf.constant(np.array(values, float)[:, None], like.dtype)

    def _is_default(self, inputs: tf.Tensor) -> tf.Tensor:
        defaults = [
            np.nan if f.default_value is None or f.vocabulary else f.default_value
            for f in self._features
        ]
        missing = tf.math.is_nan(inputs)
        if not np.isnan(defaults).all():
            # The column may have been rounded to float32 on its way here.
            for spelling in (defaults, np.array(defaults, np.float32)):
                missing |= tf.equal(inputs, self._each(spelling, inputs))
        return missing

    def _categories(self, table: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
        buckets = self._each([len(feature.keypoints) for feature in self._features], inputs)
        fallback = np.nan_to_num([feature.fallback_bucket for feature in self._features], nan=-1)
        known = (inputs >= 0) & (inputs < buckets) & ~self._is_default(inputs)
        entry = tf.cast(tf.where(known, inputs, self._each(fallback, inputs)), tf.int32) + 1
        if table.shape[2] > _MAX_ONE_HOT:
            return tf.gather(table, entry, axis=2, batch_dims=1)
        return tf.matmul(table, tf.one_hot(entry, table.shape[2], axis=1, dtype=table.dtype))

    def _ramps(self, table: tf.Tensor, inputs: tf.Tensor) -> tf.Tensor:
        """Adds up one clipped ramp an entry, which is monotone even after rounding.

        A gap becomes a value left of all keypoints. The first ramp is complete there, and the
        second leads from the missing output to the first keypoint's.
        """
        width, dtype = table.shape[2], inputs.dtype.as_numpy_dtype
        starts, slopes = np.zeros((2, len(self._features), width, 1), dtype)
        first, last, gap = np.zeros((3, len(self._features), 1), dtype)
        for row, feature in enumerate(self._features):
            points = feature.keypoints.astype(dtype)
            span = max(points[-1] - points[0], abs(points[0]))
            first[row], last[row], gap[row] = points[0], points[-1], points[0] - 2 * span
            starts[row, : len(points) + 1, 0] = [gap[row, 0] - span, points[0] - span, *points[:-1]]
            slopes[row, : len(points) + 1, 0] = [12 / span, 12 / span, *(6 / np.diff(points))]
        x = tf.where(self._is_default(inputs), gap, tf.clip_by_value(inputs, first, last))
        # relu6 clips at both ends in one pass, hence the factor 6.
        ramps = tf.nn.relu6((x[:, None] - starts) * slopes)
        heights = table - tf.pad(table[:, :, :-1], [[0, 0], [0, 0], [1, 0]])
        return tf.matmul(heights / 6, tf.cast(ramps, table.dtype))


def plan_banks(features: Sequence[Feature], places: Sequence[np.ndarray]) -> list[Bank]:
    """Groups the features in use into few banks, so that padding at most doubles the work.

    Args:
        features: The model's features.
        places: For each, the `(uses, 1 + keypoints)` kernel positions of its calibrators.
    """
    groups: list[list[int]] = []
    used = [column for column, place in enumerate(places) if len(place)]
    for column in sorted(used, key=lambda c: (features[c].categorical, places[c].shape[::-1])):
        if groups and features[groups[-1][0]].categorical == features[column].categorical:
            shapes = np.array([places[member].shape for member in [*groups[-1], column]])
            if len(shapes) * shapes.max(axis=0).prod() <= 2 * shapes.prod(axis=1).sum() + 4096:
                groups[-1].append(column)
                continue
        groups.append([column])
    return [Bank(features, sorted(group), places) for group in groups]


def _pad(place: np.ndarray, uses: int, width: int) -> np.ndarray:
    return np.pad(place, [(0, uses - place.shape[0]), (0, width - place.shape[1])], mode="edge")
