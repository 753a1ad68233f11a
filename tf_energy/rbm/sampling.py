"""Gibbs sampling.

The kernels take a view, `(rows, ...)` states and one stream for each row, and can be used inside
other compiled loops.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_energy._checks import check_integer
from tf_energy._runtime.steps import repeat
from tf_energy.rbm import arrays
from tf_energy.rbm.energy import Array, Energy, map_rows
from tf_energy.rbm.layers import Layer
from tf_energy.rbm.streams import Seed, Streams


def run_chains(
    kernel: Callable[..., tf.Tensor],
    model: Energy,
    v: Array,
    steps: int | tf.Tensor,
    seed: Seed,
    *arguments: Energy | tf.Tensor,
) -> tf.Tensor:
    """Applies `kernel(model, v, steps, *arguments, streams=)` to any batch of visible states."""
    if not tf.is_tensor(steps):
        steps = check_integer("steps", "a sampler", steps, 0)
    steps, streams = tf.cast(steps, tf.int32), Streams.from_seed(seed)
    return map_rows(kernel, model, v, model.visible.shape, steps, *arguments, streams=streams)


def choose(rows: tf.Tensor, chosen: tf.Tensor, others: tf.Tensor) -> tf.Tensor:
    """Returns `chosen` where the mask `rows`, which has only the leading axes, is true."""
    return tf.where(rows[(..., *[None] * (len(chosen.shape) - len(rows.shape)))], chosen, others)


def draw_independent(layer: Layer, count: int | tf.Tensor, streams: Streams) -> tf.Tensor:
    """Returns `count` states of a layer that gets no input, from one stream."""
    return layer.sample_from_inputs(tf.zeros((count, *layer.shape)), streams.split(count))


def draw_hidden(model: Energy, v: tf.Tensor, streams: Streams) -> tf.Tensor:
    """Kernel: `h` given `v`."""
    return model.hidden.sample_from_inputs(model.inputs_h_from_v(v), streams)


def draw_visible(model: Energy, h: tf.Tensor, streams: Streams) -> tf.Tensor:
    """Kernel: `v` given `h`."""
    return model.visible.sample_from_inputs(model.inputs_v_from_h(h), streams)


def finish_sweep(model: Energy, inputs: tf.Tensor, streams: Streams) -> tf.Tensor:
    """Kernel: the `v` after one sweep that starts from the hidden layer's `inputs`."""
    h = model.hidden.sample_from_inputs(inputs, streams.fold(0))
    return draw_visible(model, h, streams.fold(1))


def gibbs(model: Energy, v: tf.Tensor, steps: int | tf.Tensor, streams: Streams) -> tf.Tensor:
    """Kernel: `v` after `steps` sweeps."""

    def sweep(index: tf.Tensor, v: tf.Tensor) -> tf.Tensor:
        return finish_sweep(model, model.inputs_h_from_v(v), streams.fold(index))

    return repeat(steps, sweep, v)


def reconstruction_error(
    model: Energy, v: tf.Tensor, steps: int | tf.Tensor, streams: Streams
) -> tf.Tensor:
    """Kernel: the mean absolute change of `v` in `steps` sweeps."""
    change = tf.abs(gibbs(model, v, steps, streams) - v)
    return tf.reduce_mean(arrays.to_matrix(change, model.visible.shape), 1)
