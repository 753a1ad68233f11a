"""The maths of one update, from views to views.

`measure` runs on each replica, and what it returns adds up over them. The rest runs once.
"""

from __future__ import annotations

from typing import NamedTuple, TypeAlias

import tensorflow as tf

from tf_energy._runtime.distribution import Distribution
from tf_energy.rbm import annealing, arrays, gauges, sampling
from tf_energy.rbm.data import unpack
from tf_energy.rbm.gradients import Gradient, add_penalties, summed_free_energy_gradient
from tf_energy.rbm.model import RBM
from tf_energy.rbm.sampling import choose
from tf_energy.rbm.streams import Streams

# The average weighs update `t` by `t` to this power: its centre lies a tenth of the run back.
_AVERAGE_POWER = 9
_SWEEPS_A_SWAP, _SWAPS_A_HOP = 6, 8

Offsets: TypeAlias = tuple[tf.Tensor, tf.Tensor] | None


class StaticOptions(NamedTuple):
    """The options that change the compiled program."""

    zerosum: bool
    rescale: bool
    bfloat16: bool
    regularize_unstandardized: bool


class Hyperparameters(NamedTuple):
    """The options that the compiled program takes as tensors.

    Attributes:
        strengths: The penalties that are on.
        moments: The visible moments of all data, `(slots, *shape)`. If None, each batch's serve.
        data_scale: If not None, see `in_data_units`.
        data_mean: If not None, a plain model steps as a centered one with this mean would.
        field_rate: If not None, the lowest learning rate of the hidden fields.
        first_updates: If not None, the update in which each hidden unit's weights start to move.
    """

    key: tf.Tensor
    steps: tf.Tensor
    damping: tf.Tensor
    epsilon: tf.Tensor
    strengths: dict[str, tf.Tensor]
    moments: tf.Tensor | None
    data_scale: tf.Tensor | None
    data_mean: tf.Tensor | None
    field_rate: tf.Tensor | None
    first_updates: tf.Tensor | None


class Chains(NamedTuple):
    """The persistent states, `(chains, ...)`. `hidden` was drawn given `visible`."""

    visible: tf.Tensor
    hidden: tf.Tensor


class Proposals(NamedTuple):
    """What `ptt` adds to an update.

    Attributes:
        frozen: The leaves of an earlier model.
        samples: Weighted samples of it, `(n, *visible.shape)`.
        energies: Their free energies in it, `(n,)`.
        offered: Numbers of samples, each as often as its weight says, `(n,)`.
        anchors: Rows of data for `annealing.hop`, `(blocks, rows, *visible.shape)`.
    """

    frozen: list[tf.Tensor]
    samples: tf.Tensor
    energies: tf.Tensor
    offered: tf.Tensor
    anchors: tf.Tensor

    def block(self, number: tf.Tensor) -> tf.Tensor:
        """Returns the blocks of anchors in turn."""
        # A slice would have XLA compile anew for each number.
        return tf.gather(self.anchors, number % self.anchors.shape[0])


class Update(NamedTuple):
    """What one update is given, alike on all replicas.

    Attributes:
        iteration: The number of updates before it.
        packed: Its batch, `(batch_size, ...)`.
        weights: `(batch_size,)`. They add up to the batch's relative weight.
    """

    iteration: tf.Tensor
    packed: tf.Tensor
    weights: tf.Tensor
    hyper: Hyperparameters
    proposals: Proposals | None


class ReplicaSums(NamedTuple):
    """What adds up over replicas.

    Attributes:
        hidden_sums: As far as needed, the weighted sums of `h - offset_h` and its square.
        offers: With proposals, one pair: the summed chance of accepting them, and their number.
    """

    gradient: Gradient
    hidden_sums: list[tf.Tensor]
    offers: list[tf.Tensor]


