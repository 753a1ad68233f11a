"""Letting adaptive optimizers reach the constrained optimum.

Adam rescales each weight's gradient on its own. When a rule presses two weights together, both
then push equally hard however unequal their gradients are, and projected steps come to rest away
from the optimum. Removing the part of the gradient that the rules block cures this: what is left
vanishes exactly at the optimum, under any rescaling.

It also frees a projection to measure distance in whichever coordinates make it cheap, such as a
curve's outputs or its rises, provided that the blocked part is found in the same ones.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_energy.lattice.ops.products import Transform

# Maps `(weights, columns)` and their gradient to the part of it that the rules block.
NormalComponent = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# A rule blocks a gradient if it lies within a step of this share of the weights' spread.
_REACH = 3e-3


def normal_component(
    project: Transform, offset_rows: int = 0, least_spread: float = 1e-12
) -> NormalComponent:
    """Returns the function that finds how much of a small step `project` would undo.

    Args:
        project: A projection, which need not be exact.
        offset_rows: Leading rows that hold a level, not a shape, and so say nothing of the spread.
        least_spread: Added to the spread. Weights of a known scale can say what counts as flat.
    """

    def blocked(weights: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
        shape = weights[offset_rows:]
        spread = tf.reduce_max(shape, axis=0) - tf.reduce_min(shape, axis=0)
        spread += 0.01 * tf.reduce_max(tf.abs(weights), axis=0) + least_spread
        per_step = tf.reduce_max(tf.abs(gradient), axis=0) / (_REACH * spread)
        stepped = weights - tf.math.divide_no_nan(gradient, per_step)
        # No projection removes more than the whole gradient, unless the weights start infeasible.
        limit = tf.norm(gradient, axis=0)
        return tf.clip_by_value((project(stepped) - stepped) * per_step, -limit, limit)

    return blocked


def with_projected_gradient(weights: Any, blocked: NormalComponent | None) -> tf.Tensor:
    """Returns the value of `weights`, with a gradient that omits its `blocked` part, if any."""
    value = tf.convert_to_tensor(weights)
    if blocked is None:
        return value

    @tf.custom_gradient
    def steer(weights: tf.Tensor) -> tuple[tf.Tensor, Transform]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            upstream = tf.convert_to_tensor(upstream)
            whole, replicas = _over_replicas(tf.stop_gradient(upstream), weights)
            return upstream - blocked(tf.stop_gradient(weights), whole) / replicas

        return tf.identity(weights), gradient

    return steer(value)


def _over_replicas(gradient: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, int]:
    """The replicas' summed gradient, and their number. What is blocked is not a sum over rows."""
    context = tf.distribute.get_replica_context()
    # Replicas cannot meet inside the backward graph of a nested `tf.function`.
    is_nested = getattr(gradient, "graph", None) is not getattr(weights, "graph", None)
    if context is None or context.num_replicas_in_sync == 1 or is_nested:
        return gradient, 1
    return context.all_reduce("SUM", gradient), context.num_replicas_in_sync
