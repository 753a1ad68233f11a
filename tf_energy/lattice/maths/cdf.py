"""Means of shifted and scaled steps, shared by the CDF layer and `cdf_fn`."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

# Each step with its height.
ACTIVATIONS = {"relu6": (tf.nn.relu6, 6), "sigmoid": (tf.sigmoid, 1)}
REDUCTIONS = ("mean", "geometric_mean", "none")
_MAX_SUMMED_BY_PRODUCT = 32


def cdf(
    inputs: tf.Tensor,
    locations: tf.Tensor,
    scales: tf.Tensor | None,
    activation: str,
    reduction: str,
    sparsity_factor: int,
    epsilon: float,
) -> tf.Tensor:
    """Returns `(batch, units)`, or `(batch, inputs // sparsity_factor, units)` if not reduced.

    Args:
        inputs: `(batch, inputs)`.
        locations: `(batch or 1, inputs, steps, units // sparsity_factor)`.
        scales: Four axes that broadcast to `locations`, or `None` for 1.
        activation: A key of `ACTIVATIONS`.
        reduction: One of `REDUCTIONS`.
        sparsity_factor: Each unit sees one in this many inputs.
        epsilon: Added under the logarithm of a geometric mean.
    """
    step, height = ACTIVATIONS[activation]
    _, count, steps, width = locations.shape
    groups, units = count // sparsity_factor, width * sparsity_factor
    # Steps and units share one long last axis, which keeps every loop contiguous.
    x, starts = inputs[..., None], tf.reshape(locations, [-1, count, steps * width])
    if scales is None:
        levels = step(x - starts)
    elif scales.shape[2:] != (1, 1):
        spread = scales + tf.zeros([count, steps, width], scales.dtype)
        levels = step((x - starts) * tf.reshape(spread, [-1, count, steps * width]))
    elif locations.shape[0] == scales.shape[0] == 1:
        levels = step(x * scales[..., 0] - starts * scales[..., 0])  # Spares a pass over the batch.
    else:
        levels = step((x - starts) * scales[..., 0])
    if reduction == "mean":
        totals = tf.reduce_sum(tf.reshape(levels, [-1, groups, steps * units]), axis=1)
        if width > _MAX_SUMMED_BY_PRODUCT:
            totals = tf.reduce_sum(tf.reshape(totals, [-1, steps, width]), axis=1)
        else:  # XLA would fuse the gradient of a second sum into a loop that it cannot vectorize.
            adder = tf.constant(np.tile(np.eye(width), (steps, 1)), totals.dtype)
            totals = tf.matmul(tf.reshape(totals, [-1, steps * width]), adder)
        return tf.reshape(totals, [-1, units]) / (groups * steps * height)
    totals = tf.reduce_sum(tf.reshape(levels, [-1, steps, width]), axis=1)
    shares = tf.reshape(totals, [-1, groups, units]) / (steps * height)
    if reduction == "geometric_mean":
        return tf.exp(tf.reduce_mean(tf.math.log(shares + epsilon), axis=1))
    return shares
