"""Exact projections in closed form: isotonic regression, monotone envelopes and the simplex.

The nearest non-decreasing sequence is `min over j >= k of max over i <= j of mean(values[i..j])`.
Raising a value never lowers that result, so pooling one axis of a grid keeps the order along the
others, and one pass over the axes is enough. It pools values at their mean, which lets training
settle at the constrained optimum.

Envelopes are cheaper. The least monotone function above some values and the greatest one below
them are both monotone, so their mean is too. It stays inside the range of the values and leaves
monotone values alone.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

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


# Up to this many rows, comparing all pairs is faster under XLA than a sort.
_MAX_PAIRED = 128


def simplex_threshold(values: tf.Tensor, total: float | tf.Tensor, unlimited: int = 0) -> tf.Tensor:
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
