"""Moving axes cheaply, with and without XLA."""

from __future__ import annotations

import string
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike


def under_xla() -> bool:
    """Returns whether the function being traced is, or is part of, one that XLA compiles."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def transposed(values: tf.Tensor, order: Sequence[int] = (1, 0)) -> tf.Tensor:
    """Returns `tf.transpose(values, order)` for floats.

    A plain graph hands a transpose of floats to oneDNN, which takes some 40 microseconds to set
    one up: as long as a whole small layer. An einsum stays with TensorFlow.
    """
    if tf.executing_eagerly() or under_xla():
        return tf.transpose(values, order)
    shape, long = values.shape, [axis for axis in order if values.shape[axis] != 1]
    if long == sorted(long) and list(shape).count(None) < 2 and 0 not in list(shape):
        return tf.reshape(values, [shape[axis] or -1 for axis in order])

    axes = string.ascii_lowercase[: len(order)]
    return tf.einsum(f"{axes}->{''.join(axes[axis] for axis in order)}", values)


def constant(values: ArrayLike, like: tf.Tensor) -> tf.Tensor:
    """Returns NumPy values as a tensor with the dtype of `like`."""
    return tf.constant(np.asarray(values, float), like.dtype)


def gather(values: tf.Tensor, indices: ArrayLike, axis: int = 0) -> tf.Tensor:
    """Returns `take(values, indices, axis)` for indices that are known to be in range."""
    return tf.gather(values, indices, axis=axis)


def split(values: tf.Tensor, sizes: Sequence[int], axis: int = 0) -> list[tf.Tensor]:
    """Returns parts of these sizes, of which one may be -1."""
    return tf.split(values, sizes, axis)
