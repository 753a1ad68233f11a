"""All calibrators of a model in one variable."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.features.schema import Feature
from tf_energy.lattice.maths.envelopes import monotone_pairs
from tf_energy.lattice.maths.projection import Projection
from tf_energy.lattice.premade.banks import plan_banks


class Calibrators(keras.layers.Layer):
    """Maps each use of each feature into its lattice axis, `[0, lattice_size - 1]`.

    The kernel is flat: feature by feature, then use by use, a missing-value offset followed by
    the output at each keypoint or category. How it is padded for computing is not stored.

    Args:
        features: The model's features.
        uses: The number of calibrators of each.
        random: The source of initial category outputs.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        uses: Sequence[int],
        random: np.random.Generator,
        **kwargs: Any,
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        blocks = [_initial(feature, n, random) for feature, n in zip(features, uses, strict=True)]
        initial = np.concatenate([block.ravel() for block in blocks])
        ends = np.cumsum([block.size for block in blocks])
        self.places = tuple(
            np.arange(end - block.size, end, dtype=np.int32).reshape(block.shape)
            for block, end in zip(blocks, ends, strict=True)
        )
        self._banks = plan_banks(features, self.places)
        padded = np.concatenate([bank.index.ravel() for bank in self._banks])
        self._unpad = np.unique(padded, return_index=True)[1].astype(np.int32)
        self._order = np.concatenate(
            [
                place[:, 1:][:, feature.order].reshape(-1, 2)
                for feature, place in zip(features, self.places, strict=True)
            ]
        )
        self.kernel = self.add_weight(
            name="kernel",
            shape=initial.shape,
            initializer=keras.initializers.Constant(initial),
            constraint=Projection(self._project),
        )
        self.built = True

    def rows(self) -> dict[int, int]:
        """Returns the output row of each used feature's first calibrator; the others follow it."""
        rows, row = {}, 0
        for bank in self._banks:
            for column in bank.columns:
                rows[column] = row
                row += bank.index.shape[1]
        return rows

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps the encoded `(batch, features)` matrix to `(rows, batch)`."""
        kernel, columns = tf.convert_to_tensor(self.kernel), tf.transpose(inputs)
        return tf.concat(
            [bank(kernel, tf.gather(columns, bank.columns)) for bank in self._banks], 0
        )

    def _project(self, kernel: tf.Tensor) -> tf.Tensor:
        if len(self._order):
            kernel = monotone_pairs(kernel, self._order)
        views = [tf.reshape(bank.project(kernel), [-1]) for bank in self._banks]
        return tf.gather(tf.concat(views, 0), self._unpad)


def _initial(feature: Feature, uses: int, random: np.random.Generator) -> np.ndarray:
    """Feasible `(uses, 1 + keypoints)` weights. Even steps spread quantiles over the axis."""
    count = len(feature.keypoints)
    if not feature.categorical:
        outputs = np.tile(np.linspace(0, 1, count)[:: feature.direction or 1], (uses, 1))
    else:
        outputs = random.uniform(0.25, 0.75, (uses, count))
        ordered = np.unique(feature.order)
        below = np.bincount(feature.order[:, 1], minlength=count)[ordered]
        outputs[:, ordered] = below / below.max(initial=1)
    return np.pad(outputs * (feature.lattice_size - 1), [(0, 0), (1, 0)])
