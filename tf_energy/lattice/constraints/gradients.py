"""Letting adaptive optimizers reach the constrained optimum.

Adam rescales each weight's gradient on its own. When a rule presses two weights together, both
then push equally hard however unequal their gradients are, and projected steps come to rest away
from the optimum. Removing the part of the gradient that the rules block cures this: what is left
vanishes exactly at the optimum, under any rescaling.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_energy.lattice.constraints.solver import Transform, compiled

# A rule blocks a gradient if it lies within a step of this share of the weights' spread.
_REACH = 3e-3


def steering(project: Transform, offset_rows: int = 0) -> Transform:
    """Returns an identity on `(weights, columns)` whose gradient omits what `project` would undo.

    It is for training alone: its gradient is compiled by XLA.

    Args:
        project: A projection of such weights.
        offset_rows: Leading rows that hold a level, not a shape, and so say nothing of the spread.
    """

    @compiled
    def blocked(weights: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        shape = weights[offset_rows:]
        spread = tf.reduce_max(shape, axis=0) - tf.reduce_min(shape, axis=0)
        spread += 0.01 * tf.reduce_max(tf.abs(weights), axis=0) + 1e-12
        per_step = tf.reduce_max(tf.abs(gradient), axis=0) / (_REACH * spread)
        stepped = weights - tf.math.divide_no_nan(gradient, per_step)
        # No projection removes more than the whole gradient, unless the weights start infeasible.
        limit = tf.norm(gradient, axis=0)
        return tf.clip_by_value((project(stepped) - stepped) * per_step, -limit, limit)

    @tf.custom_gradient
    def steer(weights: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            upstream = tf.convert_to_tensor(upstream)
            return upstream - blocked(tf.stop_gradient(weights), tf.stop_gradient(upstream))

        return tf.identity(weights), gradient

    return steer