def measure(
    model: RBM,
    chains: Chains,
    update: Update,
    static: StaticOptions,
    replicas: Distribution,
    replica: int | tf.Tensor,
) -> tuple[Chains, ReplicaSums]:
    """Advances one replica's chains, and contrasts them with its share of the batch."""
    hyper, count = update.hyper, chains.visible.shape[0]
    batch = unpack(model.visible, replicas.share(replica, update.packed))
    weights = replicas.share(replica, update.weights)
    # A chain's stream follows from its number, wherever it runs.
    streams = Streams(hyper.key).fold(update.iteration).split(count, replica * count)
    if static.bfloat16:
        model = model.replace(w=tf.cast(model.w, tf.bfloat16))
    # The first half-sweep was taken along with the last gradient, which saves one product in six.
    v = sampling.draw_visible(model, chains.hidden, streams.fold(0))
    v = sampling.gibbs(model, v, hyper.steps - 1, streams.fold(1))
    v = tf.where(hyper.steps > 0, v, chains.visible)
    both = tf.concat([batch, v], 0)
    inputs = model.inputs_h_from_v(both)

    against = tf.fill([count], -tf.reduce_sum(update.weights) / (count * replicas.replicas))
    gradient = summed_free_energy_gradient(model, both, inputs, tf.concat([weights, against], 0))
    if hyper.moments is not None:
        of_data = model.visible.energy_gradient_from_moments(hyper.moments * tf.reduce_sum(weights))
        of_chains = model.visible.summed_energy_gradient(v, against)
        gradient = gradient._replace(visible=tf.nest.map_structure(tf.add, of_data, of_chains))
    chains, offers = _with_hidden(model, v, inputs[batch.shape[0] :], update, streams)

    terms = []
    if model.offset_h is not None:
        terms.append(model.hidden.mean_from_inputs(inputs) - model.offset_h)
    elif hyper.data_mean is not None:
        terms.append(model.hidden.mean_from_inputs(inputs))
    if model.scale_h is not None:
        terms.append(model.hidden.var_from_inputs(inputs) + tf.square(terms[0]))
    data_only = tf.pad(weights, [(0, count)])
    sums = [arrays.weighted_sum(term, data_only, model.hidden.shape) for term in terms]
    return chains, ReplicaSums(gradient, sums, offers)


