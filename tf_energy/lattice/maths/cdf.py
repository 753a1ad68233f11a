"""Means of shifted and scaled steps, shared by the CDF layer and `cdf_fn`."""

from __future__ import annotations

import tensorflow as tf

# Each step with its height.
ACTIVATIONS = {"relu6": (tf.nn.relu6, 6), "sigmoid": (tf.sigmoid, 1)}
REDUCTIONS = ("mean", "geometric_mean", "none")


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
    shape = [count // sparsity_factor, width * sparsity_factor]
    shared = scales is None or (scales.shape[0], *scales.shape[2:]) == (1, 1, 1)
    if locations.shape[0] == 1 and shared:
        # With the batch last and the scale applied first, the large tensor is touched least.
        x, starts = tf.transpose(inputs)[:, None], tf.reshape(locations, [count, -1, 1])
        if scales is not None:
            x, starts = x * scales[0], starts * scales[0]
        totals = tf.reduce_sum(tf.reshape(step(x - starts), [count, steps, -1]), axis=1)
        totals = tf.transpose(tf.reshape(totals, [count * width, tf.shape(inputs)[0]]))
    else:
        distances = inputs[:, :, None, None] - locations
        totals = tf.reduce_sum(step(distances if scales is None else distances * scales), axis=2)
    shares = tf.reshape(totals / (steps * height), [-1, *shape])
    if reduction == "geometric_mean":
        return tf.exp(tf.reduce_mean(tf.math.log(shares + epsilon), axis=1))
    return shares if reduction == "none" else tf.reduce_mean(shares, axis=1)
