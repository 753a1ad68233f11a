"""Combining the lattices of an ensemble."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_energy.lattice.layers.constraints import Projection
from tf_energy.lattice.ops.monotone import simplex_threshold
from tf_energy.lattice.premade.findings import Finding, bounded


class Combination(keras.layers.Layer):
    """The mean of the lattices, each times a non-negative weight.

    Weights start at 1 instead of `1 / lattices`, so one learning rate suits any ensemble size.

    Args:
        lattices: The number of lattices of each output.
        units: The number of outputs.
        learned: Whether the weights are trained. Otherwise they are all 1 and are not stored.
        normalized: Whether they keep a mean of 1, so that the lattices' bounds carry over.
        use_bias: Whether a bias is added.
    """

    def __init__(
        self,
        lattices: int,
        units: int,
        learned: bool,
        normalized: bool,
        use_bias: bool,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._normalized = normalized
        self.kernel = self.bias = None
        if learned:
            self.kernel = self.add_weight(
                name="kernel",
                shape=(units, lattices),
                initializer="ones",
                constraint=Projection(_onto_mean_one if normalized else tf.nn.relu),
            )
        if use_bias:
            self.bias = self.add_weight(name="bias", shape=(units, 1), initializer="zeros")
        self.built = True

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps `(units, lattices, batch)` to `(units, batch)`."""
        weighted = inputs if self.kernel is None else inputs * tf.expand_dims(self.kernel, 2)
        outputs = tf.reduce_mean(weighted, axis=1)
        return outputs if self.bias is None else outputs + self.bias

    def findings(self) -> Iterator[Finding]:
        """Yields how well the weights pass on the lattices' rules."""
        if self.kernel is not None:
            weights = self.kernel.numpy()
            yield from bounded(weights, (0, math.inf), "the linear combination")
            if self._normalized:
                means = np.append(weights.mean(axis=1, dtype=float), 1).astype(weights.dtype)
                yield from bounded(means, (1 - 1e-6, 1 + 1e-6), "the linear combination's mean")


def _onto_mean_one(weights: tf.Tensor) -> tf.Tensor:
    """The nearest non-negative `(units, count)` weights with a mean of 1 in each row."""
    count = weights.shape[1]
    # Shifting first keeps the threshold accurate after a huge step.
    shifted = tf.maximum(weights - tf.reduce_max(weights, 1, keepdims=True), -count)
    kept = tf.nn.relu(shifted - simplex_threshold(tf.transpose(shifted), count)[:, None])
    return kept / tf.reduce_mean(kept, 1, keepdims=True)