def _with_hidden(
    model: RBM, v: tf.Tensor, inputs: tf.Tensor, update: Update, streams: Streams
) -> tuple[Chains, list[tf.Tensor]]:
    """Draws `h` from the `inputs` of `v`, with any swaps and hops that are due in this update.

    Returns:
        The chains, and the `offers` of `ReplicaSums`.
    """
    iteration, proposals = update.iteration, update.proposals
    if proposals is None:
        return Chains(v, model.hidden.sample_from_inputs(inputs, streams.fold(2))), []
    period = tf.cast(updates_between_swaps(update.hyper.steps), tf.int64)
    v, inputs, offers = tf.cond(
        iteration % period == 0,
        lambda: _swap(model, v, inputs, proposals, streams.fold(3)),
        lambda: (v, inputs, tf.zeros(2, model.dtype)),
    )
    h, period = model.hidden.sample_from_inputs(inputs, streams.fold(2)), period * _SWAPS_A_HOP
    hopped = tf.cond(
        iteration % period == 0,
        lambda: annealing.hop(model, h, proposals.block(iteration // period), streams.fold(4)),
        lambda: h,
    )
    return Chains(v, hopped), [offers]


def updates_between_swaps(steps: int | tf.Tensor) -> int | tf.Tensor:
    """A swap costs about as much as a sweep, so updates of few sweeps share one."""
    return (_SWEEPS_A_SWAP + steps - 1) // steps


def _swap(
    model: RBM, v: tf.Tensor, inputs: tf.Tensor, proposals: Proposals, streams: Streams
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Offers each chain a sample of the frozen model, by the Metropolis rule for an exchange."""
    places = streams.fold(0).uniform((), tf.float64) * proposals.offered.shape[0]
    chosen = tf.gather(proposals.offered, tf.cast(places, tf.int32))
    other = tf.gather(proposals.samples, chosen)
    other_inputs, frozen = model.inputs_h_from_v(other), model.structure().view(proposals.frozen)
    gain = model.free_energy_from_inputs(v, inputs)
    gain -= frozen.free_energy_from_inputs(v, frozen.inputs_h_from_v(v))
    gain -= model.free_energy_from_inputs(other, other_inputs)
    chance = tf.exp(tf.minimum(gain + tf.gather(proposals.energies, chosen), 0))
    swapped = streams.fold(1).uniform((), model.dtype) < chance
    offers = tf.stack([tf.reduce_sum(chance), v.shape[0]])
    return choose(swapped, other, v), choose(swapped, other_inputs, inputs), offers


def implied_offsets(sums: list[tf.Tensor], total: tf.Tensor, hyper: Hyperparameters) -> Offsets:
    """The means of both layers, if a plain model is to step as a centered one would."""
    if hyper.data_mean is None:
        return None
    # Without `moments` the visible gradient comes from this batch too, and the product is biased.
    hidden = tf.math.divide_no_nan(sums[0], total) * float(hyper.moments is not None)
    return hyper.data_mean, hidden


def penalized(
    gradient: Gradient, model: RBM, offsets: Offsets, hyper: Hyperparameters, static: StaticOptions
) -> Gradient:
    """Returns what the optimizer descends: the gradient with penalties, within the gauge."""
    gradient = add_penalties(gradient, model, hyper.strengths, static.regularize_unstandardized)
    if offsets is not None:
        of_visible = sum(gradient.visible[name] for name in model.visible.field_names)
        of_hidden = sum(gradient.hidden[name] for name in model.hidden.field_names)
        w = gradient.w - model.along_visible(offsets[0]) * of_hidden
        gradient = gradient._replace(w=w - model.along_visible(of_visible) * offsets[1])
    return gauges.zerosum_gradient(gradient, model) if static.zerosum else gradient


def in_data_units(before: RBM, after: RBM, scale: tf.Tensor, static: StaticOptions) -> RBM:
    """Shortens a step of Adam to the one it would take on data divided by `scale`.

    Adam moves every parameter about equally far, while pixels up to 255 have precisions near 1e-4.
    """

    def divided(old: tf.Tensor, new: tf.Tensor, divisor: tf.Tensor) -> tf.Tensor:
        return old + (new - old) / divisor

    old, new = before.visible, after.visible
    powers = new.scale_powers.items()
    moved = {name: divided(getattr(old, name), getattr(new, name), scale**k) for name, k in powers}
    visible = new.replace(**moved)
    if after.scale_v is not None:
        return after.replace(visible=visible)
    if static.rescale and after.hidden.scale_powers:  # Unit norms absorb the common scale.
        scale = tf.maximum(scale / tf.reduce_mean(scale), 1)
    return after.replace(visible=visible, w=divided(before.w, after.w, after.along_visible(scale)))


def with_faster_fields(before: RBM, after: RBM, factor: tf.Tensor) -> RBM:
    """Multiplies the step of the hidden fields by `factor`.

    While the weights still sharpen some modes, those stay too heavy, however low the rate that all
    parameters share. The fields move probability between modes without changing their shapes.
    """
    old, new = before.hidden, after.hidden
    fields = {
        name: getattr(old, name) + factor * (getattr(new, name) - getattr(old, name))
        for name in new.field_names
    }
    return after.replace(hidden=new.replace(**fields))


def centered(before: RBM, after: RBM, mean_v: tf.Tensor, mean_h: tf.Tensor) -> RBM:
    """Moves the fields so that a step of the weights keeps the inputs from the layers' means.

    Otherwise the fields have to catch up with a sum over all weights, at the rate of one.
    """
    back = after.replace(w=before.w - after.w)
    return after.replace(
        visible=after.visible.shifted(back.inputs_v_from_h(mean_h)),
        hidden=after.hidden.shifted(back.inputs_h_from_v(mean_v)),
    )


def in_trust_region(before: RBM, after: RBM, rows: tf.Tensor, radius: tf.Tensor) -> RBM:
    """Shortens a step until the change in the free energies of `rows` spreads by at most `radius`.

    Adam moves all weights at once, which can swing the odds of two modes by several nats.
    """
    old, new = (x.free_energy_from_inputs(rows, x.inputs_h_from_v(rows)) for x in (before, after))
    kept = radius / tf.maximum(tf.math.reduce_std(new - old), radius)
    return annealing.interpolate(after, before, 1 - kept)


def averaged(mean: RBM, latest: RBM, count: tf.Tensor, static: StaticOptions) -> RBM:
    """Adds `latest` to the mean of `count` updates, as if both were plain models."""
    if latest.offset_h is not None:
        mean = gauges.with_hidden_gauge(mean, latest.offset_h, latest.scale_h)
    kept = tf.cast(count / (count + _AVERAGE_POWER + 1), mean.dtype)
    mean = annealing.interpolate(annealing.with_positive_precisions(latest), mean, kept)
    return in_gauge(mean, static._replace(zerosum=False))[0]


def with_running_gauge(
    model: RBM, sums: list[tf.Tensor], total: tf.Tensor, hyper: Hyperparameters
) -> RBM:
    """Moves any hidden offsets and scales toward the statistics of a batch of weight `total`."""
    if model.offset_h is None:
        return model
    shift, *square = (tf.math.divide_no_nan(each, total) for each in sums)
    var = square[0] - tf.square(shift) if square else None
    mean = model.offset_h + shift
    return gauges.toward_hidden_moments(model, mean, var, hyper.damping, hyper.epsilon)


def in_gauge(model: RBM, static: StaticOptions) -> tuple[RBM, tf.Tensor]:
    """Returns the model in the chosen gauges, and the factor that divided its hidden units."""
    if static.zerosum:
        model = gauges.in_zerosum_gauge(model)
    if not (static.rescale and model.hidden.scale_powers):
        return model, tf.ones((), model.dtype)
    factor = gauges.unit_norm_factor(model) if model.scale_h is None else model.scale_h
    return gauges.with_hidden_divided(model, factor), factor
