"""Isotonic regression in closed form.

The nearest non-decreasing sequence is `min over j >= k of max over i <= j of mean(values[i..j])`.
Raising a value never lowers that result, so pooling one axis of a grid keeps the order along the
others, and one pass over the axes is enough. Unlike an envelope it pools values at their mean,
which lets training settle at the constrained optimum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_energy.lattice.maths.envelopes import monotone_grid, running_max

# Pooling a line takes time for the square of its length. Past this, an envelope stands in.
_MAX_MEANS = 2**24
_MAX_UNROLLED, _MAX_WINDOWS = 6, 32


def pool_grid(kernel: tf.Tensor, sizes: Sequence[int], increasing: np.ndarray) -> tf.Tensor:
    """Returns `kernel` made exactly non-decreasing along some axes of each grid.

    Args:
        kernel: `(vertices, grids)`, with the vertices in C order.
        sizes: The shape of a grid.
        increasing: Booleans `(axes, grids)`, or `(axes, 1)` if the grids agree.
    """
    shape = kernel.shape
    for axis, size in enumerate(sizes):
        chosen = np.asarray(increasing[axis], bool)
        if chosen.any():
            lines = tf.reshape(kernel, [math.prod(sizes[:axis]), size, -1, shape[1]])
            kernel = _pool(lines) if chosen.all() else tf.where(chosen, _pool(lines), lines)
    return tf.reshape(kernel, shape)


def min_max(means: tf.Tensor) -> tf.Tensor:
    """Returns `min over j >= k of max over i <= j of means[i, j]`; `(n, n, m)` to `(n, m)`."""
    upper = np.tri(means.shape[0], dtype=bool).T[..., None]
    most = tf.reduce_max(tf.where(upper, means, -np.inf), axis=0)
    return tf.reduce_min(tf.where(upper.swapaxes(0, 1), most[:, None], np.inf), axis=0)


def _pool(lines: tf.Tensor) -> tf.Tensor:
    """Isotonic regression along axis 1 of a tensor with four axes."""
    size = lines.shape[1]
    if size <= _MAX_UNROLLED:
        return tf.concat(_pool_short(tf.split(lines, size, axis=1)), axis=1)
    turned = tf.transpose(lines, [1, 0, 2, 3])
    values = tf.reshape(turned, [size, -1])
    if size * lines.shape.num_elements() > _MAX_MEANS:
        pooled = monotone_grid(values, [size], np.ones((1, 1), bool))
    else:
        most = tf.cast(_greatest_means(tf.cast(values, tf.float64)), lines.dtype)
        pooled = -tf.reverse(running_max(-tf.reverse(most, [0])[None])[0], [0])
    return tf.transpose(tf.reshape(pooled, turned.shape), [1, 0, 2, 3])


def _greatest_means(values: tf.Tensor) -> tf.Tensor:
    """For each row, the greatest mean of a window of rows that ends there."""
    size = values.shape[0]
    padded = tf.concat([tf.fill(values.shape, tf.constant(-np.inf, values.dtype)), values], 0)

    # Sums, not differences of running sums: rounding then keeps the order of two lines.
    def widen(width, total, most):  # type: ignore[no-untyped-def]
        total += tf.slice(padded, [size - width, 0], values.shape)
        return width + 1, total, tf.maximum(most, total / tf.cast(width + 1, total.dtype))

    state = 1, values, values
    if size > _MAX_WINDOWS:
        return tf.while_loop(lambda width, *_: width < size, widen, state)[2]
    for _ in range(size - 1):
        state = widen(*state)
    return state[2]


def _pool_short(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """The same with min and max swapped, written out so that it fuses into one elementwise loop."""
    pooled: list[tf.Tensor] = []
    for start in range(len(values)):
        means, total = [values[start]], values[start]
        for value in values[start + 1 :]:
            total += value
            means.append(total / (len(means) + 1))
        for end in reversed(range(len(means) - 1)):
            means[end] = tf.minimum(means[end], means[end + 1])
        pooled[start:] = map(tf.maximum, pooled[start:], means) if start else means
    return pooled
