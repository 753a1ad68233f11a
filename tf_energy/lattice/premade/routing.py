"""Moving rows about, with a gradient that is cheap on a processor."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf


def rearrange(values: tf.Tensor, index: np.ndarray) -> tf.Tensor:
    """Gathers rows when only the first use of each has a gradient, such as a padded permutation.

    The gradient is then a gather too, which XLA fuses, instead of a scatter.
    """
    rows, first_use = np.unique(index, return_index=True)
    back = np.zeros(values.shape[0], np.int32)
    back[rows] = first_use
    used = np.isin(np.arange(len(back)), rows).reshape(-1, *[1] * (values.shape.rank - 1))

    @tf.custom_gradient
    def gather(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            returned = tf.gather(upstream, back)
            return returned if used.all() else tf.where(used, returned, tf.zeros_like(returned))

        return tf.gather(values, index), gradient

    return gather(values)


def cut(values: tf.Tensor, shapes: list[tuple[int, ...]]) -> list[tf.Tensor]:
    """Splits the leading axis into consecutive blocks of these shapes."""
    blocks = tf.split(values, [int(np.prod(shape)) for shape in shapes])
    rest = [-1] * (values.shape.rank - 1)
    return [tf.reshape(block, [*shape, *rest]) for block, shape in zip(blocks, shapes, strict=True)]
