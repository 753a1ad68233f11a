"""The maths of one update, from views to views.

`measure` runs on each replica, and what it returns adds up over them. The rest runs once.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import tensorflow as tf

from tf_energy.rbm import arrays, gauges, sampling
from tf_energy.rbm.gradients import Gradient, add_penalties, summed_free_energy_gradient
from tf_energy.rbm.model import RBM
from tf_energy.rbm.streams import Streams


class Switches(NamedTuple):
    """The options that change the compiled program."""

    zerosum: bool
    rescale: bool
    bfloat16: bool
    regularize_unstandardized: bool


class Knobs(NamedTuple):
    """The options that the compiled program takes as tensors.

    Attributes:
        strengths: The penalties that are on.
        moments: The visible moments of all data, `(slots, *shape)`. If None, each batch's serve.
        data_scale: If not None, see `in_data_units`.
    """

    key: tf.Tensor
    steps: tf.Tensor
    damping: tf.Tensor
    epsilon: tf.Tensor
    strengths: dict[str, tf.Tensor]
    moments: tf.Tensor | None
    data_scale: tf.Tensor | None


class Chains(NamedTuple):
    """The persistent states, `(chains, ...)`. `hidden` was drawn given `visible`."""

    visible: tf.Tensor
    hidden: tf.Tensor


class Measurement(NamedTuple):
    """The gradient, and as far as needed the weighted sums of `h - offset_h` and its square."""

    gradient: Gradient
    hidden_sums: list[tf.Tensor]


def measure(
    model: Any,
    chains: Chains,
    batch: tf.Tensor,
    weights: tf.Tensor,
    chain_weight: tf.Tensor,
    streams: Streams,
    knobs: Knobs,
    switches: Switches,
) -> tuple[Chains, Measurement]:
    """Advances the chains, and contrasts them with a batch.

    Args:
        model: A view.
        chains: This replica's chains.
        batch: This replica's rows, `(rows, *visible.shape)`.
        weights: `(rows,)`. Over all replicas they add up to the batch's relative weight.
        chain_weight: That weight, divided by the number of all chains.
        streams: One stream for each chain.
        knobs: Numeric options.
        switches: Other options.
    """
    if switches.bfloat16:
        model = model.replace(w=tf.cast(model.w, tf.bfloat16))
    # The first half-sweep was taken along with the last gradient, which saves one product in six.
    v = sampling.draw_visible(model, chains.hidden, streams.fold(0))
    v = sampling.gibbs(model, v, knobs.steps - 1, streams.fold(1))
    v = tf.where(knobs.steps > 0, v, chains.visible)

    both, against = tf.concat([batch, v], 0), tf.fill([v.shape[0]], -chain_weight)
    inputs = model.inputs_h_from_v(both)
    gradient = summed_free_energy_gradient(model, both, inputs, tf.concat([weights, against], 0))
    if knobs.moments is not None:
        of_data = model.visible.energy_gradient_from_moments(knobs.moments * tf.reduce_sum(weights))
        of_chains = model.visible.summed_energy_gradient(v, against)
        gradient = gradient._replace(visible=tf.nest.map_structure(tf.add, of_data, of_chains))
    h = model.hidden.sample_from_inputs(inputs[batch.shape[0] :], streams.fold(2))

    terms = []
    if model.offset_h is not None:
        terms.append(model.hidden.mean_from_inputs(inputs) - model.offset_h)
    if model.scale_h is not None:
        terms.append(model.hidden.var_from_inputs(inputs) + tf.square(terms[0]))
    data_only = tf.pad(weights, [(0, v.shape[0])])
    sums = [arrays.weighted_sum(term, data_only, model.hidden.shape) for term in terms]
    return Chains(v, h), Measurement(gradient, sums)


def completed(gradient: Gradient, model: RBM, knobs: Knobs, switches: Switches) -> Gradient:
    """Returns what the optimizer descends: the gradient with penalties, within the gauge."""
    gradient = add_penalties(gradient, model, knobs.strengths, switches.regularize_unstandardized)
    return gauges.zerosum_gradient(gradient, model) if switches.zerosum else gradient


def in_data_units(before: RBM, after: RBM, scale: tf.Tensor, switches: Switches) -> RBM:
    """Shortens a step of Adam to the one it would take on data divided by `scale`.

    Adam moves every parameter about equally far, while pixels up to 255 have precisions near 1e-4.
    """

    def shortened(old: tf.Tensor, new: tf.Tensor, divisor: tf.Tensor) -> tf.Tensor:
        return old + (new - old) / divisor

    visible = after.visible.replace(
        **{
            name: shortened(
                getattr(before.visible, name), getattr(after.visible, name), scale**power
            )
            for name, power in after.visible.scale_powers.items()
        }
    )
    if after.scale_v is not None:
        return after.replace(visible=visible)
    if switches.rescale and after.hidden.scale_powers:  # Unit norms absorb the common scale.
        scale = tf.maximum(scale / tf.reduce_mean(scale), 1)
    return after.replace(
        visible=visible, w=shortened(before.w, after.w, after.along_visible(scale))
    )


def following_hidden(model: RBM, sums: list[tf.Tensor], total: tf.Tensor, knobs: Knobs) -> RBM:
    """Moves any hidden offsets and scales toward the statistics of a batch of weight `total`."""
    if not sums:
        return model
    shift, *square = (tf.math.divide_no_nan(each, total) for each in sums)
    var = square[0] - tf.square(shift) if square else None
    mean = model.offset_h + shift
    return gauges.toward_hidden_moments(model, mean, var, knobs.damping, knobs.epsilon)


def in_gauge(model: RBM, switches: Switches) -> tuple[RBM, tf.Tensor]:
    """Returns the model in the chosen gauges, and the factor that divided its hidden units."""
    if switches.zerosum:
        model = gauges.in_zerosum_gauge(model)
    if not (switches.rescale and model.hidden.scale_powers):
        return model, tf.ones((), model.dtype)
    factor = gauges.unit_norm_factor(model) if model.scale_h is None else model.scale_h
    return gauges.with_hidden_divided(model, factor), factor
