"""A weight constraint made from a function."""

from __future__ import annotations

from collections.abc import Callable

import keras
import tensorflow as tf


class Projection(keras.constraints.Constraint):
    """Applies `project` to a weight after each optimizer step.

    The owning layer builds it anew from its own config, so it is never serialized.
    """

    def __init__(self, project: Callable[[tf.Tensor], tf.Tensor]) -> None:
        self._project = project

    def __call__(self, weight: tf.Tensor) -> tf.Tensor:
        return self._project(tf.convert_to_tensor(weight))
