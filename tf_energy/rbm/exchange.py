"""The kernel of replica exchange.

A ladder of `K` plain models is one view whose leaves have an axis of rungs in front. Its layers
are then ordinary layers of shape `(K, *shape)`, and only the products need to know better.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_energy.rbm.compiler import repeat
from tf_energy.rbm.model import RBM
from tf_energy.rbm.streams import Streams


class Replicas(NamedTuple):
    """The state of all ladders, and their tallies.

    Attributes:
        v: `(chains, K, *visible.shape)`. The last rung is the model to sample.
        stage: How far each replica is on its round trip, `(chains, K)`: 0 before it has been on
            the first rung, 1 on its way up from there, and 2 on its way back from the last.
        trips: The round trips completed, `(chains,)`.
        acceptance: The summed probability of swapping each rung with the next, `(K,)`.
    """

    v: tf.Tensor
    stage: tf.Tensor
    trips: tf.Tensor
    acceptance: tf.Tensor


def starting_from(v: tf.Tensor) -> Replicas:
    """Returns replicas in the states `v`, with empty tallies."""
    chains, rungs = v.shape[:2]
    stage, trips = tf.zeros((chains, rungs), tf.int32), tf.zeros(chains, tf.int32)
    return Replicas(v, stage, trips, tf.zeros(rungs, tf.float64))


def draw(
    ladder: RBM,
    key: tf.Tensor,
    first: tf.Tensor,
    count: tf.Tensor,
    steps: tf.Tensor,
    *state: tf.Tensor,
    capacity: int,
) -> tuple[Replicas, tf.Tensor]:
    """Makes `count` draws, `steps` sweeps apart, after the `first` sweeps that are done already.

    Returns:
        The replicas, and the draws from the last rung, `(capacity, chains, *visible.shape)`.
    """
    replicas = Replicas(*state)
    top = replicas.v[:, -1]
    streams = Streams(key).split(top.shape[0])
    draws = tf.TensorArray(top.dtype, capacity, element_shape=top.shape)

    def sweep(index: tf.Tensor, replicas: Replicas) -> Replicas:
        return _swap_and_sweep(ladder, replicas, index, streams.fold(index))

    def record(index: tf.Tensor, both: tuple[Replicas, Any]) -> tuple[Replicas, Any]:
        done = first + index * steps
        replicas = repeat(done + steps, sweep, both[0], done)
        return replicas, both[1].write(index, replicas.v[:, -1])

    replicas, draws = repeat(count, record, (replicas, draws))
    return replicas, draws.stack()


def _swap_and_sweep(ladder: RBM, old: Replicas, index: tf.Tensor, streams: Streams) -> Replicas:
    """Offers swaps to the even pairs of rungs and the odd ones in turn, then sweeps every rung.

    A replica then keeps its direction until a swap is refused, and does not diffuse.
    """
    chains, count = old.stage.shape
    visible, hidden, rungs = ladder.visible, ladder.hidden, tf.range(count)
    w = tf.reshape(ladder.w, (count, visible.size // count, hidden.size // count))
    partners = tf.clip_by_value(rungs + 1 - 2 * ((rungs + index) % 2), 0, count - 1)

    def through(equation: str, x: tf.Tensor, shape: tuple[int, ...]) -> tf.Tensor:
        return tf.reshape(
            tf.einsum(equation, tf.reshape(x, (x.shape[0], count, -1)), w), (-1, *shape)
        )

    def by_rung(x: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(tf.reshape(x, (chains, count, -1)), 2)

    def of_partner(x: tf.Tensor) -> tf.Tensor:
        return tf.gather(x, partners, axis=1)

    offered = of_partner(old.v)
    both = through("ckn,knm->ckm", tf.concat([old.v, offered], 0), hidden.shape)
    own, theirs = tf.split(both, 2)
    gain = by_rung(hidden.cgfs(theirs) - hidden.cgfs(own))
    gain += by_rung(visible.energies(old.v) - visible.energies(offered))
    chance = tf.exp(tf.minimum(gain + of_partner(gain), 0))
    luck = streams.fold(2).uniform((count,), ladder.dtype)
    # One rung of a pair decides for both, so rounding cannot make them differ.
    swapped = tf.gather(luck < chance, tf.minimum(rungs, partners), axis=1)

    inputs = tf.where(swapped[(..., *[None] * (len(hidden.shape) - 1))], theirs, own)
    h = hidden.sample_from_inputs(inputs, streams.fold(0))
    v = visible.sample_from_inputs(through("ckm,knm->ckn", h, visible.shape), streams.fold(1))

    stage = tf.where(swapped, of_partner(old.stage), old.stage)
    trips = old.trips + tf.cast(stage[:, 0] == 2, tf.int32)
    stage = tf.where(rungs == 0, 1, tf.where((rungs == count - 1) & (stage == 1), 2, stage))
    tried = tf.cast(partners > rungs, tf.float64)
    acceptance = old.acceptance + tried * tf.cast(tf.reduce_mean(chance, 0), tf.float64)
    return Replicas(v, stage, trips, acceptance)
