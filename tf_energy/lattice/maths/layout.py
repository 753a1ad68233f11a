"""Moving axes cheaply, with and without XLA."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

_SAME_SIZE = {2: tf.int16, 4: tf.int32, 8: tf.int64}


def under_xla() -> bool:
    """Returns whether the function being traced is, or is part of, one that XLA compiles."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def transposed(values: tf.Tensor, order: Sequence[int] = (1, 0)) -> tf.Tensor:
    """Returns `tf.transpose(values, order)` for floats.

    A plain graph hands a transpose of floats to oneDNN, which takes some 40 microseconds to set
    one up: as long as a whole small layer. The same bits as integers stay with TensorFlow.
    """
    if tf.executing_eagerly() or under_xla():
        return tf.transpose(values, order)
    shape, long = values.shape, [axis for axis in order if values.shape[axis] != 1]
    if long == sorted(long) and list(shape).count(None) < 2 and 0 not in list(shape):
        return tf.reshape(values, [shape[axis] or -1 for axis in order])

    @tf.custom_gradient
    def move(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        bits = tf.transpose(tf.bitcast(values, _SAME_SIZE[values.dtype.size]), order)
        return tf.bitcast(bits, values.dtype), lambda upstream: transposed(
            tf.convert_to_tensor(upstream), np.argsort(order).tolist()
        )

    return move(values)
