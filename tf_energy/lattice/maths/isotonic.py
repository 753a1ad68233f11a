"""Isotonic regression in closed form.

The nearest non-decreasing sequence is `max over i <= k of min over j >= k of mean(values[i..j])`.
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

# Pooling a line takes memory for the square of its length. Past this, an envelope stands in.
_MAX_MEANS = 2**22
_MAX_UNROLLED = 6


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


def max_min(means: tf.Tensor) -> tf.Tensor:
    """Returns `max over i <= k of min over j >= k of means[i, j]`; `(n, n, ...)` to `(n, ...)`."""
    least = -tf.reverse(running_max(-tf.reverse(means, [1])), [1])
    return tf.reduce_max(tf.where(_upper_triangle(means), least, -np.inf), axis=0)


def _pool(lines: tf.Tensor) -> tf.Tensor:
    """Isotonic regression along axis 1 of a tensor with four axes."""
    size = lines.shape[1]
    if size <= _MAX_UNROLLED:
        return tf.concat(_pool_short(tf.split(lines, size, axis=1)), axis=1)
    values = tf.transpose(lines, [1, 0, 2, 3])
    if size * lines.shape.num_elements() > _MAX_MEANS:
        pooled = monotone_grid(tf.reshape(values, [size, -1]), [size], np.ones((1, 1), bool))
    else:
        # Sums, not differences of running sums: rounding then keeps the order of two lines.
        sums = tf.broadcast_to(
            tf.reshape(tf.cast(values, tf.float64), [size, -1]),
            [size, size, values.shape[1:].num_elements()],
        )
        sums = tf.where(_upper_triangle(sums), sums, tf.zeros_like(sums))
        for shift in 2 ** np.arange(math.ceil(math.log2(size))):
            sums += tf.pad(sums[:, :-shift], [[0, 0], [shift, 0], [0, 0]])
        counts = abs(np.subtract.outer(np.arange(size), np.arange(size))) + 1.0
        pooled = tf.cast(max_min(sums / counts[..., None]), lines.dtype)
    return tf.transpose(tf.reshape(pooled, values.shape), [1, 0, 2, 3])


def _pool_short(values: list[tf.Tensor]) -> list[tf.Tensor]:
    """The same formula, written out so that it fuses into one elementwise loop."""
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


def _upper_triangle(square: tf.Tensor) -> np.ndarray:
    size = square.shape[0]
    return np.tri(size, dtype=bool).T.reshape(size, size, *[1] * (square.shape.rank - 2))
