"""Combining the lattices of an ensemble."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_energy.lattice.maths.projection import Projection


class Combination(keras.layers.Layer):
    """The mean of the lattices, each times a non-negative weight.

    Weights start at 1 instead of `1 / lattices`, so one learning rate suits any ensemble size.

    Args:
        lattices: The number of lattices.
        learned: Whether the weights are trained. Otherwise they are all 1 and are not stored.
        normalized: Whether they keep a mean of 1, so that the lattices' bounds carry over.
        use_bias: Whether a bias is added.
    """

    def __init__(
        self, lattices: int, learned: bool, normalized: bool, use_bias: bool, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.kernel = self.bias = None
        if learned:
            self.kernel = self.add_weight(
                name="kernel",
                shape=(lattices, 1),
                initializer="ones",
                constraint=Projection(_onto_mean_one if normalized else tf.nn.relu),
            )
        if use_bias:
            self.bias = self.add_weight(name="bias", shape=(1,), initializer="zeros")
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(lattices, batch)` to `(batch, 1)`."""
        weighted = inputs if self.kernel is None else inputs * self.kernel
        outputs = tf.reduce_mean(weighted, axis=0)[:, None]
        return outputs if self.bias is None else outputs + self.bias


def _onto_mean_one(weights: tf.Tensor) -> tf.Tensor:
    """The nearest non-negative `(count, 1)` weights with a mean of 1."""
    count = weights.shape[0]
    # Shifting first keeps the threshold accurate after a huge step.
    shifted = tf.maximum(weights - tf.reduce_max(weights), -count)
    totals = tf.cumsum(tf.sort(shifted[:, 0], direction="DESCENDING"))
    threshold = tf.reduce_max((totals - count) / tf.range(1, count + 1, dtype=weights.dtype))
    kept = tf.nn.relu(shifted - threshold)
    return kept / tf.reduce_mean(kept)
