"""The nearest non-negative numbers with a given sum."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

# Up to this many rows, comparing all pairs is faster under XLA than a sort.
_MAX_PAIRED = 128


def levy(values: tf.Tensor, total: float | tf.Tensor, unlimited: int = 0) -> tf.Tensor:
    """Returns each column's `t` with `sum(relu(values - t)) - unlimited * t == total`.

    It is the largest amount that any set of the tallest values would have to give up by itself.

    Args:
        values: `(rows, columns)`.
        total: A scalar or `(columns,)`.
        unlimited: How many further values give up `t` however small they are.
    """
    rows = values.shape[0]
    if rows > _MAX_PAIRED:
        sums = tf.cumsum(tf.sort(values, axis=0, direction="DESCENDING"))
        counts = np.arange(1.0, rows + 1)[:, None]
    else:
        giving = tf.cast(values[:, None] >= values, values.dtype)
        sums, counts = tf.reduce_sum(giving * values[:, None], 0), tf.reduce_sum(giving, 0)
    amount = tf.reduce_max((sums - total) / (counts + unlimited), axis=0)
    return tf.maximum(amount, -total / unlimited) if unlimited else amount
