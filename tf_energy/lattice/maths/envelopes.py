"""Exact monotonicity in one pass.

The least monotone function above some values and the greatest one below them are both monotone,
so their mean is too. It stays inside the range of the values and leaves monotone values alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf


def monotone_grid(kernel: tf.Tensor, sizes: Sequence[int], increasing: np.ndarray) -> tf.Tensor:
    """Returns `kernel` made non-decreasing along some axes of each grid.

    Args:
        kernel: `(vertices, grids)`, with the vertices in C order.
        sizes: The shape of a grid.
        increasing: Booleans `(axes, grids)`, or `(axes, 1)` if the grids agree.
    """
    # Reversing every axis and the sign turns the lower envelope into an upper one.
    both = tf.concat([kernel, -tf.reverse(kernel, [0])], axis=1)
    for axis, size in enumerate(sizes):
        if increasing[axis].any():
            both = tf.reshape(both, [math.prod(sizes[:axis]), size, -1, both.shape[-1]])
            chosen = np.tile(np.broadcast_to(increasing[axis], kernel.shape[1]), 2)
            both = tf.where(chosen, running_max(both), both)
    upper, mirrored = tf.split(tf.reshape(both, [kernel.shape[0], -1]), 2, axis=1)
    return 0.5 * upper - 0.5 * tf.reverse(mirrored, [0])


def monotone_pairs(values: tf.Tensor, pairs: np.ndarray) -> tf.Tensor:
    """Returns `values` with `values[low] <= values[high]` for each row of `pairs`.

    Args:
        values: `(entries, ...)`.
        pairs: `(pairs, 2)` indices, closed under transitivity.
    """
    low, high = pairs.T
    entries = values.shape[0]
    upper = tf.maximum(values, tf.math.unsorted_segment_max(tf.gather(values, low), high, entries))
    lower = tf.minimum(values, tf.math.unsorted_segment_min(tf.gather(values, high), low, entries))
    return 0.5 * upper + 0.5 * lower


def running_max(values: tf.Tensor) -> tf.Tensor:
    """Returns the running maximum along axis 1, in a logarithmic number of steps."""
    shift = 1
    while shift < values.shape[1]:
        values = tf.maximum(values, tf.concat([values[:, :shift], values[:, :-shift]], axis=1))
        shift *= 2
    return values
